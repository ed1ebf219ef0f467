"""Requests, with the fields of OpenAI and vLLM. Unknown fields are ignored, and null means unset."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from foreword.errors import RequestError

ROLES = frozenset(["system", "developer", "user", "assistant", "tool", "function"])
MAX_BATCH = 1024
"""Prompts in a request, and choices for each."""
_MAX_BATCH_SETTINGS = 64 << 20  # characters, since each prompt of a batch repeats them
_MAX_IDS = 1 << 24
_PROMPT_FIELDS = ("prompt", "prompt_embeds")

JsonObject = dict[str, Any]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**31 - 1)]
CountOrAll = Annotated[int, Meta(ge=-1, le=2**63 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopCount = Annotated[int, Meta(ge=-1, le=1024)]
Label = Annotated[str, Meta(min_length=1, max_length=1024)]
Labels = Annotated[list[Label], Meta(max_length=1024)]
FewIds = Annotated[list[Count], Meta(max_length=1024)]
Ids = Annotated[list[Count], Meta(max_length=_MAX_IDS)]
Objects = Annotated[list[JsonObject], Meta(max_length=4096)]
Messages = Annotated[list[JsonObject], Meta(min_length=1, max_length=32_768)]
Bias = Annotated[float, Meta(ge=-1e30, le=1e30)]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def ids_below(vocab_size: int) -> Any:
    """A type that checks a list of ids in one pass."""
    token_id: Any = Annotated[int, Meta(ge=0, lt=vocab_size)]
    return Annotated[list[token_id], Meta(max_length=_MAX_IDS)]


class StreamOptions(Struct):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class PromptRequest(Struct, kw_only=True, gc=False, omit_defaults=True):
    """What chat and completion requests share."""

    model: str | None = None
    request_id: Label | None = None
    session_id: Label | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: CountOrAll | None = None
    truncation_side: Literal["left", "right"] | None = None
    cache_salt: Label | None = None
    return_token_strs: bool | None = None
    return_token_ids: bool | None = None
    return_token_offsets: bool | None = None
    return_assistant_tokens_mask: bool | None = None
    return_spans: bool | None = None
    return_weight_versions: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    priority: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] | None = None
    kv_transfer_params: JsonObject | None = None
    ec_transfer_params: JsonObject | None = None
    vllm_xargs: JsonObject | None = None

    max_tokens: Positive | None = None
    min_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_BATCH)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: CountOrAll | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    seed: Int64 | None = None
    stop: Label | Annotated[list[Label], Meta(max_length=256)] | None = None
    stop_token_ids: FewIds | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    logit_bias: Annotated[dict[Count, Bias], Meta(max_length=1 << 19)] | None = None
    allowed_token_ids: Annotated[list[Count], Meta(min_length=1, max_length=1 << 19)] | None = None
    bad_words: Labels | None = None
    echo: bool | None = None
    prompt_logprobs: TopCount | None = None
    logprob_token_ids: FewIds | None = None
    thinking_token_budget: CountOrAll | None = None
    repetition_detection: JsonObject | None = None
    stream_interval: Positive | None = None
    watermarking: bool | None = None
    routed_experts_prompt_start: Count | None = None
    use_beam_search: bool | None = None
    response_format: JsonObject | None = None
    structured_outputs: JsonObject | None = None
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None
    mm_payload: Literal["tensors", "metadata", "none"] | None = None
    return_mm_kwargs: bool | None = None


class ChatFields(PromptRequest, kw_only=True):
    tools: Objects | None = None
    tool_choice: Literal["none", "auto", "required"] | JsonObject | None = None
    parallel_tool_calls: bool | None = None
    documents: Objects | None = None
    reasoning_effort: ReasoningEffort | None = None
    include_reasoning: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: JsonObject | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    functions: list[JsonObject] | None = None
    modalities: list[str] | None = None
    moderation: JsonObject | None = None
    web_search_options: JsonObject | None = None
    return_prompt_text: bool | None = None
    mm_processor_kwargs: JsonObject | None = None
    media_io_kwargs: JsonObject | None = None


class ChatRequest(ChatFields, kw_only=True):
    """An OpenAI chat request. Messages stay plain objects, as templates see their extra keys and key order."""

    messages: Messages


class CompletionRequest(PromptRequest, kw_only=True):
    """`prompt` is a text, a list of token ids, or a list of either."""

    prompt: str | list[str | Count | list[Count]] | None = None
    max_tokens: Count | None = None
    """With 0 and `echo`, the prompt is only scored."""
    logprobs: TopCount | None = None
    suffix: str | None = None
    best_of: Positive | None = None
    prompt_embeds: str | Annotated[list[str], Meta(max_length=MAX_BATCH)] | None = None
    do_lower_case: bool | None = None
    split_special_tokens: bool | None = None

    def __post_init__(self) -> None:
        """A type cannot limit a batch, as one prompt's ids are a list too."""
        prompt, embeds = self.prompt, self.prompt_embeds
        count = len(prompt) if type(prompt) is list and prompt and type(prompt[0]) is not int else 0
        count += len(embeds) if type(embeds) is list else 0
        if count > MAX_BATCH:
            raise RequestError(f"a batch may have {MAX_BATCH} prompts. Send several requests.", "prompt")
        if count > 1:
            sizes = {it: len(str(getattr(self, it))) for it in self.__struct_fields__ if it not in _PROMPT_FIELDS}
            if count * sum(sizes.values()) > _MAX_BATCH_SETTINGS:
                largest = max(sizes, key=sizes.__getitem__)
                raise RequestError(f"it is too large to repeat for {count} prompts. Send fewer at a time.", largest)


class TokenizeRequest(ChatFields, kw_only=True):
    """Either `prompt` or `messages`."""

    prompt: str | None = None
    do_lower_case: bool | None = None
    split_special_tokens: bool | None = None
    messages: Messages | None = None


class DetokenizeRequest(Struct):
    tokens: Ids
    model: str | None = None


class TokenIdsFile(Struct):
    """A saved tokenize or render response."""

    tokens: list[Count] | None = None
    token_ids: list[Count] | None = None
