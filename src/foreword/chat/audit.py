"""Finds what a template leaves out of a conversation.

Whether a message has a place depends on its position and its neighbours, so the shape of the conversation is rendered
with a numbered marker for every text.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from foreword.chat.content import MEDIA_KINDS, text_part
from foreword.chat.messages import REASONING_KEYS, UNANSWERED, Shape
from foreword.chat.probes import KEY, STRAY, TOOL
from foreword.chat.traits import ABSENT, Traits
from foreword.protocol.requests import JsonObject
from foreword.template import Path, spans_of

_MARKER = re.compile(r"q(\d{7})q", re.IGNORECASE)  # nine characters, as some templates demand of a call's id
_MEDIA_CHECKS = 8  # each costs a render


@dataclass(frozen=True, slots=True)
class Verdict:
    lost: tuple[str, ...]
    """Paths of what must not be lost: messages, tools, documents, calls and media."""
    notes: tuple[str, ...]
    """What models leave out by design."""
    holds_for_shape: bool = False
    """Whether this was found with markers, and so does not depend on the request's text."""
    prints_parts: bool = False
    """Whether a list of parts came out as data instead of text."""


def format_path(path: Path) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:]


@dataclass(slots=True)
class Witness:
    """Stand-in variables for one shape of request."""

    traits: Traits
    messages: list[JsonObject] = field(default_factory=list)
    _marked: list[tuple[Path, bool]] = field(default_factory=list)
    _calls: list[JsonObject] = field(default_factory=list)

    def _marker(self, *path: str | int, essential: bool = True) -> str:
        self._marked.append((path, essential))
        return f"q{len(self._marked) - 1:07}q"

    def tools(self, count: int) -> list[JsonObject]:
        return [
            {**TOOL, "function": {**TOOL["function"], "name": self._marker("tools", index)}} for index in range(count)
        ]

    def documents(self, sent: Sequence[JsonObject]) -> list[JsonObject]:
        return [dict.fromkeys(names, self._marker("documents", index)) for index, names in enumerate(sent)]

    def add(self, shape: Shape) -> None:
        at = "messages", len(self.messages)
        message: JsonObject = {"role": shape.role}
        if shape.content is not ABSENT:
            message["content"] = self._content(shape.content, (*at, "content"), essential=not shape.calls)
        if shape.calls:
            calls = [self._call(kind, (*at, "tool_calls", position)) for position, kind in enumerate(shape.calls)]
            self._calls = message["tool_calls"] = calls
        if shape.answers is not None:
            message["tool_call_id"] = "unmatched" if shape.answers == UNANSWERED else self._calls[shape.answers]["id"]
        if shape.has_name:
            message["name"] = self._marker(*at, "name", essential=False)
        reasoning = "" if self.traits.needs_reasoning and shape.role == "assistant" else None
        if shape.extras:
            reasoning_key, others = shape.extras
            message |= msgspec.json.decode(others)
            reasoning = self._marker(*at, reasoning_key, essential=False) if reasoning_key else reasoning
        if reasoning is not None:
            message |= dict.fromkeys(REASONING_KEYS, reasoning)
        self.messages.append(message)

    def _content(self, content: Any, path: Path, *, essential: bool) -> Any:
        if not isinstance(content, tuple):
            return content and self._marker(*path, essential=essential)
        return [
            msgspec.json.decode(part)
            if isinstance(part, bytes)
            else self._text_part(part, (*path, position), essential)
            for position, part in enumerate(content)
        ]

    def _text_part(self, shape: tuple[Any, bytes], path: Path, essential: bool) -> JsonObject:
        text, others = shape
        marked = text_part(text and self._marker(*path, essential=essential))
        return {**marked, **msgspec.json.decode(others), "stray": STRAY}

    def _call(self, kind: str, path: Path) -> JsonObject:
        arguments: Any = {}
        if kind != "empty":
            value = self._marker(*path, "function", "arguments")
            arguments = {"object": {KEY: value}, "string": f'{{"{KEY}": "{value}"}}', "other": [value]}[kind]
        name, id = (self._marker(*path, *end, essential=False) for end in (("function", "name"), ("id",)))
        return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def verdict(self, render: Callable[[list[JsonObject]], str]) -> Verdict:
        text = render(self.messages)
        shown = {int(number) for number in _MARKER.findall(text)}
        missing = [marked for number, marked in enumerate(self._marked) if number not in shown]
        verdict = _verdict(missing + [(path, True) for path in self._lost_media(text, render)])
        return replace(verdict, holds_for_shape=True, prints_parts=STRAY in text)

    def _lost_media(self, text: str, render: Callable[[list[JsonObject]], str]) -> list[Path]:
        """Media leave no marker, but the text must change without them. The oldest and the newest are tried."""
        places = [
            (index, position)
            for index, message in enumerate(self.messages)
            if isinstance(message.get("content"), list)
            for position, part in enumerate(message["content"])
            if part["type"] in MEDIA_KINDS
        ]
        lost: list[Path] = []
        for index, position in sorted({*places[: _MEDIA_CHECKS // 2], *places[-_MEDIA_CHECKS // 2 :]}):
            without, content = self.messages.copy(), self.messages[index]["content"]
            without[index] = {**without[index], "content": content[:position] + content[position + 1 :]}
            if render(without) == text:
                lost.append(("messages", index, "content", position))
        return lost

    def verdict_from_trace(self, traced: str) -> Verdict:
        """For templates that reject the markers: judge by where the characters of the real render came from."""
        sources = {path for _, _, path in spans_of(traced)}
        used = {path[:end] for path in sources for end in range(1, len(path) + 1)}

        def is_shown(path: Path) -> bool:
            # A value that was serialized whole is traced to its container.
            return path in used or any(path[:end] in sources for end in range(2, len(path)))

        return _verdict([marked for marked in self._marked if not is_shown(marked[0])])


def _verdict(missing: Sequence[tuple[Path, bool]]) -> Verdict:
    paths = {path for path, _ in missing}
    # Some formats name a call only through its id. With neither, the call is gone.
    calls = [path[:4] for path, _ in missing if path[4:] == ("id",) and (*path[:4], "function", "name") in paths]
    gone = set(calls)
    rest = [(path, essential) for path, essential in missing if path[:4] not in gone]
    return Verdict(
        tuple(map(format_path, [*(path for path, essential in rest if essential), *calls])),
        tuple(f"{format_path(path)}: left out by the chat template." for path, essential in rest if not essential),
    )


def way_out(path: str, messages: Sequence[JsonObject]) -> str:
    """The rest of the sentence that refuses a request for losing `path`."""
    if path.startswith("tools"):
        return "tool definitions. Remove them"
    if path.startswith("documents"):
        return "documents. Put their text in a message"
    if path.endswith(".function_call"):
        return "a function_call. Send it in tool_calls"
    if path.endswith(".audio"):
        return "audio from an earlier reply. Send its transcript as the content"
    if path.endswith(".arguments"):
        return "these arguments of a call. Send a JSON object"
    if ".tool_calls" in path:
        return "this tool call. Remove it"
    role = messages[int(path[len("messages[") : path.index("]")])]["role"]
    if path.endswith("]"):
        return f"this part of a {role} message. Remove it"
    return f"a {role} message in this position. Move its text into another message"
