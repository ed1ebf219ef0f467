"""Names the field of the request behind each traced character."""

import json
import re
from collections.abc import Iterator

from foreword.chat.messages import REASONING_KEYS
from foreword.chat.renderer import Rendering
from foreword.protocol.requests import JsonObject
from foreword.template import Path, spans_of
from foreword.tokenizer import ControlTokens

TEMPLATE = "template"
Stretch = tuple[int, int, str]
"""A range of characters and its source."""

_LISTS = ("tools", "documents")
_STRUCTURED = re.compile(r"(tools|documents|.*\.tool_calls)\[\d+\]")
_SEPARATOR = re.compile(r"[\s,]*")


def owner(source: str) -> str:
    """The message, tool or document of which a source is a part."""
    return source.partition(".")[0]


def stretches(traced: str, rendering: Rendering, sent: list[JsonObject], controls: ControlTokens) -> list[Stretch]:
    """In order. The syntax between two pieces of one tool or call counts as its own, control tokens apart."""
    text, names = str.__str__(traced), {}
    result: list[Stretch] = []
    for start, end, path in _by_item(text, traced):
        if (key := path[:4]) not in names:
            names[key] = _source(key, sent, rendering.conversation.messages)
        source = names[key]
        if result and result[-1][2] == source:
            between = text[result[-1][1] : start]
            if not between.strip() or (_STRUCTURED.fullmatch(source) and not any(controls.find(between))):
                start = result.pop()[0]
        result.append((start, end, source))
    return result


def _by_item(text: str, traced: str) -> Iterator[tuple[int, int, Path]]:
    """A list that a template serializes whole is traced as one, so its JSON is read back."""
    for start, end, path in spans_of(traced):
        is_list = (len(path) == 1 and path[0] in _LISTS) or path[2:] == ("tool_calls",)
        if is_list and (items := _json_items(text[start:end])):
            yield from ((start + a, start + b, (*path, index)) for index, (a, b) in enumerate(items))
        else:
            yield start, end, path


def _json_items(text: str) -> list[tuple[int, int]]:
    decoder, items, position = json.JSONDecoder(), [], 1
    while text.startswith("[") and (gap := _SEPARATOR.match(text, position)) and not text.startswith("]", gap.end()):
        try:
            position = decoder.raw_decode(text, gap.end())[1]
        except (ValueError, RecursionError):
            return []
        items.append((gap.end(), position))
    return items


def _source(path: Path, sent: list[JsonObject], rendered: list[JsonObject]) -> str:
    """The path as the caller wrote it, which may not be how the template saw it."""
    if not path:
        return "messages"
    if path[0] not in ("messages", *_LISTS):
        return f"chat_template_kwargs.{path[0]}"
    if len(path) == 1:
        return str(path[0])
    item = f"{path[0]}[{path[1]}]"
    if path[0] != "messages" or len(path) == 2:
        return item
    message, key = sent[int(path[1])], str(path[2])
    if key in REASONING_KEYS and not message.get(key):
        key = next((alias for alias in REASONING_KEYS if message.get(alias)), key)
    elif key == "content" and not message.get(key) and message.get("refusal"):
        key = "refusal"
    value = message.get(key)
    if value is None:
        return item
    is_item = len(path) > 3 and isinstance(value, (list, tuple)) and len(value) == len(rendered[int(path[1])][key])
    return f"{item}.{key}[{path[3]}]" if is_item else f"{item}.{key}"
