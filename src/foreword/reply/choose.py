"""Chooses a model's format by round trip: the one that reads back what the model's own template writes."""

import html
import json
import re
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from foreword.formats import derive
from foreword.formats.derive import ARGUMENTS, IDS, NAMES, common_start, units
from foreword.formats.syntax import TAG, CallSyntax, ReplyFormat, Thinking, first_marker, literals
from foreword.formats.table import FORMATS, THINKINGS
from foreword.protocol.requests import JsonObject
from foreword.reply.events import Event, collect
from foreword.reply.parser import Parser, ParserState
from foreword.reply.rules import Rules

_USER, _ANSWER, _THOUGHT = "quserq", "qanswerq", "qthoughtq"
_TYPES = {str: "string", int: "integer"}
_PROPERTIES = {key: {"type": _TYPES[type(value)], "description": "A value."} for key, value in ARGUMENTS.items()}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": list(ARGUMENTS)}
_TOOLS = [{"type": "function", "function": {"name": it, "description": "A.", "parameters": _SCHEMA}} for it in NAMES]
_NAMING_IDS = [f"functions.{name}:{index}" for index, name in enumerate(NAMES)]
_THINKING_ON = {"enable_thinking": True, "thinking": True}
_LONGEST_OPENER = 8  # units


@dataclass(frozen=True, slots=True)
class Evidence:
    render: Callable[..., str | None]
    """Takes messages, tools and template variables, and gives None if the template fails."""
    source: str
    added_tokens: Set[str]
    end_tokens: Set[str]
    shipped: ReplyFormat | None
    """From the checkpoint's `response_template`."""


def choose_format(evidence: Evidence, wanted: ReplyFormat | None) -> ReplyFormat:
    """A format without calls means that none fits. `wanted` overrides the search."""
    probe = _Probe(evidence)
    if wanted:
        return probe.completed(wanted)
    turns = list(probe.turns_with_calls())
    for turn, count in turns:
        for candidate in probe.candidates(turn):
            if _reads_back(candidate, probe.as_generated(turn, candidate), count):
                return candidate
    return probe.completed(evidence.shipped if evidence.shipped and not turns else ReplyFormat())


def _reads_back(format: ReplyFormat, reply: str, count: int) -> bool:
    events: list[Event] = []
    Parser(ParserState(), Rules(format, "auto", {}), dict.fromkeys(NAMES, _SCHEMA), "", 0).feed(reply, events, "stop")
    whole = collect(events)
    calls = [(call.name, json.loads(call.arguments)) for call in whole.tool_calls]
    as_text = {key: str(value) for key, value in ARGUMENTS.items()}  # some templates quote every value
    is_same = all(arguments in (ARGUMENTS, as_text) for _, arguments in calls)
    return is_same and [name for name, _ in calls] == list(NAMES[:count]) and not (whole.content or "").strip()


def _squeezed(text: str) -> str:
    return "".join(text.split())


def _start_pattern(text: str) -> str:
    return r"\s*".join(["", *map(re.escape, _squeezed(text))])


def _shared_start(text: str, other: str) -> str:
    """The start of `text` that `other` has too. Templates are careless of white space here."""
    spaced = (" ".join(unit for unit in units(it) if not unit.isspace()) for it in (text, other))
    shared = re.match(_start_pattern(common_start(*spaced)), text)
    return shared[0] if shared else common_start(text, other)


def _occurs(syntax: CallSyntax, text: str, tidy: Callable[[str], str] = str) -> bool:
    parts = syntax.opener, syntax.head, syntax.parameter
    return all(tidy(piece) in tidy(text) for part in parts for piece in literals(part))


def _calls(ids: Sequence[str]) -> list[JsonObject]:
    functions = ({"name": name, "arguments": ARGUMENTS} for name in NAMES)
    return [{"id": id, "type": "function", "function": function} for id, function in zip(ids, functions, strict=False)]


