"""A stand-in for the Hub on loopback, with the statuses and headers by which its client tells failures apart."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

COMMIT = "a" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.paths.append(path)
        failure = next((failure for part, failure in hub.failures.items() if part in path), None)
        if failure == "silence":
            hub.closing.wait(20)
        elif failure:
            self._send(*failure)
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": _etag(data)}
                for name, data in hub.files.items()
            ]
            self._send(200, {}, json.dumps(listing).encode())
        elif "/resolve/" in path:
            data = hub.files[path.split("/", 5)[5]]
            self._send(200, {"ETag": f'"{_etag(data)}"', "X-Repo-Commit": COMMIT}, data)
        else:
            siblings = [{"rfilename": name} for name in hub.files]
            self._send(200, {}, json.dumps({"id": "org/model", "sha": COMMIT, "siblings": siblings}).encode())

    do_HEAD = do_GET

    def _send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


def _etag(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def stand_in_hub(files, cache):
    """It has `files` in every repository. `failures` maps a part of a path to a response, or to "silence"."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub, pytest.MonkeyPatch.context() as patch:
        hub.files, hub.failures, hub.paths, hub.closing = files, {}, [], threading.Event()
        url = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        patch.setattr(hf_api.api, "endpoint", url)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
