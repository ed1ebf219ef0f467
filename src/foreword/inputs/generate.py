"""Turns a prompt into a request for vLLM's `/inference/v1/generate`."""

from random import getrandbits
from typing import Any

from foreword.constraints.constraint import ConstraintFormat
from foreword.errors import RequestError
from foreword.formats.tools import tool_choice
from foreword.inputs.embeds import embeds_as_base64
from foreword.inputs.prompt import Prompt
from foreword.protocol.requests import ChatRequest, CompletionRequest, JsonObject, PromptRequest
from foreword.protocol.responses import GenerateRequest, ParseContext


def new_request_id() -> str:
    return f"{getrandbits(64):016x}"


def generate_request(prompt: Prompt, request_id: str, params: JsonObject, form: ConstraintFormat) -> GenerateRequest:
    request = prompt.request
    _refuse_unsupported(request)
    token_ids: Any = (prompt.encoder or prompt).token_ids
    result = GenerateRequest(
        request_id=request_id,
        token_ids=token_ids,
        sampling_params=params,
        model=request.model,
        return_token_ids=request.return_token_ids,
        parse_context=None,
        stream=bool(request.stream),
        stream_options=request.stream_options,
        cache_salt=request.cache_salt,
        priority=request.priority or 0,
        kv_transfer_params=request.kv_transfer_params,
        ec_transfer_params=request.ec_transfer_params,
    )
    if prompt.encoder:
        result.decoder_token_ids = prompt.token_ids.tolist()
    elif prompt.embeds is not None:
        result.prompt_embeds = embeds_as_base64(prompt.embeds)
    if wants_origins(request):
        _add_origins(result, prompt.encoder or prompt)
    if prompt.constraint:
        outputs, covers_reasoning = prompt.constraint.for_engine(form)
        if outputs:
            result.sampling_params["structured_outputs"] = outputs
            result.reasoning_ended = covers_reasoning or None  # true has vLLM apply it from the first token
    if isinstance(request, ChatRequest):
        result.parse_context = context_of_reply = _parse_context(request, _count_calls(prompt, request))
        if context_of_reply.tool_choice != "none":
            result.sampling_params["skip_special_tokens"] = False  # calls may be written with them
    return result


def wants_origins(request: PromptRequest) -> bool:
    return bool(request.return_token_offsets or request.return_spans or request.return_assistant_tokens_mask)


def _add_origins(result: GenerateRequest, prompt: Prompt) -> None:
    request = prompt.request
    if request.return_token_offsets and (offsets := prompt.origins.source_offsets) is not None:
        result.token_offsets = offsets.tolist()
    if request.return_assistant_tokens_mask:
        result.assistant_tokens_mask = prompt.assistant_mask.astype(int).tolist()
    if request.return_spans:
        result.spans = [span._asdict() for span in prompt.spans]


def _count_calls(prompt: Prompt, request: ChatRequest) -> int:
    if prompt.rendering:
        return prompt.rendering.conversation.call_count
    return sum([len(calls) for message in request.messages if (calls := message.get("tool_calls"))])


def _parse_context(request: ChatRequest, calls: int) -> ParseContext:
    continues = bool(request.continue_final_message)
    kwargs: JsonObject = {
        **(request.chat_template_kwargs or {}),
        "add_generation_prompt": not continues and request.add_generation_prompt is not False,
        "continue_final_message": continues,
    }
    if request.reasoning_effort:
        kwargs["reasoning_effort"] = request.reasoning_effort
    choice: Any = request.tool_choice or ("auto" if request.tools else "none")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        choice = tool_choice(request).mode  # vLLM knows no other form
    return ParseContext(
        request.tools,
        choice,
        request.parallel_tool_calls is not False,
        request.include_reasoning is not False,
        kwargs,
        calls,
    )


def _refuse_unsupported(request: PromptRequest) -> None:
    if request.use_beam_search:
        raise RequestError("beam search cannot be sent to an engine as one request. Remove it.", "use_beam_search")
    if request.stream_options is not None and not request.stream:
        raise RequestError("it needs stream to be true.", "stream_options")
    if isinstance(request, CompletionRequest) and (request.best_of or 1) > (request.n or 1):
        raise RequestError("it is not supported. Use n, and choose among the replies.", "best_of")
    if isinstance(request, ChatRequest) and "audio" in (request.modalities or ()):
        raise RequestError("replies are text only. Remove 'audio'.", "modalities")
