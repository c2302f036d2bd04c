"""Coroutines for blocking callers. They run on a thread of their own, since the caller's may have an event loop."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def run(work: Awaitable[T]) -> T:
    with _event_loop() as wait:
        result: T = wait(work)
        return result


def iterate(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """The items, none of which is None."""
    with _event_loop() as wait:
        while (item := wait(anext(items, None))) is not None:
            yield item


@contextlib.contextmanager
def _event_loop() -> Iterator[Callable[[Awaitable[Any]], Any]]:
    """A function that waits for an awaitable. Leaving, as by Ctrl-C, cancels the tasks and closes the generators."""
    started: Future[asyncio.AbstractEventLoop] = Future()
    left: Future[None] = Future()

    async def stay() -> None:
        started.set_result(asyncio.get_running_loop())
        await asyncio.wrap_future(left)

    async def result_of(work: Awaitable[T]) -> T:
        return await work

    thread = threading.Thread(target=asyncio.run, args=(stay(),), name="tprank-transcribe", daemon=True)
    thread.start()
    try:
        yield lambda work: asyncio.run_coroutine_threadsafe(result_of(work), started.result()).result()
    finally:
        left.set_result(None)
