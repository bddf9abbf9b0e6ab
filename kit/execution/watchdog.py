"""A process that watches users' rewards and tools, for what this one cannot see: its own death, or a hang in C.

It runs as a script, on the standard library alone. Its input holds a JSON line for each call that starts or ends,
and whatever faulthandler writes. Its output is the user's terminal.
"""

import json
import os
import re
import select
import signal
import sys
import time
from dataclasses import dataclass

ALARM = signal.SIGURG
"""Not SIGALRM, which rewards use themselves. Unless it is handled, it is ignored."""
_PATIENCE = 3  # alarms, a second apart, before a call counts as stuck
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_FATAL = "Fatal Python error: "


@dataclass
class Call:
    name: str
    file: str
    line: int
    kind: str
    seconds: float
    alarm_at: float
    alarms: int = 0


class Watchdog:
    def __init__(self) -> None:
        self._parent = os.getppid()
        self._calls: dict[int, Call] = {}
        self._frames: list[tuple[str, str, str]] = []
        self._cause = "it exited, or was killed"

    def run(self) -> None:
        pending = b""
        while True:
            due = min((call.alarm_at for call in self._calls.values()), default=None)
            wait = None if due is None else max(due - time.monotonic(), 0)
            if not select.select([0], [], [], wait)[0]:
                self._raise_alarms()
            elif chunk := os.read(0, 1 << 16):
                *lines, pending = (pending + chunk).split(b"\n")
                for line in lines:
                    self._read(line.decode(errors="replace"))
            else:
                break
        for call in self._calls.values():
            _say(
                f"The process died while the {call.kind} {call.name} was running ({self._cause}), at "
                f"{self._place(call)}. Run such code in a process of its own. Training goes on from its last "
                "checkpoint with --resume."
            )

    def _read(self, line: str) -> None:
        if line.startswith("{"):
            event = json.loads(line)
            key = event.pop("key")
            if event:
                self._calls[key] = Call(**event, alarm_at=time.monotonic() + event["seconds"])
            else:
                del self._calls[key]
            self._frames = []
        elif line.startswith(_FATAL):
            self._cause, self._frames = line.removeprefix(_FATAL).lower(), []
        elif frame := _FRAME.fullmatch(line):
            self._frames.append((frame[1], frame[2], frame[3]))

    def _raise_alarms(self) -> None:
        for call in self._calls.values():
            if call.alarm_at > time.monotonic():
                continue
            if call.alarms == _PATIENCE:
                _say(
                    f"The {call.kind} {call.name} is past grpo.{call.kind}_timeout ({call.seconds:g} s) and cannot be "
                    f"interrupted, at {self._place(call)}. If it never returns, run `kill -9 {self._parent}`, move "
                    "that code to a process of its own, and start again."
                )
            call.alarms += 1
            call.alarm_at = time.monotonic() + 1
            if os.getppid() == self._parent:
                os.kill(self._parent, ALARM)
        self._frames = []  # the alarm brings new ones

    def _place(self, call: Call) -> str:
        """The innermost line in the reward's own file, or else where it is defined."""
        own = (f"{file}, line {line}, in {function}" for file, line, function in self._frames if file == call.file)
        return next(own, f"{call.file}, line {call.line}")


def _say(text: str) -> None:
    print(f"\n{text}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    Watchdog().run()
