"""One OpenTelemetry span for each generation, under the GenAI conventions. It never holds content."""

import re
from typing import Any

from foreword import __version__
from foreword.errors import LoadError
from foreword.protocol.requests import JsonObject
from foreword.telemetry.lines import Scope

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_SETTINGS = ("max_tokens", "temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty")


def incoming_context(scope: Scope) -> dict[str, str]:
    """The caller's trace headers, if they are well formed."""
    if not scope.traceparent or not _TRACEPARENT.fullmatch(scope.traceparent):
        return {}
    return {"traceparent": scope.traceparent, **({"tracestate": scope.tracestate} if scope.tracestate else {})}


class Span:
    def __init__(self, provider: Any, scope: Scope, sampling: JsonObject, is_stream: bool) -> None:
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        operation = "chat" if scope.operation == "chat" else "text_completion"
        attributes = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": scope.backend,
            "gen_ai.conversation.id": scope.session_id,
            "gen_ai.request.model": scope.model,
            "gen_ai.request.stream": is_stream,
            "gen_ai.request.choice.count": sampling.get("n"),
            **{f"gen_ai.request.{name}": sampling.get(name) for name in _SETTINGS},
            "foreword.request_id": scope.request_id,
        }
        propagator, incoming = TraceContextTextMapPropagator(), incoming_context(scope)
        # Its warning about a malformed tracestate would quote it, so that header goes round it.
        parent = propagator.extract({"traceparent": incoming["traceparent"]}) if incoming else None
        self._span = provider.get_tracer("foreword", __version__).start_span(
            f"{operation} {scope.model or ''}".strip(), parent, trace.SpanKind.SERVER, _without_none(attributes)
        )
        self._failed = trace.StatusCode.ERROR
        self.headers = incoming
        propagator.inject(self.headers, trace.set_span_in_context(self._span))

    def end(self, scope: Scope, figures: JsonObject, finish_reasons: list[str], error: str | None) -> None:
        first_token = figures["time_to_first_token_ms"]
        attributes = {
            "gen_ai.response.model": scope.model,
            "gen_ai.response.finish_reasons": finish_reasons or None,
            "gen_ai.response.time_to_first_chunk": first_token and first_token / 1000,
            "gen_ai.usage.input_tokens": figures["prompt_tokens"],
            "gen_ai.usage.output_tokens": figures["tokens"],
            "gen_ai.usage.cache_read.input_tokens": figures["kv_reused_tokens"],
            "error.type": error,
        }
        self._span.set_attributes(_without_none(attributes))
        if error:
            self._span.set_status(self._failed)
        self._span.end()


def _without_none(attributes: JsonObject) -> JsonObject:
    return {name: value for name, value in attributes.items() if value is not None}


def exporting_provider(endpoint: str) -> Any:
    """A tracer provider that sends to an OTLP/HTTP collector."""
    if not endpoint.startswith(("http://", "https://")):
        raise LoadError("--otlp-traces-endpoint takes a URL such as http://127.0.0.1:4318/v1/traces.")
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        raise LoadError("Spans need the otel extra: pip install 'foreword[otel]'.") from None
    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "foreword"}))
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
    return provider
