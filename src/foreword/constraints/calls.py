"""The grammar of calls in a model's own syntax."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from foreword.constraints.grammar import Json, Many, Maybe, Node, Regex, Through, one_of
from foreword.constraints.schema import Schema, required_names
from foreword.formats.schemas import alternatives, json_types
from foreword.formats.syntax import SLOT, CallSyntax, first_marker

_SLOTS: dict[str, Node] = {"id": Regex(r"[A-Za-z0-9_-]{1,40}"), "index": Regex(r"[0-9]{1,4}")}
_ANY_KEY = Regex(r"[A-Za-z_][A-Za-z0-9_.-]*")
_NUMBER = Regex(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_PYTHON_STRING = Regex(r""""([^"\\\n]|\\[^\n])*"|'([^'\\\n]|\\[^\n])*'""")
_ALL_TYPES = {"string", "number", "boolean", "null", "object", "array"}
_PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}
_STRING_RULES = ("pattern", "format", "minLength", "maxLength")
_ANY_DEPTH, _MAX_DEPTH = 2, 8  # of values with no schema, and of any, where JSON's own grammar cannot be used


def filled(text: str, **values: Node) -> tuple[Node, ...]:
    """Neighbouring texts are joined, so that a token that spans them is seen."""
    nodes: list[Node] = []
    for position, piece in enumerate(SLOT.split(text)):
        node = (_SLOTS | values)[piece] if position % 2 else piece
        if isinstance(node, str) and nodes and isinstance(nodes[-1], str):
            nodes[-1] += node
        else:
            nodes.append(node)
    return tuple(nodes)


def _listed(item: Node, separator: str) -> Node:
    return Maybe((item, Many((separator, item))))


