"""The record of one generation: a start, and exactly one ending."""

import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from logging import INFO, WARNING
from time import perf_counter
from typing import Any, Self, get_args

import msgspec

from foreword.errors import ForewordError, LoadError
from foreword.frontend import Frontend
from foreword.inputs.generate import new_request_id
from foreword.inputs.prompt import Prompt
from foreword.inputs.sampling import sampling_params
from foreword.protocol.requests import ChatRequest, JsonObject
from foreword.reply.events import Event, Finish, collect
from foreword.telemetry.content import PREVIEW_LENGTH, ContentLevel, preview
from foreword.telemetry.lines import Scope, emit, logger
from foreword.telemetry.metrics import Metrics
from foreword.telemetry.spans import Span, incoming_context
from foreword.telemetry.summary import architecture, describe_chat, describe_prompts

_SAMPLING = {"temperature": None, "top_k": 0, "top_p": None, "min_p": None, "seed": None}


@dataclass(frozen=True, slots=True, kw_only=True)
class Telemetry:
    content: ContentLevel = "none"
    metrics: Metrics = field(default_factory=Metrics)
    tracer_provider: Any = None
    """An OpenTelemetry provider. Without one there are no spans."""

    def __post_init__(self) -> None:
        if self.content not in get_args(ContentLevel):
            raise LoadError("content must be one of 'none', 'preview', 'full'.")

    def record(self, front: Frontend, prompt: Prompt, scope: Scope | None = None) -> "Record":
        """For an engine that embeds the library. Generate inside `with`, and `add` to it as you go."""
        room = front.max_model_len and front.max_model_len - prompt.length
        sampling = sampling_params(prompt.request, front.sampling_defaults, room, sys.maxsize)  # it refuses no id
        return Record(self, front, [prompt], sampling, scope or Scope(), perf_counter())


