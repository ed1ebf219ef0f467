"""Builds vLLM's `sampling_params`: the request's settings over the checkpoint's over OpenAI's."""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

from foreword.errors import RequestError
from foreword.inputs.length import requested_output
from foreword.protocol.requests import ChatFields, CompletionRequest, JsonObject, PromptRequest

_DEFAULTS: JsonObject = {
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "top_p": 1.0,
    "min_p": 0.0,
    "stop": (),
    "stop_token_ids": (),
    "skip_clone": True,
    "bad_words": (),
    "skip_reading_prefix_cache": False,
}
_PASSED_ON = (
    "n presence_penalty frequency_penalty repetition_penalty temperature top_p top_k min_p seed stop stop_token_ids "
    "ignore_eos min_tokens skip_special_tokens spaces_between_special_tokens include_stop_str_in_output logit_bias "
    "allowed_token_ids bad_words prompt_logprobs logprob_token_ids thinking_token_budget repetition_detection "
    "stream_interval watermarking routed_experts_prompt_start"
).split()
ONLY_FOR_SAMPLING = {*_PASSED_ON, "max_tokens", "max_completion_tokens"} - {"n", "skip_special_tokens"}
"""The fields on which nothing but `sampling_params` and the length rules depends."""
_ID_LISTS = ("stop_token_ids", "logit_bias", "allowed_token_ids", "logprob_token_ids")
_read_passed_on = attrgetter(*_PASSED_ON)
_NONE_SET = (None,) * len(_PASSED_ON)
_COMPLETION_MAX_TOKENS = 16
_MAX_BIAS = 100.0  # OpenAI's range, to which vLLM's own front end clamps
_DELTAS, _FINAL_ONLY = 1, 2  # vLLM's RequestOutputKind


def check_token_ids(ids: Iterable[int], vocab_size: int, param: str) -> None:
    if (largest := max(ids, default=0)) >= vocab_size:
        raise RequestError(f"token id {largest} is outside the vocabulary, whose last id is {vocab_size - 1}.", param)


def sampling_params(
    request: PromptRequest, defaults: Mapping[str, float], room: int | None, vocab_size: int
) -> JsonObject:
    """`room` is what the prompt leaves of the context."""
    params = {**_DEFAULTS, **defaults}
    if (values := _read_passed_on(request)) != _NONE_SET:
        params.update({name: value for name, value in zip(_PASSED_ON, values, strict=True) if value is not None})
        for name in filter(params.get, _ID_LISTS):
            check_token_ids(params[name], vocab_size, name)
        if isinstance(request.stop, str):
            params["stop"] = [request.stop]
        if request.top_p == 0:  # OpenAI takes it, for the likeliest token alone; the engines do not
            params |= {"top_p": 1.0, "top_k": 1}
        if request.logit_bias:
            params["logit_bias"] = {id: min(max(it, -_MAX_BIAS), _MAX_BIAS) for id, it in request.logit_bias.items()}
    params["output_kind"] = _DELTAS if request.stream else _FINAL_ONLY
    params["max_tokens"] = output_limit(request, defaults, room)
    _add_logprobs(params, request)
    if request.vllm_xargs:
        params["extra_args"] = request.vllm_xargs
    return params


def output_limit(request: PromptRequest, defaults: Mapping[str, Any], room: int | None) -> int | None:
    limit = requested_output(request)[0]
    if limit is None:
        limit = _COMPLETION_MAX_TOKENS if isinstance(request, CompletionRequest) else defaults.get("max_tokens")
    if room is not None and (limit is None or room < limit):
        limit = room
    if request.min_tokens and limit is not None and request.min_tokens > limit:
        raise RequestError(f"it is above the {limit} tokens that the reply may have. Lower it.", "min_tokens")
    return limit


def _add_logprobs(params: JsonObject, request: PromptRequest) -> None:
    top = None
    if isinstance(request, CompletionRequest):
        top = request.logprobs
    elif isinstance(request, ChatFields) and request.logprobs:
        top = request.top_logprobs or 0
    elif isinstance(request, ChatFields) and request.top_logprobs:
        raise RequestError("it needs logprobs to be true.", "top_logprobs")
    if top is not None and not request.logprob_token_ids:
        params["logprobs"] = top
    if top is not None and request.echo:
        params.setdefault("prompt_logprobs", top)
    if "prompt_logprobs" in params:
        params["skip_reading_prefix_cache"] = True  # cached positions have no logprobs
