"""One HTTP/1.1 connection of `foreword serve`, as a protocol for uvicorn. It answers one request at a time, in order.

uvicorn's own costs a task and several events a request, more than a short chat does, and has no limit on slow clients.
"""

import asyncio
from collections.abc import Coroutine, Sequence
from http import HTTPStatus
from time import perf_counter
from typing import Any, ClassVar

from uvicorn import Config
from uvicorn.server import ServerState

from foreword.errors import RequestError
from foreword.server.access import is_loopback
from foreword.server.exchange import JSON, Exchange, Header, Response
from foreword.server.reader import Reader, RepeatedHead, header_lines
from foreword.server.service import Service

MIN_BYTES_PER_SECOND = 16 << 10
_FRAMING_BYTES = 1 << 20  # what a body's chunk headers, and the read in which it began, may add to it
_JOINED_BYTES = 16 << 10  # a larger body is not worth copying behind its head
_STATUS_LINES = {int(status): f"HTTP/1.1 {status} {status.phrase}\r\n".encode() for status in HTTPStatus}


class Connection(asyncio.Protocol):
    client_timeout: ClassVar[float] = 30

    def __init__(self, config: Config, server_state: ServerState, **_: Any) -> None:
        self._service: Service = config.loaded_app
        self._server: Any = server_state
        self._idle_seconds = config.timeout_keep_alive
        self._loop = asyncio.get_running_loop()
        self._repeated: RepeatedHead | None = None
        self._answering: Exchange | None = None
        """Set while a task works on it, or its client has yet to read the answer."""
        self._task: asyncio.Task[None] | None = None
        self._is_ending = self._is_broken = self._is_paused = False
        self._drained: asyncio.Event | None = None
        self._unread = self._received = 0
        """As last seen, of the answer's bytes and of the request's."""
        self._gone = asyncio.Event()
        self._since = perf_counter()
        """When the wait for the client began. The bytes that it moves bring this forward."""
        self._dated: object = None
        self._usual_head = b""

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._reader = Reader(is_loopback(transport.get_extra_info("sockname")))
        self._server.connections.add(self)
        self._timer = self._loop.call_later(self.client_timeout / 4, self._check_client)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._timer.cancel()
        self._gone.set()
        for exchange in (self._reader.arriving, *(waiting for waiting, _ in self._reader.whole)):
            if exchange and not exchange.is_answered:
                self._service.capacity.release(exchange)
                self._service.abandon(exchange)
        self._reader.close()
        self.resume_writing()

    def shutdown(self) -> None:
        """uvicorn calls this on SIGTERM."""
        self._is_ending = True
        arriving = self._reader.arriving
        if not (self._answering or self._reader.whole or (arriving and not arriving.is_answered)):
            self._transport.close()

    def data_received(self, data: bytes) -> None:
        reader = self._reader
        was_idle = not (reader.received or reader.whole or self._answering)
        if was_idle and self._repeated and (request := self._repeated.read(data)):
            return self._answer(*request)
        if not reader.received and self._drained is None:
            self._since = perf_counter()
        try:
            reader.feed(data)
        except RequestError as error:
            return self._give_up(error)
        only = reader.whole[0] if was_idle and len(reader.whole) == 1 and not reader.received else None
        self._advance()
        if only and only[0].is_admitted:
            self._repeated = RepeatedHead.of(data, *only)

    def _advance(self) -> None:
        reader = self._reader
        if self._answering is None and reader.whole and not self._transport.is_closing():
            self._answer(*reader.whole.popleft())
            if reader.whole:
                self._loop.call_soon(self._advance)  # other connections have their turn in between
        if self._transport.is_closing() or self._is_broken:
            return
        must_wait = bool(reader.whole or (self._answering and reader.received))
        if must_wait != self._is_paused:
            self._is_paused, self._since = must_wait, perf_counter()
            self._transport.pause_reading() if must_wait else self._transport.resume_reading()
        if reader.arriving and not reader.arriving.is_answered and not must_wait:
            self._admit(reader.arriving)

    def _admit(self, exchange: Exchange) -> None:
        """Decide, as a body arrives, whether to go on taking it."""
        is_new = not exchange.is_admitted
        awaits_leave = is_new and exchange.headers.get(b"expect", b"").lower() == b"100-continue"
        early = self._service.screen(exchange) if is_new else None
        if early is None:
            try:
                self._service.check_body_size(self._reader.received - _FRAMING_BYTES)
                self._service.capacity.hold(exchange, self._reader.received)
            except RequestError as error:
                early = self._service.fail(exchange, error)
        if early is not None:
            # Most clients send all before they read, and would see only a reset if the connection closed now.
            exchange.is_answered, self._since = True, perf_counter()
            exchange.is_last |= awaits_leave
            self._service.capacity.release(exchange)
            self._reader.discard()
            self._write(exchange, early)
        elif awaits_leave:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _answer(self, exchange: Exchange, body: bytes) -> None:
        if not exchange.is_answered:
            service = self._service
            try:
                early = None if exchange.is_admitted else service.screen(exchange)
                answer = service.answer(exchange, body, self) if early is None else early
            except BaseException as error:  # a panic in a Rust library is no Exception
                answer = service.fail(exchange, error)  # type: ignore[arg-type]
            if type(answer) is not Response:
                return self._start_task(exchange, answer)  # type: ignore[arg-type]
            self._write(exchange, answer)
        self._finish(exchange)

    def _start_task(self, exchange: Exchange, work: Coroutine[Any, Any, None]) -> None:
        def end(task: asyncio.Task[None]) -> None:
            self._server.tasks.discard(task)
            self._task = None
            if task.cancelled():
                exchange.is_last = True
            elif error := task.exception():
                exchange.is_last = True
                response = self._service.fail(exchange, error)  # type: ignore[arg-type]
                if not (exchange.is_streaming or self._transport.is_closing()):
                    self._write(exchange, response)
            self._go_on()

        self._answering, self._task = exchange, self._loop.create_task(work)
        self._server.tasks.add(self._task)
        self._task.add_done_callback(end)

    def _go_on(self) -> None:
        if self._answering and not self._task:
            self._finish(self._answering)
        self._advance()

    def _finish(self, exchange: Exchange) -> None:
        self._since = perf_counter()
        if self._drained is not None:
            self._answering = exchange
            return self._service.capacity.note(exchange, self._transport.get_write_buffer_size())
        self._answering = None
        if exchange.held_bytes is not None:
            self._service.capacity.release(exchange)
        if self._is_ending or exchange.is_last:
            self._transport.close()

    def pause_writing(self) -> None:
        self._drained, self._unread = asyncio.Event(), self._transport.get_write_buffer_size()
        self._since = perf_counter()

    def resume_writing(self) -> None:
        drained, self._drained = self._drained, None
        if drained:
            drained.set()
        if self._answering and not self._task:
            self._loop.call_soon(self._go_on)  # asyncio's transport would end twice if it were closed from here

    def _check_client(self) -> None:
        self._timer = self._loop.call_later(self.client_timeout / 4, self._check_client)
        reader = self._reader
        if self._drained is not None or self._transport.is_closing():
            before, self._unread = self._unread, self._transport.get_write_buffer_size()
            if self._is_late(before - self._unread):
                self._transport.abort()
        elif self._answering or reader.whole:
            return
        elif not reader.received or (reader.arriving and reader.arriving.is_answered):
            if perf_counter() - self._since > (self.client_timeout if reader.received else self._idle_seconds):
                self._transport.close()
        else:
            before, self._received = self._received, reader.received
            if self._is_late(reader.received - before):
                self._give_up(RequestError("The request arrived too slowly.", code="client_timeout"))

    def _is_late(self, moved_bytes: int) -> bool:
        """Time cannot be saved up, or a client that stalled late in a large body would hold its bytes for an hour."""
        now = perf_counter()
        self._since = min(self._since + max(moved_bytes, 0) / MIN_BYTES_PER_SECOND, now)
        return now - self._since > self.client_timeout

    def _give_up(self, error: RequestError) -> None:
        """Nothing more can be read from this connection. The requests before the fault are still answered."""
        self._is_broken = True
        self._transport.pause_reading()
        reader = self._reader
        if last := reader.whole[-1][0] if reader.whole else self._answering:
            last.is_last = True
            return self._advance()
        exchange = reader.arriving or Exchange("", "", b"", {}, False)
        if not exchange.is_answered:
            exchange.is_answered = exchange.is_last = True
            self._service.capacity.release(exchange)
            self._write(exchange, self._service.fail(exchange, error))
        self._transport.close()

    def _head(self, exchange: Exchange, status: int, headers: Sequence[Header]) -> bytes:
        """All but the framing and the request's id."""
        dated, closes = self._server.default_headers, self._is_ending or exchange.is_last
        is_usual = status == 200 and headers is JSON and not (closes or exchange.added_headers)
        if is_usual and dated is self._dated:
            return self._usual_head
        closing = [(b"connection", b"close")] if closes else []
        head = _STATUS_LINES[status] + header_lines([*dated, *headers, *exchange.added_headers, *closing])
        if is_usual:
            self._dated, self._usual_head = dated, head
        return head

    def _write(self, exchange: Exchange, response: Response) -> None:
        body, more = response.body, response.more
        size = len(body) + sum(map(len, more)) if more else len(body)
        head = self._head(exchange, response.status, response.headers)
        head = b"%bcontent-length: %d\r\nx-request-id: %b\r\n\r\n" % (head, size, exchange.id_header())
        if exchange.method == "HEAD":
            self._transport.write(head)
        elif size < _JOINED_BYTES:
            self._transport.write(b"".join((head, body, *more)))
        else:
            self._transport.writelines((head, body, *more))

    async def respond(self, exchange: Exchange, response: Response) -> None:
        if not self._transport.is_closing():
            self._write(exchange, response)

    async def start_stream(self, exchange: Exchange, headers: Sequence[Header]) -> None:
        framing = b"transfer-encoding: chunked\r\n" if exchange.takes_chunks else b""
        head = b"%b%bx-request-id: %b\r\n\r\n" % (self._head(exchange, 200, headers), framing, exchange.id_header())
        if not self._transport.is_closing():
            self._transport.write(head)

    async def stream(self, data: bytes, *, is_last: bool = False) -> None:
        if self._drained is not None:
            await self._drained.wait()
        if self._answering and self._answering.takes_chunks:
            data = b"%x\r\n%b\r\n%b" % (len(data), data, b"0\r\n\r\n" if is_last else b"")
        if not self._transport.is_closing():
            self._transport.write(data)

    def has_left(self) -> bool:
        return self._gone.is_set()

    async def departure(self) -> None:
        await self._gone.wait()
