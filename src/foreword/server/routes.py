"""The routes, as plain functions of a model and a parsed request. One table drives the app and its OpenAPI document."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from foreword.frontend import Frontend
from foreword.protocol.replies import DerenderChatRequest, DerenderCompletionRequest
from foreword.protocol.requests import ChatRequest, CompletionRequest, DetokenizeRequest, JsonObject, TokenizeRequest
from foreword.protocol.responses import DetokenizeResponse, GenerateRequest, ModelList, TokenizeResponse


@dataclass(frozen=True, slots=True)
class Post:
    summary: str
    request: type[Any]
    response: Any
    handle: Callable[[Frontend, Any, str], Any]
    """Takes the model, the request and its id."""


def _render_chat(front: Frontend, request: ChatRequest, request_id: str) -> GenerateRequest:
    prompt = front.chat(request)
    result = front.generate_request(prompt, f"chatcmpl-{request_id}")
    result.token_ids = prompt.ids_for_json()  # type: ignore[assignment]
    return result


def _render_completion(front: Frontend, request: CompletionRequest, request_id: str) -> list[GenerateRequest]:
    prompts = front.completion(request)
    suffixes = [""] if len(prompts) == 1 else [f"-{index}" for index in range(len(prompts))]
    return [
        front.generate_request(prompt, f"cmpl-{request_id}{suffix}")
        for prompt, suffix in zip(prompts, suffixes, strict=True)
    ]


POSTS = {
    "/v1/chat/completions/render": Post("Render a chat request", ChatRequest, GenerateRequest, _render_chat),
    "/v1/completions/render": Post(
        "Render a completion request", CompletionRequest, list[GenerateRequest], _render_completion
    ),
    "/v1/chat/completions/derender": Post(
        "Turn generated token ids into a chat response, or into a chunk of one",
        DerenderChatRequest,
        JsonObject,
        lambda front, request, _: front.derender_chat(request),
    ),
    "/v1/completions/derender": Post(
        "Turn generated token ids into a completion response, or into a chunk of one",
        DerenderCompletionRequest,
        JsonObject,
        lambda front, request, _: front.derender_completion(request),
    ),
    "/tokenize": Post(
        "Count the tokens of a prompt or a chat",
        TokenizeRequest,
        TokenizeResponse,
        lambda front, request, _: front.tokenize(request),
    ),
    "/detokenize": Post(
        "Turn token ids into text",
        DetokenizeRequest,
        DetokenizeResponse,
        lambda front, request, _: DetokenizeResponse(front.decode(request.tokens)),
    ),
}

# A summary and the type of the response.
GETS: dict[str, tuple[str, Any]] = {
    "/health": ("Answer 200 once the models are loaded", None),
    "/version": ("The version of Foreword", JsonObject),
    "/v1/models": ("List the models and adapters", ModelList),
    "/tokenizer_info": ("The tokenizer's config and chat template", JsonObject),
    "/openapi.json": ("This document", JsonObject),
}
