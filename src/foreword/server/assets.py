"""The playground's static files. They hold no secret, so they need no API key."""

from functools import cache
from importlib.resources import files
from pathlib import PurePath

_TYPES = {
    ".html": b"text/html; charset=utf-8",
    ".css": b"text/css; charset=utf-8",
    ".js": b"text/javascript; charset=utf-8",
    ".svg": b"image/svg+xml",
}
# The page reaches its own server only. With Trusted Types and no policy, no string can become markup.
_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    b"form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = (
    (b"content-security-policy", _POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-cache"),  # the files of two versions must not mix after an upgrade
)

# A request's path is only ever a key of this table, and never reaches the file system.
ASSETS = {
    "/" if file.name == "index.html" else f"/playground/{file.name}": file
    for file in (files("foreword.server") / "playground").iterdir()
    if PurePath(file.name).suffix in _TYPES
}


@cache
def asset(path: str) -> tuple[bytes, tuple[tuple[bytes, bytes], ...]]:
    """The body and headers for a path in `ASSETS`."""
    file = ASSETS[path]
    return file.read_bytes(), ((b"content-type", _TYPES[PurePath(file.name).suffix]), *_HEADERS)
