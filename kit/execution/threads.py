"""Threads that run one call at a time, and awaiting what they return."""

import asyncio
import contextlib
import ctypes
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Inbox:
    """Calls that wait for whichever thread serves them."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((work, future))
        return future

    def serve(self) -> None:
        """Run the calls in order, until `close`."""
        while call := self._calls.get():
            work, future = call
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    if future.done() or (isinstance(error, KeyboardInterrupt) and is_main_thread()):
                        raise
                    future.set_exception(error)

    def close(self) -> None:
        self._calls.put(None)


class Strand:
    """A thread for calls that belong together: what an environment opens in `reset`, such as SQLite, is tied to one."""

    def __init__(self) -> None:
        self._inbox = Inbox()
        self._thread: threading.Thread | None = None

    def submit(self, work: Callable[[], T]) -> Future[T]:
        if self._thread is None:  # a daemon, or a hung call would keep the process from exiting
            self._thread = threading.Thread(target=_serve, args=[self._inbox], daemon=True)
            self._thread.start()
        return self._inbox.submit(work)

    def abandon(self) -> None:
        """Give the running call up. A loop in Python is stopped, or it would slow all else; a wait runs its course."""
        assert self._thread and self._thread.ident
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread.ident), ctypes.py_object(SystemExit))
        self.close()

    def close(self) -> None:
        self._inbox.close()
        self._inbox, self._thread = Inbox(), None


def _serve(inbox: Inbox) -> None:
    with contextlib.suppress(SystemExit):  # from `abandon`, as a call was ending
        inbox.serve()


def in_background(work: Callable[[], T]) -> Future[T]:
    with contextlib.closing(Strand()) as strand:
        return strand.submit(work)


def is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


async def finished(future: Future[T]) -> Future[T]:
    """Wait for a future. If the wait is cancelled, so is a call that has not begun.

    Not `asyncio.wrap_future`: a user's StopIteration would hang it, and their SystemExit would end the loop.
    """
    is_done, loop = asyncio.Event(), asyncio.get_running_loop()
    future.add_done_callback(lambda _: loop.call_soon_threadsafe(is_done.set))
    try:
        await is_done.wait()
    finally:
        future.cancel()
    return future
