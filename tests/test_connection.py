"""HTTP as clients really speak it, slow ones too, and who is let in."""

import asyncio
import gc
import http.client
import json
import socket
import sys
import threading
import time
from contextlib import ExitStack, asynccontextmanager
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import httpx
import psutil
import pytest
from click import BadParameter
from uvicorn.server import ServerState

from foreword.cli.serve import serve
from foreword.server import App
from foreword.server.connection import Connection
from foreword.server.reader import Reader
from tests.models import oracle
from tests.scripted import wait_until
from tests.serving import metric, serving
from tests.wide import test_playground

TIMEOUT = 1
WITHOUT_UVLOOP = "import sys; sys.modules['uvloop'] = None; from foreword.cli import main; main()"
browser = test_playground.browser


@pytest.fixture(
    scope="module",
    params=[("-m", "foreword"), pytest.param(("-c", WITHOUT_UVLOOP), marks=pytest.mark.wide)],
    ids=["uvloop", "asyncio"],
)
def client(folder, request, tmp_path_factory):
    log, program = tmp_path_factory.mktemp("log") / "log", (sys.executable, *request.param)
    limits = ["--client-timeout", TIMEOUT, "--max-requests", 3, "--max-body-bytes", 20_000_000]
    with log.open("w") as file, serving(folder, *limits, program=program, stderr=file) as client:
        yield client
    assert "Traceback" not in log.read_text()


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


def test_a_head_that_began_in_the_read_before_is_not_taken_for_a_whole_one(client):
    with Line(client) as line:
        for _ in range(3):
            line.send(request("a") + request("b") + request("c")[:2])
            assert (answers(line, "a"), answers(line, "b")) == (True, True)
            line.send(request("c")[2:])
            assert answers(line, "c")


def test_a_blank_line_after_a_body_begins_no_request():
    reader = Reader(True)
    for data in (request("a"), b"\r\n"):
        reader.feed(data)
    assert (len(reader.whole), reader.received) == (1, 0)


def test_a_large_last_answer_arrives_whole(client):
    with Line(client) as line:
        line.send(request("\x7f " * 700_000, "Connection: close"))
        line.file.peek(1)
        assert line.read()[1]["count"] == 1 + 700_000 * (len(oracle().encode("\x7f ").ids) - 1)
        assert line.is_closed()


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


def test_offers_to_upgrade_in_one_read():
    reader, offer = Reader(True), ("Connection: Upgrade", "Upgrade: h2c")
    reader.feed(request("a", *offer) * 2 + request("a", *offer, version="1.0"))
    assert [exchange.takes_chunks for exchange, _ in reader.whole] == [True, True, False]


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
        (request("a late stall " * 200_000)[:-3], 408),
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


def test_past_the_requests_in_flight_the_answer_is_503(folder):
    large = {"prompt": "a " * 200_000}
    with serving(folder, "--max-requests", 3) as client:  # with the usual patience, so that the lines stay
        with ExitStack() as stack:
            for line in [stack.enter_context(Line(client)) for _ in range(3)]:
                line.send(request("a" * 500_000)[:-1])
            assert client.get("/health").status_code == 200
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


@asynccontextmanager
async def in_process(app):
    """Gives the port of a server on this loop."""
    config, state = SimpleNamespace(loaded_app=app, timeout_keep_alive=60), ServerState()
    server = await asyncio.get_running_loop().create_server(lambda: Connection(config, state), "127.0.0.1", 0)
    async with server, asyncio.timeout(30):
        yield server.sockets[0].getsockname()[1]
        while state.connections or state.tasks:
            await asyncio.sleep(0.01)


class Panic(BaseException):
    """What a Rust library raises."""


@pytest.mark.parametrize("text", ["at once", "in a thread " * 20_000], ids=len)
@pytest.mark.parametrize(("error", "status"), [(Panic, 500), (MemoryError, 503)])
def test_any_failure_is_answered(front, monkeypatch, caplog, text, error, status):
    def fail(*_):
        raise error("canary")

    async def ask():
        async with in_process(App({"m": front})) as port, httpx.AsyncClient(trust_env=False) as client:
            return await client.post(f"http://127.0.0.1:{port}/tokenize", json={"prompt": text})

    monkeypatch.setattr(type(front), "tokenize", fail)
    response = asyncio.run(ask())
    assert (response.status_code, "retry-after" in response.headers) == (status, status == 503)
    assert (error.__name__ in caplog.text, "canary" in caplog.text) == (True, False)


