"""Reads arguments that are written one to a tag, with strings unescaped, so that only the schema knows their types."""

import html
import re
from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct, field

from foreword.formats.schemas import child_schema, json_types
from foreword.reply.patterns import SPACE, Marks, compiled, finder
from foreword.reply.values import Malformed, ValueReader, ValueState, as_json, escaped

_LONGEST_SCALAR = 64  # anything longer but a number is a string, an object or an array, and can start to stream
_DIGITS = re.compile(r"\s*-?[0-9.]+")
_TYPE_BY_START = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}


class TaggedState(Struct, omit_defaults=True):
    phase: Literal["between", "padding", "held", "string", "json", "done"] = "between"
    count: int = 0
    types: list[str] = []
    held: list[str] = []
    value: ValueState = field(default_factory=ValueState)


def typed(text: str, types: Sequence[str], marks: Marks) -> str:
    """The text as JSON of one of the types, else as a string. With no types, whatever it reads as."""
    value = as_json(text, marks) if list(types) != ["string"] else None
    kind = _TYPE_BY_START.get(value[0], "number") if value else "string"
    if value and kind != "string" and ("string" not in types or kind in types):
        return value
    return f'"{escaped(marks.spell(text))}"'


def _phase_of_long(start: str, types: Sequence[str]) -> Literal["held", "string", "json"]:
    """A long value streams, if its start and the schema leave it only one type."""
    if _DIGITS.fullmatch(start):
        return "held"
    kind = _TYPE_BY_START.get(start.lstrip()[:1])
    if kind not in ("object", "array") or kind not in (types or [kind]):
        return "string"
    return "json" if types and "string" not in types else "held"


class TagPatterns:
    def __init__(self, parameter: str, tail: str) -> None:
        start, end = parameter.split("{value}")
        self.start, self.tail = compiled(start), compiled(tail)
        self.padding = start[len(start.rstrip()) :], end[: len(end) - len(end.lstrip())]
        self.end = compiled(end)
        # A value may quote its own closing tag. The real one is followed by another argument or by the call's end.
        self.endings = [compiled(f"{end} {after}") for after in (start.partition("{key}")[0], tail)]
        self.next_ending = finder(self.endings)
        self.quotes_key = '"{key}"' in start


