"""One event loop for all async rewards, since async clients stay bound to the loop that first ran them."""

import asyncio
import functools
import inspect
import threading
from concurrent.futures import Future
from typing import Any

import anyio
from anyio.from_thread import BlockingPortal

from kit.execution.guard import in_background

_PING_SECONDS = 0.2
_starting = threading.Lock()


def resolve(result: Any, timeout: float | None) -> Any:
    """Await a result, or a list's items side by side."""
    try:
        task = _portal().start_task_soon(_awaited_within, result, timeout)
    except RuntimeError:  # the caller is on the loop, as an async reward that asks a judge is
        task = _portal(is_spare=True).start_task_soon(_awaited_within, result, timeout)
    try:
        return task.result()
    finally:
        task.cancel()  # if the caller was interrupted


def abandon_if_blocked() -> None:
    """After a time-out. A blocking call holds the loop, and every later sample would wait behind it."""
    if _started_portal.cache_info().currsize:
        portal = _portal()
        try:
            in_background(lambda: portal.call(int)).result(_PING_SECONDS)
        except TimeoutError:
            _started_portal.cache_clear()


async def _awaited_within(result: Any, timeout: float | None) -> Any:
    with anyio.fail_after(timeout):
        return await _awaited(result)


async def _awaited(result: Any) -> Any:
    if isinstance(result, list):
        return await asyncio.gather(*map(_awaited, result))
    try:
        return await result if inspect.isawaitable(result) else result
    except SystemExit as stop:  # asyncio would end the loop with it
        raise RuntimeError(f"it called exit({stop.code!r})") from None


def _portal(is_spare: bool = False) -> BlockingPortal:
    with _starting:
        return _started_portal(is_spare)


@functools.cache
def _started_portal(is_spare: bool) -> BlockingPortal:
    """Not `start_blocking_portal`, whose clean-up at exit waits for a thread that has been frozen by then."""
    started: Future[BlockingPortal] = Future()

    async def serve() -> None:
        async with BlockingPortal() as portal:
            started.set_result(portal)
            await portal.sleep_until_stopped()

    in_background(lambda: anyio.run(serve))
    return started.result()
