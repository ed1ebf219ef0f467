"""The ASGI app."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from hmac import compare_digest
from logging import INFO
from time import perf_counter
from typing import Any
from urllib.parse import parse_qs

from foreword import __version__
from foreword.engines.generation import Generation
from foreword.errors import RequestError
from foreword.frontend import Frontend
from foreword.inputs.generate import new_request_id
from foreword.media import has_media
from foreword.protocol.parsing import parse_request
from foreword.protocol.responses import to_json
from foreword.server import openapi
from foreword.server.assets import ASSETS, asset
from foreword.server.completions import deliver, send_error
from foreword.server.exchange import JSON, Exchange, Message, Receive, Send
from foreword.server.failures import CLIENT_LEFT, error_response, log_failure
from foreword.server.lifespan import live
from foreword.server.models import Models, ServedModel
from foreword.server.routes import PLAIN, POSTS, Post
from foreword.telemetry import Telemetry
from foreword.telemetry.lines import emit, logger
from foreword.telemetry.metrics import CONTENT_TYPE

MAX_BODY_BYTES = 64 << 20
# Bodies up to these sizes take about a millisecond, which is less trouble on the loop than a hop to a thread.
_INLINE_BYTES_FAST, _INLINE_BYTES_SLOW = 128 << 10, 4 << 10
_THREADS = 8  # some may be waiting for a URL


class App:
    """Serves `models` by name. It can be mounted in any ASGI application."""

    def __init__(
        self,
        models: Mapping[str, Frontend | ServedModel],
        *,
        api_keys: Sequence[str] = (),
        max_body_bytes: int = MAX_BODY_BYTES,
        telemetry: Telemetry | None = None,
        log_requests: bool = False,
    ) -> None:
        self._telemetry = telemetry or Telemetry()
        self._metrics = self._telemetry.metrics
        self._logs_requests = log_requests
        self._models = Models(models, self._telemetry)
        self._api_keys = [key.encode() for key in api_keys]
        self._max_body_bytes = max_body_bytes
        self._inline_bytes = _INLINE_BYTES_FAST if self._models.are_fast else _INLINE_BYTES_SLOW
        self._threads = ThreadPoolExecutor(_THREADS, "foreword")

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await live(self._models, self._telemetry, receive, send) if scope["type"] == "lifespan" else None
        exchange = Exchange(dict(scope["headers"]), send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        route = POSTS.get(path)
        status = 200
        try:
            if self._api_keys and path != "/health" and path not in ASSETS:
                self._authorize(exchange.headers.get(b"authorization", b""))
            if route is None or scope["method"] != "POST":
                await self._plain(scope, path, exchange)
            elif isinstance(answer := await self._post(route, await self._read(exchange, receive), exchange), bytes):
                await send(exchange.head(200, [JSON, (b"content-length", b"%d" % len(answer))]))
                await send({"type": "http.response.body", "body": answer})
                self._count(route, exchange)
            else:
                await deliver(answer, exchange, receive)
        except ConnectionAbortedError:
            status = CLIENT_LEFT
        except Exception as error:
            status = await self._fail(error, path, exchange)
        label = path if route or path in PLAIN else "other"
        self._metrics.requests.observe((label, exchange.model, status), perf_counter() - exchange.arrived)

    def _count(self, route: Post, exchange: Exchange) -> None:
        if exchange.tokens:
            self._metrics.tokens[exchange.model, route.operation] += exchange.tokens
        if self._logs_requests and logger.isEnabledFor(INFO):
            fields = {"tokens": exchange.tokens, "elapsed_ms": round((perf_counter() - exchange.arrived) * 1000, 3)}
            emit(INFO, f"{route.operation}.complete", exchange.scope(route.operation), fields)

    async def _fail(self, error: Exception, path: str, exchange: Exchange) -> int:
        route = POSTS.get(path)
        status, body = error_response(error)
        is_generation = route is not None and route.handle is None
        log_failure(
            error, status, exchange.scope(route.operation if route else None), self._logs_requests or is_generation
        )
        if status != 405:
            return await send_error(error, exchange)
        await exchange.respond(status, body, JSON, (b"allow", ", ".join(_methods(path)).encode()))
        return status

    def _authorize(self, header: bytes) -> None:
        scheme, _, key = header.partition(b" ")
        matches = [compare_digest(key, known) for known in self._api_keys]
        if scheme.lower() != b"bearer" or not any(matches):
            raise RequestError("Send the API key as 'Authorization: Bearer KEY'.", code="unauthorized")

    async def _read(self, exchange: Exchange, receive: Receive) -> bytes:
        chunks = []
        size = 0
        declared = int(exchange.headers.get(b"content-length", 0))
        while max(size, declared) <= self._max_body_bytes:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ConnectionAbortedError
            chunks.append(message.get("body", b""))
            size += len(chunks[-1])
            if not message.get("more_body") and size <= self._max_body_bytes:
                return b"".join(chunks)
        raise RequestError(f"The body is larger than {self._max_body_bytes:,} bytes.", code="body_too_large")

    async def _post(self, route: Post, body: bytes, exchange: Exchange) -> bytes | Generation:
        request: Any = body
        if len(body) <= self._inline_bytes and not route.is_slow:
            request = parse_request(body, route.request)
            if not _is_slow_for_its_size(request):
                return self._answer(route, request, exchange)
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._answer, route, request, exchange)

    def _answer(self, route: Post, request: Any, exchange: Exchange) -> bytes | Generation:
        if type(request) is bytes:
            request = parse_request(request, route.request)
        exchange.id = exchange.id or getattr(request, "request_id", None) or new_request_id()
        name, front = self._models.find(request.model)
        request.model = exchange.model = name
        if route.handle is None:
            return self._models.gateway(name).prepare(request, exchange.scope(), exchange.arrived)
        response, exchange.tokens = route.handle(front, request, exchange.id)
        return to_json(response)

    async def _plain(self, scope: Message, path: str, exchange: Exchange) -> None:
        if path not in PLAIN and path not in POSTS and path not in ASSETS:
            raise RequestError("There is no such route. /openapi.json lists them.", code="route_not_found")
        if scope["method"] not in _methods(path):
            raise RequestError(f"Use {_methods(path)[0]} on this route.", code="method_not_allowed")
        if path in ASSETS:
            body, headers = asset(path)
            return await exchange.respond(200, body, *headers)
        body, kind = b"", JSON
        if of_model := PLAIN[path].of_model:
            names = parse_qs(scope["query_string"].decode("latin-1")).get("model", [""])
            exchange.model, front = self._models.find(names[0])
            body = to_json(of_model(front))
        elif path == "/metrics":
            body, kind = self._metrics.text(), (b"content-type", CONTENT_TYPE)
        elif path == "/v1/models":
            body = to_json(self._models.listing())
        elif path == "/engines":
            body = to_json(self._models.engines())
        elif path == "/version":
            body = to_json({"version": __version__})
        elif path == "/openapi.json":
            body = to_json(openapi.document())
        await exchange.respond(200, body, kind)


def _methods(path: str) -> tuple[str, ...]:
    is_read = path in ASSETS or (path in PLAIN and PLAIN[path].method == "GET")
    return ("GET", "HEAD") if is_read else ("POST",)


def _is_slow_for_its_size(request: Any) -> bool:
    """Media may have to be fetched, a template has to be compiled, and each prompt of a batch has its own cost."""
    prompt = getattr(request, "prompt", None)
    is_batch = type(prompt) is list and len(prompt) > 64
    return is_batch or getattr(request, "chat_template", None) is not None or has_media(request)
