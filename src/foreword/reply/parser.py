"""Separates reasoning, content and calls in marked text (see `patterns.py`), however it is cut into pieces.

Newlines next to markup are layout, and are dropped. All other white space is kept.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from foreword.reply.calls import ARGUMENT_KEYS, NAME_KEYS, CallReader, CallState, call_id
from foreword.reply.events import Event, MalformedCall, Reasoning, Text
from foreword.reply.patterns import MAX_SPACE, SPACE
from foreword.reply.rules import Rule, Rules
from foreword.reply.values import Malformed, ValueState

Ending = Literal["stop", "cut"]
_LAYOUT_AT_END = re.compile(r"[\r\n]\s*\Z")
_CALL_KEYS = (*NAME_KEYS, *ARGUMENT_KEYS, "type", "id")
_WAIT = object()


class ParserState(Struct, omit_defaults=True):
    mode: Literal["start", "text", "reasoning", "call"] = "start"
    """The mode "start" is where a part of the reply begins: first of all, and after markup."""
    buffer: str = ""
    follows_markup: bool = False
    follows_call: int | None = None
    """The syntax of the call just read."""
    has_content: bool = False
    may_skip_reasoning: bool = False
    """The prompt opened the reasoning, but a plain schema may force the model straight into JSON."""
    prefilled: int = 0
    """Characters of the prefill that were held as the possible start of markup. They are not given out as text."""
    calls_started: int = 0
    calls_ended: int = 0
    call: CallState | None = None
    reasoning_tokens: int = 0
    """Those that lie wholly between the reasoning's markup."""
    token_ends: tuple[int, ...] = ()
    """Of the tokens in `buffer` that may yet prove to be reasoning."""


