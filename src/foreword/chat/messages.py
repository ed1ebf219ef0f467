"""Checks messages as clients send them, and changes them only as far as the template needs."""

from typing import Any, NamedTuple

import msgspec

from foreword.chat.content import MEDIA_KINDS, Placer, checked_parts, fit_text_parts, sent_media, text_part
from foreword.chat.tools import fit_call, short_id
from foreword.chat.traits import ABSENT, BESIDE_CALLS, STRING_ONLY, Traits
from foreword.errors import RequestError
from foreword.media import SentMedia
from foreword.protocol.requests import ROLES, JsonObject

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_COMMON_KEYS = frozenset(["role", "content", "tool_calls", "tool_call_id", "name"])
_ESSENTIAL_KEYS = ("function_call", "audio")
UNANSWERED = -1
_NO_CALL = UNANSWERED, ""


class Shape(NamedTuple):
    """All that decides whether a template has a place for a message, without its text."""

    role: str
    content: Any
    """True for text, else the blank value ("", None or ABSENT) or a tuple of parts.

    A text part is True or "" with the JSON of its other keys; any other part is the JSON of its outline.
    """
    calls: tuple[str, ...] | None
    """The kind of each call's arguments."""
    answers: int | None
    """The position of the call that this result belongs to, among the latest ones."""
    has_name: bool
    extras: tuple[str | None, bytes] | None
    """The key under which reasoning was sent, and the other keys that the template may read, as JSON."""


def outline(part: Any, key: str = "") -> Any:
    """A part without its data."""
    if type(part) is dict:
        return {name: outline(value, name) for name, value in part.items()}
    if type(part) is list:
        return [outline(item) for item in part[:1]]
    return "data" if type(part) is str and part and key != "type" else part


