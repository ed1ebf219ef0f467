"""One request's state, and the ways to answer it."""

from collections.abc import Awaitable, Callable, MutableMapping
from time import perf_counter
from typing import Any
from urllib.parse import quote

from foreword.inputs.generate import new_request_id
from foreword.telemetry import Scope

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Header = tuple[bytes, bytes]

JSON = (b"content-type", b"application/json")
_EVENTS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_MAX_ID_BYTES = 1024
_HEADER_SAFE = "".join(map(chr, range(0x21, 0x7F)))


class Exchange:
    __slots__ = ("arrived", "headers", "id", "is_streaming", "model", "send", "tokens")

    def __init__(self, headers: dict[bytes, bytes], send: Send) -> None:
        self.arrived = perf_counter()
        self.headers = headers
        self.send = send
        self.id = self._header(b"x-request-id")
        """From the header, else from the body, else new."""
        self.model: str | None = None
        """Set only to a name that we serve, so it is safe as a label."""
        self.tokens = 0
        self.is_streaming = False

    def _header(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        return value[:_MAX_ID_BYTES].decode(errors="replace") if value else None

    def scope(self, operation: str | None = None) -> Scope:
        self.id = self.id or new_request_id()
        session, parent, state = map(self._header, (b"x-session-id", b"traceparent", b"tracestate"))
        return Scope(self.id, session, self.model, None, operation, parent, state)

    def head(self, status: int, fields: list[Header]) -> Message:
        request_id = self.id or new_request_id()
        if not (request_id.isascii() and request_id.isprintable()):
            request_id = quote(request_id, _HEADER_SAFE)
        fields.append((b"x-request-id", request_id.strip().encode()))
        return {"type": "http.response.start", "status": status, "headers": fields}

    async def respond(self, status: int, body: bytes, *fields: Header) -> None:
        await self.send(self.head(status, [*fields, (b"content-length", b"%d" % len(body))]))
        await self.send({"type": "http.response.body", "body": body})

    async def start_stream(self) -> None:
        self.is_streaming = True
        await self.send(self.head(200, [*_EVENTS]))

    async def end_stream(self, error: bytes | None = None) -> None:
        last = b"data: %b\n\n" % error if error else b""
        await self.send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})