class TaggedReader:
    def __init__(self, state: TaggedState, patterns: TagPatterns, string_type: str, schema: Any, marks: Marks) -> None:
        self._state = state
        self._patterns = patterns
        self._string_type = string_type
        self._schema = schema
        self._marks = marks

    def read(self, text: str, position: int, out: list[str], is_over: bool) -> int:
        """`is_over` says that the model has ended its turn, so that the call's last tags may be missing."""
        state = self._state
        while state.phase != "done":
            before = position, state.phase
            position = (self._between if state.phase == "between" else self._value)(text, position, out, is_over)
            if before == (position, state.phase):
                break
        return position

    def passes(self, text: str) -> bool:
        """Whether all of the text is surely a part of a string."""
        return self._state.phase == "string" and not text[-1].isspace() and not self._patterns.next_ending.search(text)

    def _between(self, text: str, position: int, out: list[str], is_over: bool) -> int:
        state, patterns = self._state, self._patterns
        start = SPACE.match(text, position).end()  # type: ignore[union-attr]
        if match := patterns.start.full.match(text, start):
            key = match["key"].rstrip()
            if patterns.quotes_key and child_schema(self._schema, self._schema, key) is None:
                key = html.unescape(key)
            out.append(f'{", " if state.count else "{"}"{escaped(key)}": ')
            state.count += 1
            if declared := match.groupdict().get("type"):
                state.types = ["string"] if declared == self._string_type else ["object", "array"]
            else:
                state.types = sorted(json_types(child_schema(self._schema, self._schema, key), self._schema))
            state.phase = "padding"
            return match.end()
        may_end = patterns.tail.partial.match(text, start)
        if patterns.tail.full.match(text, start) or (is_over and may_end):
            out.append("}" if state.count else "{}")
            state.phase = "done"
        elif start < len(text) and not may_end and not patterns.start.partial.match(text, start):
            raise Malformed(position)
        return position

    def _value(self, text: str, position: int, out: list[str], is_over: bool) -> int:
        state, patterns = self._state, self._patterns
        before, after = patterns.padding
        if state.phase == "padding":
            if len(text) - position < len(before):
                return position
            state.phase = "string" if state.types == ["string"] else "held"
            out.append('"' if state.phase == "string" else "")
            return position + len(before) if text.startswith(before, position) else position
        found = patterns.next_ending.search(text, position)
        end = found.start() if found else len(text)
        closed = found and patterns.end.full.match(text, end)
        if closed and not is_over and not any(ending.full.match(text, end) for ending in patterns.endings):
            closed = None
        if closed:
            stop = end - len(after) if text.endswith(after, position, end) else end
        else:
            stop = max(position, end - len(after)) if text[end - 1 : end].isspace() else end
        position = self._add(text, position, stop, out, bool(closed))
        if not closed:
            return position
        if state.phase == "held":
            out.append(typed("".join(state.held), state.types, self._marks))
        elif state.phase == "string":
            out.append('"')
        elif state.value.expects != "nothing" or text[position:stop].strip():
            raise Malformed(position)
        state.phase, state.held, state.value = "between", [], ValueState()
        return closed.end()

    def _add(self, text: str, start: int, stop: int, out: list[str], is_whole: bool) -> int:
        state = self._state
        if state.phase == "held" and not state.held:
            if stop - start <= _LONGEST_SCALAR and not is_whole:
                return start
            if stop - start > _LONGEST_SCALAR:
                state.phase = _phase_of_long(text[start : start + _LONGEST_SCALAR], state.types)
                out.append('"' if state.phase == "string" else "")
        if state.phase == "held":
            state.held.append(text[start:stop])
        elif state.phase == "string":
            out.append(escaped(self._marks.spell(text[start:stop])))
        else:
            try:
                end = start + ValueReader(state.value, "python", self._marks).read(text[start:stop], 0, out)
            except Malformed as error:
                raise Malformed(start + error.position) from None
            if state.value.expects == "nothing" and (extra := re.compile(r"\S").search(text, end, stop)):
                raise Malformed(extra.start())
            return stop if state.value.expects == "nothing" else end
        return stop


def tree_as_json(text: str, parameter: str, schema: Any, marks: Marks) -> str | None:
    """Arguments whose objects and arrays are tags too. None if the tags do not nest."""
    lead = re.escape(parameter.partition("<{key}>")[0])
    # Each open element: its key, its schema, and its children as (key, JSON).
    stack: list[tuple[str, Any, list[tuple[str, str]]]] = [("", schema, [])]
    position = 0
    for tag in re.finditer(rf"{lead}<(/?)([^<>]{{1,256}})>", text):
        between, position = text[position : tag.start()], tag.end()
        key, own, children = stack[-1]
        if tag[1] and len(stack) > 1 and key == tag[2] and not (children and between.strip()):
            stack.pop()
            stack[-1][2].append((key, _element(between, children, sorted(json_types(own, schema)), marks)))
        elif not tag[1] and not between.strip():
            stack.append(
                (tag[2], child_schema(own, schema, None if "array" in json_types(own, schema) else tag[2]), [])
            )
        else:
            return None
    return _element("", stack[0][2], ["object"], marks) if len(stack) == 1 and not text[position:].strip() else None


def _element(text: str, children: list[tuple[str, str]], types: list[str], marks: Marks) -> str:
    if not children and (text or "string" in types or not {"object", "array"} & set(types)):
        return typed(text, types, marks)
    if "array" in types or (not types and all(key == "item" for key, _ in children)):
        return f"[{', '.join(value for _, value in children)}]"
    return "{" + ", ".join(f'"{escaped(marks.spell(key))}": {value}' for key, value in children) + "}"
