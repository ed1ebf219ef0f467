"""Finds the assistant's turns without tracing the request, by counting the marks that open and close them.

Which marks a reply adds, and between which of them its turn lies, depends on the shapes of the messages around it and
not on their texts. Each such step is traced once, on stand-ins. A prompt must hold exactly the marks of its steps, so
a request that spells one, or a template that goes by more than shapes, is noticed and left to tracing.
"""

import re
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec

from foreword.cache import BoundedCache
from foreword.chat import probes
from foreword.chat.audit import Witness
from foreword.chat.guard import trace_variables
from foreword.chat.messages import Conversation, Shape, outline
from foreword.chat.renderer import Rendering
from foreword.errors import RequestError
from foreword.origins.markup import Opening, TurnMarkup, any_of
from foreword.origins.turns import TracedTurns, Turn
from foreword.tokenizer import ControlTokens

Shapes = tuple[tuple[Any, ...], ...]
_FEW_MESSAGES = 10  # so few have few shapes, so their whole plan is worth keeping
_STEP_BYTES = 600
_BYTES_PER_ITEM = 150
_PADDING = [probes.message(role, probes.USER) for role in ("system", "user", "assistant")]


class Step(NamedTuple):
    marks: list[str]
    """From the end of the reply before to the end of this one. The end of the text counts as an empty mark."""
    turns: list[tuple[Opening | None, int, int]]
    """Each starts and ends after so many of those marks. There is none if that cannot be said."""


class Plan(NamedTuple):
    marks: list[str]
    turns: list[tuple[int, Opening | None, int, int]]
    """The fields of `Turn`, with numbers of marks for positions."""


class _Window(NamedTuple):
    shapes: Shapes
    """From the reply before, if there is one, up to the next."""
    is_first: bool
    is_last: bool
    is_past: bool
    """Whether a user's message comes after the window."""
    first_role: str
    opens: bool
    """Whether the prompt ends with a generation prompt."""


def split(pattern: re.Pattern[str], text: str) -> tuple[list[str], list[int]]:
    """The marks in a text, and the position after each number of them."""
    parts = pattern.split(text)
    return [*parts[1::2], ""], [0, *list(accumulate(map(len, parts)))[1::2], len(text)]


def _marks(markup: TurnMarkup, controls: ControlTokens) -> set[str]:
    stems = [opening.stem for opening in (markup.after_user, markup.after_result) if opening]
    marks = {*stems, *markup.closing.enders, *markup.closing.call_enders} - {""}
    if stems and any(controls.find(stems[0])):  # plain text is a poor mark, as requests spell it by chance
        return {mark for mark in marks if any(controls.find(mark))}
    return marks


