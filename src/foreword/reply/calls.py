"""Reads one call, from the end of its head to the end of its tail."""

import json
import re
from collections.abc import Mapping
from random import getrandbits
from typing import Any

from msgspec import Struct, field

from foreword.reply.events import CallArguments, CallEnd, CallStart, Event
from foreword.reply.patterns import SPACE, Marks
from foreword.reply.rules import CompiledSyntax
from foreword.reply.tagged import TaggedReader, TaggedState, tree_as_json
from foreword.reply.values import JSON_RUN, Dialect, Malformed, ValueReader, ValueState, escaped

ARGUMENT_KEYS = ("arguments", "parameters", "args")
NAME_KEYS = ("name", "tool_name")
_DIALECTS: dict[str, Dialect] = {"json": "json", "python": "python", "keywords": "python", "quoted": "quoted"}


class CallState(Struct, omit_defaults=True):
    syntax: int
    index: int
    name: str
    """Empty while a call that is one JSON object is read whole."""
    id: str
    is_whole_object: bool = False
    written: list[str] = []
    """The model's own text, in case the call breaks."""
    held: list[str] = []
    held_size: int = 0
    is_started: bool = False
    has_arguments: bool = False
    value: ValueState = field(default_factory=ValueState)
    tagged: TaggedState = field(default_factory=TaggedState)


def call_id(syntax: CompiledSyntax, slots: Mapping[str, str]) -> str:
    if syntax.source.id:
        return re.sub(r"\{(\w+)\}", lambda slot: slots.get(slot[1], "0"), syntax.source.id)
    return slots.get("id") or f"call_{getrandbits(96):024x}"


class CallReader:
    """A call is given out once it is whole, or once its arguments pass `hold` characters and are worth streaming."""

    def __init__(
        self, state: CallState, syntax: CompiledSyntax, schemas: Mapping[str, Any], marks: Marks, hold: int
    ) -> None:
        self._state = state
        self._syntax = syntax
        self._schemas = schemas
        self._marks = marks
        self._hold = hold
        self.is_done = False
        self._values = ValueReader(state.value, _DIALECTS.get(syntax.source.body, "json"), marks, syntax.quote)
        schema = schemas.get(state.name)
        self._tags = syntax.tags and TaggedReader(state.tagged, syntax.tags, syntax.string_type, schema, marks)

    def passes(self, text: str, events: list[Event]) -> bool:
        """Takes the usual piece of a long call, which lies within a string."""
        state = self._state
        if not (state.is_started and text and text.isascii()):
            return False
        if state.value.quote and self._syntax.source.body == "json" and JSON_RUN.fullmatch(text):
            events.append(CallArguments(state.index, text))
        elif self._tags and self._tags.passes(text):
            events.append(CallArguments(state.index, escaped(text)))
        else:
            return False
        state.written.append(text)
        return True

    def read(self, text: str, position: int, events: list[Event], is_over: bool) -> int:
        """Raises `Malformed`. `is_over` says that the model has ended its turn by itself."""
        state = self._state
        if not state.has_arguments:
            out: list[str] = []
            try:
                position = self._arguments(text, position, out, is_over)
            finally:  # whether a broken call has started must not depend on where the stream was cut
                piece = "".join(out)
                # The last brace waits for the call's end, so that a broken call never has valid arguments.
                self._give(piece[:-1] if state.has_arguments else piece, events)
            if not state.has_arguments:
                return position
        start = SPACE.match(text, position).end()  # type: ignore[union-attr]
        tails = self._syntax.object_tails if state.is_whole_object else self._syntax.tails
        if tails[0].is_empty:
            return self._end(position, events)
        for tail in tails:
            if match := tail.full.match(text, start):
                state.id = state.id if state.is_started else match.groupdict().get("id") or state.id
                return self._end(match.end(), events)
        if start < len(text) and not any(tail.partial.match(text, start) for tail in tails):
            raise Malformed(position)
        # The end of the turn stands in for missing markup, but not for the brace that closes a call's JSON.
        is_unclosed = self._syntax.before_object is not None and not state.is_whole_object and "}" not in text[start:]
        return self._end(len(text), events) if is_over and not is_unclosed else position

    def _arguments(self, text: str, position: int, out: list[str], is_over: bool) -> int:
        state = self._state
        if self._tags:
            position = self._tags.read(text, position, out, is_over)
            state.has_arguments = state.tagged.phase == "done"
        elif self._syntax.source.body == "tree":
            position = self._tree(text, position, out)
        elif state.is_whole_object:
            position = self._values.read(text, position, state.held)
            if state.value.expects == "nothing":
                out.append(self._unpack("".join(state.held), position))
                state.held, state.has_arguments = [], True
        else:
            position = self._values.read(text, position, out)
            state.has_arguments = state.value.expects == "nothing"
        return position

    def _tree(self, text: str, position: int, out: list[str]) -> int:
        state, syntax = self._state, self._syntax
        found = syntax.next_tail.search(text, position)
        end = found.start() if found else len(text)
        state.tagged.held.append(text[position:end])
        if syntax.tails[0].full.match(text, end):
            body = "".join(state.tagged.held)
            arguments = tree_as_json(body, syntax.parameter, self._schemas.get(state.name), self._marks)
            if arguments is None:
                raise Malformed(end)
            out.append(arguments)
            state.has_arguments = True
        return end

    def _unpack(self, text: str, position: int) -> str:
        try:
            call = json.loads(text)
            name = next(call[key] for key in NAME_KEYS if key in call)
            arguments = next((call[key] for key in ARGUMENT_KEYS if key in call), None)
            if arguments is None and call.keys() <= {*NAME_KEYS, *ARGUMENT_KEYS, "id", "type"}:
                arguments = {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            (name + written).encode()
        except (StopIteration, ValueError, TypeError, RecursionError):
            raise Malformed(position) from None
        if not name or not isinstance(arguments, dict) or not (self._syntax.is_marked or name in self._schemas):
            raise Malformed(position)
        self._state.name = name
        return written

    def _give(self, piece: str, events: list[Event], *, at_once: bool = False) -> None:
        state = self._state
        if not piece:
            return
        if not state.is_started:
            state.held.append(piece)
            state.held_size += len(piece)
            if state.held_size <= self._hold and not at_once:
                return
            events.append(CallStart(state.index, state.id, state.name))
            piece, state.held, state.is_started = "".join(state.held), [], True
        events.append(CallArguments(state.index, piece))

    def _end(self, position: int, events: list[Event]) -> int:
        self._give("}", events, at_once=True)
        events.append(CallEnd(self._state.index))
        self.is_done = True
        return position
