"""Carries requests between any ASGI server and the service."""

from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from typing import Any

from foreword.errors import RequestError
from foreword.server.access import is_loopback
from foreword.server.exchange import Exchange, Header, Response
from foreword.server.lifespan import running
from foreword.server.service import Service

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class App(Service):
    """Serves `models` by name. It can be mounted in any ASGI application."""

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._request(scope, _AsgiChannel(receive, send))
        elif scope["type"] == "lifespan":
            await receive()
            async with running(self.models, self.telemetry):
                await send({"type": "lifespan.startup.complete"})
                await receive()
            await send({"type": "lifespan.shutdown.complete"})

    async def _request(self, scope: Message, channel: "_AsgiChannel") -> None:
        path, headers = scope["path"].removeprefix(scope.get("root_path", "")), dict(scope["headers"])
        exchange = Exchange(scope["method"], path, scope["query_string"], headers, is_loopback(scope.get("server")))
        try:
            answer = self.screen(exchange) or self.answer(exchange, await self._read(exchange, channel), channel)
            await (channel.respond(exchange, answer) if isinstance(answer, Response) else answer)
        except RequestError as error:
            await channel.respond(exchange, self.fail(exchange, error))
        except ConnectionAbortedError:
            self.abandon(exchange)
        finally:
            self.capacity.release(exchange)

    async def _read(self, exchange: Exchange, channel: "_AsgiChannel") -> bytes:
        chunks = []
        size = 0
        while (message := await channel.receive())["type"] != "http.disconnect":
            chunks.append(message.get("body", b""))
            if not message.get("more_body"):
                return b"".join(chunks)
            size += len(chunks[-1])
            self.check_body_size(size)
            self.capacity.hold(exchange, size)
        raise ConnectionAbortedError


class _AsgiChannel:
    def __init__(self, receive: Receive, send: Send) -> None:
        self.receive = receive
        self._send = send

    async def respond(self, exchange: Exchange, response: Response) -> None:
        body = b"".join((response.body, *response.more))
        await self._start(exchange, response.status, [*response.headers, (b"content-length", b"%d" % len(body))])
        await self.stream(body, is_last=True)

    async def start_stream(self, exchange: Exchange, headers: Sequence[Header]) -> None:
        await self._start(exchange, 200, headers)

    async def _start(self, exchange: Exchange, status: int, headers: Sequence[Header]) -> None:
        fields = [*headers, *exchange.added_headers, (b"x-request-id", exchange.id_header())]
        await self._send({"type": "http.response.start", "status": status, "headers": fields})

    async def stream(self, data: bytes, *, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})

    def has_left(self) -> bool:
        return False  # ASGI tells only those who wait for it

    async def departure(self) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass
