"""Event loops on other threads, for work that would hold up the one which serves every connection."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_INLINE_BYTES = 2**15
_HUGE_BYTES = 2**20


def lane_for(body_bytes: int) -> str | None:
    return None if body_bytes <= _INLINE_BYTES else "large" if body_bytes <= _HUGE_BYTES else "huge"


class Lanes:
    """A thread for each kind of slow request, so that those hold up only their like."""

    def __init__(self) -> None:
        self._loops: dict[str, asyncio.AbstractEventLoop] = {}

    async def run(self, lane: str | None, work: Coroutine[Any, Any, T]) -> T:
        """Await `work` on a lane's loop, or without a lane on this one. Cancelling the caller cancels it."""
        if lane is None:
            return await work
        if lane not in self._loops:
            self._loops[lane] = asyncio.new_event_loop()
            threading.Thread(target=self._loops[lane].run_forever, name=f"tprank-{lane}", daemon=True).start()
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loops[lane]))
