"""Answers requests, whatever carries them. What is quick is answered at once, without a task or a thread."""

from collections.abc import Coroutine, Mapping, Sequence
from functools import partial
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
from foreword.protocol.histories import Histories, Lead, Shared
from foreword.protocol.responses import to_json
from foreword.server import openapi
from foreword.server.access import Access
from foreword.server.assets import ASSETS, asset
from foreword.server.capacity import MAX_REQUESTS, Capacity
from foreword.server.completions import deliver, send_error
from foreword.server.exchange import JSON, Channel, Exchange, Response
from foreword.server.failures import CLIENT_LEFT, error_response, log_failure
from foreword.server.models import Models, ServedModel
from foreword.server.routes import PLAIN, POSTS, Post
from foreword.server.routines import MAX_PLAIN_BYTES, Routines
from foreword.server.threads import Threads
from foreword.telemetry import Telemetry
from foreword.telemetry.lines import emit, logger
from foreword.telemetry.metrics import CONTENT_TYPE

MAX_BODY_BYTES = 64 << 20
# This many new bytes take about a millisecond, which is less trouble on the loop than a hop to a thread.
_INLINE_BYTES_FAST, _INLINE_BYTES_SLOW = 128 << 10, 4 << 10
_KNOWN_BYTES_PER_NEW = 16  # the ratio of their costs
_RENDER_CHAT = "/v1/chat/completions/render"


