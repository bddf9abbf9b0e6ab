"""Calling a user's reward, tool or environment: once, within a time limit, and with its error as a value."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import anyio

from kit.execution import guard
from kit.execution.event_loop import abandon_if_blocked
from kit.execution.guard import Place
from kit.execution.scheduler import Host, current_host, on_host
from kit.execution.threads import Strand, finished, in_background
from kit.support.errors import UsageError


class Called(NamedTuple):
    value: Any = None
    error: BaseException | None = None
    """A TimeoutError with no arguments where the time ran out."""

    @classmethod
    def of(cls, future: Future[Any]) -> "Called":
        """A UsageError is the user's to fix, and is raised."""
        if isinstance(error := future.exception(), UsageError):
            raise error
        return cls(error=error) if error else cls(future.result())

    @property
    def has_hung(self) -> bool:
        return isinstance(self.error, TimeoutError) and not self.error.args


async def call_within(
    seconds: float,
    work: Callable[[], Any],
    place: Place,
    *,
    on_main: bool = False,
    strand: Strand | None = None,
    is_exclusive: bool = False,
) -> Called:
    """Call `work` on the main thread, where a signal interrupts it; or on a thread that is abandoned at the limit.

    That thread is the `strand`, or a new one. No other call overlaps one that `is_exclusive`.
    """
    host = current_host.get()
    if not host.is_watched:
        host.is_watched = True
        host.held.enter_context(guard.watching())
    work = functools.partial(guard.in_this_process, work)
    async with _admitted(host, is_exclusive):
        if on_main and host.is_main:
            called = Called.of(await on_host(lambda: guard.interrupted_after(seconds, work, place)))
        else:
            with contextlib.closing(Strand()) as own, guard.watched(place, seconds):
                called = await _on_strand(strand or own, work, seconds)
    if called.has_hung:
        await finished(in_background(abandon_if_blocked))
    return called


async def _on_strand(strand: Strand, work: Callable[[], Any], seconds: float) -> Called:
    future = strand.submit(work)
    try:
        with anyio.move_on_after(seconds):
            await finished(future)
    finally:
        if is_late := future.cancelled() or not future.done():
            strand.abandon()
    return Called(error=TimeoutError()) if is_late else Called.of(future)


@contextlib.asynccontextmanager
async def _admitted(host: Host, is_exclusive: bool) -> AsyncIterator[None]:
    if not is_exclusive:
        await host.exclusive_calls.none()
        with host.calls.entered():
            yield
        return
    with host.exclusive_calls.entered():
        async with host.turn:
            await host.calls.none()
            yield
    await host.exclusive_calls.none()  # a round's resets return together, so that their first turns are one batch
