"""What is known of each template's turns, learned when first needed and kept for each set of its options."""

from collections.abc import Hashable, Set
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from foreword.cache import BoundedCache
from foreword.chat import probes
from foreword.chat.probes import LATER, REASONING, REPLY, RESULT, SYSTEM, TOOL, USER, message
from foreword.chat.renderer import Renderer, Rendering
from foreword.errors import RequestError
from foreword.origins.markup import Opening, TurnMarkup, learn
from foreword.origins.turns import TracedTurns, counted_turns
from foreword.protocol.requests import ChatFields, JsonObject

CACHE_BYTES = 8 << 20
_ENTRY_BYTES = 4096
_BYTES_PER_TEMPLATE_CHARACTER = 8  # an entry may keep a request's own template alive


def _exchange(content: str | None, *ids: str, **more: str) -> list[JsonObject]:
    calling = message("assistant", content, tool_calls=[probes.call(id=id) for id in ids], **more)
    return [calling, *(message("tool", RESULT, tool_call_id=id) for id in ids)]


_QUESTION, _REPLY = message("user", USER), message("assistant", REPLY)
_REASONED = {**_REPLY, "reasoning_content": REASONING}
_TRIALS = [
    [_QUESTION, _REPLY, message("user", LATER), _REPLY],
    [message("system", SYSTEM), _QUESTION, _REASONED, message("user", LATER), _REASONED],
    [_QUESTION, *_exchange(None, "first0001"), *_exchange(REPLY, "second002"), _REPLY, _QUESTION, _REPLY],
    [_QUESTION, *_exchange(None, "first0001", "second002", reasoning_content=REASONING), _REASONED],
]


@dataclass(frozen=True, slots=True)
class Learned:
    markup: TurnMarkup
    can_count: bool
    """Whether turns can be found by their control tokens alone, without tracing."""


class TemplateTurns:
    def __init__(self, eos: Set[str]) -> None:
        self._eos = eos
        self._known: BoundedCache[Hashable, Learned] = BoundedCache(CACHE_BYTES)

    def of(self, renderer: Renderer, rendering: Rendering) -> Learned:
        request = rendering.request
        settings = b""
        if len(rendering.settings) > 1:
            settings = msgspec.json.encode({**rendering.settings, "add_generation_prompt": None})
        key = renderer, settings, bool(request.tools)
        if (learned := self._known.get(key)) is None:
            learned = self._learn(renderer, request)
            held = len(renderer.template.source.text) * _BYTES_PER_TEMPLATE_CHARACTER
            self._known.put(key, learned, _ENTRY_BYTES + 3 * len(settings) + held)
        return learned

    def _learn(self, renderer: Renderer, request: ChatFields) -> Learned:
        def fields(opens: bool) -> ChatFields:
            return ChatFields(
                tools=[TOOL] if request.tools else None,
                chat_template_kwargs=request.chat_template_kwargs,
                reasoning_effort=request.reasoning_effort,
                add_generation_prompt=opens,
            )

        def render(messages: list[JsonObject], opens: bool) -> str:
            try:
                return renderer.text_only(fields(opens), messages)
            except RequestError:
                return ""

        markup = learn(render, renderer.controls, self._eos)
        can_count = _is_unforgeable(markup, renderer)
        for messages in _TRIALS if can_count else ():
            try:
                rendering = renderer.render(fields(False), messages)
            except RequestError:
                continue
            rendered, traced = rendering.conversation.messages, None
            with suppress(RequestError):
                traced = TracedTurns(renderer.traced(rendering), rendered, markup).turns()
            can_count &= counted_turns(rendering.text, rendered, markup, False) in (None, traced)
        return Learned(markup, can_count)


def _is_unforgeable(markup: TurnMarkup, renderer: Renderer) -> bool:
    def is_safe(opening: Opening | None) -> bool:
        return opening is not None and any(renderer.controls.find(opening.stem))

    closing = markup.closing
    are_tokens = closing.enders | closing.call_enders <= renderer.controls.tokens
    return are_tokens and not closing.is_unmarked and is_safe(markup.after_user) and is_safe(markup.after_result)
