"""Requests, with the fields of OpenAI and vLLM. Unknown fields are ignored, and null means unset."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

ROLES = frozenset(["system", "developer", "user", "assistant", "tool", "function"])

JsonObject = dict[str, Any]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
CountOrAll = Annotated[int, Meta(ge=-1, le=2**63 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Text = Annotated[str, Meta(min_length=1)]
Label = Annotated[str, Meta(min_length=1, max_length=1024)]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class StreamOptions(Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class PromptRequest(Struct, kw_only=True, gc=False):
    """What chat and completion requests share."""

    model: str | None = None
    request_id: Label | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: CountOrAll | None = None
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: Label | None = None
    return_token_strs: bool | None = None
    return_token_ids: bool | None = None
    return_token_offsets: bool | None = None
    return_assistant_tokens_mask: bool | None = None
    return_spans: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] | None = None
    kv_transfer_params: JsonObject | None = None
    ec_transfer_params: JsonObject | None = None
    vllm_xargs: JsonObject | None = None

    max_tokens: Positive | None = None
    min_tokens: Count | None = None
    n: Positive | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: CountOrAll | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    seed: Int64 | None = None
    stop: Text | list[Text] | None = None
    stop_token_ids: list[Count] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    logit_bias: dict[Count, float] | None = None
    allowed_token_ids: Annotated[list[Count], Meta(min_length=1)] | None = None
    bad_words: list[Text] | None = None
    echo: bool | None = None
    prompt_logprobs: CountOrAll | None = None
    logprob_token_ids: list[Count] | None = None
    thinking_token_budget: CountOrAll | None = None
    repetition_detection: JsonObject | None = None
    stream_interval: Positive | None = None
    watermarking: bool | None = None
    routed_experts_prompt_start: Count | None = None
    use_beam_search: bool | None = None
    response_format: JsonObject | None = None
    structured_outputs: JsonObject | None = None
    mm_payload: Literal["tensors", "metadata", "none"] | None = None
    return_mm_kwargs: bool | None = None


class ChatFields(PromptRequest, kw_only=True):
    tools: list[JsonObject] | None = None
    tool_choice: Literal["none", "auto", "required"] | JsonObject | None = None
    parallel_tool_calls: bool | None = None
    documents: list[JsonObject] | None = None
    reasoning_effort: ReasoningEffort | None = None
    include_reasoning: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: JsonObject | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: CountOrAll | None = None
    functions: list[JsonObject] | None = None
    modalities: list[str] | None = None
    mm_processor_kwargs: JsonObject | None = None
    media_io_kwargs: JsonObject | None = None


class ChatRequest(ChatFields, kw_only=True):
    """An OpenAI chat request. Messages stay plain objects, as templates see their extra keys and key order."""

    messages: Annotated[list[JsonObject], Meta(min_length=1)]


class CompletionRequest(PromptRequest, kw_only=True):
    """`prompt` is a text, a list of token ids, or a list of either."""

    prompt: str | list[str | Count | list[Count]] | None = None
    logprobs: CountOrAll | None = None
    suffix: str | None = None
    best_of: Positive | None = None
    prompt_embeds: str | list[str] | None = None
    do_lower_case: bool | None = None
    split_special_tokens: bool | None = None


class TokenizeRequest(ChatFields, kw_only=True):
    """Either `prompt` or `messages`."""

    prompt: str | None = None
    do_lower_case: bool | None = None
    split_special_tokens: bool | None = None
    messages: Annotated[list[JsonObject], Meta(min_length=1)] | None = None


class DetokenizeRequest(Struct):
    tokens: list[Count]
    model: str | None = None


class TokenIdsFile(Struct):
    """A saved tokenize or render response."""

    tokens: list[Count] | None = None
    token_ids: list[Count] | None = None
