"""Continues a prompt without encoding it again.

The conversation is rendered with a stand-in for the reply. What follows that turn's end goes after the sampled ids.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import NDArray

from foreword.chat import probes
from foreword.chat.templates import ChatTemplates
from foreword.errors import RequestError
from foreword.inputs import length
from foreword.inputs.prompt import Mask, Origins, Prompt, Span
from foreword.inputs.sampling import check_token_ids
from foreword.origins.offsets import Offsets
from foreword.origins.sources import TEMPLATE
from foreword.origins.stages import Stages
from foreword.origins.tokens import ChatOrigins, Model, spans_from
from foreword.protocol.parsing import parse_request
from foreword.protocol.requests import ChatRequest, DetokenizeRequest, JsonObject
from foreword.reply.events import ToolCall, collect
from foreword.tokenizer import TokenIds

_UNKNOWN_NAME = "qunknownq"


@dataclass(frozen=True, slots=True)
class Piece:
    """Tokens added to a prompt. Their offsets are in the whole text."""

    labels: NDArray[np.int64]
    names: list[str]
    offsets: Offsets
    is_sampled: bool = False


class ExtendedOrigins:
    source_offsets = None

    def __init__(self, earlier: Origins, pieces: Sequence[Piece]) -> None:
        self._first: Origins = earlier._first if isinstance(earlier, ExtendedOrigins) else earlier
        self._pieces: list[Piece] = [*(earlier._pieces if isinstance(earlier, ExtendedOrigins) else ()), *pieces]

    @cached_property
    def spans(self) -> tuple[Span, ...]:
        spans = list(self._first.spans)
        for piece in self._pieces:
            at = spans[-1].end
            added = spans_from(piece.labels, piece.names, piece.offsets)
            spans += [span._replace(start=span.start + at, end=span.end + at) for span in added]
        return tuple(spans)

    @cached_property
    def assistant_mask(self) -> Mask:
        added = (np.full(len(piece.labels), piece.is_sampled) for piece in self._pieces)
        return np.concatenate([self._first.assistant_mask, *added])

    @cached_property
    def token_offsets(self) -> Offsets | None:
        first = self._first.token_offsets
        return None if first is None else np.concatenate([first, *(piece.offsets for piece in self._pieces)])


class Extender:
    def __init__(
        self, stages: Stages, model: Model, templates: ChatTemplates, vocab_size: int, max_model_len: int | None
    ) -> None:
        self._stages = stages
        self._model = model
        self._templates = templates
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len

    def describe(self) -> JsonObject | None:
        return None

    def extend(self, prompt: Prompt, sampled_ids: Sequence[int] | TokenIds, new: Sequence[JsonObject]) -> Prompt:
        if not isinstance(prompt.request, ChatRequest) or prompt.encoder:
            raise RequestError("only a decoder's prompt from chat or extend can be extended.", "prompt")
        try:
            sampled = parse_request({"tokens": sampled_ids}, DetokenizeRequest).tokens
        except RequestError:
            raise RequestError("it must be a list of token ids that are not negative.", "sampled_ids") from None
        check_token_ids(sampled, self._vocab_size, "sampled_ids")
        parser = self._stages.reply(prompt)
        calls = collect([*parser.feed(sampled), *parser.finish()]).tool_calls
        request = next_request(prompt.request, calls, new)
        first_new = len(request.messages) - len(new)
        try:
            fresh = self._stages.chat(request, request.messages)
        except RequestError as error:
            raise renumbered(error, first_new) from None
        extended = joined(self._model, prompt, sampled, fresh, first_new - 1)
        length.check_context(extended.length, request, self._max_model_len, "new_messages")
        return self._stages.finish(extended, True)


def next_request(request: ChatRequest, calls: Sequence[ToolCall], new: Sequence[JsonObject]) -> ChatRequest:
    """The conversation with a stand-in for the reply, which keeps only the names of its calls."""
    if not isinstance(new, (list, tuple)) or not new or not all(isinstance(it, dict) for it in new):
        raise RequestError("it must be a list of one or more messages.", "new_messages")
    for index, message in enumerate(new):
        if message.get("role") == "assistant":
            raise RequestError("send the assistant's turns as sampled ids.", f"new_messages[{index}].role")
    names = {call.id: call.name for call in calls}
    made = []
    for position, result in enumerate(it for it in new if it.get("role") == "tool"):
        id = str(result.get("tool_call_id") or f"call{position:05}")
        name = names.get(id) or result.get("name") or (calls[position].name if position < len(calls) else None)
        made.append(probes.call(str(name or _UNKNOWN_NAME), id=id))
    reply = probes.message("assistant", None, tool_calls=made) if made else probes.message("assistant", probes.REPLY)
    history = request.messages[:-1] if request.continue_final_message else request.messages
    return msgspec.structs.replace(
        request,
        messages=[*history, reply, *new],
        add_generation_prompt=True,
        continue_final_message=None,
        truncate_prompt_tokens=None,
        add_special_tokens=None,
    )


def renumbered(error: RequestError, first_new: int) -> RequestError:
    """Names a new message as the caller knows it."""
    found = re.match(r"messages\[(\d+)\](.*)", error.param or "")
    if found is None or int(found[1]) < first_new:
        return error
    return error.at(f"new_messages[{int(found[1]) - first_new}]{found[2]}")


def joined(model: Model, prompt: Prompt, sampled: list[int], fresh: Prompt, reply: int) -> Prompt:
    """`fresh` is the prompt of `next_request`, in which message `reply` is the stand-in."""
    origins, text = fresh.origins, fresh.text or ""
    assert isinstance(origins, ChatOrigins)
    end, enders, is_implied = origins.end_of_turn(reply)
    offsets = origins.tight_offsets
    cut = int(offsets[:, 1].searchsorted(end, "left"))
    if _UNKNOWN_NAME in text[end:]:
        raise RequestError("the reply has no call for this result. Give the result a name.", "new_messages")
    last = model.tokenizer.token_strings(sampled[-1:])
    # After a reply that was cut off, the template's own token closes the turn.
    cut += bool(last) and last[0] in enders and (not is_implied or sampled[-1] == fresh.token_ids[cut])

    ids = np.array(sampled, np.uint32)
    before, said = prompt.text or "", model.tokenizer.decode(sampled)
    position = int(offsets[cut - 1, 1]) if offsets[cut - 1, 1] == end else int(offsets[cut, 0])
    labels, names = origins.labels()
    pieces = [
        Piece(
            np.ones(len(ids), np.int64),
            [TEMPLATE, f"messages[{reply}]"],
            model.ruler.of_decoded(said, ids) + len(before),
            is_sampled=True,
        ),
        Piece(labels[cut:].copy(), names, offsets[cut:] + (len(before) + len(said) - position)),
    ]
    extended = ExtendedOrigins(prompt.origins, pieces)
    token_ids = np.concatenate([prompt.token_ids, ids, fresh.token_ids[cut:]])
    token_ids.setflags(write=False)
    shift = len(prompt.token_ids) + len(ids) - cut
    media = [replace(item, offset=item.offset + shift) for item in fresh.media if item.offset >= cut]
    new = tuple(f"messages[{index}]" for index in range(reply + 1, len(origins.sent)))
    notes = [note for note in fresh.notes if note.startswith(new)]
    return Prompt(
        before + said + text[position:],
        token_ids,
        fresh.request,
        (*prompt.note_sources, notes.copy),
        media=(*prompt.media, *media),
        batch_axes=fresh.batch_axes,
        find_origins=lambda _: extended,
    )
