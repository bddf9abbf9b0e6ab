"""Giving up on a user's function that hangs."""

import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class _Expired(BaseException):
    """Not an Exception, so that a reward's own `except Exception` does not swallow it."""


def in_background(work: Callable[[], T]) -> Future[T]:
    """A daemon thread, because a pool's threads would keep a process with a hung reward from exiting."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def within(seconds: float, work: Callable[[], T]) -> T:
    """Do the work, or raise TimeoutError.

    On the main thread a timer signal interrupts it, which also stops a runaway regular expression and lets
    the work use signals itself, as math-verify does. Elsewhere the work is abandoned in its thread.
    """
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "setitimer"):
        return in_background(work).result(seconds)

    def expire(*_: object) -> None:
        raise _Expired

    previous = signal.signal(signal.SIGALRM, expire)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds, 1.0)  # it repeats, in case of a bare `except`
            return work()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _Expired:
        raise TimeoutError from None
    finally:
        signal.signal(signal.SIGALRM, previous)