class Conversation:
    """The messages for the template. The request's own objects are not changed."""

    __slots__ = (
        "_calls",
        "_place",
        "_traits",
        "call_count",
        "has_other_parts",
        "is_converted",
        "media",
        "messages",
        "notes",
        "shapes",
        "unplaced",
    )

    def __init__(
        self, sent: list[JsonObject], traits: Traits, place: Placer, earlier: "Conversation | None" = None
    ) -> None:
        """`earlier` is of the first of these messages, under the same traits."""
        self._traits = traits
        self._place = place
        self._calls: dict[str | None, tuple[int, str]] = {}  # by id: the position and name of each latest call
        self.call_count: int = earlier.call_count if earlier else 0
        self.has_other_parts = False
        self.is_converted = False
        """Whether any content changed between a string and parts."""
        self.notes: list[str] = []
        self.unplaced: list[str] = []
        """The paths of parts for which the template has no place."""
        self.media: list[SentMedia] = []
        self.shapes: list[tuple[Any, ...]] = []  # fields of Shape; plain tuples are quicker to make
        self.messages: list[JsonObject] = []
        if earlier is not None:
            self._calls, self.has_other_parts, self.is_converted = (
                earlier._calls,
                earlier.has_other_parts,
                earlier.is_converted,
            )
            self.notes, self.unplaced, self.media = earlier.notes[:], earlier.unplaced[:], earlier.media[:]
            self.shapes, self.messages = earlier.shapes[:], earlier.messages[:]
        plain, done = traits.plain_roles, len(self.messages)
        for index, message in enumerate(sent[done:] if done else sent, done):
            # Most messages are a text, or a call's result, and need nothing done.
            role, text = message.get("role"), message.get("content")
            is_text = type(text) is str and text and type(role) is str and role in plain
            if is_text and len(message) == 2:
                self.shapes.append((role, True, None, None, False, None))
            elif (
                is_text
                and len(message) == 3
                and role == "tool"
                and traits.plain_results
                and type(call_id := message.get("tool_call_id")) is str
            ):
                self.shapes.append((role, True, None, self._calls.get(call_id, _NO_CALL)[0], False, None))
            else:
                message = self._message(index, message)
            self.messages.append(message)

    def _message(self, index: int, message: JsonObject) -> JsonObject:
        traits = self._traits
        message = message.copy()
        if message.get("content", ABSENT) is None:
            del message["content"]
        if not all(message.values()):
            message = {key: value for key, value in message.items() if value is not None}
        role = message.get("role")
        if type(role) is not str or role not in traits.roles or role == "developer":
            role = message["role"] = self._unusual_role(index, role)
        calls = answers = extras = None
        if not _COMMON_KEYS.issuperset(message):
            message, extras = self._extras(index, message)
        if "tool_calls" in message:
            calls = self._fit_calls(index, message)
        if role == "tool":
            answers = self._link_result(index, message)
        elif traits.needs_reasoning and role == "assistant":
            message = {**dict.fromkeys(REASONING_KEYS, ""), **message}
        content = message.get("content", ABSENT)
        if content is ABSENT:
            content = traits.null_content.get(BESIDE_CALLS if calls else role, ABSENT)
            if content is not ABSENT:
                message["content"] = content
        if type(content) is str and traits.forms.get(role, STRING_ONLY).string:
            content = True if content else ""
        elif content is not ABSENT and content is not None:
            content = self._fit_content(index, message, content)
        self.shapes.append((role, content, calls, answers, "name" in message, extras))
        return message

    def _unusual_role(self, index: int, role: Any) -> str:
        if role != "developer":
            raise RequestError(f"it must be one of {', '.join(sorted(ROLES))}.", f"messages[{index}].role")
        if self._traits.developer_later if index else self._traits.developer_first:
            return "developer"
        self.notes.append(f"messages[{index}].role: sent as 'system', since the template has no 'developer'.")
        return "system"

    def _extras(self, index: int, message: JsonObject) -> tuple[JsonObject, tuple[str | None, bytes]]:
        traits = self._traits
        self.unplaced += [
            f"messages[{index}].{it}" for it in _ESSENTIAL_KEYS if it in message and it not in traits.words
        ]
        if type(message.get("refusal")) is str and message["refusal"] and "refusal" not in traits.words:
            if message.get("content"):
                self.notes.append(f"messages[{index}].refusal: left out by the chat template.")
            else:
                message["content"] = message["refusal"]
        others = {
            key: value
            for key, value in message.items()
            if key in traits.words and key not in _COMMON_KEYS and key not in REASONING_KEYS
        }
        sent = [key for key in REASONING_KEYS if key in message]
        key = next((key for key in sent if message[key]), sent[0] if sent else None)
        if key is not None:
            reasoning = message[key]
            if type(reasoning) is not str:
                raise RequestError("it must be a string.", f"messages[{index}].{key}")
            # The same aliases as transformers adds, in the same places.
            message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
            for alias in (*sent, traits.reasoning_key or key):
                message[alias] = message.get(alias) or reasoning
            key = key if reasoning else None
        return message, (key, msgspec.json.encode(others))

    def _fit_calls(self, index: int, message: JsonObject) -> tuple[str, ...] | None:
        sent = message["tool_calls"]
        if type(sent) not in (list, tuple):
            raise RequestError("it must be an array.", f"messages[{index}].tool_calls")
        if not sent:
            del message["tool_calls"]  # templates take the key itself to mean that there are calls
            return None
        if message["role"] != "assistant":
            raise RequestError("only an assistant message can make calls.", f"messages[{index}].tool_calls")
        self._calls = by_id = {}
        calls, kinds = [], []
        for position, call in enumerate(sent):
            fitted, kind = fit_call(call, self._traits, index, position)
            calls.append(fitted)
            kinds.append(kind)
            by_id[fitted.get("id")] = position, fitted["function"]["name"]
            if self._traits.short_call_ids and fitted["id"] != call.get("id"):
                self.notes.append(f"messages[{index}].tool_calls[{position}].id: shortened, as the template demands.")
        message["tool_calls"] = calls
        self.call_count += len(calls)
        return tuple(kinds)

    def _link_result(self, index: int, message: JsonObject) -> int | None:
        call_id = message.get("tool_call_id")
        if call_id is None:
            return None
        if type(call_id) is not str:
            raise RequestError("it must be a string.", f"messages[{index}].tool_call_id")
        if self._traits.short_call_ids:
            message["tool_call_id"] = call_id = short_id(call_id)
        position, name = self._calls.get(call_id, _NO_CALL)
        if name and self._traits.results_need_name:
            message.setdefault("name", name)
        return position

    def _fit_content(self, index: int, message: JsonObject, content: Any) -> Any:
        """Convert the content in place, and give its shape."""
        role = message["role"]
        if type(content) in (list, tuple):
            content = self._fit_parts(f"messages[{index}].content", role, content)
        elif type(content) is not str:
            raise RequestError("it must be a string, an array of parts or null.", f"messages[{index}].content")
        elif content or not self._traits.forms[role].empty_string:
            content, self.is_converted = [text_part(content)], True
        message["content"] = content
        if type(content) is str:
            return True if content else ""
        return tuple(map(self._part_shape, content))

    def _part_shape(self, part: JsonObject) -> Any:
        if part["type"] != "text":
            return msgspec.json.encode(outline(part))
        read = len(part) > 2 and {key: it for key, it in part.items() if key in self._traits.words and key != "text"}
        return True if part["text"] else "", msgspec.json.encode(outline(read)) if read else b"{}"

    def _fit_parts(self, param: str, role: str, content: list[Any]) -> str | list[JsonObject]:
        parts = []
        has_others = False
        for position, part in enumerate(checked_parts(content, param)):
            if part["type"] == "text":
                parts.append(part)
            elif (placed := self._place(role, part)) is None:
                self.unplaced.append(f"{param}[{position}]")
            else:
                parts.append(placed)
                has_others = True
                if part["type"] in MEDIA_KINDS:
                    self.media.append(sent_media(part, f"{param}[{position}]"))
        if has_others:
            self.has_other_parts = True
            return parts
        fitted = fit_text_parts(parts, self._traits.forms.get(role, STRING_ONLY))
        self.is_converted |= fitted is not parts
        if fitted is not parts and len(parts) > 1:
            self.notes.append(f"{param}: the text parts were joined with newlines.")
        return fitted
