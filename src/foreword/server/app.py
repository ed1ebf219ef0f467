"""The ASGI app. Errors become statuses here."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable, Mapping, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from hmac import compare_digest
from typing import Any
from urllib.parse import parse_qs, quote

from foreword import __version__
from foreword.errors import RequestError
from foreword.frontend import Frontend
from foreword.inputs.generate import new_request_id
from foreword.protocol.parsing import parse_request
from foreword.protocol.responses import ErrorInfo, ErrorResponse, to_json
from foreword.server import openapi
from foreword.server.models import Models, ServedModel
from foreword.server.routes import GETS, POSTS, Post

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

MAX_BODY_BYTES = 64 << 20
# Bodies up to these sizes take about a millisecond, which is less trouble on the loop than a hop to a thread.
_INLINE_BYTES_FAST, _INLINE_BYTES_SLOW = 128 << 10, 4 << 10
_THREADS = 4
_MAX_ID_BYTES = 1024
_HEADER_SAFE = "".join(map(chr, range(0x21, 0x7F)))
_STATUSES = {
    "unauthorized": (401, "AuthenticationError"),
    "model_not_found": (404, "NotFoundError"),
    "route_not_found": (404, "NotFoundError"),
    "method_not_allowed": (405, "MethodNotAllowedError"),
    "body_too_large": (413, "RequestTooLargeError"),
}
_JSON = (b"content-type", b"application/json")
_log = logging.getLogger("foreword.server")


class _Exchange:
    """One request's id: from the header, else from the body, else new."""

    __slots__ = ("id",)

    def __init__(self, header: bytes | None) -> None:
        self.id = header[:_MAX_ID_BYTES].decode("latin-1") if header else None


class App:
    """Serves `models` by name. It can be mounted in any ASGI application."""

    def __init__(
        self,
        models: Mapping[str, Frontend | ServedModel],
        *,
        api_keys: Sequence[str] = (),
        max_body_bytes: int = MAX_BODY_BYTES,
    ) -> None:
        self._models = Models(models)
        self._api_keys = [key.encode() for key in api_keys]
        self._max_body_bytes = max_body_bytes
        self._inline_bytes = _INLINE_BYTES_FAST if self._models.are_fast else _INLINE_BYTES_SLOW
        self._threads = ThreadPoolExecutor(_THREADS, "foreword")

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        headers = dict(scope["headers"])
        exchange = _Exchange(headers.get(b"x-request-id"))
        status, extra = 200, None
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        try:
            if self._api_keys and path != "/health":
                self._authorize(headers.get(b"authorization", b""))
            if scope["method"] == "POST" and path in POSTS:
                body = await self._post(POSTS[path], await self._read(headers, receive), exchange)
            else:
                body = self._get(scope, path)
        except RequestError as error:
            status, kind = _STATUSES.get(error.code, (400, "BadRequestError"))
            body = to_json(ErrorResponse(ErrorInfo(error.message, kind, error.param, status)))
            extra = (b"allow", b"POST" if path in POSTS else b"GET, HEAD") if status == 405 else None
        except ConnectionAbortedError:
            return
        except Exception as error:
            # The message could quote the prompt, so only the type and the place are logged.
            _log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
            status = 500
            body = to_json(ErrorResponse(ErrorInfo("Internal error.", "InternalServerError", None, status)))
        request_id = exchange.id or new_request_id()
        if not (request_id.isascii() and request_id.isprintable()):
            request_id = quote(request_id, _HEADER_SAFE)
        fields = [_JSON, (b"content-length", b"%d" % len(body)), (b"x-request-id", request_id.strip().encode())]
        await send({"type": "http.response.start", "status": status, "headers": [*fields, extra] if extra else fields})
        await send({"type": "http.response.body", "body": body})

    def _authorize(self, header: bytes) -> None:
        scheme, _, key = header.partition(b" ")
        matches = [compare_digest(key, known) for known in self._api_keys]
        if scheme.lower() != b"bearer" or not any(matches):
            raise RequestError("Send the API key as 'Authorization: Bearer KEY'.", code="unauthorized")

    async def _read(self, headers: dict[bytes, bytes], receive: Receive) -> bytes:
        chunks = []
        size = 0
        declared = int(headers.get(b"content-length", 0))
        while max(size, declared) <= self._max_body_bytes:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ConnectionAbortedError
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            if not message.get("more_body") and size <= self._max_body_bytes:
                return b"".join(chunks)
        raise RequestError(f"The body is larger than {self._max_body_bytes:,} bytes.", code="body_too_large")

    async def _post(self, route: Post, body: bytes, exchange: _Exchange) -> bytes:
        request: Any = body
        if len(body) <= self._inline_bytes:
            request = parse_request(body, route.request)
            if not _is_slow_for_its_size(request):
                return self._answer(route, request, exchange)
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._answer, route, request, exchange)

    def _answer(self, route: Post, request: Any, exchange: _Exchange) -> bytes:
        if type(request) is bytes:
            request = parse_request(request, route.request)
        exchange.id = exchange.id or getattr(request, "request_id", None) or new_request_id()
        request.model, front = self._models.find(request.model)
        return to_json(route.handle(front, request, exchange.id))

    def _get(self, scope: Message, path: str) -> bytes:
        if path not in GETS and path not in POSTS:
            raise RequestError("There is no such route. /openapi.json lists them.", code="route_not_found")
        if path in POSTS or scope["method"] not in ("GET", "HEAD"):
            raise RequestError(f"Use {'POST' if path in POSTS else 'GET'} on this route.", code="method_not_allowed")
        match path:
            case "/v1/models":
                return to_json(self._models.listing())
            case "/tokenizer_info":
                names = parse_qs(scope["query_string"].decode("latin-1")).get("model", [""])
                return to_json(self._models.find(names[0])[1].tokenizer_info())
            case "/version":
                return to_json({"version": __version__})
            case "/openapi.json":
                return to_json(openapi.document())
        return b""


def _is_slow_for_its_size(request: Any) -> bool:
    """A template has to be compiled, and each prompt of a batch has its own cost."""
    prompt = getattr(request, "prompt", None)
    return getattr(request, "chat_template", None) is not None or (type(prompt) is list and len(prompt) > 64)
