"""What is known of each template's turns, learned when first needed and kept for each set of its options."""

import sys
from collections.abc import Hashable, Set
from dataclasses import dataclass
from functools import partial

import msgspec

from foreword.cache import BoundedCache
from foreword.chat import probes
from foreword.chat.probes import LATER, REASONING, REPLY, RESULT, SYSTEM, TOOL, USER, message
from foreword.chat.renderer import Renderer, Rendering
from foreword.errors import RequestError
from foreword.origins import leads
from foreword.origins.counting import TurnCounter
from foreword.origins.markup import Opening, TurnMarkup, learn
from foreword.origins.offsets import Ruler, covering
from foreword.origins.turns import TracedTurns, generated
from foreword.protocol.requests import ChatFields, JsonObject

CACHE_BYTES = 8 << 20
_ENTRY_BYTES = 4096
_BYTES_PER_TEMPLATE_CHARACTER = 8  # an entry may keep a request's own template alive


def _exchange(content: str | None, *ids: str, **more: str) -> list[JsonObject]:
    calling = message("assistant", content, tool_calls=[probes.call(id=id) for id in ids], **more)
    return [calling, *(message("tool", RESULT, tool_call_id=id) for id in ids)]


_QUESTION, _REPLY = message("user", USER), message("assistant", REPLY)
_REASONED = {**_REPLY, "reasoning_content": REASONING}
_CHAT_TRIALS = [
    [_QUESTION, _REPLY, message("user", LATER), _REPLY],
    [message("system", SYSTEM), _QUESTION, _REASONED, message("user", LATER), _REASONED],
]
_TOOL_TRIALS = [
    [_QUESTION, *_exchange(None, "first0001"), *_exchange(REPLY, "second002"), _REPLY, _QUESTION, _REPLY],
    [_QUESTION, *_exchange(None, "first0001", "second002", reasoning_content=REASONING), _REASONED],
]


@dataclass(frozen=True, slots=True)
class Learned:
    markup: TurnMarkup
    counter: TurnCounter | None
    """None unless turns can be found by their control tokens alone, without tracing."""
    switches: frozenset[str] | None
    """None if no message can change the generation prompt. Otherwise the texts that might."""


class TemplateTurns:
    def __init__(self, eos: Set[str]) -> None:
        self.eos = eos
        self._known: BoundedCache[Hashable, Learned] = BoundedCache(CACHE_BYTES)

    def of(self, renderer: Renderer, rendering: Rendering, ruler: Ruler) -> Learned:
        request = rendering.request
        settings = b""
        if len(rendering.settings) > 1:
            settings = msgspec.json.encode({**rendering.settings, "add_generation_prompt": None})
        key = renderer, settings, bool(request.tools)
        if (learned := self._known.get(key)) is None:
            learned = self._learn(renderer, request, ruler)
            held = len(renderer.template.source.text) * _BYTES_PER_TEMPLATE_CHARACTER
            self._known.put(key, learned, _ENTRY_BYTES + 3 * len(settings) + held)
        return learned

    def _learn(self, renderer: Renderer, request: ChatFields, ruler: Ruler) -> Learned:
        markup = learn(partial(probe, renderer, request), renderer.controls, self.eos)
        counter, source = None, renderer.template.source
        if _is_unforgeable(markup, renderer) and ruler.tokenizer.vocab_size <= sys.maxunicode:
            counter = TurnCounter(markup, ruler.tokenizer, ruler.pieces)
            agrees = partial(_agrees, counter, markup, renderer, request, ruler=ruler)
            counter.takes_calls = all(map(agrees, _TOOL_TRIALS))
            counter = counter if all(map(agrees, _CHAT_TRIALS)) else None
        stems = {opening.stem for opening in (markup.after_user, markup.after_result) if opening and opening.stem}
        is_fixed = all(leads.is_fixed(source, stem) for stem in stems)
        return Learned(markup, counter, None if is_fixed else leads.switches(source))


def probe(renderer: Renderer, request: ChatFields, messages: list[JsonObject], opens: bool) -> str:
    """Other messages under the options of `request`. Gives "" if the template refuses."""
    try:
        return renderer.text_only(_fields(request, opens), messages)
    except RequestError:
        return ""


def _fields(request: ChatFields, opens: bool) -> ChatFields:
    return ChatFields(
        tools=[TOOL] if request.tools else None,
        chat_template_kwargs=request.chat_template_kwargs,
        reasoning_effort=request.reasoning_effort,
        add_generation_prompt=opens,
    )


def _agrees(
    counter: TurnCounter, markup: TurnMarkup, renderer: Renderer, request: ChatFields, messages: list[JsonObject],
    ruler: Ruler,
) -> bool:  # fmt: skip
    """Whether counting gives what tracing does, or nothing."""
    try:
        rendering = renderer.render(_fields(request, False), messages)
    except RequestError:
        return True
    text, rendered = rendering.text, rendering.conversation.messages
    ids = ruler.tokenizer.encode(text)
    if (counted := counter.generated(ids, rendered, False)) is None:
        return True
    try:
        ranges = generated(text, TracedTurns(renderer.traced(rendering), rendered, markup).turns())
        offsets = ruler.of_encoded(text, ids, lambda: (renderer.controls, list(renderer.controls.find(text))))
    except RequestError:
        return False
    return counted == covering(ruler.without_stripped(text, ids, offsets), ranges)


def _is_unforgeable(markup: TurnMarkup, renderer: Renderer) -> bool:
    def is_safe(opening: Opening | None) -> bool:
        return opening is not None and any(renderer.controls.find(opening.stem))

    closing = markup.closing
    are_tokens = closing.enders | closing.call_enders <= renderer.controls.tokens
    return are_tokens and not closing.is_unmarked and is_safe(markup.after_user) and is_safe(markup.after_result)