class _Arguments:
    def __init__(self, syntax: CallSyntax, schema: Schema, loosened: list[str]) -> None:
        self._syntax = syntax
        self._schema = schema
        self._loosened = loosened
        self._paths = {id(node): path for node, path in schema.nodes}

    def grammar(self) -> Node:
        root = self._schema.root
        match self._syntax.body:
            case "json" | "python":
                return Json({"type": "object", **self._schema.standalone(root)})
            case "keywords":
                return "(", self._members(root, ", ", self._keyword), ")"
            case "quoted":
                return self._literal({"type": "object", **root}, 0)
        return self._members(root, "", self._tag)

    def _loosen(self, schema: Any) -> None:
        if id(schema) in self._paths:
            self._loosened.append(self._paths[id(schema)])

    def _single(self, schema: Any) -> dict[str, Any]:
        """The schema itself, or what it merely refers to."""
        for _ in range(_MAX_DEPTH):
            if isinstance(schema, dict) and "$ref" in schema:
                schema = self._schema.target(schema["$ref"])
        return schema if isinstance(schema, dict) else {}

    def _members(self, schema: Any, separator: str, member: Callable[[Node, Any], Node]) -> Node:
        """An object's properties, in the schema's order."""
        schema = self._single(schema)
        properties, required = schema.get("properties") or {}, required_names(schema)
        if schema.keys() & {"anyOf", "oneOf", "allOf", "patternProperties"} or (properties and self._is_open(schema)):
            self._loosen(schema)
        if not properties:
            is_closed = "properties" in schema and not self._is_open(schema)
            extra = schema.get("additionalProperties", True)
            return "" if is_closed or extra is False else _listed(member(_ANY_KEY, extra), separator)
        names = sorted(properties, key=str.lower) if self._syntax.body == "quoted" else list(properties)
        members = [member(name, properties[name]) for name in names]
        later = [
            (separator, it) if name in required else Maybe((separator, it))
            for name, it in zip(names, members, strict=True)
        ]
        if not separator:
            return tuple(later)
        # Any member up to the first required one may be the first, which has no separator.
        firsts = next((index for index, name in enumerate(names) if name in required), len(names) - 1) + 1
        options = one_of(*((members[index], *later[index + 1 :]) for index in range(firsts)))
        return options if set(required) & set(names) else Maybe(options)

    def _is_open(self, schema: dict[str, Any]) -> bool:
        return bool(schema.get("additionalProperties"))

    def _strings(self, schema: Any) -> list[str] | None:
        """The only strings allowed, if the schema lists them."""
        listed: list[Any] = []
        for option in alternatives(schema, self._schema.root):
            if "enum" in option or "const" in option:
                listed += option.get("enum") or [option["const"]]
            elif option.get("type") == "string" or "string" in json_types({"type": option.get("type")}, None):
                if option.keys() & set(_STRING_RULES):
                    self._loosen(option)
                return None
        return [value for value in listed if isinstance(value, str)] or None

    def _text(self, schema: Any, end: str) -> Node:
        strings = self._strings(schema)
        return one_of(*(text + end for text in strings)) if strings else Through(end)

    def _tag(self, key: Node, schema: Any) -> Node:
        syntax, types = self._syntax, json_types(schema, self._schema.root)
        start, end = syntax.parameter.split("{value}")
        names = dict(syntax.type_names)
        if syntax.body == "tree":
            end = end.replace("{key}", key) if isinstance(key, str) else end.partition("{key}")[0]
            if types & {"object", "array"} or not types:
                self._loosen(schema)
                return *filled(start, key=key), Through(end)
        options: list[Node] = []
        if "string" in types or not types:
            closing = end.rstrip()
            options.append(
                (
                    *filled(start, key=key, type=names.get("string", "")),
                    self._text(schema, closing),
                    end[len(closing) :],
                )
            )
        if types != {"string"} and (types or names):
            words = dict.fromkeys(names.get(it, names.get("", "")) for it in sorted(types or names) if it != "string")
            value = one_of(Json(self._schema.standalone(schema)), *_words(types if not names else set()))
            options.append((*filled(start, key=key, type=one_of(*words)), value, end))
        return one_of(*options)

    def _keyword(self, key: Node, schema: Any) -> Node:
        return key, "=", self._literal(schema, 1)

    def _literal(self, schema: Any, depth: int) -> Node:
        """A value with the syntax's own quotes, or in Python."""
        single, quote = self._single(schema), self._syntax.quote
        options = single.get("anyOf") or single.get("oneOf")
        if options and "properties" not in single and depth < _MAX_DEPTH:
            return one_of(*(self._literal(option, depth + 1) for option in options))
        types = json_types(single, self._schema.root)
        if not types:
            types, depth = _ALL_TYPES, max(depth, _MAX_DEPTH - _ANY_DEPTH)
        comma = "," if quote else ", "

        def member(key: Node, value: Any) -> Node:
            name = key if quote else one_of(*((mark, key, mark) for mark in "'\""))
            return name, ":" if quote else ": ", self._literal(value, depth + 1)

        forms: list[Node] = [] if quote else [*_words(types)]
        if "string" in types:
            forms.append((quote, self._text(single, quote)) if quote else self._python_string(single))
        if scalars := types & {"number", "boolean", "null"}:
            forms.append(Json(self._schema.standalone(single)) if scalars == types else _scalars(scalars))
        if "object" in types and depth < _MAX_DEPTH:
            forms.append(("{", self._members(single, comma, member), "}"))
        if "array" in types and depth < _MAX_DEPTH:
            if single.keys() & {"minItems", "maxItems", "prefixItems"}:
                self._loosen(single)
            forms.append(("[", _listed(self._literal(single.get("items"), depth + 1), comma), "]"))
        return one_of(*forms) if forms else "null"

    def _python_string(self, schema: Any) -> Node:
        strings = self._strings(schema)
        if not strings:
            return _PYTHON_STRING
        return one_of(*dict.fromkeys(form for it in strings for form in (repr(it), json.dumps(it, ensure_ascii=False))))


def _words(types: set[str]) -> list[str]:
    return [word for name, words in _PYTHON_WORDS.items() if name in types for word in words]


def _scalars(types: set[str]) -> Node:
    forms: dict[str, Node] = {"number": _NUMBER, "boolean": one_of("true", "false"), "null": "null"}
    return one_of(*(forms[name] for name in sorted(types)))


def calls_grammar(
    syntax: CallSyntax, schemas: Mapping[str, Schema], parallel: bool, loosened: list[str]
) -> tuple[str, Sequence[Node]]:
    """The markup that starts the calls ("" if they have none), and the grammar of all that follows it."""
    trigger = first_marker(syntax.opener + syntax.head)
    arguments = {name: _Arguments(syntax, schema, loosened).grammar() for name, schema in schemas.items()}

    def any_call(head: str) -> Node:
        def spelled(name: str) -> str:
            return json.dumps(name, ensure_ascii=False)[1:-1] if '"{name}"' in head else name

        return one_of(
            *((*filled(head, name=spelled(name)), node, *filled(syntax.tail)) for name, node in arguments.items())
        )

    start = syntax.opener + syntax.head
    first = any_call(start.partition(trigger)[2] if trigger else start)
    more = Many(any_call(syntax.separator + syntax.head)) if parallel and syntax.parallel else ""
    return trigger, (first, more, syntax.closer)
