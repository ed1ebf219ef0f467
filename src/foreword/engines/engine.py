"""What every engine adapter takes and gives."""

from collections.abc import AsyncGenerator, Container
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

from msgspec import Struct, structs

from foreword.errors import ForewordError, RequestError
from foreword.frontend import Frontend
from foreword.inputs.prompt import Prompt
from foreword.media.expander import Payload
from foreword.protocol.replies import TokenLogprob
from foreword.protocol.requests import JsonObject
from foreword.protocol.responses import GenerateRequest
from foreword.reply.pieces import Pieces

ErrorCode = Literal["engine_unavailable", "engine_timeout", "engine_failed", "engine_refused", "engine_busy"]

# The fields that only some engines honour, each with the value that asks for nothing.
OPTIONAL_FIELDS: JsonObject = {
    "min_tokens": 0,
    "allowed_token_ids": None,
    "bad_words": [],
    "logprob_token_ids": [],
    "thinking_token_budget": -1,
    "repetition_detection": {},
    "stream_interval": 1,
    "watermarking": False,
    "vllm_xargs": {},
    "cache_salt": None,
    "priority": 0,
}


class EngineError(ForewordError):
    """The engine could not answer. The message may quote the engine, so it is for the caller and never for a log."""

    def __init__(self, message: str, code: ErrorCode = "engine_failed") -> None:
        super().__init__(message)
        self.message = message
        self.code = code


class Step(Struct, gc=False):
    """What one choice has produced since the last step."""

    ids: list[int] = []
    logprobs: list[TokenLogprob] = []
    finish_reason: str | None = None
    cached_tokens: int | None = None
    prompt_logprobs: list[TokenLogprob | None] | None = None
    """They come with the first ids, or before."""
    unseen_tokens: int = 0
    """How many more tokens the engine generated than `ids` shows."""


Steps = AsyncGenerator[Step, None]


@dataclass(slots=True)
class Job:
    """One prompt to generate from."""

    front: Frontend
    prompt: Prompt
    request: GenerateRequest
    """Its features hold no tensors, as each engine takes media in a form of its own."""
    adapter: str | None = None
    """The name of the LoRA adapter that was asked for."""
    headers: dict[str, str] = field(default_factory=dict)
    """The trace and the session, filled in by the time that steps are read."""

    @property
    def pieces(self) -> Pieces:
        return self.front.pieces

    def seeds(self) -> list[int | None]:
        """One for each choice. They count up from the request's, as vLLM's do, within a signed 64 bits."""
        seed, count = self.prompt.request.seed, self.prompt.request.n or 1
        return [None if seed is None else (seed + index + 2**63) % 2**64 - 2**63 for index in range(count)]

    def refuse_all_but(self, honoured: Container[str], engine: str) -> None:
        """`honoured` names optional fields, and the needs that are listed below."""
        prompt, request, sampling = self.prompt, self.prompt.request, self.request.sampling_params
        for name, neutral in OPTIONAL_FIELDS.items():
            if (value := getattr(request, name)) is not None and value != neutral and name not in honoured:
                raise unsupported(engine, "honour this field", "Remove it", name)
        is_chat = hasattr(request, "messages")
        source, top = ("messages", "top_logprobs") if is_chat else ("prompt", "logprobs")
        needs = (
            ("media", bool((prompt.encoder or prompt).media), "take images, audio or video", "Send text only", source),
            ("embeds", prompt.embeds is not None, "take embeddings", "Send text or token ids", "prompt_embeds"),
            ("encoder", prompt.encoder is not None, "run an encoder-decoder model", "Use the local engine", source),
            ("adapter", self.adapter is not None, "choose an adapter by name", "Ask for the base model", "model"),
            ("prompt_logprobs", "prompt_logprobs" in sampling, "score a prompt", "Remove echo or logprobs", "echo"),
            ("all_logprobs", sampling.get("logprobs") == -1, "give every token's logprob", "Ask for a number", top),
        )
        for name, is_needed, what, fix, param in needs:
            if is_needed and name not in honoured:
                raise unsupported(engine, what, fix, param)


def rendered(front: Frontend, prompt: Prompt, request_id: str, payload: Payload) -> GenerateRequest:
    if (prompt.encoder or prompt).media:
        prompt = replace(prompt, request=structs.replace(prompt.request, mm_payload=payload))
    return front.generate_request(prompt, request_id)


def unsupported(engine: str, what: str, fix: str, param: str) -> RequestError:
    return RequestError(f"the {engine} engine cannot {what}. {fix}.", param, "unsupported_by_engine")


class Engine(Protocol):
    name: str

    def plan(self, job: Job) -> list[Steps]:
        """Refuse what the engine cannot do, or give a stream for each choice. It may be called in any thread.

        Nothing is sent until a stream is read, and closing one aborts its request. Stops are the gateway's work.
        """

    def close(self) -> None:
        """Let go of connections and threads."""
