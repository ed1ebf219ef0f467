"""Writes a grammar as a structural tag for xgrammar."""

import json

from foreword.constraints.grammar import Foreign, Json, Many, Maybe, Node, OneOf, Regex, Through, Without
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
        case OneOf(options):
            return {"type": "or", "elements": list(map(_format, options))}
        case Maybe(inner) | Many(inner):
            return {"type": "optional" if isinstance(node, Maybe) else "star", "content": _format(inner)}
    elements = [_format(item) for item in node if item] or [_format("")]
    return elements[0] if len(elements) == 1 else {"type": "sequence", "elements": elements}
