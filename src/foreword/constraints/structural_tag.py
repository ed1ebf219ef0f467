"""Writes a grammar as a structural tag for xgrammar."""

import json
import re
from functools import lru_cache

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
from foreword.protocol.requests import JsonObject


def structural_tag(node: Node) -> str:
    return json.dumps({"type": "structural_tag", "format": _format(node)}, ensure_ascii=False)


def _format(node: Node) -> JsonObject:
    match node:
        case str():
            return {"type": "const_string", "value": node}
        case Json(schema):
            return {"type": "json_schema", "json_schema": schema}
        case Regex(pattern):
            return {"type": "regex", "pattern": pattern}
        case Through(end):
            return {"type": "tag", "begin": "", "content": {"type": "any_text"}, "end": end}
        case Without(marker):
            return {"type": "any_text", "excludes": [marker] if marker else []}
        case Foreign(text):
            return {"type": "grammar", "grammar": text}
        case Recursive() | Itself():
            return {"type": "grammar", "grammar": f"root ::= {_ebnf(node)}"}
        case OneOf(options):
            return {"type": "or", "elements": list(map(_format, options))}
        case Maybe(inner) | Many(inner):
            return {"type": "optional" if isinstance(node, Maybe) else "star", "content": _format(inner)}
    elements = [_format(item) for item in node if item] or [_format("")]
    return elements[0] if len(elements) == 1 else {"type": "sequence", "elements": elements}


@lru_cache(maxsize=256)
def _ebnf(node: Node) -> str:
    """Only in EBNF can a part of a structural tag hold itself."""
    match node:
        case str():
            return json.dumps(node, ensure_ascii=False)
        case Regex(pattern):  # one of ours, whose classes and operators mean the same here
            pieces = re.findall(r"(\[(?:\\.|[^\]])+\]|\{\d+\}|[()|*+?])|\\?(.)", pattern)
            return f"({' '.join(same or _ebnf(character) for same, character in pieces)})"
        case Through(end):
            first, others = f"\\u{ord(end[0]):04x}", [f"\\u{ord(it):04x}" for it in end[1:]]
            near_misses = (f"[{first}]+ {_ebnf(end[1:at])} [^{first}{it}]" for at, it in enumerate(others, 1))
            return f"({' | '.join([f'[^{first}]', *near_misses])})* [{first}]* {_ebnf(end)}"
        case Recursive(inner):
            return _ebnf(inner)
        case OneOf(options):
            return f"({' | '.join(map(_ebnf, options))})"
        case Maybe(inner) | Many(inner):
            return f"({_ebnf(inner)}){'?' if isinstance(node, Maybe) else '*'}"
    return " ".join(map(_ebnf, node)) if isinstance(node, tuple) else "root"
