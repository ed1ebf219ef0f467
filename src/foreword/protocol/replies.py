"""What an engine generated, as vLLM's `/inference/v1/generate` gives it, and the requests to derender it."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from foreword.protocol.requests import MAX_BATCH, ChatRequest, CompletionRequest, Count, Ids, JsonObject


class Candidate(Struct, gc=False):
    token_id: Count
    logprob: float
    rank: int | None = None


class TokenLogprob(Candidate):
    top_logprobs: list[Candidate] = []


class GeneratedLogprobs(Struct):
    content: list[TokenLogprob] | None = None


class PromptLogprob(Struct, gc=False):
    logprob: float
    rank: int | None = None


class GeneratedChoice(Struct):
    index: Count = 0
    token_ids: list[Count] | None = None
    logprobs: GeneratedLogprobs | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class Generated(Struct):
    """A whole response, or one chunk of a stream."""

    choices: Annotated[list[GeneratedChoice], Meta(max_length=MAX_BATCH)]
    request_id: str = ""
    usage: JsonObject | None = None
    prompt_token_ids: Ids | None = None
    prompt_logprobs: list[dict[Count, PromptLogprob] | None] | None = None
    kv_transfer_params: JsonObject | None = None
    ec_transfer_params: JsonObject | None = None


class StreamState(Struct, forbid_unknown_fields=True):
    """Send it back unchanged with the next chunk, to any worker. Another server's must not pass for a fresh one."""

    choices: Annotated[dict[Count, Annotated[str, Meta(max_length=8 << 20)]], Meta(max_length=MAX_BATCH)] = {}


class DerenderRequest(Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    generate_chunk: Generated | None = None
    stream_state: StreamState | None = None


class DerenderChatRequest(DerenderRequest, kw_only=True):
    generate_response: Generated | None = None
    prompt_tokens: Count | None = None
    prompt_token_ids: Ids | None = None
    chat_request: ChatRequest | None = None


class DerenderCompletionRequest(DerenderRequest, kw_only=True):
    """`prompt_tokens` and `prompt_token_ids` have an entry for each response, or are those of the one stream."""

    generate_responses: Annotated[list[Generated], Meta(max_length=MAX_BATCH)] | None = None
    prompt_tokens: Count | list[Count] | None = None
    prompt_token_ids: list[Any] | None = None
    completion_request: CompletionRequest | None = None
