"""Checks messages as clients send them, and changes them only as far as the template needs."""

from typing import Any, NamedTuple

import msgspec

from foreword.chat.content import MEDIA_KINDS, Placer, checked_parts, engine_part, fit_text_parts, text_part
from foreword.chat.tools import fit_call, short_id
from foreword.chat.traits import ABSENT, BESIDE_CALLS, STRING_ONLY, Traits
from foreword.errors import RequestError
from foreword.protocol.requests import ROLES, JsonObject

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_COMMON_KEYS = frozenset(["role", "content", "tool_calls", "tool_call_id", "name"])
UNANSWERED = -1


class Shape(NamedTuple):
    """All that decides whether a template has a place for a message, without its text."""

    role: str
    content: Any
    """True for text, a tuple for parts (True, "" or a part's outline), else the blank value: "", None or ABSENT."""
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
        "has_other_parts",
        "is_converted",
        "media",
        "messages",
        "notes",
        "shapes",
        "unplaced",
    )

    def __init__(self, sent: list[JsonObject], traits: Traits, place: Placer) -> None:
        self._traits = traits
        self._place = place
        self._calls: list[JsonObject] = []
        self.has_other_parts = False
        self.is_converted = False
        """Whether any content changed between a string and parts."""
        self.notes: list[str] = []
        self.unplaced: list[str] = []
        """The paths of parts for which the template has no place."""
        self.media: list[JsonObject] = []
        self.shapes: list[tuple[Any, ...]] = []  # fields of Shape; plain tuples are quicker to make
        self.messages = [self._message(index, message) for index, message in enumerate(sent)]

    def _message(self, index: int, message: JsonObject) -> JsonObject:
        traits = self._traits
        message = message.copy()
        if message.get("content", ABSENT) is None:
            del message["content"]
        if None in message.values():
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
        if "function_call" in message and "function_call" not in traits.words:
            self.unplaced.append(f"messages[{index}].function_call")
        if type(message.get("refusal")) is str and not message.get("content") and "refusal" not in traits.words:
            message["content"] = message["refusal"]
        others = {
            key: value
            for key, value in message.items()
            if key in traits.words and key not in _COMMON_KEYS and key not in REASONING_KEYS
        }
        key = next((key for key in REASONING_KEYS if key in message), None)
        if key is not None:
            reasoning = message[key]
            if type(reasoning) is not str:
                raise RequestError("it must be a string.", f"messages[{index}].{key}")
            # The same aliases as transformers adds, in the same places.
            message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
            if traits.reasoning_key:
                message.setdefault(traits.reasoning_key, reasoning)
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
        self._calls = calls = []
        kinds = []
        for position, call in enumerate(sent):
            fitted, kind = fit_call(call, self._traits, index, position)
            calls.append(fitted)
            kinds.append(kind)
            if self._traits.short_call_ids and fitted["id"] != call.get("id"):
                self.notes.append(f"messages[{index}].tool_calls[{position}].id: shortened, as the template demands.")
        message["tool_calls"] = calls
        return tuple(kinds)

    def _link_result(self, index: int, message: JsonObject) -> int | None:
        call_id = message.get("tool_call_id")
        if call_id is None:
            return None
        if type(call_id) is not str:
            raise RequestError("it must be a string.", f"messages[{index}].tool_call_id")
        if self._traits.short_call_ids:
            message["tool_call_id"] = call_id = short_id(call_id)
        for position, call in enumerate(self._calls):
            if call.get("id") == call_id:
                if self._traits.results_need_name:
                    message.setdefault("name", call["function"]["name"])
                return position
        return UNANSWERED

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
        return tuple(
            (True if part["text"] else "") if part["type"] == "text" else msgspec.json.encode(outline(part))
            for part in content
        )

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
                    self.media.append(engine_part(part, f"{param}[{position}]"))
        if has_others:
            self.has_other_parts = True
            return parts
        fitted = fit_text_parts(parts, self._traits.forms.get(role, STRING_ONLY))
        self.is_converted |= fitted is not parts
        if fitted is not parts and len(parts) > 1:
            self.notes.append(f"{param}: the text parts were joined with newlines.")
        return fitted
