"""The values that describe a model's replies.

Their strings are the model's own text, with slots: `{name}`, `{id}`, `{index}` (the call's number), `{key}`, `{type}`,
`{value}`, and `{any}` for text that does not matter. Grammars keep the white space in them; the parser takes any.
"""

import re
from dataclasses import dataclass
from typing import Literal

SLOT = re.compile(r"\{(name|id|index|key|type|value|any)\}")
TAG = r"<[^<>\s{}]{1,60}>|\[/?[A-Z_]{3,30}\]|◁/?\w+▷"
"""What markup looks like, where the vocabulary does not say."""

Body = Literal["json", "python", "keywords", "quoted", "tagged", "tree"]
"""How arguments are written:

json      {"a": 1}
python    {'a': True}
keywords  (a=1, b='x')
quoted    {a:<q>x<q>}, with bare keys, and strings between `quote` marks and not escaped
tagged    one `parameter` for each, with strings as they are and other values as JSON
tree      like tagged, and so are the objects and arrays within
"""


@dataclass(frozen=True, slots=True)
class CallSyntax:
    """Calls are `opener head arguments tail (separator head arguments tail)* closer`."""

    head: str
    tail: str = ""
    body: Body = "json"
    opener: str = ""
    separator: str = ""
    closer: str = ""
    parameter: str = ""
    quote: str = ""
    type_names: tuple[tuple[str, str], ...] = ()
    """What `{type}` says for each JSON type; the pair for "" covers the rest."""
    id: str = ""
    """The form that a call's id must have, for the template to show the call in the next turn."""
    parallel: bool = True
    is_usual: bool = False
    """Whether grammars allow this too, although it is not a format's first syntax."""

    @property
    def texts(self) -> tuple[str, ...]:
        return self.opener, self.head, self.parameter, self.quote, self.tail, self.separator, self.closer


@dataclass(frozen=True, slots=True)
class Thinking:
    opener: str
    closer: str
    bridge: str = ""
    """What the model writes after the closer, before either an answer or a call."""


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    name: str = "plain"
    calls: tuple[CallSyntax, ...] = ()
    """The first is the model's own way. The others are ways in which it is known to stray."""
    thinking: Thinking | None = None
    calls_end_thinking: bool = False
    """Whether the model may start a call without closing its reasoning."""
    answer_openers: tuple[str, ...] = ()
    answer_closer: str = ""
    ignored: tuple[str, ...] = ()
    """Markup that only separates the parts of a reply, or ends it."""
    header: str = ""
    """The text that starts the assistant's turn."""

    @property
    def texts(self) -> tuple[str, ...]:
        thinking = (self.thinking.opener, self.thinking.closer, self.thinking.bridge) if self.thinking else ()
        of_calls = (text for syntax in self.calls for text in syntax.texts)
        return *thinking, *self.answer_openers, self.answer_closer, *self.ignored, *of_calls


def literals(text: str) -> list[str]:
    return SLOT.split(text)[::2]


def first_marker(text: str) -> str:
    """The start of `text` up to the end of its first markup, or its first slot; "" if it starts like prose or data."""
    lead = literals(text)[0].lstrip()
    if tag := re.match(TAG, lead):
        return tag[0]
    return lead.rstrip() if re.match(r"<\S{3}|\]<\]", lead) else ""
