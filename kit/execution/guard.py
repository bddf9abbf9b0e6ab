"""Running a user's function in this process, so that what it does to the process costs one score at most."""

import contextlib
import faulthandler
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple, TypeVar

from kit.execution import watchdog
from kit.support.log import terminal

T = TypeVar("T")
_keys = itertools.count()
_watchdog: "subprocess.Popen[bytes] | None" = None


class Place(NamedTuple):
    """Where a reward or a tool is defined."""

    name: str
    file: str
    line: int
    kind: str = "reward"


class _Expired(BaseException):
    """A timeout. Not an Exception, so that a reward's own `except Exception` does not swallow it."""


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Start the watchdog for some calls: a crash then has a place, and the working directory comes back."""
    global _watchdog
    if _watchdog is None or _watchdog.poll() is not None:
        command = [sys.executable, "-I", "-S", watchdog.__file__]
        _watchdog = subprocess.Popen(
            command, 0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=terminal(), start_new_session=True
        )
    was_enabled = faulthandler.is_enabled()
    faulthandler.enable(_pipe())
    try:
        with contextlib.chdir("."):
            yield
    finally:
        faulthandler.disable()
        if was_enabled:
            faulthandler.enable(2)


def interrupted_after(seconds: float, work: Callable[[], T], place: Place) -> T:
    """On the main thread, do the work or raise TimeoutError.

    The watchdog's signal interrupts it, which also stops a runaway regular expression and lets the work use
    signals itself, as math-verify does.
    """
    deadline = time.monotonic() + seconds
    try:
        with watched(place, seconds), contextlib.chdir("."), _own_alarm(), _interrupted_at(deadline):
            return work()
    except _Expired:
        raise TimeoutError from None


@contextlib.contextmanager
def watched(place: Place, seconds: float) -> Iterator[None]:
    """Have the watchdog name this call, if it kills the process or holds it for too long."""
    key = next(_keys)
    _tell(key=key, seconds=seconds, **place._asdict())
    try:
        yield
    finally:
        _tell(key=key)


def in_this_process(work: Callable[[], T]) -> T:
    """A child that the work forks ends when it leaves the work, and does not go on training."""
    parent, status = os.getpid(), 1
    try:
        result = work()
        status = 0
        return result
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        raise
    finally:
        if os.getpid() != parent:
            os._exit(status)


@contextlib.contextmanager
def _interrupted_at(deadline: float) -> Iterator[None]:
    def expire(*_: object) -> None:
        if time.monotonic() >= deadline:  # else the alarm is another call's
            raise _Expired

    previous = signal.signal(watchdog.ALARM, expire)
    faulthandler.register(watchdog.ALARM, _pipe(), chain=True)  # it runs where Python's handler cannot
    try:
        yield
    finally:
        deadline = float("inf")
        faulthandler.unregister(watchdog.ALARM)
        signal.signal(watchdog.ALARM, previous)


@contextlib.contextmanager
def _own_alarm() -> Iterator[None]:
    """An alarm that the work sets and leaves would go off in the trainer."""
    handler, timer = signal.getsignal(signal.SIGALRM), signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)


def _pipe() -> IO[bytes]:
    assert _watchdog and _watchdog.stdin
    return _watchdog.stdin


def _tell(**event: object) -> None:
    _pipe().write(f"\n{json.dumps(event)}\n".encode())


def _leave_the_watchdog() -> None:
    """Detach a forked child, whose crash is not the trainer's, and which must not hold the pipe open."""
    global _watchdog
    if _watchdog:
        faulthandler.disable()
        faulthandler.unregister(watchdog.ALARM)
        _pipe().close()
        _watchdog = None


os.register_at_fork(after_in_child=_leave_the_watchdog)
