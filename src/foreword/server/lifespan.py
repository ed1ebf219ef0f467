"""What runs from the server's start to its end."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from foreword.server.models import Models
from foreword.telemetry import Metrics, Telemetry
from foreword.telemetry.metrics import PUBLISH_SECONDS
from foreword.telemetry.output import STDERR

_LAST_WORDS_SECONDS = 2


@asynccontextmanager
async def running(models: Models, telemetry: Telemetry) -> AsyncIterator[None]:
    metrics = telemetry.metrics
    publisher = asyncio.create_task(_publish(metrics))
    try:
        with STDERR.in_background():
            yield
    finally:
        publisher.cancel()
    # The server has drained, or has cancelled what was left. Those still owe an error and an ending.
    with suppress(TimeoutError):
        async with asyncio.timeout(_LAST_WORDS_SECONDS):
            while any(metrics.running.values()):
                await asyncio.sleep(0.01)
    models.close()
    with suppress(OSError):
        metrics.publish()
    if flush := getattr(telemetry.tracer_provider, "force_flush", None):
        flush(_LAST_WORDS_SECONDS * 1000)


async def _publish(metrics: Metrics) -> None:
    while metrics.file:
        with suppress(OSError):  # a full disk may pass
            metrics.publish()
        await asyncio.sleep(PUBLISH_SECONDS)