class Record:
    """Entering it is the start. Leaving it is the ending: complete, failed on an error, or else cancelled."""

    def __init__(
        self,
        telemetry: Telemetry,
        front: Frontend,
        prompts: Sequence[Prompt],
        sampling: JsonObject,
        scope: Scope,
        arrived: float,
    ) -> None:
        self._telemetry = telemetry
        self._front = front
        self._prompts = prompts
        self._sampling = sampling
        self._request = request = prompts[0].request
        self.scope = msgspec.structs.replace(
            scope,
            request_id=scope.request_id or request.request_id or new_request_id(),
            session_id=request.session_id or scope.session_id,
            operation="chat" if isinstance(request, ChatRequest) else "generate",
        )
        self._arrived = self._started = arrived
        self._first_token: float | None = None
        self._span: Span | None = None
        self._finish_reasons: dict[int, str] = {}
        self._choices = len(prompts) * (request.n or 1)
        self._events: dict[int, list[Event]] | None = None
        if telemetry.content != "none" and logger.isEnabledFor(WARNING):
            self._events = {}
        self.prompt_tokens = sum(it.length + (it.encoder.length if it.encoder else 0) for it in prompts)
        self.tokens = 0
        self.cached_tokens = 0
        """Set it to the number of prompt tokens whose KV the engine reused."""
        self.is_cache_estimated = False
        self.schedule: Callable[[Callable[[], None]], object] = operator.call
        """Runs the writing of the start event. A loop's `call_soon` moves that behind the engine's request."""
        self._owes_start = False

    @property
    def trace_headers(self) -> dict[str, str]:
        """What carries the trace on to an engine."""
        return self._span.headers if self._span else incoming_context(self.scope)

    def add(self, tokens: int, events: Sequence[Event], choice: int = 0) -> None:
        """Count new tokens, with the events that `Reply` gave for them."""
        self.tokens += tokens
        if self._first_token is None and tokens:
            self._first_token = perf_counter()
        if events and type(last := events[-1]) is Finish:
            self._finish_reasons[choice] = last.reason
        if self._events is not None:
            self._events.setdefault(choice, []).extend(events)

    def __enter__(self) -> Self:
        telemetry = self._telemetry
        self._started = perf_counter()
        if telemetry.tracer_provider is not None:
            self._span = Span(telemetry.tracer_provider, self.scope, self._sampling, bool(self._request.stream))
        telemetry.metrics.running[self.scope.model,] += 1
        self._owes_start = logger.isEnabledFor(INFO)
        if self._owes_start:
            self.schedule(self._log_start)
        return self

    def _log_start(self) -> None:
        if not self._owes_start:
            return
        self._owes_start = False
        request, shows_content = self._request, self._telemetry.content != "none"
        fields = {
            "architecture": architecture(self._front),
            "prompt_tokens": self.prompt_tokens,
            "max_tokens": self._sampling["max_tokens"],
            "stream": bool(request.stream),
            "choices": self._choices,
            "sampling": {name: self._sampling.get(name, unset) for name, unset in _SAMPLING.items()},
        }
        if isinstance(request, ChatRequest):
            fields |= describe_chat(request, shows_content)
        else:
            fields |= describe_prompts(self._prompts, shows_content)
        emit(INFO, f"{self.scope.operation}.start", self.scope, fields)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        now, scope = perf_counter(), self.scope
        self._log_start()
        code = None
        if isinstance(error, Exception):  # its message could quote the prompt
            code = getattr(error, "code", "error") if isinstance(error, ForewordError) else type(error).__name__
        outcome = "failed" if code else "complete" if len(self._finish_reasons) >= self._choices else "cancelled"
        self._count(outcome, now)
        level = INFO if outcome == "complete" else WARNING
        is_logged = logger.isEnabledFor(level)
        if not (is_logged or self._span):
            return
        figures = self._figures(now)
        reasons = [reason for _, reason in sorted(self._finish_reasons.items())]
        if self._span:
            self._span.end(scope, figures, reasons, code)
        if is_logged:
            figures["finish_reason"] = "error" if code else reasons[0] if outcome == "complete" else outcome
            figures |= {"finish_reasons": reasons} if self._choices > 1 else {}
            figures |= {"error": code} if code else {}
            if self._events is not None:
                figures["replies"] = [self._shown(events) for _, events in sorted(self._events.items())]
            emit(level, f"{scope.operation}.{outcome}", scope, figures)

    def _count(self, outcome: str, now: float) -> None:
        metrics, scope = self._telemetry.metrics, self.scope
        model = scope.model
        metrics.running[model,] -= 1
        metrics.generations[model, scope.backend, scope.operation, outcome] += 1
        metrics.tokens[model, "prompt"] += self.prompt_tokens
        metrics.tokens[model, "cached"] += self.cached_tokens
        metrics.tokens[model, "completion"] += self.tokens
        metrics.stages.observe((model, "prepare"), self._started - self._arrived)
        if self._first_token is not None:
            metrics.stages.observe((model, "first_token"), self._first_token - self._started)
            metrics.stages.observe((model, "decode"), now - self._first_token)

    def _figures(self, now: float) -> JsonObject:
        elapsed, first = now - self._arrived, self._first_token
        return {
            "tokens": self.tokens,
            "prompt_tokens": self.prompt_tokens,
            "kv_reused_tokens": self.cached_tokens,
            "kv_reused_percent": round(100 * self.cached_tokens / max(self.prompt_tokens, 1), 1),
            "kv_reused_is_estimate": self.is_cache_estimated,
            "time_to_first_token_ms": None if first is None else round((first - self._arrived) * 1000, 3),
            "elapsed_ms": round(elapsed * 1000, 3),
            "tokens_per_second": round(self.tokens / elapsed, 1) if elapsed else 0.0,
        }

    def _shown(self, events: list[Event]) -> JsonObject:
        whole = collect(events)
        limit = None if self._telemetry.content == "full" else PREVIEW_LENGTH
        return {
            "content": preview(whole.content or "", limit),
            "reasoning": preview(whole.reasoning or "", limit),
            "tool_calls": [
                {"name": preview(call.name)["text"], "arguments": preview(call.arguments, limit)}
                for call in whole.tool_calls
            ],
        }
