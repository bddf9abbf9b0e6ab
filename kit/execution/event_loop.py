"""Event loops on threads of their own, since a notebook's main thread runs one already."""

import asyncio
import functools
import inspect
import os
import threading
from concurrent.futures import Future
from typing import Any, Literal

import anyio
from anyio.from_thread import BlockingPortal

from kit.execution.threads import in_background

_PING_SECONDS = 0.2
_LOOKS, _MOST_HELD_UP = 20, 5  # within a call's time limit
_starting = threading.Lock()
_portals: dict[str, BlockingPortal] = {}
_loops: dict[BlockingPortal, asyncio.AbstractEventLoop] = {}
os.register_at_fork(after_in_child=_portals.clear)


class LoopBlocked(ConnectionError):
    """A call ran out of time behind another's blocking code. Like an outage, that is no fault of its reply."""


class Queued:
    """A call on users' loop, and how often another task was seen holding that loop."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._task: asyncio.Task[Any] | None = None
        self._held_up = 0

    @property
    def was_held_up(self) -> bool:
        return self._held_up > _MOST_HELD_UP

    def resolve(self, result: Any, timeout: float) -> Any:
        """Await the result if it is awaitable."""
        if not inspect.isawaitable(result):
            return result

        async def noted() -> Any:
            self._task = asyncio.current_task()
            return await result

        self._loop = _loops[portal("users")]
        return resolve(noted(), timeout)

    async def watch(self, timeout: float) -> None:
        while True:
            await anyio.sleep(timeout / _LOOKS)
            if self._loop and asyncio.current_task(self._loop) not in (None, self._task):
                self._held_up += 1


def portal(whose: Literal["kit", "users", "nested", "mcp"]) -> BlockingPortal:
    """The way into a loop. It lasts, since async clients stay bound to the loop that first ran them.

    Users' coroutines have one apart from the kit's: they may block it, and the time limits must still run.
    """
    with _starting:
        if whose not in _portals:
            started: Future[BlockingPortal] = Future()
            # Not `start_blocking_portal`, whose clean-up at exit waits for a thread that has been frozen by then.
            in_background(functools.partial(anyio.run, _serve, started))
            _portals[whose] = started.result()
        return _portals[whose]


def resolve(result: Any, timeout: float | None) -> Any:
    """Await a user's result, or a list's items side by side."""
    try:
        task = portal("users").start_task_soon(_awaited_within, result, timeout)
    except RuntimeError:  # the caller is on that loop, as an async reward that asks a judge is
        task = portal("nested").start_task_soon(_awaited_within, result, timeout)
    try:
        return task.result()
    finally:
        task.cancel()  # if the caller was interrupted


def abandon_if_blocked() -> None:
    """Replace users' loop if a blocking call holds it, or every later call would wait behind that one."""
    if users := _portals.get("users"):
        try:
            in_background(lambda: users.call(int)).result(_PING_SECONDS)
        except TimeoutError:
            if _portals.get("users") is users:
                del _portals["users"]


async def _serve(started: Future[BlockingPortal]) -> None:
    async with BlockingPortal() as opened:
        _loops[opened] = asyncio.get_running_loop()
        started.set_result(opened)
        await opened.sleep_until_stopped()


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
