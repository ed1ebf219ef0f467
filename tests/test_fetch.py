"""Fetching. Every connection goes to this file's own server, through a stub resolver."""

import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from foreword import Frontend, RequestError
from foreword.media.fetch import Fetcher, is_public
from tests.models import image_part, noise, user


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.headers["Host"].partition(":")[0], self.path))
        kind, _, target = self.path[1:].partition("/")
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(kind, 200))
        self.send_header("Location", target or "/loop")
        if kind == "claims":
            self.send_header("Content-Length", str(10**12))
        self.end_headers()
        with suppress(OSError):
            for _ in range(10**5 if kind in ("endless", "drip") else 1):
                self.wfile.write(b"ok")
                time.sleep(0.05 if kind == "drip" else 0)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen = []
        server.url = lambda host, path="": f"http://{host}:{server.server_port}/{path}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def fetch(url, seconds=20, **options):
    options = {"private_hosts": ["allowed.test"], "resolve": lambda *_: ["127.0.0.1"], **options}
    return Fetcher(**options).fetch(url, "url", 1000, time.monotonic() + seconds)


def test_loopback_is_refused_by_default(server, seeing):
    with pytest.raises(RequestError, match="not public"):
        seeing.chat({"messages": [user([image_part(server.url("127.0.0.1"))])]})
    assert not server.seen


def test_every_hop_is_checked(server):
    assert fetch(server.url("allowed.test", "to//here")) == b"ok"
    with pytest.raises(RequestError, match="not public"):
        fetch(server.url("allowed.test", f"to/{server.url('other.test')}"))
    assert {host for host, _ in server.seen} == {"allowed.test"}


def test_the_checked_address_is_the_one_used(server):
    answers = [["127.0.0.1"]]
    assert fetch(server.url("allowed.test"), resolve=lambda *_: answers.pop()) == b"ok"


@pytest.mark.parametrize(
    ("path", "reason"),
    [("loop", "redirects"), ("missing", "404"), ("claims", "too large"), ("endless", "too large")],
)
def test_bad_answers(server, path, reason):
    with pytest.raises(RequestError, match=reason):
        fetch(server.url("allowed.test", path))


def test_a_slow_server_is_left(server):
    with pytest.raises(RequestError, match="too long"):
        fetch(server.url("allowed.test", "drip"), seconds=0.3)


def test_a_slow_look_up_is_left(server):
    answers = threading.Event()
    with pytest.raises(RequestError, match="too long"):
        fetch(server.url("allowed.test"), seconds=0.05, resolve=lambda *_: answers.wait() and ["127.0.0.1"])
    answers.set()


def test_a_redirect_cannot_lead_to_a_file(server, tmp_path):
    (tmp_path / "a").write_text("a")
    with pytest.raises(RequestError, match="must be a data"):
        fetch(server.url("allowed.test", f"to/{(tmp_path / 'a').as_uri()}"), allowed_folder=tmp_path)


def test_which_addresses_are_public():
    """Only classified: nothing connects."""
    private = "0.0.0.0 10.0.0.1 100.64.0.1 169.254.0.1 192.168.0.1 224.0.0.1 ::1 fe80::1 fc00::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::"
    assert not any(map(is_public, private.split()))
    assert all(map(is_public, ["1.2.3.4", "2600::1", "::ffff:1.2.3.4"]))


def test_local_files_stay_in_their_folder(vision_folder, seeing, tmp_path):
    (allowed := tmp_path / "media").mkdir()
    noise().save(inside := allowed / "my photo.png")
    noise().save(outside := tmp_path / "media.png")
    (allowed / "link.png").symlink_to(outside)
    front = Frontend.load(vision_folder, allowed_local_media_path=allowed)
    assert front.chat({"messages": [user([image_part(inside.as_uri())])]}).media
    refused = [(seeing, inside), (front, outside), (front, allowed / "link.png"), (front, allowed / "../media.png")]
    for refuser, path in refused:
        with pytest.raises(RequestError, match="allowed"):
            refuser.chat({"messages": [user([image_part(path.as_uri())])]})