class Parser:
    def __init__(self, state: ParserState, rules: Rules, schemas: Mapping[str, Any], named: str, hold: int) -> None:
        """`schemas` has the parameters of each tool, and `named` the tool that the request demands, if any."""
        self.state = state
        self._rules = rules
        self._spell = rules.marks.spell
        self._schemas = schemas
        self._named = named
        self._hold = hold
        self._ends: list[int] = []
        self._call = self._call_reader(state.call) if state.call else None

    def _call_reader(self, call: CallState) -> CallReader:
        return CallReader(call, self._rules.syntaxes[call.syntax], self._schemas, self._rules.marks, self._hold)

    def feed(self, text: str, events: list[Event], ending: Ending | None = None, ends: Sequence[int] = ()) -> None:
        """`ends` says where each token ends in `text`."""
        state = self.state
        if state.buffer:
            text = state.buffer + text
        elif self._call:
            if not ending and self._call.passes(text, events):
                return None
        elif text and not ending and not state.follows_markup and not text[-1].isspace():
            # The usual piece is in the midst of prose.
            if state.mode == "text" and not self._rules.next_in_text.search(text):
                return events.append(Text(self._spell(text)))
            if state.mode == "reasoning" and not self._rules.next_in_reasoning.search(text):
                state.reasoning_tokens += len(ends)
                return events.append(Reasoning(self._spell(text)))
        self._ends = [*state.token_ends, *map(len(state.buffer).__add__, ends)] if state.buffer else [*ends]
        position = 0
        while True:
            mode, before = state.mode, position
            step = self._in_call if mode == "call" else self._at_start if mode == "start" else self._in_prose
            position = step(text, position, events, ending)
            if position == before and mode == state.mode:
                break
        state.buffer = text[position:]
        is_held = self._ends and state.mode == "reasoning"
        state.token_ends = tuple(end - position for end in self._ends) if is_held else ()
        return None

    def _count_reasoning(self, end: int) -> None:
        count = bisect_right(self._ends, end)
        self.state.reasoning_tokens += count
        del self._ends[:count]

    def _try(self, rules: Sequence[Rule], text: str, start: int, ending: Ending | None) -> Any:
        """The first rule that matches, with its match; `_WAIT` if an earlier one still might; else None."""
        for rule in rules:
            if match := rule.pattern.full.match(text, start):
                if not ending and self._name_may_go_on(match):
                    return _WAIT
                if self._is_meant(rule, match):
                    return rule, match
            elif not ending and rule.pattern.partial.match(text, start):
                return _WAIT
        return None

    def _name_may_go_on(self, match: re.Match[str]) -> bool:
        if not (self._rules.names and "name" in match.re.groupindex):
            return False
        text, start = match.string, match.start("name")
        return any(len(text) - start <= len(name) and name.startswith(text[start:]) for name in self._rules.names)

    def _is_meant(self, rule: Rule, match: re.Match[str]) -> bool:
        """Without markup, only a tool's name tells a call from prose or data."""
        if rule.action not in ("call", "object") or self._rules.syntaxes[rule.syntax].is_marked:
            return True
        if rule.action == "object":
            return match["key"] in _CALL_KEYS and not self._named
        return self._name(match) in self._schemas

    def _name(self, match: re.Match[str]) -> str:
        spelled = match.groupdict().get("name", self._named)
        return self._rules.names.get(spelled, spelled)

    def _new_text(self, text: str) -> str:
        old = self.state.prefilled
        self.state.prefilled = max(0, old - len(text))
        return self._spell(text[old:])

    def _at_start(self, text: str, position: int, events: list[Event], ending: Ending | None) -> int:
        state = self.state
        start = SPACE.match(text, position).end()  # type: ignore[union-attr]
        if start == len(text) and (not ending or state.follows_markup):
            return start if ending else position
        rules = self._rules.at_start
        if state.follows_call is not None:
            rules = self._rules.after_call[state.follows_call] + rules
        found = self._try(rules, text, start, ending)
        if found is _WAIT:
            return position
        if found:
            return self._act(*found)
        if ending and self._drop_cut_opening(rules, text, start, events):
            return len(text)
        state.mode, state.follows_call = "text", None
        return position

    def _in_prose(self, text: str, position: int, events: list[Event], ending: Ending | None) -> int:
        state, all_rules = self.state, self._rules
        is_reasoning = state.mode == "reasoning"
        if state.follows_markup:
            while (is_reasoning or not state.has_content) and text.startswith(("\n", "\r"), position):
                position += 1
            if is_reasoning:
                self._count_reasoning(position)
            if position == len(text):
                return position
            state.follows_markup = False
            if state.may_skip_reasoning and text[position] in "{[":
                state.mode, state.may_skip_reasoning = "start", False
                return position
            state.may_skip_reasoning = False
        rules = all_rules.in_reasoning if is_reasoning else all_rules.in_text
        finder = all_rules.next_in_reasoning if is_reasoning else all_rules.next_in_text
        found, end = None, position
        while candidate := finder.search(text, end):
            end = candidate.start()
            found = self._try(rules, text, end, ending)
            if found or (ending and self._drop_cut_opening(rules, text, end, [])):
                break
            end += 1
        else:
            end = len(text)
        if is_reasoning:
            self._count_reasoning(end)
        layout = None
        if not ending or end < len(text):
            layout = _LAYOUT_AT_END.search(text, max(position, end - MAX_SPACE), end)
        if piece := self._new_text(text[position : layout.start() if layout else end]):
            events.append(Reasoning(piece) if is_reasoning else Text(piece))
            state.has_content |= not is_reasoning
        if found and found is not _WAIT:
            return self._act(*found)
        if ending and end < len(text):
            self._drop_cut_opening(rules, text, end, events)
            return len(text)
        return layout.start() if layout else end

    def _drop_cut_opening(self, rules: Sequence[Rule], text: str, start: int, events: list[Event]) -> bool:
        """Whether the reply ends inside markup. That of a call is reported, if the model got past the fixed part."""
        cut = [
            it
            for it in rules
            if it.trigger and text.startswith(it.trigger, start) and it.pattern.partial.match(text, start)
        ]
        if cut and not any(rule.lead.startswith("".join(text[start:].split())) for rule in cut):
            events.append(MalformedCall(self._spell(text[start:])))
        return bool(cut)

    def _act(self, rule: Rule, match: re.Match[str]) -> int:
        state = self.state
        state.follows_markup, state.follows_call = True, None
        if rule.action not in ("call", "object"):
            state.mode, state.prefilled = "reasoning" if rule.action == "think" else "start", 0
            if rule.action == "think":
                del self._ends[: bisect_left(self._ends, match.end()) + 1]
            return match.end()
        syntax, end = self._rules.syntaxes[rule.syntax], match.end()
        if rule.action == "object":
            end = match.string.rindex("{", match.start(), match.start("key"))
        elif syntax.source.body not in ("tagged", "tree"):
            end -= 1
        name = "" if rule.action == "object" else self._name(match)
        state.mode = "call"
        state.call = CallState(
            rule.syntax,
            state.calls_started,
            name,
            call_id(syntax, match.groupdict()),
            is_whole_object=rule.action == "object",
            written=[match.string[match.start() : end]],
            value=ValueState("keywords" if syntax.source.body == "keywords" else "value"),
        )
        self._call = self._call_reader(state.call)
        return end

    def _in_call(self, text: str, position: int, events: list[Event], ending: Ending | None) -> int:
        state, call, reader = self.state, self.state.call, self._call
        assert call and reader
        try:
            end = reader.read(text, position, events, ending == "stop")
            if not reader.is_done and ending:
                raise Malformed(len(text))
        except Malformed as error:
            end = error.position
            written = "".join(call.written) + text[position:end]
            if call.name or self._rules.syntaxes[call.syntax].is_marked:
                events.append(MalformedCall(self._spell(written), call.index if call.is_started else None))
                state.prefilled = 0
            else:
                events.append(Text(self._new_text(written)))
            state.mode, state.follows_markup, state.has_content = "text", False, True
        else:
            if not reader.is_done:
                call.written.append(text[position:end])
                return end
            state.mode, state.follows_call, state.prefilled = "start", call.syntax, 0
            state.calls_ended += 1
        state.calls_started += call.is_started
        state.call = self._call = None
        return end
