"""Turns what an engine generated into an OpenAI response, with whatever the caller sent of the request."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import msgspec

from foreword.answers.answers import Answers
from foreword.chat.templates import ChatTemplates
from foreword.chat.tools import check_tools
from foreword.errors import RequestError
from foreword.inputs.prompt import Prompt
from foreword.protocol.replies import DerenderChatRequest, DerenderCompletionRequest, DerenderRequest, Generated
from foreword.protocol.requests import ChatRequest, CompletionRequest, Count, JsonObject
from foreword.reply import derender
from foreword.reply.choices import ChoiceWriter, Echo, echo_of
from foreword.reply.replies import HOLD

_ANY_QUESTION = ChatRequest(messages=[{"role": "user", "content": "?"}])
_PROMPT_END = 64  # tokens
_CHARACTERS_PER_TOKEN = 4


class Derenderer:
    def __init__(self, answers: Answers, templates: ChatTemplates, prompts: Callable[[Any], list[Prompt]]) -> None:
        """`prompts` encodes a completion request, which `echo` needs if the prompt's ids are not given."""
        self._answers = answers
        self._pieces = answers.pieces
        self._templates = templates
        self._prompts = prompts

    def chat(self, request: DerenderChatRequest) -> JsonObject:
        chat = request.chat_request or _ANY_QUESTION
        check_tools(chat.tools or [])
        generated, param = _generated(request, request.generate_response, "generate_response")
        ids = request.prompt_token_ids or generated.prompt_token_ids

        @lru_cache
        def prompt() -> str:
            if ids:
                end = ids if chat.continue_final_message else ids[-_PROMPT_END:]
                return b"".join(map(self._pieces.bytes_of, end)).decode(errors="replace")
            return self._templates.choose(chat).text_only(chat, chat.messages) if self._templates.named else ""

        reads_prefill_again = chat.continue_final_message and len(generated.choices) > 1
        derender.check_size([generated], [len(prompt()) // _CHARACTERS_PER_TOKEN if reads_prefill_again else 0], param)
        writer = ChoiceWriter(chat, self._pieces)
        count = len(ids or ()) if request.prompt_tokens is None else request.prompt_tokens
        open = partial(self._answers.reply, chat, prompt, hold=HOLD)
        if request.stream:
            source = derender.Source(generated, count, open, writer.delta)
            state = request.stream_state
            return derender.stream_chunk("chat.completion.chunk", request.model, source, state, chat.n or 1)
        source = derender.Source(generated, count, open, lambda index, events, _: writer.message(index, events))
        return derender.whole_response("chat.completion", request.model, [source])

    def completion(self, request: DerenderCompletionRequest) -> JsonObject:
        completion = request.completion_request or CompletionRequest()
        responses, param = _generated(request, request.generate_responses or None, "generate_responses")
        counts: Any = request.prompt_tokens
        sent: Any = request.prompt_token_ids
        if request.stream:
            responses, counts, sent = [responses], [counts], [sent]
        counts = _for_each(counts, list[Count | None], len(responses), "prompt_tokens")
        sent = _for_each(sent, list[list[Count] | None], len(responses), "prompt_token_ids")
        encoded = self._prompts(completion) if completion.echo and completion.prompt else []
        writer = ChoiceWriter(completion, self._pieces)
        open = partial(self._answers.reply, completion, str, hold=HOLD)
        sources, echoed = [], []
        for position, (generated, count, ids) in enumerate(zip(responses, counts, sent, strict=True)):
            own = encoded[position] if len(encoded) == len(responses) else None
            ids = ids or generated.prompt_token_ids or (own and own.token_ids.tolist()) or []
            echo = Echo()
            if completion.echo:
                if not ids:
                    raise RequestError("echo needs the prompt. Send its ids.", "prompt_token_ids")
                echo = echo_of(ids, derender.prompt_logprobs(generated, ids), self._pieces, own.text if own else None)
            sources.append(derender.Source(generated, count or len(ids), open, partial(writer.completion, echo)))
            echoed.append(len(echo.ids))
        derender.check_size(responses, echoed, param)
        if request.stream:
            return derender.stream_chunk("text_completion", request.model, sources[0], request.stream_state)
        return derender.whole_response("text_completion", request.model, sources)


def _generated(request: DerenderRequest, whole: Generated | list[Generated] | None, param: str) -> tuple[Any, str]:
    found, param = (request.generate_chunk, "generate_chunk") if request.stream else (whole, param)
    if found is None:
        raise RequestError("this field is required.", param)
    return found, param


def _for_each(values: Any, kind: Any, count: int, param: str) -> Any:
    try:
        values = msgspec.convert(values or [None] * count, kind)
    except msgspec.ValidationError as error:
        raise RequestError(f"{error}.", param) from None
    if len(values) != count:
        raise RequestError(f"it needs one entry for each of the {count} responses.", param)
    return values
