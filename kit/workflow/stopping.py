"""Ctrl-C and SIGTERM."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


class Stopper:
    """While steps run, the first signal asks to stop after the current one. Otherwise a signal stops at once:
    there is then nothing that the last checkpoint does not hold."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self.is_asked = False
        self._can_wait = False
        self._say = say

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    undo.callback(signal.signal, number, signal.signal(number, self._on_signal))
            yield

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        """While this lasts, the first signal only sets `is_asked`."""
        self._can_wait = True
        try:
            yield
        finally:
            self._can_wait = False

    def _on_signal(self, number: int, _: object) -> None:
        if self.is_asked and number == signal.SIGTERM:  # launchers pass on a signal that we also get ourselves
            return
        if self.is_asked or not self._can_wait:
            self.is_asked = True
            raise KeyboardInterrupt
        self.is_asked = True
        # From a thread, since the signal may have arrived in the middle of a write to the same stream.
        threading.Thread(target=self._say, args=["Saving after this step. Press Ctrl-C again to stop at once."]).start()
