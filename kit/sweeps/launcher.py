"""Running trials, each in a process of its own, one at a time on each GPU."""

import contextlib
import itertools
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import pynvml

from kit.commands.train.stop_signals import Stopper
from kit.execution.worker import Worker
from kit.runs.folder import RunFolder
from kit.runs.sweep_folder import SweepFolder
from kit.support.errors import KitError
from kit.sweeps import trial_worker
from kit.sweeps.grid import Trial
from kit.sweeps.serialise import Sent

Slot = dict[str, str]
"""The environment variables that give a process its GPU."""

_SECONDS_BETWEEN_NEWS = 30
_SECONDS_TO_EXIT = 60


def gpu_slots() -> list[Slot]:
    """A slot for each visible GPU, on a machine that has some."""
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        names = (name.strip() for name in visible.split(","))
        valid = itertools.takewhile(lambda name: name.isdigit() or name.startswith(("GPU-", "MIG-")), names)  # as CUDA
        return [{"CUDA_VISIBLE_DEVICES": name} for name in dict.fromkeys(valid)] or [{}]
    pynvml.nvmlInit()
    try:
        count = pynvml.nvmlDeviceGetCount()
    finally:
        pynvml.nvmlShutdown()
    # The plan asks NVML, which counts in this order.
    return [{"CUDA_VISIBLE_DEVICES": str(index), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"} for index in range(count)]


class _Process:
    """One trial's process. `run` blocks its thread, and another may stop it."""

    def __init__(self, trial: Trial, folder: RunFolder, slot: Slot) -> None:
        self.trial, self.folder, self.slot = trial, folder, slot
        self._lock = threading.Lock()
        self._pid: int | None = None
        self._signal: int | None = None

    def run(self, sent: Sent, changes: Mapping[str, Any], out: Path, check: bool, rung: float | None) -> str | None:
        """Returns what went wrong."""
        worker = Worker("Its process", variables=self.slot)
        try:
            pid = worker.call(trial_worker.begin)
            with self._lock:
                self._pid = pid
                if self._signal:
                    return "Stopped."
            return worker.call(trial_worker.run_trial, sent, changes, out, check, rung)
        except KitError as error:
            log = f" Its log is {self.folder.log_file}." if self.folder.log_file.exists() else ""
            return str(error) + log
        finally:
            last_resort = threading.Timer(_SECONDS_TO_EXIT, self.send, [signal.SIGKILL])
            last_resort.start()
            worker.close(kill=False)
            last_resort.cancel()
            self.send(signal.SIGKILL)  # whatever it started and left behind

    def send(self, number: int) -> None:
        """Send each signal once. SIGTERM is for the trial alone, whose step may still need its children."""
        with self._lock, contextlib.suppress(ProcessLookupError):
            if self._signal in (number, signal.SIGKILL):
                return
            self._signal = number
            if self._pid:
                (os.killpg if number == signal.SIGKILL else os.kill)(self._pid, number)


class Launcher:
    def __init__(
        self, sent: Sent, sweep: SweepFolder, slots: Sequence[Slot], check: bool, say: Callable[[str], None]
    ) -> None:
        self._sent, self._sweep, self._slots, self._check, self._say = sent, sweep, slots, check, say
        self._warned: set[str] = set()

    def run(self, trials: Sequence[Trial], rung: float | None = None) -> dict[str, str]:
        """To the end, or to a rung. Returns the errors by trial; Ctrl-C is passed on, and then raised."""
        waiting, free = deque(trials), deque(self._slots)
        running: dict[Future[str | None], _Process] = {}
        errors: dict[str, str] = {}
        stopper, told_at = Stopper(self._say), time.monotonic()
        with ThreadPoolExecutor(len(free)) as threads, stopper.listening(), stopper.between_steps():
            try:
                while running or (waiting and not stopper.is_asked):
                    while waiting and free and not stopper.is_asked:
                        process = self._announced(waiting.popleft(), free.popleft(), rung, len(waiting))
                        arguments = (self._sent, process.trial.changes, process.folder.path, self._check, rung)
                        running[threads.submit(process.run, *arguments)] = process
                    for future in wait(running, timeout=0.2, return_when=FIRST_COMPLETED).done:
                        process = running.pop(future)
                        free.append(process.slot)
                        self._pass_on_warnings(process)
                        if (error := future.result()) and not stopper.is_asked:
                            errors[process.trial.name] = error
                            self._say(f"{process.trial.name} failed: {error}")
                    for process in running.values() if stopper.is_asked else ():
                        process.send(signal.SIGTERM)
                    if time.monotonic() - told_at > _SECONDS_BETWEEN_NEWS:
                        told_at = time.monotonic()
                        self._tell_progress(list(running.values()))
            finally:
                for process in running.values():
                    process.send(signal.SIGKILL)
        if stopper.is_asked:
            raise KeyboardInterrupt
        return errors

    def _announced(self, trial: Trial, slot: Slot, rung: float | None, waiting: int) -> _Process:
        where = f" on GPU {slot['CUDA_VISIBLE_DEVICES']}" if slot else ""
        how_far = f" to {rung:.0%} of its steps" if rung else ""
        self._say(f"Training {trial.name}{how_far}{where} ({waiting} waiting)...")
        return _Process(trial, self._sweep.trial(trial.name), slot)

    def _tell_progress(self, processes: Sequence[_Process]) -> None:
        for process in processes:
            if step := process.folder.last_step():
                self._say(f"  {process.trial.name}: step {step}/{process.folder.info().recipe.grpo.steps or '?'}")

    def _pass_on_warnings(self, process: _Process) -> None:
        """Show each of the trials' warnings once, since most are the same in every trial."""
        for event in process.folder.events("warning"):
            if (topic := event.get("topic") or event["message"]) not in self._warned:
                self._warned.add(topic)
                self._say(f"Warning, from {process.trial.name}: {event['message']}")
