"""One HTTP/1.1 connection of `foreword serve`, as a protocol for uvicorn.

uvicorn's own costs a task and several events a request, more than a short chat does, and has no limit on slow clients.
The parser's callbacks only collect requests; `_advance` then answers them one at a time, in order.
"""

import asyncio
from collections import deque
from collections.abc import Coroutine, Sequence
from functools import lru_cache
from http import HTTPStatus
from time import perf_counter
from typing import Any, ClassVar
from urllib.parse import unquote

import httptools
from uvicorn import Config
from uvicorn.server import ServerState

from foreword.errors import RequestError
from foreword.server.access import is_loopback
from foreword.server.exchange import JSON, Exchange, Header, Response
from foreword.server.service import Service

MAX_HEAD_BYTES = 64 << 10
MIN_BYTES_PER_SECOND = 16 << 10
_FRAMING_BYTES = 1 << 20  # what a body's chunk headers, and the read in which it began, may add to it
_JOINED_BYTES = 16 << 10  # a larger body is not worth copying behind its head
_STATUS_LINES = {status: f"HTTP/1.1 {status} {status.phrase}\r\n".encode() for status in HTTPStatus}


def _lines(headers: Sequence[Header]) -> bytes:
    return b"".join([b"%b: %b\r\n" % header for header in headers])


_JSON_LINES = _lines(JSON)


@lru_cache(maxsize=32)
def _target(url: bytes) -> tuple[str, bytes]:
    parsed = httptools.parse_url(url)
    return unquote(parsed.path or b"/"), parsed.query or b""


