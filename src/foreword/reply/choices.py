"""Writes a reply's events as one choice of an OpenAI response or chunk."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from foreword.protocol.replies import TokenLogprob
from foreword.protocol.requests import ChatFields, JsonObject, PromptRequest
from foreword.reply.events import CallArguments, CallStart, Event, MalformedCall, Tokens, collect
from foreword.reply.logprobs import LogprobWriter
from foreword.reply.pieces import Pieces, whole_characters


@dataclass(slots=True)
class Echo:
    """A completion's prompt, to stand before its text."""

    text: str = ""
    ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob | None] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)


class ChoiceWriter:
    def __init__(self, request: PromptRequest, pieces: Pieces) -> None:
        self._request = request
        top = request.top_logprobs if isinstance(request, ChatFields) else getattr(request, "logprobs", None)
        if request.logprob_token_ids:
            top = None
        elif isinstance(request, ChatFields) and request.logprobs:
            top = top or 0  # an engine lists the sampled token even if none is asked for
        self._logprobs = LogprobWriter(pieces, top, bool(request.return_tokens_as_token_ids))
        self._shows_reasoning = getattr(request, "include_reasoning", None) is not False

    def _choice(self, index: int, events: Sequence[Event]) -> tuple[JsonObject, list[Tokens]]:
        tokens = [event for event in events if isinstance(event, Tokens)]
        finish = collect(events[-1:]).finish
        choice = {
            "index": index,
            "logprobs": None,
            "finish_reason": finish and finish.reason,
            "stop_reason": finish and finish.stop_reason,
            "token_ids": [id for event in tokens for id in event.ids] if self._request.return_token_ids else None,
        }
        return choice, [event for event in tokens if event.logprobs]

    def _chat_choice(self, index: int, events: Sequence[Event]) -> JsonObject:
        choice, tokens = self._choice(index, events)
        if tokens:
            choice["logprobs"] = self._logprobs.chat([entry for event in tokens for entry in event.logprobs or ()])
        return choice

    def message(self, index: int, events: Sequence[Event]) -> JsonObject:
        whole = collect(events)
        message: JsonObject = {
            "role": "assistant",
            "content": whole.content if whole.tool_calls or whole.reasoning else whole.content or "",
            "refusal": None,
            "reasoning": whole.reasoning if self._shows_reasoning else None,
        }
        if whole.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in whole.tool_calls
            ]
        return {**self._chat_choice(index, events), "message": message}

    def delta(self, index: int, events: Sequence[Event], is_first: bool) -> JsonObject:
        # A broken call that has been streamed cannot be taken back. Its arguments never become valid JSON.
        whole = collect(it for it in events if not (isinstance(it, MalformedCall) and it.index is not None))
        delta: JsonObject = {"role": "assistant"} if is_first else {}
        if whole.content:
            delta["content"] = whole.content
        elif is_first and whole.finish and not (whole.reasoning or whole.tool_calls):
            delta["content"] = ""  # so that an empty stream adds up to the empty message
        if whole.reasoning and self._shows_reasoning:
            delta["reasoning"] = whole.reasoning
        calls: dict[int, JsonObject] = {}
        for event in events:
            if isinstance(event, CallStart):
                function = {"name": event.name, "arguments": ""}
                calls[event.index] = {"index": event.index, "id": event.id, "type": "function", "function": function}
            elif isinstance(event, CallArguments):
                call = calls.setdefault(event.index, {"index": event.index, "function": {"arguments": ""}})
                call["function"]["arguments"] += event.text
        if calls:
            delta["tool_calls"] = list(calls.values())
        return {**self._chat_choice(index, events), "delta": delta}

    def completion(self, echo: Echo, index: int, events: Sequence[Event], is_first: bool) -> JsonObject:
        choice, tokens = self._choice(index, events)
        shown = echo if is_first else Echo()
        if tokens or any(shown.logprobs):
            choice["logprobs"] = self._logprobs.completion(
                [*shown.ids, *(id for event in tokens for id in event.ids)],
                [*shown.logprobs, *(entry for event in tokens for entry in event.logprobs or ())],
                [*shown.offsets, *(len(echo.text) + offset for event in tokens for offset in event.offsets)],
            )
        return {**choice, "text": shown.text + (collect(events).content or "")}


def echo_of(ids: list[int], logprobs: Sequence[TokenLogprob | None], pieces: Pieces, text: str | None) -> Echo:
    """The prompt as its tokens spell it. Special tokens that the tokenizer added to `text` take no room."""
    parts, offsets, partial, length = [], [], b"", 0
    for position, token_id in enumerate(ids):
        data = pieces.bytes_of(token_id)
        if token_id in pieces.special and text is not None and not text.startswith(data.decode(), length):
            data = b""
        elif not length and not (text or "").startswith(" ") and pieces.loses_first_space(token_id):
            data = data[1:]
        piece, partial = whole_characters(partial + data, position == len(ids) - 1)
        parts.append(piece)
        offsets.append(length)
        length += len(piece)
    return Echo("".join(parts), ids, [*logprobs[: len(ids)], *[None] * (len(ids) - len(logprobs))], offsets)
