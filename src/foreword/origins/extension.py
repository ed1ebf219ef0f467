"""Continues a prompt without encoding it again.

The new messages are rendered after a stand-in for the reply, and what follows that turn's end goes after the sampled
ids. Only a question and the stand-in come before them, so tracing and encoding cost what is new. Some templates number
their turns or repeat the tools, so the whole conversation's text must end in the same way, or it is used instead.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from msgspec import structs

from foreword.chat import probes
from foreword.chat.renderer import Renderer
from foreword.chat.templates import ChatTemplates
from foreword.errors import RequestError, TemplateError
from foreword.inputs import length
from foreword.inputs.prompt import Prompt
from foreword.inputs.sampling import check_token_ids
from foreword.origins import joints
from foreword.origins.extended import ExtendedOrigins, Piece
from foreword.origins.sources import TEMPLATE
from foreword.origins.stages import Stages
from foreword.origins.tokens import ChatOrigins, Model
from foreword.protocol.parsing import parse_request
from foreword.protocol.requests import ChatRequest, DetokenizeRequest, JsonObject
from foreword.reply.events import ToolCall, WholeReply, collect
from foreword.tokenizer import TokenIds

_UNKNOWN_NAME = "qunknownq"
_QUESTION = probes.message("user", probes.USER)
_MESSAGE = re.compile(r"^messages\[(\d+)\]")


class _Tail(NamedTuple):
    """A prompt in which message `reply` is the stand-in, whose text ends at `text_end` and whose turn at `end`."""

    prompt: Prompt
    origins: ChatOrigins
    reply: int
    text_end: int
    end: int


class Extender:
    def __init__(
        self, stages: Stages, model: Model, templates: ChatTemplates, vocab_size: int, max_model_len: int | None
    ) -> None:
        self._stages = stages
        self._model = model
        self._templates = templates
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._joints = {renderer: joints.derive(renderer, model.turns.eos) for renderer in templates.named.values()}

    def describe(self) -> JsonObject | None:
        named = self._templates.named
        if not named:
            return None
        default = named.get("default") or next(iter(named.values()))
        after_call = self._joints[named.get("tool_use", default)].after_call
        return {"after_reply": self._joints[default].after_reply, "after_call": after_call}

    def extend(self, prompt: Prompt, sampled_ids: Sequence[int] | TokenIds, messages: Sequence[JsonObject]) -> Prompt:
        earlier, sampled, new = _open_request(prompt), self._checked_ids(sampled_ids), _checked_messages(messages)
        renderer, results = self._templates.choose(earlier), [it for it in new if it.get("role") == "tool"]
        # A template that came with the request has only the check of the real messages, below.
        if (known := self._joints.get(renderer)) and not (known.after_call if results else known.after_reply):
            raise _no_joint("a call and its result" if results else "a reply and the next message")
        parser = self._stages.reply(prompt)
        reply = collect([*parser.feed(sampled), *parser.finish()])
        reply.tool_calls = _with_ids(reply.tool_calls, results)

        history, prefill = earlier.messages, None
        if earlier.continue_final_message:
            *history, prefill = history
        outline = prompt.origins.outline if isinstance(prompt.origins, ExtendedOrigins) else history
        outline = [*outline, _stand_in(reply.tool_calls, results), *new]
        request = structs.replace(
            earlier,
            messages=[*history, _as_message(reply, prefill), *new],
            add_generation_prompt=True,
            continue_final_message=None,
            truncate_prompt_tokens=None,
            add_special_tokens=None,
        )
        tail = self._short_tail(renderer, request, outline, len(history)) or self._tail(request, outline, len(history))
        if _UNKNOWN_NAME in (tail.prompt.text or "")[tail.end :]:
            raise RequestError("the reply has no call for this result. Give the result a name.", "new_messages")
        extended = self._joined(prompt, sampled, tail, request, outline, len(history))
        length.check_context(extended.length, request, self._max_model_len, "new_messages")
        return self._stages.finish(extended, True)

    def _checked_ids(self, sampled_ids: Sequence[int] | TokenIds) -> list[int]:
        try:
            sampled = parse_request({"tokens": sampled_ids}, DetokenizeRequest).tokens
        except RequestError:
            raise RequestError("it must be a list of token ids that are not negative.", "sampled_ids") from None
        check_token_ids(sampled, self._vocab_size, "sampled_ids")
        return sampled

    def _short_tail(
        self, renderer: Renderer, request: ChatRequest, outline: list[JsonObject], reply: int
    ) -> _Tail | None:
        """None if the earlier conversation changes how the template writes the new messages."""
        brief = structs.replace(request, tools=request.tools and [probes.TOOL])
        try:
            tail = self._tail(brief, [_QUESTION, *outline[reply:]], 1)
            whole = renderer.text_only(structs.replace(request, messages=outline), outline)
        except RequestError as error:
            if isinstance(error, TemplateError) or error.code == "content_dropped":
                return None  # the template may take them after the real conversation
            raise
        return tail if whole.endswith((tail.prompt.text or "")[tail.text_end - len(probes.REPLY) :]) else None

    def _tail(self, request: ChatRequest, messages: list[JsonObject], reply: int) -> _Tail:
        try:
            fresh = self._stages.chat(structs.replace(request, messages=messages), messages)
        except RequestError as error:
            raise error.at(_as_sent(error.param or "messages", reply)) from None
        origins = fresh.origins
        assert isinstance(origins, ChatOrigins)
        if (ends := origins.end_of_turn(reply)) is None:
            raise _no_joint("the reply and each of these")
        return _Tail(fresh, origins, reply, *ends)

    def _joined(
        self, prompt: Prompt, sampled: list[int], tail: _Tail, request: ChatRequest, outline: list[JsonObject],
        reply: int,
    ) -> Prompt:  # fmt: skip
        fresh, offsets, closing = tail.prompt, tail.origins.tight_offsets, tail.origins.learned().markup.closing
        cut = int(offsets[:, 1].searchsorted(tail.end, "left"))
        last = self._model.tokenizer.token_strings(sampled[-1:])
        # After a reply that was cut off, the template's own token closes the turn.
        is_halfway = last and last[0] in closing.call_enders and sampled[-1] == int(fresh.token_ids[cut - 1])
        if last and last[0] in closing.enders | closing.call_enders and not is_halfway:
            cut += not closing.is_implied or sampled[-1] == int(fresh.token_ids[cut])
        position = tail.end if offsets[cut - 1, 1] == tail.end else int(offsets[cut, 0])

        def renumbered(source: str) -> str:
            return _MESSAGE.sub(lambda found: f"messages[{int(found[1]) - tail.reply + reply}]", source)

        ids = np.array(sampled, np.uint32)
        before, said = prompt.text or "", self._model.tokenizer.decode(sampled)
        labels, names = tail.origins.labels()
        said_offsets = self._model.ruler.of_decoded(said, ids) + len(before)
        pieces = [
            Piece(np.ones(len(ids), np.int64), [TEMPLATE, f"messages[{reply}]"], said_offsets, is_sampled=True),
            Piece(labels[cut:].copy(), [*map(renumbered, names)], offsets[cut:] + (len(before) + len(said) - position)),
        ]
        origins = ExtendedOrigins(prompt.origins, pieces, outline)
        token_ids = np.concatenate([prompt.token_ids, ids, fresh.token_ids[cut:]])
        token_ids.setflags(write=False)
        shift = len(prompt.token_ids) + len(ids) - cut
        media = [replace(item, offset=item.offset + shift) for item in fresh.media if item.offset >= cut]
        notes = [renumbered(it) for it in fresh.notes if (found := _MESSAGE.match(it)) and int(found[1]) > tail.reply]
        # The constraint is made anew, with its notes.
        stale = prompt.constraint and prompt.constraint.notes
        return Prompt(
            "".join((before, said, (fresh.text or "")[position:])),
            token_ids,
            request,
            (*(source for source in prompt.note_sources if source != stale), notes.copy),
            media=(*prompt.media, *media),
            batch_axes=fresh.batch_axes if media else prompt.batch_axes,
            find_origins=lambda _: origins,
        )


def _no_joint(between: str) -> RequestError:
    reason = f"the chat template puts no token that ends a turn between {between}. Render the conversation with chat."
    return TemplateError(reason, "new_messages", "no_joint")


def _open_request(prompt: Prompt) -> ChatRequest:
    """The request of a prompt that ends where the model is to write."""
    if not isinstance(prompt, Prompt) or not isinstance(request := prompt.request, ChatRequest) or prompt.encoder:
        raise RequestError("only a decoder's prompt from chat or extend can be extended.", "prompt")
    if request.add_generation_prompt is False and not request.continue_final_message:
        raise RequestError("it does not open a reply. Make it without add_generation_prompt: false.", "prompt")
    if prompt.fit and prompt.fit.stop < len(prompt.fit.ids):
        raise RequestError('its end was cut off, so it does not open a reply. Use truncation_side: "left".', "prompt")
    return request


def _checked_messages(sent: Sequence[JsonObject]) -> list[JsonObject]:
    try:
        messages = parse_request({"messages": sent}, ChatRequest).messages
    except RequestError:
        raise RequestError("it must be a list of one or more messages, of JSON values.", "new_messages") from None
    for index, message in enumerate(messages):
        if message.get("role") == "assistant":
            raise RequestError("send the assistant's turns as sampled ids.", f"new_messages[{index}].role")
    return messages


def _as_sent(param: str, reply: int) -> str:
    """A field as the caller of `extend` knows it. The stand-in has a call for each result, so its faults are theirs."""
    found = _MESSAGE.match(param)
    if found and int(found[1]) > reply:
        return f"new_messages[{int(found[1]) - reply - 1}]{param[found.end() :]}"
    return "new_messages" if param == "messages" or (found and int(found[1]) == reply) else param


def _with_ids(calls: list[ToolCall], results: list[JsonObject]) -> list[ToolCall]:
    """Most models write no ids, and each parse makes up its own. Then results answer the calls in order."""
    answered, own = [str(it.get("tool_call_id") or "") for it in results], {call.id for call in calls}
    unknown = iter([id for id in answered if id not in own])
    return [call if call.id in answered else replace(call, id=next(unknown, "") or call.id) for call in calls]


def _stand_in(calls: list[ToolCall], results: list[JsonObject]) -> JsonObject:
    """Of the reply, it keeps only the names and ids of the calls, which a template may repeat in their results."""
    names, made = {call.id: call.name for call in calls}, []
    for position, result in enumerate(results):
        id = str(result.get("tool_call_id") or f"call{position:05}")
        name = result.get("name") or names.get(id) or (calls[position].name if position < len(calls) else None)
        made.append(probes.call(str(name or _UNKNOWN_NAME), id=id))
    order = {id: position for position, id in enumerate(names)}
    made.sort(key=lambda call: order.get(call["id"], len(order)))
    return probes.message("assistant", "", tool_calls=made) if made else probes.message("assistant", probes.REPLY)


def _as_message(reply: WholeReply, prefill: JsonObject | None) -> JsonObject:
    message = {"role": "assistant", **(prefill or {})}
    begun = message.get("content") or ""
    if isinstance(begun, str):
        message["content"] = begun + (reply.content or "")
    else:
        message["content"] = [*begun, {"type": "text", "text": reply.content or ""}]
    if reply.reasoning:
        message["reasoning_content"] = message.get("reasoning_content", "") + reply.reasoning
    if reply.tool_calls:
        message["tool_calls"] = [probes.call(call.name, call.arguments, call.id) for call in reply.tool_calls]
    return message