class Steps:
    """Of one template under one set of options. `known` holds steps and plans, and may be shared with others."""

    def __init__(self, markup: TurnMarkup, controls: ControlTokens, known: BoundedCache[Hashable, Any]) -> None:
        self._markup = markup
        self._known = known
        self._key = object()
        self.marks = _marks(markup, controls)
        self._pattern = re.compile(f"({any_of(self.marks).pattern})")
        # A mark that can overlap itself, such as a blank line, could be shifted by the text before it.
        self._may_shift = any(mark.endswith(mark[:end]) for mark in self.marks for end in range(1, len(mark)))

    def plan(self, rendering: Rendering) -> Plan | None:
        shapes, opens = tuple(rendering.conversation.shapes), rendering.settings["add_generation_prompt"]
        if len(shapes) > _FEW_MESSAGES:
            return self._plan(rendering, shapes, opens)
        key = self._key, shapes, opens
        if (plan := self._known.get(key)) is None and (plan := self._plan(rendering, shapes, opens)):
            self._known.put(key, plan, _size(shapes, plan.marks))
        return plan

    def _plan(self, rendering: Rendering, shapes: Shapes, opens: bool) -> Plan | None:
        replies = [at for at, shape in enumerate(shapes) if shape[0] == "assistant"]
        asked = next((at for at in reversed(range(len(shapes))) if shapes[at][0] == "user"), 0)
        first_role, last = shapes[0][0], len(shapes)
        marks: list[str] = []
        turns: list[tuple[int, Opening | None, int, int]] = []
        for before, reply, following in zip([0, *replies], replies, [*replies[1:], last], strict=False):
            window = shapes[before:following], not turns, following == last, asked > following, first_role, opens
            step = self._known.get((self._key, window)) or self._step(rendering, _Window(*window))
            if not step.turns:
                return None
            for opening, start, end in step.turns:
                turns.append((reply, opening, len(marks) + start, len(marks) + end))
            marks += step.marks
        return Plan(marks, turns)

    def turns(self, text: str, plan: Plan) -> list[Turn] | None:
        found, ends = split(self._pattern, text)
        if found != plan.marks or self._may_shift:
            return None
        return [Turn(reply, opening, ends[start], ends[end]) for reply, opening, start, end in plan.turns]

    def _step(self, rendering: Rendering, window: _Window) -> Step:
        window = window._replace(shapes=tuple(map(_without_data, window.shapes)))
        if (step := self._known.get((self._key, window))) is None:
            try:
                step = self._traced(rendering, window)
            except (RequestError, IndexError):  # the latter for a result of a call outside the window
                step = Step([], [])
            self._known.put((self._key, window), step, _size(window.shapes, step.marks))
        return step

    def _traced(self, rendering: Rendering, window: _Window) -> Step:
        prober = rendering.renderer.prober
        system, question, answer = Conversation(_PADDING, prober.traits, prober.place).shapes
        start = [system, question] if window.first_role in ("system", "developer") else [question]
        shapes = [*window.shapes] if window.is_first else [*start, *window.shapes]
        reply = max(at for at, shape in enumerate(shapes) if shape[0] == "assistant")
        if not window.is_last:
            shapes += [answer, question] if window.is_past else [answer]
        traced, messages = _stand_in(rendering, shapes, window.opens)
        turns = TracedTurns(traced, messages, self._markup).turns()
        marks, ends = split(self._pattern, str.__str__(traced))
        passed = {end: count for count, end in reversed(list(enumerate(ends)))}
        own = [(it.opening, passed.get(it.start, -1), passed.get(it.end, -1)) for it in turns if it.message == reply]
        earlier = [passed.get(it.end, -1) for it in turns if it.message < reply]
        first = earlier[-1] if earlier else 0 if window.is_first else -1
        if not own or first < 0 or any(not first <= a <= b for _, a, b in own):
            return Step([], [])
        own_marks = marks[first:] if window.is_last else marks[first : own[-1][2]]
        return Step(own_marks, [(opening, a - first, b - first) for opening, a, b in own])


def _size(shapes: Shapes, marks: list[str]) -> int:
    return _STEP_BYTES + _BYTES_PER_ITEM * (len(shapes) + len(marks)) + len(repr(shapes))


def _without_data(shape: tuple[Any, ...]) -> Shape:
    """A dataset may give each message an id of its own, under a key that the template happens to know."""
    found = Shape(*shape)
    if found.extras is None:
        return found
    reasoning_key, others = found.extras
    return found._replace(extras=(reasoning_key, msgspec.json.encode(outline(msgspec.json.decode(others)))))


def _stand_in(rendering: Rendering, shapes: Sequence[tuple[Any, ...]], opens: bool) -> tuple[str, list[Any]]:
    renderer = rendering.renderer
    witness = Witness(renderer.prober.traits)
    for shape in shapes:
        witness.add(Shape(*shape))
    variables = {**rendering.variables, "messages": witness.messages, "documents": None, "add_generation_prompt": opens}
    if rendering.request.tools:
        variables["tools"] = witness.tools(1)
    return renderer.template.run(trace_variables(variables, {"messages", "tools"}), None, True)[0], witness.messages