class Service:
    def __init__(
        self,
        models: Mapping[str, Frontend | ServedModel],
        *,
        api_keys: Sequence[str] = (),
        allowed_origins: Sequence[str] = (),
        allowed_hosts: Sequence[str] = (),
        max_body_bytes: int = MAX_BODY_BYTES,
        max_requests: int = MAX_REQUESTS,
        telemetry: Telemetry | None = None,
        log_requests: bool = False,
    ) -> None:
        self.telemetry = telemetry or Telemetry()
        self.models = Models(models, self.telemetry)
        self.capacity = Capacity(max_requests, max_body_bytes)
        self._metrics = self.telemetry.metrics
        self._logs_requests = log_requests
        self._access = Access(api_keys, allowed_origins, allowed_hosts)
        self._max_body_bytes = max_body_bytes
        self._histories = Histories()
        self._inline_bytes = _INLINE_BYTES_FAST if self.models.are_fast else _INLINE_BYTES_SLOW
        self._routines = {
            _RENDER_CHAT: Routines(self._identify, of_chats=True),
            "/v1/completions/render": Routines(self._identify, of_chats=False),
        }
        self._plain_bytes = min(self._inline_bytes, MAX_PLAIN_BYTES)
        self._threads = Threads()

    def screen(self, exchange: Exchange) -> Response | None:
        """The answer, if the request's head settles it. Otherwise its body goes to `answer`."""
        try:
            if b"x-request-id" in exchange.headers:
                exchange.id = exchange.header(b"x-request-id")
            response = self._access.check(exchange)
            if response is None and exchange.method == "POST" and exchange.path in POSTS:
                self.check_body_size(int(exchange.headers.get(b"content-length", 0)))
                exchange.is_admitted = True
                return None
            response = response or self._plain(exchange)
        except Exception as error:
            return self.fail(exchange, error)
        self._count(exchange, response.status)
        return response

    def check_body_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise RequestError(f"The body is larger than {self._max_body_bytes:,} bytes.", code="body_too_large")

    def answer(self, exchange: Exchange, body: bytes, channel: Channel) -> Response | Coroutine[Any, Any, None]:
        """A coroutine sends the answer itself. The caller then releases the request's capacity."""
        route = POSTS[exchange.path]
        size = len(body)
        try:
            if size > self._max_body_bytes:
                self.check_body_size(size)
            routines = self._routines.get(exchange.path)
            if routines and size <= self._plain_bytes and (rendered := routines.render_plain(body, exchange)):
                self._count(exchange, 200, route)
                return rendered
            work: Any = body
            lead = self._histories.find(body)
            cost = size if lead is None else size - lead.known + lead.known // _KNOWN_BYTES_PER_NEW
            if cost <= self._inline_bytes and not route.is_slow:
                work = self._histories.parse(body, route.request, lead)
                is_quick = size <= self._inline_bytes or type(getattr(work, "messages", None)) is Shared
                if is_quick and not _is_slow_for_its_size(work):  # a body may only have looked known
                    rendered = routines.render(work, exchange) if routines and exchange.path == _RENDER_CHAT else None
                    work = rendered or self._work(route, work, exchange)
                    if type(work) is Response:
                        self._count(exchange, 200, route)
                        return work
            self.capacity.hold(exchange, size)
        except Exception as error:
            return self.fail(exchange, error)
        return self._answer_later(route, work, lead, exchange, channel)

    async def _answer_later(
        self, route: Post, work: Any, lead: Lead | None, exchange: Exchange, channel: Channel
    ) -> None:
        """`work` is as far as the request has come: its bytes, its parsed form, or a generation."""
        try:
            if not isinstance(work, Generation):
                work = await self._threads.run(partial(self._work, route, work, exchange, lead), exchange, channel)
            await (deliver(work, exchange, channel) if type(work) is not Response else channel.respond(exchange, work))
        except ConnectionAbortedError:
            self.abandon(exchange)
        except Exception as error:
            await send_error(self.fail(exchange, error), exchange, channel)
        else:
            self._count(exchange, 200, route if route.handle else None)

    def _work(self, route: Post, request: Any, exchange: Exchange, lead: Lead | None = None) -> Response | Generation:
        if type(request) is bytes:
            request = self._histories.parse(request, route.request, lead)
        request_id, name, front = self._identify(request, exchange)
        if route.handle is None:
            return self.models.gateway(name).prepare(request, exchange.scope(), exchange.arrived)
        response, exchange.tokens = route.handle(front, request, request_id)
        return Response(200, to_json(response))

    def _identify(self, request: Any, exchange: Exchange) -> tuple[str, str, Frontend]:
        """The request's id, and its model with the name."""
        exchange.id = request_id = exchange.id or getattr(request, "request_id", None) or new_request_id()
        name, front = self.models.find(request.model)
        request.model = exchange.model = name
        return request_id, name, front

    def fail(self, exchange: Exchange, error: Exception) -> Response:
        route, response = POSTS.get(exchange.path), error_response(error)
        logs_refusals = self._logs_requests or (route is not None and route.handle is None)
        log_failure(error, response.status, exchange.scope(route.operation if route else None), logs_refusals)
        if response.status == 405:
            response.headers = [*JSON, (b"allow", ", ".join(_methods(exchange.path)).encode())]
        self._count(exchange, response.status)
        return response

    def abandon(self, exchange: Exchange) -> None:
        self._count(exchange, CLIENT_LEFT)

    def _count(self, exchange: Exchange, status: int, done: Post | None = None) -> None:
        path, elapsed = exchange.path, perf_counter() - exchange.arrived
        label = path if path in POSTS or path in PLAIN else "other"
        self._metrics.requests.observe((label, exchange.model, status), elapsed)
        if done is None:
            return
        if exchange.tokens:
            self._metrics.tokens[exchange.model, done.operation] += exchange.tokens
        if self._logs_requests and logger.isEnabledFor(INFO):
            fields = {"tokens": exchange.tokens, "elapsed_ms": round(elapsed * 1000, 3)}
            emit(INFO, f"{done.operation}.complete", exchange.scope(done.operation), fields)

    def _plain(self, exchange: Exchange) -> Response:
        path = exchange.path
        if path not in PLAIN and path not in POSTS and path not in ASSETS:
            raise RequestError("There is no such route. /openapi.json lists them.", code="route_not_found")
        if exchange.method not in _methods(path):
            raise RequestError(f"Use {_methods(path)[0]} on this route.", code="method_not_allowed")
        if path in ASSETS:
            return Response(200, *asset(path))
        if of_model := PLAIN[path].of_model:
            names = parse_qs(exchange.query.decode("latin-1")).get("model", [""])
            exchange.model, front = self.models.find(names[0])
            return Response(200, to_json(of_model(front)))
        match path:
            case "/metrics":
                return Response(200, self._metrics.text(), [(b"content-type", CONTENT_TYPE)])
            case "/v1/models":
                return Response(200, to_json(self.models.listing()))
            case "/engines":
                return Response(200, to_json(self.models.engines()))
            case "/version":
                return Response(200, to_json({"version": __version__}))
            case "/openapi.json":
                return Response(200, to_json(openapi.document()))
        return Response(200, b"")


def _methods(path: str) -> tuple[str, ...]:
    is_read = path in ASSETS or (path in PLAIN and PLAIN[path].method == "GET")
    return ("GET", "HEAD") if is_read else ("POST",)


def _is_slow_for_its_size(request: Any) -> bool:
    """Media may have to be fetched, a template has to be compiled, and each prompt of a batch has its own cost."""
    prompt = getattr(request, "prompt", None)
    is_batch = type(prompt) is list and len(prompt) > 64
    if is_batch or getattr(request, "chat_template", None) is not None:
        return True
    messages = getattr(request, "messages", None)
    return messages.has_parts and has_media(request) if type(messages) is Shared else has_media(request)
