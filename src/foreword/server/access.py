"""Who may use the server: those with the API key or, without one, anything but another site's page."""

import ipaddress
from collections.abc import Sequence
from functools import lru_cache
from hmac import compare_digest

from foreword.errors import RequestError
from foreword.server.assets import ASSETS
from foreword.server.exchange import Exchange, Response

# Nobody can register a name under these, and so point it at this server from outside.
_RESERVED_SUFFIXES = (".localhost", ".local", ".internal")


def is_loopback(address: object) -> bool:
    """Takes a socket's own address."""
    host = address[0] if isinstance(address, (tuple, list)) else ""
    return host == "::1" or host.removeprefix("::ffff:").startswith("127.")


class Access:
    def __init__(self, api_keys: Sequence[str], allowed_origins: Sequence[str], allowed_hosts: Sequence[str]) -> None:
        self._keys = [key.encode() for key in api_keys]
        self._origins = {origin.lower().rstrip("/").encode() for origin in allowed_origins}
        self._hosts = {_name(host.encode()) for host in allowed_hosts}
        self._is_ours = lru_cache(maxsize=16)(self._names_this_server)

    def check(self, exchange: Exchange) -> Response | None:
        """Raises if the request is refused. Gives the answer to a browser's preflight."""
        headers = exchange.headers
        origin = headers.get(b"origin")
        if origin is not None and (origin in self._origins or b"*" in self._origins):
            exchange.added_headers = _shared_with(origin)
            if exchange.method == "OPTIONS":
                return _preflight(headers.get(b"access-control-request-headers", b""))
            origin = None
        if self._keys:
            # A browser sends no key by itself, so the key keeps other sites out too.
            if exchange.path != "/health" and exchange.path not in ASSETS:
                self._authorize(headers.get(b"authorization", b""))
        elif origin is not None:
            self._check_origin(origin.partition(b"://")[2], headers.get(b"host", b""))
        elif exchange.is_on_loopback and not self._is_ours(headers.get(b"host", b"")):
            raise _unknown_host()
        return None

    def _authorize(self, header: bytes) -> None:
        scheme, _, key = header.partition(b" ")
        matches = [compare_digest(key.strip(), known) for known in self._keys]
        if scheme.lower() != b"bearer" or not any(matches):
            raise RequestError("Send the API key as 'Authorization: Bearer KEY'.", code="unauthorized")

    def _check_origin(self, site: bytes, host: bytes) -> None:
        if site and site == host:
            if not self._is_ours(host):
                raise _unknown_host()
        elif _name(site) not in self._hosts:  # a proxy may have rewritten Host
            raise RequestError(
                "A page of another site cannot use this server. To let it, name its origin in --allowed-origins.",
                code="forbidden",
            )

    def _names_this_server(self, host: bytes) -> bool:
        """False for a name that a stranger could own: a page there may have had it resolve to this address."""
        name = _name(host)
        if "." not in name or name.endswith(_RESERVED_SUFFIXES) or name in self._hosts or "*" in self._hosts:
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def _name(host: bytes) -> str:
    text = host.decode("latin-1").strip().lower()
    return text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0]


def _unknown_host() -> RequestError:
    return RequestError(
        "This server does not know the name in the Host header. Add it to --allowed-hosts, or set --api-key.",
        code="forbidden",
    )


def _shared_with(origin: bytes) -> list[tuple[bytes, bytes]]:
    exposed = b"access-control-expose-headers", b"x-request-id, retry-after"
    return [(b"access-control-allow-origin", origin), exposed, (b"vary", b"origin")]


def _preflight(asked: bytes) -> Response:
    allowed = [(b"access-control-allow-methods", b"GET, POST"), (b"access-control-allow-headers", asked)]
    return Response(200, b"", [*allowed, (b"access-control-max-age", b"600")])
