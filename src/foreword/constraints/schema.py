"""Checks a JSON schema against the standard, not against any one engine, and moves it without breaking references."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from foreword.errors import RequestError
from foreword.formats.schemas import follow_pointer
from foreword.protocol.requests import JsonObject

MAX_DEPTH = 64
MAX_PARTS = 50_000
"""Schemas within the schemas of one request."""
_MAX_PATH = 400  # characters; every part keeps its own, and a key may be very long
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_ONE_SCHEMA = frozenset(
    "additionalProperties additionalItems unevaluatedProperties unevaluatedItems items contains propertyNames "
    "not if then else".split()
)
_SCHEMA_LISTS = frozenset(["anyOf", "oneOf", "allOf", "prefixItems"])
_DEFINITIONS = ("$defs", "definitions")
_SCHEMA_MAPS = frozenset(["properties", "patternProperties", "dependentSchemas", *_DEFINITIONS])
_LEFT_BEHIND = frozenset([*_DEFINITIONS, "$schema", "$id", "$anchor", "x-guidance"])


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_type(value: Any) -> bool:
    return bool(value) and all(name in _TYPES for name in (value if isinstance(value, list) else [value]))


def is_regex(pattern: Any) -> bool:
    """Dialects differ, so only what is wrong in all of them counts: brackets that do not pair up."""
    if not isinstance(pattern, str):
        return False
    depth = 0
    for piece in re.findall(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\[.*|[()\\]", pattern, re.DOTALL):
        depth += {"(": 1, ")": -1}.get(piece, 0)
        if depth < 0 or piece == "\\" or (piece[0] == "[" and piece[-1] != "]"):
            return False
    return depth == 0


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "type": (_is_type, f"one of {', '.join(_TYPES)}, or a list of those"),
    "enum": (lambda it: isinstance(it, list) and bool(it), "a list of values"),
    # Draft 3 has a boolean here, and draft 4 for the exclusive bounds.
    "required": (lambda it: type(it) is bool or (type(it) is list and {*map(type, it)} <= {str}), "a list of names"),
    "pattern": (is_regex, "a regular expression"),
    "$ref": (lambda it: isinstance(it, str), "a string"),
    "multipleOf": (lambda it: _is_number(it) and it > 0, "a number above 0"),
    **dict.fromkeys(["minimum", "maximum"], (_is_number, "a number")),
    **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], (lambda it: isinstance(it, int | float), "a number")),
    **dict.fromkeys(
        [bound + unit for bound in ("min", "max") for unit in ("Length", "Items", "Properties")],
        (lambda it: _is_number(it) and it >= 0 and it % 1 == 0, "a whole number, not below 0"),
    ),
    **dict.fromkeys(_SCHEMA_LISTS, (lambda it: isinstance(it, list) and bool(it), "a list of schemas")),
    **dict.fromkeys(_SCHEMA_MAPS, (lambda it: isinstance(it, dict), "an object of schemas")),
}


def _map_children(key: str, value: Any, change: Callable[[Any, str], Any]) -> Any:
    """Apply `change` to the schemas under one keyword. It also gets their path."""
    if key in _SCHEMA_MAPS:
        return {name: change(child, f".{key}.{name}") for name, child in value.items()}
    if key in _SCHEMA_LISTS or (key == "items" and isinstance(value, list)):
        return [change(child, f".{key}[{index}]") for index, child in enumerate(value)]
    return change(value, f".{key}") if key in _ONE_SCHEMA else value


def too_many_parts(param: str) -> RequestError:
    return RequestError(f"the request's schemas may have {MAX_PARTS:,} parts together. Simplify them.", param)


def _walk(root: Any, param: str, seen: set[int]) -> Iterator[tuple[JsonObject, str]]:
    """Every schema within `root` that is not yet `seen`, with its path, each checked before it is entered."""
    pending = [(root, param, 0)]

    def add(child: Any, step: str) -> None:
        if len(seen) + len(pending) >= MAX_PARTS:
            raise too_many_parts(param)
        pending.append((child, (path + step[:_MAX_PATH])[:_MAX_PATH], depth + 1))

    while pending:
        schema, path, depth = pending.pop()
        if isinstance(schema, bool) or id(schema) in seen:
            continue
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            raise RequestError(f"it must be a JSON Schema object, nested at most {MAX_DEPTH} deep.", path)
        seen.add(id(schema))
        for key, value in schema.items():
            if key in _RULES and not _RULES[key][0](value):
                raise RequestError(f"it must be {_RULES[key][1]}.", f"{path}.{key}")
            _map_children(key, value, add)
        yield schema, path


class Schema:
    """A valid schema."""

    def __init__(self, root: Any, param: str) -> None:
        self.root = root
        seen: set[int] = set()
        nodes = list(_walk(root, param, seen))
        self._named: dict[str, Any] = {}
        for schema, _ in nodes:
            names = (schema.get("$id"), schema.get("id"), "$anchor" in schema and f"#{schema['$anchor']}")
            self._named |= {name.rstrip("#"): schema for name in names if isinstance(name, str)}
        for schema, path in nodes:  # grows by what is referred to in unusual places
            target = self.target(schema["$ref"]) if "$ref" in schema else True
            if not isinstance(target, dict | bool):
                raise RequestError("it must refer to a part of this same schema.", f"{path}.$ref")
            nodes += _walk(target, f"{path}.$ref", seen)
        self.nodes = nodes

    def target(self, reference: str) -> Any:
        if reference in self._named:
            return self._named[reference]
        base, _, pointer = reference.partition("#")
        if pointer and not pointer.startswith("/"):
            return self._named.get(f"#{pointer}")
        return follow_pointer(self._named.get(base) if base else self.root, pointer)

    def moved(self, part: Any, definitions: JsonObject, prefix: str) -> Any:
        """A copy of a part of this schema that refers only to `definitions`, to which it adds what it needs."""
        names: dict[int, str] = {}
        targets = []

        def copy(schema: Any, _: str = "") -> Any:
            if not isinstance(schema, dict):
                return schema
            result = {key: _map_children(key, value, copy) for key, value in schema.items() if key not in _LEFT_BEHIND}
            if "$ref" in schema:
                target = self.target(schema["$ref"])
                if id(target) not in names:
                    names[id(target)] = f"{prefix}{len(names)}"
                    targets.append(target)
                result["$ref"] = f"#/$defs/{names[id(target)]}"
            return result

        result = copy(part)
        for target in targets:
            definitions[names[id(target)]] = copy(target)
        return result

    def standalone(self, part: Any) -> JsonObject:
        """A part of this schema, with the definitions that it needs."""
        definitions: JsonObject = {}
        result = self.moved(part, definitions, "d")
        result = result if isinstance(result, dict) else {} if result else {"not": {}}
        return {**result, "$defs": definitions} if definitions else result

    def plain(self) -> JsonObject:
        """As it was sent, without options for one engine."""
        if not isinstance(self.root, dict) or any("x-guidance" in schema for schema, _ in self.nodes):
            return self.standalone(self.root)
        return self.root

    def strict_gaps(self) -> list[str]:
        """Where the schema allows more than OpenAI's strict mode does."""
        return [
            path
            for schema, path in self.nodes
            if "properties" in schema
            if schema.get("additionalProperties") is not False or schema["properties"].keys() - required_names(schema)
        ]


def own_size(schema: JsonObject) -> int:
    """The characters of a schema's rules, without the schemas within it."""
    return len(str([_map_children(key, it, lambda *_: 0) for key, it in schema.items() if key != "description"]))


def required_names(schema: JsonObject) -> list[str]:
    required = schema.get("required")
    return required if isinstance(required, list) else []
