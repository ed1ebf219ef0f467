"""A keep-alive HTTP/1.1 client for event streams, on httptools.

A token costs one callback and one wake-up here, which general clients multiply. When nobody takes the events, the
socket is not read, so a slow reader holds up the engine's writes and not our memory.
"""

import asyncio
import ssl
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote, urlsplit

import httptools

from foreword.engines.engine import EngineError
from foreword.errors import LoadError

_CONNECT_SECONDS = 10.0
_IDLE_SECONDS = 4.0  # the engines close an idle connection after five
_MAX_IDLE = 256
_PAUSE_BYTES = 32 << 10
_MAX_EVENT_BYTES = 128 << 20
_HEADER_SAFE = "".join(map(chr, range(0x20, 0x7F)))


class Connection(asyncio.Protocol):
    """Carries one exchange at a time."""

    def __init__(self, timeout: float) -> None:
        self.loop = asyncio.get_running_loop()
        self._timeout = timeout
        self._parser: Any = httptools.HttpResponseParser(self)
        self._transport: Any = None
        self._timer: asyncio.TimerHandle | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._parts: list[bytes] = []
        self._size = 0
        self._has_line = self._is_paused = self._is_reusable = self._is_framed = self._is_stream = False
        self._is_complete = True
        self._error: EngineError | None = None
        self.last_active = self.loop.time()
        self.status = 0

    @property
    def is_reusable(self) -> bool:
        return self._is_complete and self._is_reusable and not self._transport.is_closing()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._watch()

    def connection_lost(self, error: Exception | None) -> None:
        if self.status and not self._is_framed and error is None:
            self._is_complete = True  # a body without a length ends with its connection
        self._fail(EngineError("The engine closed the connection before it had answered. Try again."))
        self._parser = None

    def data_received(self, data: bytes) -> None:
        if self._is_complete:
            return self.close()  # nothing was asked
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self._fail(EngineError("The engine did not answer in HTTP. Check the URL of --engine."))
        if self._size > _MAX_EVENT_BYTES:
            self._fail(EngineError("The engine's answer is too large."))
        elif self._is_complete:
            self._wake()
        elif self._has_line:
            if self._size > _PAUSE_BYTES and not self._is_paused:
                self._is_paused = True
                self._transport.pause_reading()
            self._wake()

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-type":
            self._is_stream = value.startswith(b"text/event-stream")
        elif name in (b"content-length", b"transfer-encoding"):
            self._is_framed = True

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()
        self._is_stream &= self.status == 200
        self._is_reusable = self._parser.should_keep_alive()
        self._wake()

    def on_body(self, data: bytes) -> None:
        self._parts.append(data)
        self._size += len(data)
        if self._is_stream and b"\n" in data:
            self._has_line = True

    def on_message_complete(self) -> None:
        self._is_complete = True

    async def send(self, parts: Sequence[bytes]) -> None:
        """Returns when the response's head has come."""
        self.status, self._is_complete, self._is_framed, self._is_stream = 0, False, False, False
        self._parts, self._size, self._has_line = [], 0, False
        if not self._error:
            self._transport.writelines(parts)
        while not self.status:
            await self._wait()

    async def events(self) -> list[bytes]:
        """The data of the events that have come, at least one, or none at the end. A plain body is one event."""
        while True:
            if self._has_line or (self._is_complete and self._parts):
                data, self._parts, self._size, self._has_line = b"".join(self._parts), [], 0, False
                if self._is_paused and not self._error:
                    self._is_paused = False
                    self._transport.resume_reading()
                if not self._is_stream:
                    return [data]
                lines = data.split(b"\n")
                if not self._is_complete and (rest := lines.pop()):
                    self._parts, self._size = [rest], len(rest)
                if events := [line[5:] for line in lines if line[:5] == b"data:" and line[5:12].strip() != b"[DONE]"]:
                    return events
            if self._is_complete:
                return []
            await self._wait()

    def _wait(self) -> asyncio.Future[None]:
        if self._error:
            raise EngineError(self._error.message, self._error.code)  # a new one, whose traceback we do not keep
        self.last_active = self.loop.time()
        self._waiter = self.loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def _watch(self) -> None:
        """One timer for the connection's life, since one for each token would cost more than the token."""
        left = self._timeout - (self.loop.time() - self.last_active if self._waiter else 0)
        if left > 0:
            self._timer = self.loop.call_later(max(left, 0.01), self._watch)
        else:
            self._fail(EngineError(f"The engine sent nothing for {self._timeout:g} seconds.", "engine_timeout"))

    def _fail(self, error: EngineError) -> None:
        self._error = self._error or error
        self.close()
        self._wake()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if not self.loop.is_closed():
            self._transport.abort()


class Client:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        try:
            parts = urlsplit(url)
            port = parts.port or (443 if parts.scheme == "https" else 80)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or "@" in parts.netloc:
                raise ValueError
            parts.hostname.encode("idna")
        except ValueError:
            raise LoadError(
                "An engine's URL must look like http://127.0.0.1:8080. Give a key with --engine-api-key."
            ) from None
        self._address = parts.hostname, port
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._prefix = quote(parts.path.rstrip("/").removesuffix("/v1"), "/%")
        self._fields = _fields({"Host": parts.netloc, "Content-Type": "application/json"})
        self._fields += _fields({"Authorization": f"Bearer {api_key}"}) if api_key else ""
        self._timeout = timeout
        self._idle: list[Connection] = []

    async def request(self, method: str, path: str, body: Sequence[bytes], headers: Mapping[str, str]) -> Connection:
        """The caller reads the connection's events, and then must `release` it."""
        length = f"Content-Length: {sum(map(len, body))}\r\n"
        head = f"{method} {self._prefix}{path} HTTP/1.1\r\n{self._fields}{_fields(headers)}{length}\r\n".encode()
        reused = self._take_idle()
        while True:
            connection = reused or await self._connect()
            try:
                await connection.send([head, *body])
                return connection
            except BaseException as error:
                connection.close()
                # The engine may have closed a kept connection just as we wrote to it.
                if not (reused and isinstance(error, EngineError) and error.code == "engine_failed"):
                    raise
                reused = None

    def _take_idle(self) -> Connection | None:
        loop = asyncio.get_running_loop()
        while self._idle:
            connection = self._idle.pop()
            is_recent = connection.loop is loop and loop.time() - connection.last_active < _IDLE_SECONDS
            if is_recent and connection.is_reusable:
                return connection
            connection.close()
        return None

    async def _connect(self) -> Connection:
        try:
            async with asyncio.timeout(min(_CONNECT_SECONDS, self._timeout)):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: Connection(self._timeout), *self._address, ssl=self._tls
                )
        except ssl.SSLCertVerificationError:
            reason = "The engine's certificate is not trusted for its host. Name its authority's file in SSL_CERT_FILE."
            raise EngineError(reason) from None
        except OSError as error:
            reason = f"The engine cannot be reached ({type(error).__name__}). Check that it is running."
            raise EngineError(reason, "engine_unavailable") from None
        return connection

    def release(self, connection: Connection) -> None:
        """Closing an unfinished exchange is what tells every engine to abort."""
        if connection.is_reusable and len(self._idle) < _MAX_IDLE:
            self._idle.append(connection)
        else:
            connection.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


def _fields(headers: Mapping[str, str]) -> str:
    return "".join(f"{name}: {quote(value, _HEADER_SAFE, errors='replace')}\r\n" for name, value in headers.items())
