"""Sends a generation to its client, for as long as the client is there."""

import asyncio
from contextlib import aclosing, suppress

from foreword.engines import EngineError
from foreword.engines.generation import Generation
from foreword.protocol.responses import to_json
from foreword.server.exchange import JSON, Exchange, Receive
from foreword.server.failures import error_response

_FAREWELL_SECONDS = 0.5


async def deliver(generation: Generation, exchange: Exchange, receive: Receive) -> None:
    """Raises ConnectionAbortedError if the client leaves, once the engine's request has been aborted."""
    task = asyncio.current_task()
    assert task is not None

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    body = None
    watcher = asyncio.create_task(watch())
    try:
        if generation.is_stream:
            await _stream(generation, exchange)
        else:
            body = to_json(await generation.response())
    except asyncio.CancelledError:
        if watcher.done() and not task.uncancel():
            raise ConnectionAbortedError from None
        with suppress(TimeoutError):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                await send_error(EngineError("The server is shutting down. Try again.", "engine_unavailable"), exchange)
        raise
    finally:
        watcher.cancel()
    await (exchange.end_stream() if body is None else exchange.respond(200, body, JSON))


async def _stream(generation: Generation, exchange: Exchange) -> None:
    send = exchange.send
    async with aclosing(generation.chunks()) as chunks:
        async for chunk in chunks:
            if not exchange.is_streaming:
                await exchange.start_stream()  # only now, so that an engine's early error can have its own status
            try:
                await send({"type": "http.response.body", "body": b"data: %b\n\n" % to_json(chunk), "more_body": True})
            except OSError:  # how some ASGI servers tell of a disconnect
                raise ConnectionAbortedError from None


async def send_error(error: Exception, exchange: Exchange) -> int:
    status, body = error_response(error)
    await (exchange.end_stream(body) if exchange.is_streaming else exchange.respond(status, body, JSON))
    return status
