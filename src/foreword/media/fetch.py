"""Gets the bytes behind a URL, without letting a request reach what only the server should."""

import binascii
import http.client
import ipaddress
import os
import socket
import ssl
import stat
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, unquote_to_bytes, urljoin, urlsplit

from foreword.errors import RequestError

_MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
# IPv6 ranges whose last four bytes are an IPv4 address: mapped, compatible, translated and NAT64.
_CARRY_IPV4 = [ipaddress.ip_network(it) for it in ("::ffff:0:0/96", "::/96", "::ffff:0:0:0/96", "64:ff9b::/96")]
_TO_PLAIN_BASE64 = str.maketrans("-_", "+/", " \t\r\n")
_look_ups = threading.BoundedSemaphore(64)  # threads, which a silent name server may hold past their requests
_tls = cache(ssl.create_default_context)


def system_resolver(host: str, port: int) -> list[str]:
    return [str(info[4][0]) for info in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        if any(address in network for network in _CARRY_IPV4):
            address = ipaddress.IPv4Address(int(address) & 0xFFFFFFFF)
        elif address.sixtofour or address.teredo or address.is_site_local or address.is_reserved:
            return False
    return address.is_global and not address.is_multicast


def too_large(param: str) -> RequestError:
    return RequestError("the prompt's media files are too large together. Send fewer or smaller ones.", param)


def _base64(text: str) -> bytes:
    """Takes line breaks and the URL-safe alphabet. A lenient decoder would skip that, and give other bytes."""
    text = text.translate(_TO_PLAIN_BASE64).rstrip("=")
    return binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)


def data_url_bytes(url: str, param: str, decode: Callable[[str], bytes] = _base64) -> bytes:
    header, comma, data = url.partition(",")
    try:
        if comma and header.lower().endswith(";base64"):
            return decode(unquote(data) if "%" in data else data)
    except ValueError:
        raise RequestError("its data is not valid base64.", param) from None
    if not comma:
        raise RequestError("a data URL is data:TYPE;base64,DATA.", param)
    return unquote_to_bytes(data)


def _quick_base64(text: str) -> bytes:
    from pybase64 import b64decode  # of the media extra

    try:
        return b64decode(text, validate=True)  # only the strict form is vectorized
    except ValueError:
        return _base64(text)


@dataclass(frozen=True, slots=True)
class Fetcher:
    allowed_folder: Path | None = None
    private_hosts: Sequence[str] = ()
    """Hosts that may be fetched from although their address is not public."""
    resolve: Callable[[str, int], list[str]] = system_resolver

    def fetch(self, url: str, param: str, max_bytes: int, deadline: float) -> bytes:
        """`deadline` is on the monotonic clock."""
        scheme = url[:8].partition(":")[0].lower()
        try:
            if scheme == "data":
                data = data_url_bytes(url, param, _quick_base64)
            elif scheme == "file":
                data = self._read_file(urlsplit(url), param, max_bytes)
            else:
                data = self._download(url, param, max_bytes, deadline)
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = "it took too long" if time.monotonic() >= deadline else type(error).__name__
            raise RequestError(
                f"it could not be fetched ({reason}). Check the URL, or send a data URL.", param
            ) from None
        if len(data) > max_bytes:
            raise too_large(param)
        return data

    def _read_file(self, url: SplitResult, param: str, max_bytes: int) -> bytes:
        if self.allowed_folder is None:
            raise RequestError("local files need allowed_local_media_path (--allowed-local-media-path).", param)
        path = Path(unquote(url.path)).resolve()
        if url.netloc not in ("", "localhost") or not path.is_relative_to(self.allowed_folder.resolve()):
            raise RequestError("the file is outside the allowed folder.", param)
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise RequestError("it is not a regular file.", param)
        with path.open("rb") as file:
            return file.read(max_bytes + 1)

    def _download(self, url: str, param: str, max_bytes: int, deadline: float) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise RequestError("it must be a data:, http: or https: URL.", param)
            with closing(self._connect(parts, parts.hostname, param, deadline)) as connected:
                # Timeouts restart with every byte, so a server that drips needs a clock of its own.
                handle = socket.socket(fileno=os.dup(connected.fileno()))
                timer = threading.Timer(deadline - time.monotonic(), _interrupt, [handle])
                timer.start()
                try:
                    found = _get(connected, parts, param, max_bytes)
                finally:
                    timer.cancel()
                    timer.join()
                    handle.close()
            if time.monotonic() >= deadline:
                raise TimeoutError
            if isinstance(found, bytes):
                return found
            url = urljoin(url, found)
        raise RequestError(f"it redirects more than {_MAX_REDIRECTS} times.", param)

    def _look_up(self, host: str, port: int, deadline: float) -> list[str]:
        """The system's resolver takes no timeout, so it runs in a thread that can be left behind."""
        found: Future[list[str]] = Future()

        def run() -> None:
            try:
                found.set_result(self.resolve(host, port))
            except Exception as error:
                found.set_exception(error)
            finally:
                _look_ups.release()

        if not _look_ups.acquire(timeout=max(deadline - time.monotonic(), 0)):
            raise TimeoutError
        threading.Thread(target=run, name="foreword-dns", daemon=True).start()
        return found.result(deadline - time.monotonic())

    def _connect(self, url: SplitResult, host: str, param: str, deadline: float) -> socket.socket:
        """Connects to the very address that was checked, so a second answer from DNS cannot matter."""
        port = url.port or (443 if url.scheme == "https" else 80)
        addresses = self._look_up(host, port, deadline)
        if host not in self.private_hosts and not all(map(is_public, addresses)):
            raise RequestError("its address is not public. Allow the host with --allowed-private-media-hosts.", param)
        for tried, address in enumerate(addresses):
            with suppress(OSError):
                left = deadline - time.monotonic()
                connected = socket.create_connection((address, port), max(left / (len(addresses) - tried), 0.001))
                connected.settimeout(max(left, 0.001))
                return connected
        raise ConnectionError


def _interrupt(handle: socket.socket) -> None:
    with suppress(OSError):
        handle.shutdown(socket.SHUT_RDWR)


def _get(connected: socket.socket, url: SplitResult, param: str, max_bytes: int) -> bytes | str:
    """The body, or where a redirect leads."""
    with closing(http.client.HTTPConnection(url.hostname or "")) as connection:
        is_tls = url.scheme == "https"
        connection.sock = _tls().wrap_socket(connected, server_hostname=url.hostname) if is_tls else connected
        target = quote((url.path or "/") + (f"?{url.query}" if url.query else ""), safe="%/?:@!$&'()*+,;=[]")
        host = url.netloc.rpartition("@")[2].encode("idna")
        connection.request("GET", target, headers={"Host": host, "User-Agent": "foreword"})
        with connection.getresponse() as response:
            if response.status in _REDIRECTS and (location := response.getheader("Location")):
                return location
            if response.status != 200:
                raise RequestError(f"fetching it gave HTTP status {response.status}.", param)
            if (response.length or 0) > max_bytes:
                raise too_large(param)
            return response.read() if response.length else response.read(max_bytes + 1)
