"""What a template needs of its messages. `probes.py` learns these, and `messages.py` applies them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

ContentFormat = Literal["auto", "string", "openai"]
BESIDE_CALLS = "assistant with calls"


ABSENT: Any = object()
"""Stands for a key or a variable that is left out."""


@dataclass(frozen=True, slots=True)
class ContentForms:
    """The forms of content that a template renders for one role."""

    string: bool = True
    one_part: bool = False
    many_parts: bool = False
    empty_string: bool = False
    """Whether "" may stay a string although other strings cannot."""


STRING_ONLY = ContentForms()
PARTS_ONLY = ContentForms(string=False, one_part=True, many_parts=True)


@dataclass(frozen=True)
class Traits:
    """The defaults change as little as possible."""

    roles: frozenset[str]
    words: frozenset[str]
    """The keys that the template may read."""
    forms: dict[str, ContentForms] = field(default_factory=dict)
    null_content: dict[str, Any] = field(default_factory=dict)
    """What stands for null content, by role or `BESIDE_CALLS`: ABSENT, "" or None."""
    no_tools: Any = None
    """What `tools` is for a request without them: None, [] or ABSENT."""
    developer_first: bool = True
    developer_later: bool = True
    arguments: Literal["object", "string", "either"] = "object"
    short_call_ids: bool = False
    calls_need_type: bool = False
    results_need_name: bool = False
    reasoning_key: str | None = None
    """Where the template reads reasoning, if not under the names that transformers fills."""
    needs_reasoning: bool = False
    tool_defaults: dict[str, Any] = field(default_factory=dict)
    """Optional fields of a tool that the template cannot do without."""

    @cached_property
    def plain_roles(self) -> frozenset[str]:
        """The roles whose messages need no change if they hold only a text."""
        changed = {"developer", "assistant"} if self.needs_reasoning else {"developer"}
        return frozenset(role for role in self.roles - changed if self.forms.get(role, STRING_ONLY).string)

    @cached_property
    def plain_results(self) -> bool:
        return not (self.short_call_ids or self.results_need_name)
