"""OpenAI's two completion calls, for one model on one engine."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from time import perf_counter

import msgspec

from foreword.engines.engine import Engine, Job, rendered
from foreword.engines.generation import Generation
from foreword.engines.prefixes import Prefixes
from foreword.errors import RequestError
from foreword.frontend import Frontend
from foreword.inputs.generate import new_request_id
from foreword.inputs.prompt import Prompt
from foreword.protocol.parsing import RawRequest, parse_request
from foreword.protocol.requests import ChatRequest, CompletionRequest, JsonObject, PromptRequest
from foreword.telemetry import Record, Scope, Telemetry

MAX_CHOICES = 128
_RENDER_ONLY = ("prompt_logprobs", "kv_transfer_params", "ec_transfer_params", "routed_experts_prompt_start")
_HOSTED = ("web_search_options", "moderation")

Chunks = AsyncGenerator[JsonObject, None]
Source = ChatRequest | CompletionRequest | Prompt


class Gateway:
    """Requests are dicts or JSON, or a prompt that `front` has prepared. Use it from one event loop at a time."""

    def __init__(
        self,
        front: Frontend,
        engine: Engine,
        *,
        model: str | None = None,
        is_adapter: bool = False,
        telemetry: Telemetry | None = None,
    ) -> None:
        """`model` is the name in responses and events. An adapter must have the same name at the engine."""
        self._front = front
        self._engine = engine
        self._model = model or "default"
        self._adapter = model if is_adapter else None
        self._telemetry = telemetry or Telemetry()
        self._prefixes = Prefixes()

    async def chat(self, request: RawRequest | Prompt, scope: Scope | None = None) -> JsonObject:
        return await (await self._prepared(request, ChatRequest, scope, False)).response()

    async def completion(self, request: RawRequest | Prompt, scope: Scope | None = None) -> JsonObject:
        return await (await self._prepared(request, CompletionRequest, scope, False)).response()

    def chat_stream(self, request: RawRequest | Prompt, scope: Scope | None = None) -> Chunks:
        """Closing the generator aborts the engine's request."""
        return self._stream(request, ChatRequest, scope)

    def completion_stream(self, request: RawRequest | Prompt, scope: Scope | None = None) -> Chunks:
        return self._stream(request, CompletionRequest, scope)

    async def _stream(
        self, request: RawRequest | Prompt, kind: type[ChatRequest | CompletionRequest], scope: Scope | None
    ) -> Chunks:
        async with aclosing((await self._prepared(request, kind, scope, True)).chunks()) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _prepared(
        self,
        request: RawRequest | Prompt,
        kind: type[ChatRequest | CompletionRequest],
        scope: Scope | None,
        is_stream: bool,
    ) -> Generation:
        def prepare() -> Generation:
            if isinstance(request, Prompt):
                return self.prepare(request, scope)
            parsed = parse_request(request, kind)
            if parsed.stream and not is_stream:
                raise RequestError("call chat_stream or completion_stream for a stream.", "stream")
            return self.prepare(msgspec.structs.replace(parsed, stream=is_stream), scope)

        return await asyncio.to_thread(prepare)

    def prepare(self, source: Source, scope: Scope | None = None, arrived: float | None = None) -> Generation:
        """All the work before the engine, in any thread. `arrived` is the request's `time.perf_counter()`."""
        arrived, front = arrived or perf_counter(), self._front
        request = source.request if isinstance(source, Prompt) else source
        _check(request)
        if isinstance(source, Prompt):
            prompts = [source]
        else:
            prompts = [front.chat(source)] if isinstance(source, ChatRequest) else front.completion(source)
        _check_choices(len(prompts) * (request.n or 1))
        scope = msgspec.structs.replace(scope or Scope(), model=self._model, backend=self._engine.name)
        # Callers may repeat an id, and engines refuse that.
        unique = new_request_id()
        scope.request_id = scope.request_id or request.request_id or unique
        jobs = [
            Job(front, prompt, rendered(front, prompt, f"{scope.request_id}-{unique}-{index}", "none"), self._adapter)
            for index, prompt in enumerate(prompts)
        ]
        plans = [(job, self._engine.plan(job)) for job in jobs]
        record = Record(self._telemetry, front, prompts, jobs[0].request.sampling_params, scope, arrived)
        prefix = "chatcmpl" if isinstance(request, ChatRequest) else "cmpl"
        return Generation(f"{prefix}-{scope.request_id}", plans, record, self._prefixes)


def _check(request: PromptRequest) -> None:
    for name in _RENDER_ONLY:
        if getattr(request, name) is not None:
            raise RequestError("a response has no place for its result. Remove it, or use the render routes.", name)
    if request.return_weight_versions:
        raise RequestError("they are not passed on. Remove it, or use the render routes.", "return_weight_versions")
    if isinstance(request, ChatRequest):
        if request.echo:
            raise RequestError("only a completion can repeat its prompt. Remove it.", "echo")
        for name in _HOSTED:
            if getattr(request, name) is not None:
                raise RequestError("it needs a service of OpenAI's. Remove it.", name)


def _check_choices(count: int) -> None:
    if count > MAX_CHOICES:
        raise RequestError(f"n times the number of prompts may be at most {MAX_CHOICES}. Send several requests.", "n")
