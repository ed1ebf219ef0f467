"""What parsers and grammars need to know of a JSON schema. It may be sloppy; nothing here raises."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

_TYPE_OF = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_KNOWN_TYPES = {*_TYPE_OF.values(), "null"}


def follow_pointer(root: Any, pointer: str) -> Any:
    """What `#/a/b` names, or None."""
    for step in unquote(pointer).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        if isinstance(root, list) and step.isascii() and step.isdecimal() and int(step[:9]) < len(root):
            root = root[int(step[:9])]
        else:
            root = root.get(step) if isinstance(root, dict) else None
    return root


def alternatives(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """The schema, and all that it refers to or is combined from."""
    pending, seen = [schema], set()
    while pending:
        item = pending.pop()
        if isinstance(item, dict) and id(item) not in seen:
            seen.add(id(item))
            yield item
            if isinstance(item.get("$ref"), str):
                pending.append(follow_pointer(root, item["$ref"]))
            for key in ("anyOf", "oneOf", "allOf"):
                pending += item[key] if isinstance(item.get(key), list) else ()


def json_types(schema: Any, root: Any) -> set[str]:
    """The types that a value may have, with integers as numbers. Empty if the schema does not say."""
    types: set[str] = set()
    for item in alternatives(schema, root):
        declared = item.get("type")
        if declared is not None:
            types.update(map(str, declared if isinstance(declared, list) else [declared]))
        else:
            values = [item["const"]] if "const" in item else item.get("enum")
            types.update(_TYPE_OF.get(type(value), "null") for value in (values if isinstance(values, list) else ()))
    return {"number" if name == "integer" else name for name in types} & _KNOWN_TYPES


def child_schema(schema: Any, root: Any, key: str | None) -> Any:
    """The schema of a property or, without a key, of an array's items."""
    found = []
    for item in alternatives(schema, root):
        properties = item.get("properties")
        if isinstance(properties, dict) and key in properties:
            found.append(properties[key])
        elif isinstance(other := item.get("items" if key is None else "additionalProperties"), dict):
            found.append(other)
    return {"anyOf": found} if found else None
