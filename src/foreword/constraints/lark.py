"""Writes a grammar in llguidance's Lark."""

import json
import re
from importlib import import_module
from itertools import pairwise

from foreword.constraints.grammar import (
    Foreign,
    Itself,
    Json,
    Many,
    Maybe,
    Node,
    OneOf,
    Recursive,
    Regex,
    Through,
    Without,
)
from foreword.errors import RequestError
from foreword.tokenizer import ControlTokens

# A keyword that llguidance lacks is passed over, as other engines do.
_JSON_OPTIONS = {"lenient": True, "coerce_one_of": True}
_ANY = "/(?s:.*)/"


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Writer:
    def __init__(self, tokens: ControlTokens) -> None:
        self._tokens = tokens
        self._recursive: dict[Recursive, str] = {}
        self._itself = ""
        self.rules: dict[tuple[str, str], str] = {}

    def _rule(self, body: str, options: str = "") -> str:
        return self.rules.setdefault((body, options), f"r{len(self.rules)}")

    def _pieces(self, text: str) -> list[str | int]:
        """Text, and the ids of the tokens that llguidance never matches as text."""
        cuts = [0, *(end for found in self._tokens.find(text) for end in found[:2]), len(text)]
        pieces = [text[start:end] for start, end in pairwise(cuts)]
        return [self._tokens.ids[piece] if number % 2 else piece for number, piece in enumerate(pieces) if piece]

    def _literal(self, pieces: list[str | int]) -> str:
        return " ".join(f"<[{piece}]>" if isinstance(piece, int) else _string(piece) for piece in pieces)

    def write(self, node: Node) -> str:
        match node:
            case str():
                return self._literal(self._pieces(node)) or '""'
            case Json(schema):
                return self._rule("%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS}, ensure_ascii=False))
            case Regex(pattern):
                body = re.sub(r"\\.|[/\n]", lambda it: {"/": r"\/", "\n": r"\n"}.get(it[0], it[0]), pattern, flags=re.S)
                return f"/{body}/"
            case Through(end):
                first, *rest = self._pieces(end)
                if isinstance(first, int):
                    return f"{_ANY} {self._literal([first, *rest])}"
                ending = self._terminal(f"{_ANY} {_string(first)}")
                is_greedy = bool(rest)  # a token ends the text by itself
                return f"{ending if is_greedy else self._rule(ending, '[lazy]')} {self._literal(rest)}"
            case Without(marker):
                is_text = self._pieces(marker) == [marker]
                return self._terminal(f"{_ANY} & ~({_ANY} {_string(marker)} {_ANY})") if is_text else _ANY
            case Foreign():
                return self._rule(f"%lark {{\n{_as_lark(node)}\n}}")
            case Recursive(inner):
                if node not in self._recursive:
                    self._itself = self._recursive[node] = f"any{len(self._recursive)}"
                    self.rules[f"({self.write(inner)})", ""] = self._itself
                return self._recursive[node]
            case Itself():
                return self._itself
            case OneOf(options):
                return self._rule(" | ".join(map(self.write, options)))
            case Maybe(inner) | Many(inner):
                return self._rule(self.write(inner)) + ("?" if isinstance(node, Maybe) else "*")
        return " ".join(self.write(item) for item in node if item) or '""'

    def _terminal(self, body: str) -> str:
        return self.rules.setdefault((body, ""), f"T{len(self.rules)}")


def _as_lark(grammar: Foreign) -> str:
    if grammar.is_lark:
        return grammar.text
    try:
        converted: str = import_module("llguidance.gbnf_to_lark").any_to_lark(grammar.text)
    except ImportError:
        raise RequestError("install llguidance to convert EBNF, or send Lark.", "structured_outputs.grammar") from None
    except Exception as error:  # the converter raises nothing narrower
        raise RequestError(f"it is not valid EBNF: {str(error)[:200]}", "structured_outputs.grammar") from None
    return converted


def lark(node: Node, tokens: ControlTokens) -> str:
    if isinstance(node, Foreign):
        return _as_lark(node)
    writer = _Writer(tokens)
    start = writer.write(node)
    rules = (f"{name}{options}: {body}" for (body, options), name in writer.rules.items())
    return "\n".join(["%llguidance {}", f"start: {start}", *rules, ""])
