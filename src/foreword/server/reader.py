"""Collects the requests in a connection's bytes. It does no I/O."""

import re
from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import unquote

import httptools

from foreword.errors import RequestError
from foreword.server.capacity import out_of_memory
from foreword.server.exchange import Exchange, Header

MAX_HEAD_BYTES = 64 << 10
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


def header_lines(headers: Sequence[Header]) -> bytes:
    return b"".join([b"%b: %b\r\n" % header for header in headers])


@lru_cache(maxsize=32)
def _target(url: bytes) -> tuple[str, bytes]:
    parsed = httptools.parse_url(url)
    return unquote(parsed.path or b"/"), parsed.query or b""


class Reader:
    def __init__(self, is_on_loopback: bool) -> None:
        self._is_on_loopback = is_on_loopback
        self._url: list[bytes] = []
        self._chunks: list[bytes] = []
        self._fields: dict[bytes, bytes] = {}
        self.on_url, self.on_body = self._url.append, self._chunks.append
        self._parser = self._new_parser()
        self.whole: deque[tuple[Exchange, bytes]] = deque()
        self.arriving: Exchange | None = None
        """The request whose head is here and whose body is not."""
        self.received = 0
        """About how many bytes have come of a request that is not whole. Zero between requests."""

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # it is ignored, instead of being an error
        return parser

    def feed(self, data: bytes) -> None:
        count = len(self.whole)
        try:
            self._parse(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            if isinstance(error.__context__, MemoryError):
                raise out_of_memory() from None
            raise RequestError("The request is not valid HTTP/1.1.") from None
        if len(self.whole) == count:
            if self._url or not data.isspace():  # some clients end a body with a blank line
                self.received += len(data)
            if self.arriving is None and self.received > MAX_HEAD_BYTES:
                raise RequestError(f"The headers are larger than {MAX_HEAD_BYTES:,} bytes.", code="head_too_large")
        else:
            self.received = int(bool(self._url))  # how much of this read belongs to the next request is not known
        if self.arriving and self.arriving.is_answered:
            self.discard()

    def _parse(self, data: bytes | memoryview) -> None:
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = memoryview(data)[upgrade.args[0] :]
            # Java's client offers HTTP/2 with each request, and the parser then stops before the body.
            assert self.arriving is not None
            fields = header_lines([field for field in self.arriving.headers.items() if field[0] != b"upgrade"])
            method, version = self.arriving.method.encode(), self._parser.get_http_version().encode()
            head = b"%b %b HTTP/%b\r\n%b\r\n" % (method, b"".join(self._url), version, fields)
            self._url.clear()
            self._parser = self._new_parser()
            self._parser.feed_data(head)

    def discard(self) -> None:
        self._chunks.clear()
        self._fields.clear()  # of trailers

    def close(self) -> None:
        self.discard()
        self.whole.clear()
        self.arriving = None
        del self._parser  # it refers back to this, and the collector seldom runs

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields[name.lower()] = value

    def on_headers_complete(self) -> None:
        parser = self._parser
        path, query = _target(b"".join(self._url))
        exchange = Exchange(parser.get_method().decode(), path, query, self._fields, self._is_on_loopback)
        exchange.takes_chunks = parser.get_http_version() == "1.1"
        exchange.is_last = not (exchange.takes_chunks and parser.should_keep_alive())
        self.arriving, self._fields = exchange, {}

    def on_message_complete(self) -> None:
        assert self.arriving is not None
        if not self._parser.should_upgrade():
            self.whole.append((self.arriving, b"".join(self._chunks)))
            self.arriving = None
            self._url.clear()
            self.discard()


class RepeatedHead:
    """A client sends the same head each time but for its length. That needs no parsing, and no second screening."""

    __slots__ = ("_after", "_before", "_first")

    def __init__(self, before: bytes, after: bytes, first: Exchange) -> None:
        self._before, self._after, self._first = before, after, first

    @classmethod
    def of(cls, data: bytes, exchange: Exchange, body: bytes) -> "RepeatedHead | None":
        """`data` is the whole of a request that has passed screening."""
        end = len(data) - len(body)
        is_plain = not (exchange.is_last or exchange.added_headers or b"x-request-id" in exchange.headers)
        if is_plain and data.find(b"\r\n\r\n") + 4 == end and (length := _LENGTH.search(data, 0, end)):
            before = data[: length.start(1)]
            if before[:5] == b"POST ":  # or else its first letters came with the request before it
                return cls(before, data[length.end(1) : end], exchange)
        return None

    def read(self, data: bytes) -> tuple[Exchange, bytes] | None:
        """The request, if `data` is exactly one with this head."""
        end = data.find(b"\r\n\r\n") + 4
        if data[:end] != b"%b%d%b" % (self._before, len(data) - end, self._after):
            return None
        first = self._first
        return Exchange(first.method, first.path, first.query, first.headers, first.is_on_loopback, True), data[end:]
