"""Truncation and the context limit."""

from foreword.errors import RequestError
from foreword.protocol.requests import ChatFields, PromptRequest
from foreword.tokenizer import Tokenizer

_CHARACTERS_PER_TOKEN = 16  # far above any real text, so that only hopeless ones are sampled
_CUT_ALLOWANCE = 1024  # tokens that cutting a text might add


def requested_output(request: PromptRequest) -> tuple[int | None, str]:
    """Engines generate at least one token, also for a reply that is to have none."""
    if isinstance(request, ChatFields) and request.max_completion_tokens is not None:
        return request.max_completion_tokens, "max_completion_tokens"
    return 1 if request.max_tokens == 0 else request.max_tokens, "max_tokens"


def kept(count: int, reserved: int, request: PromptRequest, context: int | None, default_side: str) -> slice:
    """Which of `count` positions truncation keeps, beside `reserved` ones that it must."""
    limit = _truncation_limit(request, context)
    cut = 0 if limit is None else max(count + reserved - limit, 0)
    if cut > count:
        raise RequestError("it leaves no room even for the special tokens. Raise it.", "truncate_prompt_tokens")
    return slice(0, count - cut) if (request.truncation_side or default_side) == "right" else slice(cut, count)


def _truncation_limit(request: PromptRequest, context: int | None) -> int | None:
    limit = request.truncate_prompt_tokens
    if limit != -1:
        return limit
    if context is None:
        raise RequestError("-1 needs a context length, and this model states none.", "truncate_prompt_tokens")
    output, param = requested_output(request)
    if (output or 1) >= context:
        raise RequestError(f"it leaves no room for a prompt in the context of {context} tokens. Lower it.", param)
    return context - (output or 1)


def check_context(length: int, request: PromptRequest, context: int | None, param: str) -> None:
    if length == 0:
        raise RequestError("the prompt has no tokens, and a model needs at least one.", param)
    if context is None:
        return
    if length >= context:
        raise _too_long(str(length), context, param)
    output, output_param = requested_output(request)
    if output is not None and length + output > context:
        raise RequestError(
            f"this model's maximum context length is {context} tokens, and the prompt takes {length}. "
            f"Ask for at most {context - length} output tokens, or shorten the prompt.",
            output_param,
            "context_length_exceeded",
        )


def check_encoder(length: int, context: int | None, param: str) -> None:
    """An encoder, or a model that only embeds, may fill its context."""
    if length == 0 or (context is not None and length > context):
        check_context(length, PromptRequest(), context, param)


def refuse_hopeless(text: str, tokenizer: Tokenizer, request: PromptRequest, context: int | None, param: str) -> None:
    """Refuse a text whose start already overflows the context, at the cost of encoding only that."""
    if context is None or request.truncate_prompt_tokens is not None:
        return
    enough = context + _CUT_ALLOWANCE
    sample = enough * _CHARACTERS_PER_TOKEN
    if len(text) > 2 * sample and len(tokenizer.encode(text[:sample])) > enough:
        raise _too_long(f"more than {context}", context, param)


def _too_long(length: str, context: int, param: str) -> RequestError:
    return RequestError(
        f"this model's maximum context length is {context} tokens, and the prompt takes {length}, "
        "which leaves none for the reply. Shorten it, or set truncate_prompt_tokens.",
        param,
        "context_length_exceeded",
    )