class Connection(asyncio.Protocol):
    client_timeout: ClassVar[float] = 30

    def __init__(self, config: Config, server_state: ServerState, **_: Any) -> None:
        self._service: Service = config.loaded_app
        self._server: Any = server_state
        self._idle_seconds = config.timeout_keep_alive
        self._loop = asyncio.get_running_loop()
        self._url: list[bytes] = []
        self._chunks: list[bytes] = []
        self.on_url, self.on_body = self._url.append, self._chunks.append
        self._fields: dict[bytes, bytes] = {}
        self._parser = self._new_parser()
        self._arriving: Exchange | None = None
        """The request whose head is here and whose body is not."""
        self._received = 0
        """The bytes so far of the request that is not whole."""
        self._is_screened = self._is_discarding = False
        self._whole: deque[tuple[Exchange, bytes, bool]] = deque()
        """Each with its body, and whether it has passed `screen`."""
        self._answering: Exchange | None = None
        """Set while a task works on it, or its client has yet to read the answer."""
        self._task: asyncio.Task[None] | None = None
        self._last: Exchange | None = None
        """The request after which the client wants the connection closed."""
        self._is_ending = self._is_paused = self._is_old_client = False
        self._drained: asyncio.Event | None = None
        self._unread = 0
        self._gone = asyncio.Event()
        self._since = perf_counter()
        """When the wait for the client began."""
        self._dated: tuple[object, bytes] = None, b""

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # it is ignored, instead of being an error
        return parser

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._is_on_loopback = is_loopback(transport.get_extra_info("sockname"))
        self._server.connections.add(self)
        self._timer = self._loop.call_later(self.client_timeout / 4, self._check_client)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._timer.cancel()
        self._gone.set()
        if self._arriving and not self._is_discarding:
            self._service.abandon(self._arriving)
        for exchange in (self._arriving, *(waiting for waiting, _, _ in self._whole)):
            if exchange:
                self._service.capacity.release(exchange)
        self._whole.clear()
        self._chunks.clear()
        self._arriving = None
        del self._parser  # it refers back to this, and the collector seldom runs
        self.resume_writing()

    def shutdown(self) -> None:
        """uvicorn calls this on SIGTERM."""
        self._is_ending = True
        if not (self._answering or self._whole or (self._arriving and not self._is_discarding)):
            self._transport.close()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields[name.lower()] = value

    def on_headers_complete(self) -> None:
        parser = self._parser
        path, query = _target(b"".join(self._url))
        self._arriving = Exchange(parser.get_method().decode(), path, query, self._fields, self._is_on_loopback)
        self._fields = {}
        if parser.get_http_version() != "1.1":
            self._is_old_client, self._last = True, self._last or self._arriving
        elif not parser.should_keep_alive():
            self._last = self._last or self._arriving

    def on_message_complete(self) -> None:
        assert self._arriving is not None
        if self._parser.should_upgrade():
            return
        if not self._is_discarding:
            self._whole.append((self._arriving, b"".join(self._chunks), self._is_screened))
        elif self._is_ending or self._arriving is self._last:
            self._transport.close()
        self._url.clear()
        self._chunks.clear()
        self._fields.clear()  # of trailers
        self._arriving, self._received = None, 0
        self._is_screened = self._is_discarding = False

    def data_received(self, data: bytes) -> None:
        was_begun = bool(self._received)
        try:
            self._feed(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self._give_up("The request is not valid HTTP/1.1.", "invalid_request")
        if self._url or not self._whole:
            if not self._received and not self._is_discarding:
                self._since = perf_counter()
            # Of a read that also ended a request, it is not known how much belongs to the next.
            self._received += 1 if self._whole else len(data)
            if was_begun and self._arriving is None and self._received > MAX_HEAD_BYTES:
                return self._give_up(f"The headers are larger than {MAX_HEAD_BYTES:,} bytes.", "head_too_large")
        self._advance()

    def _feed(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # Java's client offers HTTP/2 with each request, and the parser then stops before the body.
            assert self._arriving is not None
            fields = [field for field in self._arriving.headers.items() if field[0] != b"upgrade"]
            head = b"%b %b HTTP/1.1\r\n%b\r\n" % (self._arriving.method.encode(), b"".join(self._url), _lines(fields))
            self._url.clear()
            self._parser, self._last = self._new_parser(), None if self._last is self._arriving else self._last
            self._parser.feed_data(head + data[upgrade.args[0] :])

    def _advance(self) -> None:
        if self._answering is None and self._whole and not self._transport.is_closing():
            exchange, body, is_screened = self._whole.popleft()
            answer = (None if is_screened else self._service.screen(exchange)) or self._service.answer(
                exchange, body, self
            )
            if type(answer) is Response:
                self._write_response(exchange, answer)
                self._finish(exchange)
            else:
                self._start_task(exchange, answer)  # type: ignore[arg-type]
            if self._whole:
                self._loop.call_soon(self._advance)  # other connections have their turn in between
        must_wait = bool(self._whole or (self._answering and self._url))
        if must_wait != self._is_paused and not self._transport.is_closing():
            self._is_paused, self._since = must_wait, perf_counter()
            self._transport.pause_reading() if must_wait else self._transport.resume_reading()
        if self._arriving and not must_wait:
            self._admit(self._arriving)

    def _admit(self, exchange: Exchange) -> None:
        """Decide, as a body arrives, whether to go on taking it."""
        refusal = None
        awaits_leave = not self._is_screened and exchange.headers.get(b"expect", b"").lower() == b"100-continue"
        if not self._is_screened:
            self._is_screened, refusal = True, self._service.screen(exchange)
        if refusal is None and not self._is_discarding:
            try:
                self._service.check_body_size(self._received - _FRAMING_BYTES)
                self._service.capacity.hold(exchange, self._received)
            except RequestError as error:
                refusal = self._service.fail(exchange, error)
        if refusal is not None:
            # Most clients send all before they read, and would see only a reset if the connection closed now.
            self._is_discarding, self._since = True, perf_counter()
            self._is_ending |= awaits_leave
            self._service.capacity.release(exchange)
            self._write_response(exchange, refusal)
        elif awaits_leave:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if self._is_discarding:
            self._chunks.clear()
            self._fields.clear()

    def _start_task(self, exchange: Exchange, work: Coroutine[Any, Any, None]) -> None:
        def end(task: asyncio.Task[None]) -> None:
            self._server.tasks.discard(task)
            self._task = None
            self._is_ending |= task.cancelled() or task.exception() is not None
            self._finish(exchange)
            self._advance()

        self._answering, self._task = exchange, self._loop.create_task(work)
        self._server.tasks.add(self._task)
        self._task.add_done_callback(end)

    def _finish(self, exchange: Exchange) -> None:
        self._since = perf_counter()
        if self._drained is not None:
            self._answering = exchange
            return self._service.capacity.note(exchange, self._transport.get_write_buffer_size())
        self._answering = None
        if exchange.held_bytes is not None:
            self._service.capacity.release(exchange)
        if self._is_ending or exchange is self._last:
            self._transport.close()

    def pause_writing(self) -> None:
        self._drained, self._unread = asyncio.Event(), self._transport.get_write_buffer_size()
        self._since = perf_counter()

    def resume_writing(self) -> None:
        drained, self._drained = self._drained, None
        if drained:
            drained.set()
        if self._answering and not self._task:
            self._finish(self._answering)
            self._loop.call_soon(self._advance)

    def _check_client(self) -> None:
        self._timer = self._loop.call_later(self.client_timeout / 4, self._check_client)
        waited = perf_counter() - self._since
        if self._drained is not None or self._transport.is_closing():
            taken = max(self._unread - self._transport.get_write_buffer_size(), 0)
            if waited > self.client_timeout + taken / MIN_BYTES_PER_SECOND:
                self._transport.abort()
        elif self._answering or self._whole:
            return
        elif self._is_discarding or not self._received:
            if waited > (self.client_timeout if self._is_discarding else self._idle_seconds):
                self._transport.close()
        elif waited > self.client_timeout + self._received / MIN_BYTES_PER_SECOND:
            self._give_up("The request arrived too slowly.", "client_timeout")

    def _give_up(self, reason: str, code: str) -> None:
        """Nothing more can be read from this connection."""
        self._is_ending = True
        self._transport.pause_reading()
        exchange = self._arriving or Exchange("", "", b"", {}, self._is_on_loopback)
        was_answered, self._is_discarding = self._is_discarding, True
        if self._answering or self._whole:
            self._is_paused = bool(self._whole or self._url)  # so that reading does not resume
            return self._advance()
        if not was_answered:
            self._write_response(exchange, self._service.fail(exchange, RequestError(reason, code=code)))
        self._transport.close()

    def _head(self, exchange: Exchange, status: int, headers: Sequence[Header], framing: bytes) -> bytes:
        if self._dated[0] is not self._server.default_headers:
            self._dated = self._server.default_headers, _lines(self._server.default_headers)
        lines = _JSON_LINES if headers is JSON else _lines(headers)
        if exchange.added_headers:
            lines += _lines(exchange.added_headers)
        if self._is_ending or exchange is self._last:
            lines += b"connection: close\r\n"
        status_line, request_id = _STATUS_LINES[status], exchange.id_header()  # type: ignore[index]
        return b"%b%b%b%bx-request-id: %b\r\n\r\n" % (status_line, self._dated[1], lines, framing, request_id)

    def _write_response(self, exchange: Exchange, response: Response) -> None:
        body = response.body
        head = self._head(exchange, response.status, response.headers, b"content-length: %d\r\n" % len(body))
        if self._transport.is_closing():
            return
        if exchange.method == "HEAD":
            self._transport.write(head)
        elif len(body) < _JOINED_BYTES:
            self._transport.write(head + body)
        else:
            self._transport.writelines((head, body))

    async def respond(self, exchange: Exchange, response: Response) -> None:
        self._write_response(exchange, response)

    async def start_stream(self, exchange: Exchange, headers: Sequence[Header]) -> None:
        if not self._transport.is_closing():
            framing = b"" if self._is_old_client else b"transfer-encoding: chunked\r\n"
            self._transport.write(self._head(exchange, 200, headers, framing))

    async def stream(self, data: bytes, *, is_last: bool = False) -> None:
        if self._drained is not None:
            await self._drained.wait()
        if not self._is_old_client:
            data = b"%x\r\n%b\r\n%b" % (len(data), data, b"0\r\n\r\n" if is_last else b"")
        if not self._transport.is_closing():
            self._transport.write(data)

    async def departure(self) -> None:
        await self._gone.wait()
