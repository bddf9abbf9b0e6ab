"""Asking a run to stop: Ctrl-C, SIGTERM, and a sweep that wants a look at it."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_replaced: dict[int, Any] = {}
"""While a Stopper listens, the handlers that were there before it."""
_conditions: list[Callable[[], bool]] = []


@contextlib.contextmanager
def stopping_when(condition: Callable[[], bool]) -> Iterator[None]:
    """A run in this block saves and stops, as for Ctrl-C, after the first step at which the condition holds."""
    _conditions.append(condition)
    try:
        yield
    finally:
        _conditions.remove(condition)


class Stopper:
    """While steps run, the first signal asks to stop after the current one. Otherwise a signal stops at once:
    there is then nothing that the last checkpoint does not hold."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._has_signal = False
        self._can_wait = False
        self._say = say

    @property
    def is_asked(self) -> bool:
        return self._has_signal or any(condition() for condition in _conditions)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        _replaced.update({number: signal.signal(number, self._on_signal) for number in _SIGNALS})
        try:
            yield
        finally:
            _stop_listening()

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """While this lasts, the first signal only sets `is_asked`."""
        self._can_wait = True
        try:
            yield
        finally:
            self._can_wait = False

    def _on_signal(self, number: int, _: object) -> None:
        if self._has_signal and number == signal.SIGTERM:  # launchers pass on a signal that we also get ourselves
            return
        if self._has_signal or not self._can_wait:
            self._has_signal = True
            raise KeyboardInterrupt
        self._has_signal = True
        # From a thread, since the signal may have arrived in the middle of a write to the same stream.
        threading.Thread(target=self._say, args=["Saving after this step. Press Ctrl-C again to stop at once."]).start()


def _stop_listening() -> None:
    while _replaced:
        signal.signal(*_replaced.popitem())


def _mask(how: int) -> None:
    if _replaced:
        signal.pthread_sigmask(how, _SIGNALS)


def _in_child() -> None:
    if _replaced:
        _stop_listening()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


# A reward's forked child would inherit the handlers, and ignore terminate(). Signals wait until they are gone.
os.register_at_fork(
    before=lambda: _mask(signal.SIG_BLOCK), after_in_parent=lambda: _mask(signal.SIG_UNBLOCK), after_in_child=_in_child
)
