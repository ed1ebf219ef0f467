"""The routes, as plain functions of a model and a parsed request. One table drives the app and its OpenAPI document."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec import Raw

from foreword.frontend import Frontend
from foreword.inputs.prompt import Prompt
from foreword.protocol.histories import Shared
from foreword.protocol.replies import DerenderChatRequest, DerenderCompletionRequest
from foreword.protocol.requests import ChatRequest, CompletionRequest, DetokenizeRequest, JsonObject, TokenizeRequest
from foreword.protocol.responses import DetokenizeResponse, GenerateRequest, ModelList, TokenizeResponse
from foreword.server.explanations import DiffRequest, diff, explain


@dataclass(frozen=True, slots=True)
class Post:
    summary: str
    request: type[Any]
    response: Any
    operation: str
    handle: Callable[[Frontend, Any, str], tuple[Any, int]] | None = None
    """Takes the model, the request and its id; gives the response and a count of tokens. None if an engine answers."""
    is_slow: bool = False
    """Whether even a small request goes to a thread."""


def render_chat(front: Frontend, request: ChatRequest, request_id: str) -> tuple[Prompt, GenerateRequest]:
    prompt = front.chat(request)
    result: Any = front.generate_request(prompt, f"chatcmpl-{request_id}")
    result.token_ids = (prompt.encoder or prompt).ids_for_json()
    if type(request.tools) is Shared:
        result.parse_context.tools = Raw(request.tools.json)
    return prompt, result


def _render_chat(front: Frontend, request: ChatRequest, request_id: str) -> tuple[GenerateRequest, int]:
    prompt, result = render_chat(front, request, request_id)
    return result, len(prompt.token_ids)


def _render_completion(
    front: Frontend, request: CompletionRequest, request_id: str
) -> tuple[list[GenerateRequest], int]:
    prompts = front.completion(request)
    suffixes = [""] if len(prompts) == 1 else [f"-{index}" for index in range(len(prompts))]
    results = [
        front.generate_request(prompt, f"cmpl-{request_id}{suffix}")
        for prompt, suffix in zip(prompts, suffixes, strict=True)
    ]
    return results, sum(len(prompt.token_ids) for prompt in prompts)


def _tokenize(front: Frontend, request: TokenizeRequest, _: str) -> tuple[TokenizeResponse, int]:
    result = front.tokenize(request)
    return result, result.count


POSTS = {
    "/v1/chat/completions": Post("Answer a chat request, whole or as a stream", ChatRequest, JsonObject, "chat"),
    "/v1/completions": Post("Complete a prompt, whole or as a stream", CompletionRequest, JsonObject, "generate"),
    "/v1/chat/completions/render": Post("Render a chat request", ChatRequest, GenerateRequest, "render", _render_chat),
    "/v1/completions/render": Post(
        "Render a completion request", CompletionRequest, list[GenerateRequest], "render", _render_completion
    ),
    "/v1/chat/completions/derender": Post(
        "Turn generated token ids into a chat response, or into a chunk of one",
        DerenderChatRequest,
        JsonObject,
        "derender",
        lambda front, request, _: (front.derender_chat(request), 0),
    ),
    "/v1/completions/derender": Post(
        "Turn generated token ids into a completion response, or into a chunk of one",
        DerenderCompletionRequest,
        JsonObject,
        "derender",
        lambda front, request, _: (front.derender_completion(request), 0),
    ),
    "/tokenize": Post(
        "Count the tokens of a prompt or a chat", TokenizeRequest, TokenizeResponse, "tokenize", _tokenize
    ),
    "/detokenize": Post(
        "Turn token ids into text",
        DetokenizeRequest,
        DetokenizeResponse,
        "detokenize",
        lambda front, request, _: (DetokenizeResponse(front.decode(request.tokens)), len(request.tokens)),
    ),
    "/explain": Post("Say where a chat's tokens came from", ChatRequest, JsonObject, "explain", explain, is_slow=True),
    "/diff": Post(
        "Find the first token at which two chats differ", DiffRequest, JsonObject, "diff", diff, is_slow=True
    ),
}


@dataclass(frozen=True, slots=True)
class Plain:
    """A route without a request body."""

    summary: str
    response: Any = JsonObject
    of_model: Callable[[Frontend], Any] | None = None
    """The answer of a route that takes `?model=`."""
    method: str = "GET"


def _clear_media_cache(front: Frontend) -> JsonObject:
    front.clear_media_cache()
    return {}


PLAIN = {
    "/health": Plain("Answer 200 once the models are loaded", None),
    "/version": Plain("The version of Foreword"),
    "/v1/models": Plain("List the models and adapters", ModelList),
    "/engines": Plain("The kind of engine behind each model, or null"),
    "/metrics": Plain("Counts and times, in Prometheus' text format", None),
    "/tokenizer_info": Plain("The tokenizer's config and chat template", of_model=Frontend.tokenizer_info),
    "/media_cache": Plain("What this worker's media cache holds", of_model=lambda front: front.media_cache_stats()),
    "/reset_mm_cache": Plain("Empty this worker's media cache", of_model=_clear_media_cache, method="POST"),
    "/openapi.json": Plain("This document"),
}