class _Probe:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        prompts = [self._after_question([], add_generation_prompt=True, **on) for on in ({}, _THINKING_ON)]
        self._prompts = "".join(prompts)
        self._before_answer, _, after = self._turn({"content": _ANSWER}).partition(_ANSWER)
        self._header = _shared_start(prompts[0], self._before_answer)
        self._endings = re.findall(TAG, after) or after.split()[:1]
        messages: list[JsonObject] = [{"content": _ANSWER}, {"tool_calls": _calls(IDS[:1])}]
        turns = (self._turn(it | {"reasoning_content": _THOUGHT}, **on) for it in messages for on in ({}, _THINKING_ON))
        self._reasoned = next((turn for turn in turns if _THOUGHT in turn), "")
        self._thinking = self._find_thinking()

    def _after_question(self, messages: list[JsonObject], **variables: Any) -> str:
        chat = [{"role": "user", "content": _USER}, *messages]
        texts = (self._evidence.render(chat, tools, **variables) for tools in (_TOOLS, None))
        return next((text.rpartition(_USER)[2] for text in texts if text), "")

    def _turn(self, message: JsonObject, **variables: Any) -> str:
        return self._after_question([{"role": "assistant", **message}], add_generation_prompt=False, **variables)

    def _find_thinking(self) -> Thinking | None:
        evidence = self._evidence
        before, _, after = self._reasoned.partition(_THOUGHT)
        mentions = evidence.source + self._prompts
        guesses = (
            evidence.shipped.thinking if evidence.shipped else None,
            *(it for it in THINKINGS if before.rstrip().endswith(it.opener) and after.lstrip().startswith(it.closer)),
            derive.derive_thinking(before, after),
            # A template that shows no reasoning may still open it, strip it or ask for it.
            *(it for it in THINKINGS if it.opener in mentions or (it.closer in mentions and not it.bridge)),
            *(it for it in THINKINGS if {it.opener, it.closer} <= evidence.added_tokens),
        )
        return next(filter(None, guesses), None)

    def completed(self, format: ReplyFormat) -> ReplyFormat:
        """Add what the template shows of reasoning, and of the markup around an answer."""
        thinking = format.thinking or self._thinking
        header = self._header.partition(thinking.opener.strip())[0] if thinking else self._header
        if format.answer_openers:
            ignored = (*format.ignored, *(it for it in self._endings if it not in "".join(format.texts)))
            return replace(format, thinking=thinking, header=header.strip(), ignored=ignored)
        lead = re.sub("^" + _start_pattern(header), "", self._before_answer)
        if thinking:
            lead = self._reasoned.partition(_ANSWER)[0] if _ANSWER in self._reasoned else lead
            lead = lead.rpartition(thinking.closer)[2].removeprefix(thinking.bridge).replace(thinking.opener, "")
        openers = []
        if (
            first_marker(lead)
            and len(units(lead)) <= _LONGEST_OPENER
            and _squeezed(lead) not in _squeezed(self._prompts)
        ):
            *bridge, last = units(lead.strip())
            if thinking and bridge and re.fullmatch(TAG, last):
                thinking, lead = replace(thinking, bridge="".join(bridge)), last
            openers.append(lead.strip())
        ignored = tuple(dict.fromkeys([*format.ignored, *self._endings[:2]]))
        return replace(format, thinking=thinking, header=header.strip(), answer_openers=(*openers,), ignored=ignored)

    def turns_with_calls(self) -> Iterator[tuple[str, int]]:
        """The template's text for two calls, or else one, and how many that is."""
        for ids, count in product((IDS, _NAMING_IDS), (2, 1)):
            turn = self._turn({"tool_calls": _calls(ids[:count])})
            if turn.count(derive.TEXT) >= count and NAMES[count - 1] in turn:
                yield html.unescape(turn), count  # Jinja's `safe` escapes the template's own quotes by accident
                return

    def as_generated(self, turn: str, format: ReplyFormat) -> str:
        """A turn without what the prompt supplies before it, and without the token at which the engine stops."""
        start = min(position for marker in (NAMES[0], IDS[0]) if (position := turn.find(marker)) >= 0)
        lead, end = turn[:start], turn.rindex(derive.TEXT)
        header = re.match(_start_pattern(format.header), lead)
        lead = lead[header.end() :] if header else lead.removeprefix(common_start(lead, self._before_answer))
        if format.thinking:
            lead = lead.rpartition(format.thinking.closer)[2].removeprefix(format.thinking.bridge)
        for opener in format.answer_openers:
            lead = lead.lstrip().removeprefix(opener)
        rest = turn[end:]
        own = "".join(format.texts) if format.answer_closer else ""
        endings = (token for token in self._endings[-2:] if token not in own)
        stops = (rest.find(token) for token in (*self._evidence.end_tokens, *endings) if token in rest)
        return lead.lstrip("\n") + turn[start:end] + rest[: min(stops, default=len(rest))]

    def candidates(self, turn: str) -> Iterator[ReplyFormat]:
        """The checkpoint's own word, known formats that match to the letter, derived ones, then looser matches."""
        if self._evidence.shipped:
            yield self.completed(self._evidence.shipped)
        loose = [it for it in FORMATS.values() if any(_occurs(syntax, turn, _squeezed) for syntax in it.calls)]
        yield from (self.completed(it) for it in loose if _occurs(it.calls[0], turn))
        yield from (self.completed(it) for it in loose if any(_occurs(syntax, turn) for syntax in it.calls[1:]))
        derived = self.completed(ReplyFormat("derived"))
        for syntax in derive.derive_calls(self.as_generated(turn, derived).lstrip()):
            if "{name}" in syntax.head:
                # Known formats with the same markup have the ways in which such models stray.
                kind = _kind(syntax)
                similar = [
                    known for it in FORMATS.values() if kind[0] and _kind(it.calls[0]) == kind for known in it.calls
                ]
                yield replace(derived, calls=(syntax, *similar))
        yield from map(self.completed, loose)


def _kind(syntax: CallSyntax) -> tuple[str, str]:
    return first_marker(syntax.opener + syntax.head), syntax.body
