"""Bounds the requests that a worker has in flight, and their bytes."""

from foreword.errors import RequestError
from foreword.server.exchange import Exchange

MAX_REQUESTS = 4096
LARGEST_BODIES = 8


def out_of_memory() -> RequestError:
    return RequestError("The server is short of memory. Try again shortly, or send less.", code="overloaded")


class Capacity:
    """A request that arrives in one piece and is answered at once is never in flight."""

    def __init__(self, max_requests: int, max_body_bytes: int) -> None:
        self._free_requests = max_requests
        self._free_bytes = LARGEST_BODIES * max(max_body_bytes, 16 << 20)

    def hold(self, exchange: Exchange, size: int) -> None:
        """Let the request take `size` bytes in all, or raise."""
        if size - (exchange.held_bytes or 0) > self._free_bytes or (
            exchange.held_bytes is None and self._free_requests <= 0
        ):
            raise RequestError("The server has too many requests in flight. Try again shortly.", code="overloaded")
        self.note(exchange, size)

    def note(self, exchange: Exchange, size: int) -> None:
        """The same for bytes that are already there, such as an answer that its client has yet to read."""
        self.release(exchange)
        exchange.held_bytes = size
        self._free_requests -= 1
        self._free_bytes -= size

    def release(self, exchange: Exchange) -> None:
        if exchange.held_bytes is not None:
            self._free_requests += 1
            self._free_bytes += exchange.held_bytes
            exchange.held_bytes = None
