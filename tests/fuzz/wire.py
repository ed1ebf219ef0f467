"""The readers of a connection's bytes and of a conversation's bodies."""

import json

from foreword import RequestError
from foreword.protocol.histories import Histories, Shared
from foreword.protocol.parsing import parse_request
from foreword.protocol.requests import ChatRequest, TokenizeRequest
from foreword.protocol.responses import to_json
from foreword.server.reader import Reader
from tests.fuzz.drawing import cut, edited, junk
from tests.models import WEATHER, assistant, system, user

_JSON = [*(bytes([it]) for it in b'{}[],:" \n\\\f\xff'), b"{},", b",{}", b"null", b"1e999", b"\\ud800", b'"tools":7,', b'],"messages":[', b'],"x":[']  # fmt: skip
_FIELDS = ["model", "cache_salt", "tools", "max_tokens", "stop", "documents", "prompt", "other"]
_STYLES = [{}, {"separators": (",", ":")}, {"indent": 1}, {"ensure_ascii": False}]


def _outcome(parse, *arguments):
    try:
        return parse(*arguments)
    except RequestError as error:
        return error.message


def check_histories(rng):
    """Whatever came before it, a body is read as if it were the first."""
    histories, style, has_shared = Histories(), rng.choice(_STYLES), False
    messages, before, after = [system("é" * 4096), user("q")], {}, rng.choice([{}, {"tools": [WEATHER]}])
    for _ in range(7):
        messages += [assistant(junk(rng)), user("q")] * rng.choice([1, 1, 1, 0, 2])
        if rng.random() < 0.2:
            rng.choice([before, after])[rng.choice(_FIELDS)] = junk(rng, ["messages", "role", "assistant"])
        body = json.dumps({**before, "messages": messages, **after}, **style).encode()
        while rng.random() < 0.25:
            body = edited(rng, body, _JSON)
        kind = TokenizeRequest if rng.random() < 0.1 else ChatRequest
        request = _outcome(histories.parse, body, kind, histories.find(body))
        assert to_json(request) == to_json(_outcome(parse_request, body, kind)), body.replace("é".encode(), b"")[-400:]
        has_shared |= type(getattr(request, "messages", None)) is Shared
    return "shared" if has_shared else "parsed"


_STARTS = [b"POST /a?b=c HTTP/1.1", b"GET /%41 HTTP/1.0", b"GET http://h:1/a HTTP/1.1", b"OPTIONS * HTTP/1.1", b"CONNECT h:1 HTTP/1.1"]  # fmt: skip
_HEADERS = [b"Host: h", b"X:", b"X: a b ", b"Connection: close", b"Connection: keep-alive", b"Expect: 100-continue", b"Upgrade: h2c", b"Connection: Upgrade\r\nUpgrade: h2c"]  # fmt: skip
_BODIES = [
    b"\r\n",
    b"Content-Length: 0\r\n\r\n",
    b"Content-Length: 4\r\n\r\n\r\n\r\n",
    b"Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n1;x=y\r\nc\r\n0\r\n\r\n",
    b"Transfer-Encoding: chunked\r\n\r\n0\r\nTrailer: t\r\n\r\n",
]


def _requests(pieces):
    """Up to the one after which a connection reads no more."""
    reader, is_broken = Reader(True), False
    try:
        for piece in pieces:
            reader.feed(piece)
    except RequestError:
        is_broken = True
    requests = []
    for exchange, body in reader.whole:
        requests.append((exchange.method, exchange.path, exchange.query, exchange.headers, exchange.is_last, body))
        if exchange.is_last:
            return requests, False
    return requests, is_broken


def check_reader(rng):
    """The same requests, however the bytes are cut."""
    data = b""
    for _ in range(1 + rng.randrange(3)):
        lines = [rng.choice([_STARTS[0], *_STARTS]), *(rng.choice(_HEADERS) for _ in range(rng.randrange(3)))]
        data += b"\r\n".join([*lines, rng.choice(_BODIES)])
    while rng.random() < 0.4:
        data = edited(rng, data, [b"\r\n", b"\n", b" ", b":", b"%", b"\0", b"\xff", b"9" * 20])
    requests, is_broken = _requests([data])
    assert _requests(cut(rng, data)) == (requests, is_broken), data
    return "broken" if is_broken else "read"
