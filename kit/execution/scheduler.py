"""Running the kit's coroutines from plain code.

The coroutines run on one event loop, and only wait. The thread that called `run`, the host, does their work: the
sampler's decoding, and those of users' functions that need the main thread for its signals.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from kit.execution.event_loop import portal
from kit.execution.threads import Inbox, finished, is_main_thread

T = TypeVar("T")
_PATIENCE = 0.05  # seconds of the host's that other work may take before decoding moves to another thread


class Count:
    """How many tasks are inside a block."""

    def __init__(self) -> None:
        self._inside, self._is_empty = 0, asyncio.Event()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        self._inside += 1
        self._is_empty.clear()
        try:
            yield
        finally:
            self._inside -= 1
            if not self._inside:
                self._is_empty.set()

    async def none(self) -> None:
        while self._inside:
            await self._is_empty.wait()


class Host:
    """The state that the coroutines of one `run` share."""

    tasks: TaskGroup

    def __init__(self) -> None:
        self.inbox, self.is_main = Inbox(), is_main_thread()
        self.spare = ThreadPoolExecutor(1)
        self.seconds_lent = 0.0
        self.held = contextlib.ExitStack()
        """What stays open until the run ends."""
        self.is_watched = False
        self.calls, self.exclusive_calls, self.turn = Count(), Count(), asyncio.Lock()


current_host: ContextVar[Host] = ContextVar("host")


def run(main: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    """Run a coroutine function to its end. Ctrl-C cancels it, and is raised once it has cleaned up."""
    host, outcome = Host(), Future[T]()

    async def hosted() -> None:
        current_host.set(host)
        try:
            async with anyio.create_task_group() as host.tasks:
                result = await main(*arguments)
                outcome.set_result(result)
                host.tasks.cancel_scope.cancel()
        except BaseExceptionGroup as errors:
            outcome.set_exception(errors.exceptions[0])
        finally:
            host.inbox.close()

    with host.held, host.spare:
        task = portal("kit").start_task_soon(hosted)
        try:
            host.inbox.serve()
        except BaseException:
            if task.cancel():
                host.inbox.serve()
            raise
    return outcome.result(timeout=0)


async def gather(awaitables: Iterable[Awaitable[T]]) -> list[T]:
    """Await all of these side by side. The first error cancels the rest, and is raised."""
    results: dict[int, T] = {}

    async def keep(position: int, awaitable: Awaitable[T]) -> None:
        results[position] = await awaitable

    try:
        async with anyio.create_task_group() as tasks:
            for position, awaitable in enumerate(awaitables):
                tasks.start_soon(keep, position, awaitable)
        return [results[position] for position in range(len(results))]
    except BaseExceptionGroup as errors:
        first = errors.exceptions[0]
    raise first  # out here, so that it keeps its own context


def spawn(function: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Start a task that ends with the run, and whose error ends the run."""
    current_host.get().tasks.start_soon(function)


async def on_host(work: Callable[[], T]) -> Future[T]:
    """Lend the host to a call, and wait for it."""
    host = current_host.get()

    def timed() -> T:
        started = time.monotonic()
        try:
            return work()
        finally:
            host.seconds_lent += time.monotonic() - started

    return await finished(host.inbox.submit(timed))


async def compute(work: Callable[[], T]) -> T:
    """Do a piece of decoding: on the host, where torch is set up, unless slow rewards are keeping that busy."""
    host = current_host.get()
    if host.seconds_lent < _PATIENCE:
        future = host.inbox.submit(work)
        with anyio.move_on_after(_PATIENCE):
            await finished(future)
        if not future.cancelled():
            return (await finished(future)).result()
        host.seconds_lent = math.inf
    return (await finished(host.spare.submit(work))).result()
