"""A small grammar language, which both xgrammar's structural tags and llguidance's Lark can express.

A plain string stands for itself, and a tuple for its items in order.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Json:
    schema: Any


@dataclass(frozen=True, slots=True)
class Regex:
    pattern: str


@dataclass(frozen=True, slots=True)
class Through:
    """Any text up to and with the first `end`."""

    end: str


@dataclass(frozen=True, slots=True)
class Without:
    """Any text that does not hold `marker`."""

    marker: str


@dataclass(frozen=True, slots=True)
class Foreign:
    """A caller's own grammar, in EBNF or Lark."""

    text: str

    @property
    def is_lark(self) -> bool:
        return "::=" not in self.text


@dataclass(frozen=True, slots=True)
class OneOf:
    options: tuple["Node", ...]


@dataclass(frozen=True, slots=True)
class Maybe:
    node: "Node"


@dataclass(frozen=True, slots=True)
class Many:
    """None or more."""

    node: "Node"


@dataclass(frozen=True, slots=True)
class Recursive:
    """Text, regexes and their combinations, in which `Itself` stands for the whole."""

    node: "Node"


@dataclass(frozen=True, slots=True)
class Itself:
    pass


Node = Recursive | Itself | str | tuple["Node", ...] | Json | Regex | Through | Without | Foreign | OneOf | Maybe | Many


def one_of(*options: Node) -> Node:
    return options[0] if len(options) == 1 else OneOf(options)