def test_clients_that_leave_at_any_point_leave_nothing_behind(front):
    large = request("a " * 100_000)
    streams = [large + request("b"), large.replace(b"prompt", b"prompx") * 2, request("a" * 99, path="/no") + b"?"]

    async def scenario():
        async with in_process(app) as port:
            for data in streams:
                for cut in (2, 40, 150, len(large), len(data) - 1, len(data)):
                    for waits in (0, 0.01):
                        _, writer = await asyncio.open_connection("127.0.0.1", port)
                        writer.write(data[:cut])
                        await asyncio.sleep(waits)
                        writer.close()

    app = App({"m": front})
    free = dict(vars(app.capacity))
    gc.collect()
    gc.disable()  # the server seldom collects
    try:
        asyncio.run(scenario())
        assert not [it for it in gc.get_objects() if type(it) in (Connection, Reader)]
    finally:
        gc.enable()
    assert vars(app.capacity) == free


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


def parsed(*arguments):
    return serve.make_context("serve", ["model", *arguments]).params


def test_origins_may_be_spelled_as_for_vllm():
    origins = ["https://a.example", "http://[::1]:3000", "*"]
    for spelling in (origins, [json.dumps(origins)]):
        assert parsed("--allowed-origins", *spelling)["allowed_origins"] == origins


@pytest.mark.parametrize(
    "arguments", [*(("--allowed-origins", it) for it in ("[1]", "[*]", "a.example", "http://a/b")), ("--api-key", "")]
)
def test_a_setting_that_would_not_do_what_it_seems_to_is_refused(arguments):
    with pytest.raises(BadParameter):
        parsed(*arguments)


@pytest.mark.wide
def test_only_health_and_the_playground_need_no_key(folder):
    with serving(folder, "--api-key", "k") as client, Line(client) as line:
        routes = client.get("/openapi.json", headers={"authorization": "Bearer k"}).json()["paths"]
        odd = ["/nope", "/health/../metrics", "/playground/../metrics", "/playground/nope.js", "//metrics"]
        statuses = {}
        for path in [*routes, *odd, "/", "/playground/main.js"]:
            for method in ("GET", "POST", "OPTIONS"):
                line.send(request("a", "Authorization: Bearer k") * 2)
                assert (answers(line, "a"), answers(line, "a")) == (True, True)
                line.send(f"{method} {path} HTTP/1.1\r\n\r\n".encode())
                statuses[path, method], _ = line.read(has_body=False)
                line.file.read(int(line.headers["content-length"]))
    assert {path for (path, _), status in statuses.items() if status != 401} == {"/", "/playground/main.js", "/health"}


_DRIVE = """async url => {
    const body = '{"prompt": "a"}', json = {"content-type": "application/json"};
    await fetch(url, {method: "POST", body, mode: "no-cors"});
    await fetch(url, {method: "POST", body, mode: "no-cors", referrerPolicy: "no-referrer"});
    return fetch(url, {method: "POST", body, headers: json}).then(it => it.status, () => "blocked");
}"""
_FORM = """<form method=POST enctype=text/plain action=%s><input name='{"prompt": "a' value='"}'><button>Go</button>"""


@pytest.mark.wide
def test_in_chromium_only_an_allowed_site_drives_the_server(folder, request, monkeypatch, tmp_path):
    names = "--host-resolver-rules=MAP *.example 127.0.0.1"
    monkeypatch.setattr(test_playground, "QUIET", [*test_playground.QUIET, names, "--no-proxy-server"])
    page = request.getfixturevalue("browser").new_page()
    site = HTTPServer(("127.0.0.1", 0), lambda *it: SimpleHTTPRequestHandler(*it, directory=tmp_path))
    threading.Thread(target=site.serve_forever, daemon=True).start()
    friend = f"http://friend.example:{site.server_port}"
    with site, serving(folder, "--allowed-origins", json.dumps([friend])) as client:
        url = str(client.base_url.join("/tokenize"))
        (tmp_path / "index.html").write_text(_FORM % url)
        for host in ("other.example", "127.0.0.1"):
            page.goto(f"http://{host}:{site.server_port}")
            assert page.evaluate(_DRIVE, url) == "blocked"
            with page.expect_navigation():
                page.click("button")
        assert page.goto(f"http://rebound.example:{client.base_url.port}/v1/models").status == 403
        assert page.evaluate(_DRIVE, "/tokenize") == 403
        assert metric(client, "requests_total", route="/tokenize", status="403") == 11
        assert metric(client, "tokens_total") == 0
        page.goto(friend)
        assert page.evaluate(_DRIVE, url) == 200
        site.shutdown()
