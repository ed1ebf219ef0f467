"""The threads for requests that would hold up the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from math import inf
from typing import TypeVar

from foreword.server.completions import send_farewell
from foreword.server.exchange import Channel, Exchange

T = TypeVar("T")

# A request may take a hundred times its bytes while it is worked on, so the larger have fewer threads. They then
# cannot keep the smaller waiting either. Some of the first eight may be waiting for a URL.
_THREADS_BY_BYTES = {1 << 20: 8, 4 << 20: 2, inf: 1}


class Threads:
    def __init__(self) -> None:
        self._pools = [(most, ThreadPoolExecutor(count, "foreword")) for most, count in _THREADS_BY_BYTES.items()]

    async def run(self, work: Callable[[], T], exchange: Exchange, channel: Channel) -> T:
        """Raises ConnectionAbortedError if the client has left. Work that has begun holds its capacity to its end."""

        def unless_left() -> T:
            if channel.has_left():  # or the retries of impatient clients would keep the queue full
                raise ConnectionAbortedError
            return work()

        pool = next(pool for most, pool in self._pools if (exchange.held_bytes or 0) <= most)
        try:
            result = await asyncio.get_running_loop().run_in_executor(pool, unless_left)
        except asyncio.CancelledError:
            await send_farewell(exchange, channel)
            raise
        if channel.has_left():
            raise ConnectionAbortedError
        return result
