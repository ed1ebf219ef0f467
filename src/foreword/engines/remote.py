"""What the engines behind a URL share: sending a job, and reading their events and errors."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from foreword.engines.engine import EngineError, ErrorCode, Job, Step, Steps
from foreword.engines.http import Client
from foreword.protocol.requests import JsonObject
from foreword.protocol.responses import to_json

TIMEOUT_SECONDS = 300.0
_CODES: dict[int, ErrorCode] = {
    **dict.fromkeys([400, 413, 422], "engine_refused"),
    429: "engine_busy",
    503: "engine_unavailable",
}

Reader = Callable[[bytes, Step], None]
"""Adds one event to a step. It raises msgspec's error on an event of another shape."""


class RemoteEngine:
    name: str
    path: str

    def __init__(self, url: str, *, api_key: str | None = None, timeout: float = TIMEOUT_SECONDS) -> None:
        """`timeout` is how many seconds the engine may stay silent."""
        self._client = Client(url, api_key, timeout)

    def close(self) -> None:
        self._client.close()

    def _streams(self, job: Job, shared: JsonObject, choices: Iterable[tuple[JsonObject, Reader]]) -> list[Steps]:
        """A body is the `shared` fields, which are large and written once, and those of its choice."""
        start = to_json(shared)[:-1]
        return [self._steps(job, [start, b"," + to_json(own)[1:]], read) for own, read in choices]

    async def _steps(self, job: Job, body: list[bytes], read: Reader) -> Steps:
        connection = await self._client.request("POST", self.path, body, job.headers)
        try:
            if connection.status != 200:
                raise reported_error(b"".join(await connection.events()), connection.status)
            while events := await connection.events():
                step = Step()
                for event in events:
                    try:
                        read(event, step)
                    except (msgspec.DecodeError, UnicodeDecodeError):
                        yield step
                        raise reported_error(event, 200) from None
                yield step
        finally:
            self._client.release(connection)


def reported_error(data: bytes, status: int) -> EngineError:
    """From an error response, or from an event that is not a step."""
    try:
        error: Any = msgspec.json.decode(data)["error"]
    except (ValueError, LookupError, TypeError, RecursionError):
        error = None
    if isinstance(error, dict):
        status = error["code"] if status == 200 and type(error.get("code")) is int else status
        error = error.get("message")
    return engine_error(error if isinstance(error, str) else None, status)


def engine_error(message: str | None, status: int) -> EngineError:
    if status in (401, 403):  # its message may quote our key
        return EngineError("The engine refused the server's key. Check --engine-api-key.")
    code = _CODES.get(status, "engine_failed")
    if message is None:
        advice = "Check the kind and URL of --engine; vLLM needs --enable-scale-out or --tokens-only."
        return EngineError(f"The engine's answer (status {status}) is not one that its kind gives. {advice}", code)
    return EngineError(f"The engine says: {message[:1000]}", code)
