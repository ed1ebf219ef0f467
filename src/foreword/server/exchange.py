"""One request's state, and what the app needs of whichever server carries it."""

from collections.abc import Sequence
from time import perf_counter
from typing import Protocol
from urllib.parse import quote

import msgspec

from foreword.inputs.generate import new_request_id
from foreword.telemetry import Scope

Header = tuple[bytes, bytes]

JSON = ((b"content-type", b"application/json"),)
_MAX_ID_BYTES = 1024
_HEADER_SAFE = "".join(map(chr, range(0x21, 0x7F)))


class Response(msgspec.Struct, gc=False):
    status: int
    body: bytes
    headers: Sequence[Header] = JSON
    more: Sequence[bytes | memoryview] = ()
    """The rest of the body, in parts too large to be worth joining."""


class Exchange(msgspec.Struct, gc=False):
    method: str
    path: str
    query: bytes
    headers: dict[bytes, bytes]
    is_on_loopback: bool
    is_admitted: bool = False
    """Whether it has passed `Service.screen`, and its body is wanted."""
    is_answered: bool = False
    """Whether it was answered before its body had come."""
    is_last: bool = False
    """Whether the connection closes after it."""
    takes_chunks: bool = True
    arrived: float = msgspec.field(default_factory=perf_counter)
    id: str | None = None
    """From the header, else from the body, else new."""
    model: str | None = None
    """Set only to a name that we serve, so it is safe as a label."""
    tokens: int = 0
    is_streaming: bool = False
    held_bytes: int | None = None
    """What it takes of the server's `Capacity`. None unless it is in flight."""
    added_headers: Sequence[Header] = ()

    def header(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        return value[:_MAX_ID_BYTES].decode(errors="replace").strip() if value else None

    def scope(self, operation: str | None = None) -> Scope:
        self.id = self.id or new_request_id()
        session, parent, state = map(self.header, (b"x-session-id", b"traceparent", b"tracestate"))
        return Scope(self.id, session, self.model, None, operation, parent, state)

    def id_header(self) -> bytes:
        request_id = self.id or new_request_id()
        if not (request_id.isascii() and request_id.isprintable()):
            request_id = quote(request_id, _HEADER_SAFE)
        return request_id.strip().encode()


class Channel(Protocol):
    """The way back to the client, for an answer that takes time."""

    async def respond(self, exchange: Exchange, response: Response) -> None: ...

    async def start_stream(self, exchange: Exchange, headers: Sequence[Header]) -> None: ...

    async def stream(self, data: bytes, *, is_last: bool = False) -> None:
        """May raise OSError if the client has left."""

    def has_left(self) -> bool:
        """Whether the client is known to have left. Any thread may ask."""

    async def departure(self) -> None:
        """Returns when the client leaves."""
