"""Sends a generation to its client, for as long as the client is there."""

import asyncio
from contextlib import aclosing, suppress

from foreword.engines import EngineError
from foreword.engines.generation import Generation
from foreword.protocol.responses import to_json
from foreword.server.exchange import Channel, Exchange, Response
from foreword.server.failures import error_response

_FAREWELL_SECONDS = 0.5
_EVENTS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_DONE = b"data: [DONE]\n\n"


async def deliver(generation: Generation, exchange: Exchange, channel: Channel) -> None:
    """Raises ConnectionAbortedError if the client leaves, once the engine's request has been aborted."""
    task = asyncio.current_task()
    assert task is not None

    async def watch() -> None:
        await channel.departure()
        task.cancel()

    body = None
    watcher = asyncio.create_task(watch())
    try:
        if generation.is_stream:
            await _stream(generation, exchange, channel)
        else:
            body = to_json(await generation.response())
    except asyncio.CancelledError:
        if watcher.done() and not task.uncancel():
            raise ConnectionAbortedError from None
        await send_farewell(exchange, channel)
        raise
    finally:
        watcher.cancel()
    await (channel.stream(_DONE, is_last=True) if body is None else channel.respond(exchange, Response(200, body)))


async def _stream(generation: Generation, exchange: Exchange, channel: Channel) -> None:
    async with aclosing(generation.chunks()) as chunks:
        async for chunk in chunks:
            if not exchange.is_streaming:
                exchange.is_streaming = True
                await channel.start_stream(exchange, _EVENTS)  # only now, so that an early error has its own status
            try:
                await channel.stream(b"data: %b\n\n" % to_json(chunk))
            except OSError:
                raise ConnectionAbortedError from None


async def send_farewell(exchange: Exchange, channel: Channel) -> None:
    """For a request that shutdown cuts short."""
    farewell = error_response(EngineError("The server is shutting down. Try again.", "engine_unavailable"))
    with suppress(TimeoutError):
        async with asyncio.timeout(_FAREWELL_SECONDS):
            await send_error(farewell, exchange, channel)


async def send_error(error: Response, exchange: Exchange, channel: Channel) -> None:
    if exchange.is_streaming:
        await channel.stream(b"data: %b\n\n%b" % (error.body, _DONE), is_last=True)
    else:
        await channel.respond(exchange, error)
