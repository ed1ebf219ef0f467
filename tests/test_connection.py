"""HTTP as clients really speak it, slow ones too, and who is let in."""

import asyncio
import http.client
import json
import socket
import time
from contextlib import ExitStack

import httpx
import psutil
import pytest

from foreword.server import App
from tests.models import oracle
from tests.scripted import wait_until
from tests.serving import serving

TIMEOUT = 1


@pytest.fixture(scope="module")
def client(folder):
    limits = ["--client-timeout", TIMEOUT, "--max-requests", 3, "--max-body-bytes", 20_000_000]
    with serving(folder, *limits) as client:
        yield client


class Line:
    """One connection, written to as bytes and read with the standard library's parser."""

    def __init__(self, client):
        self.socket = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=20)
        self.file = self.socket.makefile("rb")
        self.send = self.socket.sendall

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close(), self.socket.close()

    def read(self, has_body=True):
        status = int(self.file.readline().split()[1])
        self.headers = http.client.parse_headers(self.file)
        body = self.file.read(int(self.headers.get("content-length", 0))) if has_body else b""
        return status, json.loads(body) if body else None

    def is_closed(self):
        try:
            return self.file.read(1) == b""
        except ConnectionResetError:
            return True


def request(text, *headers, version="1.1", path="/tokenize"):
    body = json.dumps({"prompt": text}).encode()
    lines = [f"POST {path} HTTP/{version}", "Host: localhost", *headers, f"Content-Length: {len(body)}", "A: b", "", ""]
    return "\r\n".join(lines).encode() + body


def answers(line, text):
    status, body = line.read()
    return (status, body["tokens"]) == (200, oracle().encode(text).ids)


def test_requests_are_answered_in_order_however_they_are_cut(client):
    texts = ["a", "b " * 100_000, "c", "d" * 20, "e"]
    data = b"".join(map(request, texts))
    with Line(client) as line:
        line.send(data)
        assert all(answers(line, text) for text in texts)
        for text in ("a", "bb" * 9, "\r\n\r\n", "a"):
            line.send(request(text))
            assert answers(line, text)
        for cut in range(1, len(data := request("x") + request("yy")), 7):
            line.send(data[:cut])
            time.sleep(0.002)
            line.send(data[cut:])
            assert (answers(line, "x"), answers(line, "yy")) == (True, True)


@pytest.mark.parametrize(
    ("headers", "version", "closes"),
    [
        (["Connection: close"], "1.1", True),
        ([], "1.0", True),
        (["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAE"], "1.1", False),
    ],
)
def test_other_kinds_of_client(client, headers, version, closes):
    with Line(client) as line:
        for _ in range(1 if closes else 3):
            line.send(request("hi", *headers, version=version))
            assert answers(line, "hi")
        assert (line.headers["connection"] == "close") == closes
        assert not closes or line.is_closed()


def test_a_client_that_asks_before_it_sends(client):
    head, body = request("hi", "Expect: 100-continue").split(b"\r\n\r\n")
    with Line(client) as line:
        line.send(head + b"\r\n\r\n")
        assert line.read() == (100, None)
        line.send(body)
        assert answers(line, "hi")
        line.send(head.replace(b"Length: ", b"Length: 99999999") + b"\r\n\r\n")
        assert (line.read()[0], line.headers["connection"]) == (413, "close")


def test_an_early_refusal_leaves_the_connection_usable(client):
    with Line(client) as line:
        line.send(request("a" * 900_000, path="/nope") + b"HEAD /version HTTP/1.1\r\n\r\n" + request("b"))
        assert (line.read()[0], line.read(has_body=False)[0], answers(line, "b")) == (404, 200, True)


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01 hello", 400),
        (b"CONNECT a:1 HTTP/1.1\r\n\r\n", 400),
        (request("a", "Transfer-Encoding: chunked"), 400),
        (b"GET / HTTP/1.1\r\nA: " + b"a" * 70_000, 431),
        (b"POST /tokenize HTTP/1.1\r\nHo", 408),
        (request("hello")[:-3], 408),
    ],
    ids=lambda it: str(it)[:30],
)
def test_a_broken_or_slow_request_ends_its_connection(client, data, status):
    with Line(client) as line:
        line.send(request("a"))
        assert answers(line, "a")
        line.send(data)
        assert (line.read()[1]["error"]["code"], line.is_closed()) == (status, True)


