"""What is known of each template's turns, learned when first needed and kept for each set of its options."""

import sys
from collections.abc import Hashable, Set
from dataclasses import dataclass
from functools import partial

import msgspec

from foreword.cache import BoundedCache
from foreword.chat.probes import TOOL
from foreword.chat.renderer import Renderer, Rendering
from foreword.errors import RequestError
from foreword.origins import leads
from foreword.origins.counting import TurnCounter
from foreword.origins.markup import TurnMarkup, learn
from foreword.origins.offsets import Ruler
from foreword.origins.steps import Steps
from foreword.protocol.requests import ChatFields, JsonObject

CACHE_BYTES = 8 << 20
_ENTRY_BYTES = 4096
_BYTES_PER_TEMPLATE_CHARACTER = 8  # an entry may keep a request's own template alive


@dataclass(frozen=True, slots=True)
class Learned:
    markup: TurnMarkup
    steps: Steps
    counter: TurnCounter | None
    """None unless each mark holds a control token."""
    switches: frozenset[str] | None
    """None if no message can change the generation prompt. Otherwise the texts that might."""


class TemplateTurns:
    def __init__(self, eos: Set[str]) -> None:
        self.eos = eos
        self._known: BoundedCache[Hashable, Learned] = BoundedCache(CACHE_BYTES // 2)
        self._steps: BoundedCache[Hashable, object] = BoundedCache(CACHE_BYTES // 2)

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
        controls, source = renderer.controls, renderer.template.source
        markup = learn(partial(probe, renderer, request), controls, self.eos)
        steps, counter = Steps(markup, controls, self._steps), None
        if all(any(controls.find(mark)) for mark in steps.marks) and ruler.tokenizer.vocab_size <= sys.maxunicode:
            counter = TurnCounter(markup, steps.marks, ruler.tokenizer, ruler.pieces)
        stems = {opening.stem for opening in (markup.after_user, markup.after_result) if opening and opening.stem}
        is_fixed = all(leads.is_fixed(source, stem) for stem in stems)
        return Learned(markup, steps, counter, None if is_fixed else leads.switches(source))


def probe(renderer: Renderer, request: ChatFields, messages: list[JsonObject], opens: bool) -> str:
    """Other messages under the options of `request`. Gives "" if the template refuses."""
    fields = ChatFields(
        tools=[TOOL] if request.tools else None,
        chat_template_kwargs=request.chat_template_kwargs,
        reasoning_effort=request.reasoning_effort,
        add_generation_prompt=opens,
    )
    try:
        return renderer.text_only(fields, messages)
    except RequestError:
        return ""
