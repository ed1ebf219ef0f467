"""Works out a format from how a template renders probe replies."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from foreword.formats.syntax import TAG, Body, CallSyntax, Thinking

NAMES, IDS = ("qnameq", "qotherq"), ("qidoneidq", "qidtwoidq")
TEXT_KEY, TEXT, NUMBER_KEY, NUMBER = "qakeyq", "qtextq", "qbkeyq", 73519
ARGUMENTS = {TEXT_KEY: TEXT, NUMBER_KEY: NUMBER}

_UNIT = re.compile(rf"\{{(?:name|id|arguments)\}}|{TAG}|\w+|.", re.DOTALL)
_KEYS = rf"{TEXT_KEY}(?P<mid>.*?){TEXT}(?P<gap>.*?){NUMBER_KEY}(?P<mid2>.*?){NUMBER}"


def units(text: str) -> list[str]:
    """Tags, words and single characters, so that comparing two texts never cuts a tag."""
    return _UNIT.findall(text)


def _shared(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def common_start(first: str, second: str) -> str:
    return "".join(units(first)[: _shared(units(first), units(second))])


def common_end(first: str, second: str) -> str:
    pieces = units(first)
    return "".join(pieces[len(pieces) - _shared(pieces[::-1], units(second)[::-1]) :])


def derive_calls(reply: str) -> Iterator[CallSyntax]:
    """Guesses at the syntax of a reply that makes one or two probe calls, each with `ARGUMENTS`."""
    for markers, slot in ((NAMES, "{name}"), (IDS, "{id}")):
        reply = re.sub("|".join(markers), slot, reply)
    for arguments, shape in _bodies(reply):
        parts = arguments.split(reply)
        if len(parts) == 2:
            yield replace(shape, head=parts[0], tail=parts[1].rstrip(), parallel=False)
        elif len(parts) == 3:
            before, between, after = _numbered(*parts)
            head = common_end(before, between)
            between = between.removesuffix(head)
            tail = common_start(between, after)
            opener, separator, closer = before.removesuffix(head), between[len(tail) :], after[len(tail) :].rstrip()
            yield replace(shape, head=head, tail=tail, opener=opener, separator=separator, closer=closer)


def _numbered(before: str, between: str, after: str) -> tuple[str, str, str]:
    """A number that goes up by one from the first call's head to the second's is the call's index."""
    first, second = units(before), units(between)
    for back in range(-1, -min(len(first), len(second)) - 1, -1):
        if (first[back], second[back]) in (("0", "1"), ("1", "2")):
            first[back] = second[back] = "{index}"
    return "".join(first), "".join(second), after


def _bodies(reply: str) -> Iterator[tuple[re.Pattern[str], CallSyntax]]:
    """Patterns for a call's whole arguments, each with what it tells of the syntax."""
    as_data: dict[Body, str] = {"json": json.dumps(ARGUMENTS), "python": repr(ARGUMENTS)}
    for body, text in as_data.items():
        yield re.compile(r"\s*".join(map(re.escape, units(text.replace(" ", ""))))), CallSyntax("", body=body)
    yield re.compile(rf"\({TEXT_KEY}=[^()]*\)"), CallSyntax("", body="keywords")
    if quoted := re.search(rf"\{{{TEXT_KEY}:(\S+){TEXT}\1,[^{{}}]*\}}", reply):
        yield re.compile(re.escape(quoted[0])), CallSyntax("", body="quoted", quote=quoted[1])
    if tagged := re.search(_KEYS, reply, re.DOTALL):
        start = common_end(reply[: tagged.start()], tagged["gap"])
        end = tagged["gap"].removesuffix(start)
        middle, other = tagged["mid"], tagged["mid2"]
        type_names: tuple[tuple[str, str], ...] = ()
        if middle != other:
            left, right = common_start(middle, other), common_end(middle, other)
            words = (text.removeprefix(left).removesuffix(right) for text in (middle, other))
            middle, type_names = left + "{type}" + right, tuple(zip(("string", ""), words, strict=True))
        shape = CallSyntax("", body="tagged", parameter=f"{start}{{key}}{middle}{{value}}{end}", type_names=type_names)
        yield re.compile(re.escape(start + tagged[0] + end)), shape


def derive_thinking(before: str, after: str) -> Thinking | None:
    """From the text on each side of a probe's reasoning, up to the turn's start and to what follows the reasoning."""
    opener = re.search(rf"({TAG})\s*\Z", before)
    closer = re.match(rf"\s*({TAG})", after)
    return Thinking(opener[1], closer[1]) if opener and closer else None