def test_dripping_does_not_keep_a_connection(client):
    with Line(client) as line, pytest.raises(ConnectionError):
        for byte in request("a" * 200):
            line.send(bytes([byte]))
            time.sleep(TIMEOUT / 20)


def test_past_the_requests_in_flight_the_answer_is_503(client):
    large = {"prompt": "a " * 200_000}
    with ExitStack() as stack:
        lines = [stack.enter_context(Line(client)) for _ in range(3)]
        for line in lines:
            line.send(request("a" * 500_000)[:-1])
        wait_until(lambda: client.post("/tokenize", json=large).status_code == 503)
        assert client.post("/tokenize", json=large).headers["retry-after"] == "1"
        assert client.get("/health").status_code == 200
    wait_until(lambda: client.post("/tokenize", json=large).status_code == 200)


def test_a_client_that_does_not_read_is_dropped(client):
    with Line(client) as line:
        line.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        line.send(request("é" * 1_500_000))
        line.file.peek(1)
        wait_until(lambda: not is_open(client, line), 40)


def is_open(client, line):
    return any(it.raddr == line.socket.getsockname() for it in psutil.Process(client.process.pid).net_connections())


def test_a_body_of_very_many_values_is_refused_unparsed(client):
    response = client.post("/tokenize", content=b'{"messages":[' + b"{}," * 5_000_000 + b"{}]}")
    assert (response.status_code, "objects" in response.text) == (413, True)


@pytest.mark.parametrize(
    ("options", "headers", "status"),
    [
        ({}, {}, 200),
        ({}, {"host": "[::1]:8000", "origin": "http://[::1]:8000"}, 200),
        ({}, {"host": "gpu-box:8000", "origin": "http://gpu-box:8000"}, 200),
        ({}, {"host": "host.docker.internal:8000"}, 200),
        ({}, {"origin": "https://other.example"}, 403),
        ({}, {"origin": "http://127.0.0.1:3000"}, 403),
        ({}, {"origin": "null"}, 403),
        ({}, {"host": "rebound.example:8000"}, 403),
        ({}, {"host": "rebound.example:8000", "origin": "http://rebound.example:8000"}, 403),
        ({"allowed_hosts": ["llm.example"]}, {"host": "LLM.example:443"}, 200),
        ({"allowed_hosts": ["llm.example"]}, {"origin": "https://llm.example"}, 200),
        ({"allowed_origins": ["https://app.example/"]}, {"origin": "https://app.example"}, 200),
        ({"allowed_origins": ["https://app.example"]}, {"origin": "https://app.example.org"}, 403),
        ({"api_keys": ["k"]}, {"origin": "https://other.example"}, 401),
        ({"api_keys": ["k"]}, {"host": "llm.example", "authorization": "Bearer k"}, 200),
    ],
)
def test_another_sites_page_cannot_drive_the_server(front, options, headers, status):
    async def ask(method):
        transport = httpx.ASGITransport(App({"m": front}, **options))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:8000") as client:
            return await client.request(method, "/tokenize", json={"prompt": "a"}, headers=headers)

    response, preflight = asyncio.run(ask("POST")), asyncio.run(ask("OPTIONS"))
    shared_with = headers["origin"] if status == 200 and "allowed_origins" in options else None
    assert (response.status_code, preflight.status_code == 200) == (status, bool(shared_with))
    assert [it.headers.get("access-control-allow-origin") for it in (response, preflight)] == [shared_with] * 2


def test_the_real_server_screens_each_head(client):
    with Line(client) as line:
        for host, status in [
            ("localhost", 200),
            ("localhost", 200),
            ("rebound.example", 403),
            ("rebound.example", 403),
        ]:
            line.send(request("a").replace(b"localhost", host.encode()))
            assert line.read()[0] == status
