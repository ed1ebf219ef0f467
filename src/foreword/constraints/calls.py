"""The grammar of calls in a model's own syntax."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from foreword.constraints.grammar import Itself, Json, Many, Maybe, Node, Recursive, Regex, Through, one_of
from foreword.constraints.schema import Schema, own_size, required_names
from foreword.errors import RequestError
from foreword.formats.schemas import alternatives, json_types
from foreword.formats.syntax import SLOT, CallSyntax, first_marker

_SLOTS: dict[str, Node] = {"id": Regex(r"[A-Za-z0-9_-]{1,40}"), "index": Regex(r"[0-9]{1,4}")}
_KEY_WORD = r"""[^\x00-\x20<>"'=:,/\\(){}\[\]]+"""
_ANY_KEY = Regex(rf"{_KEY_WORD}([ /]{_KEY_WORD})*")
_NUMBER = Regex(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_ESCAPE = r"\\([^\nuxU]|x[0-9a-fA-F]{2}|(u|U00(0[0-9a-fA-F]|10))[0-9a-fA-F]{4})"
_PYTHON_STRING = Regex("|".join(rf"{mark}([^{mark}\\\n]|{_ESCAPE})*{mark}" for mark in "\"'"))
_SCALARS = {"number", "boolean", "null"}
_CONTAINERS = {"object", "array"}
_PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}
_STRING_RULES = ("pattern", "format", "minLength", "maxLength")
_MAX_REFERENCES = 8
# A structural tag cannot name a rule, so where JSON's own grammar is of no use, every nested value is written out.
_ROOM = 512  # such values for one tool; those that do not fit are left free
_MAX_WORK = 16 << 20  # characters of schema read or copied for one grammar; each reference repeats its target
_WORK_OF_A_PART = 100
_WORK_OF_A_FREE_VALUE = 1000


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


def _some_of(members: Sequence[tuple[Node, bool]], separator: str) -> Node:
    """One or more, in order, and all that are required. Halving keeps the size near linear."""
    if len(members) == 1:
        return members[0][0]
    half = 1 if members[0][1] else len(members) // 2
    from_first = _some_of(members[:half], separator), *_following(members[half:], separator)
    is_needed = any(is_required for _, is_required in members[:half])
    return from_first if is_needed else one_of(from_first, _some_of(members[half:], separator))


def _repeats(count: int) -> int:
    """About how often `_some_of` writes out each of so many members, at most."""
    return (count.bit_length() + 1) // 2


def _following(members: Sequence[tuple[Node, bool]], separator: str) -> tuple[Node, ...]:
    return tuple((separator, it) if is_required else Maybe((separator, it)) for it, is_required in members)


class _Work:
    def __init__(self) -> None:
        self.done = 0

    def spend(self, amount: int, param: str) -> None:
        self.done += amount
        if self.done > _MAX_WORK:
            raise RequestError("written out with its references, it is too large for a grammar. Simplify it.", param)


class _Arguments:
    def __init__(self, syntax: CallSyntax, schema: Schema, loosened: list[str], work: _Work) -> None:
        self._work = work
        self._syntax = syntax
        self._schema = schema
        self._loosened = loosened
        self._paths = {id(node): path for node, path in schema.nodes}

    def grammar(self) -> Node:
        root, quote = self._schema.root, self._syntax.quote
        room = self._share(root, _ROOM)
        match self._syntax.body:
            case "json" | "python":
                return Json({"type": "object", **self._schema.standalone(root)})
            case "keywords":
                return "(", self._members(root, ", ", lambda key, it: (key, "=", self._literal(it, room))), ")"
            case "quoted":
                return "{", self._members(root, ",", lambda key, it: _pair(key, self._literal(it, room), quote)), "}"
        return self._members(root, "", self._tag)

    def _loosen(self, schema: Any) -> None:
        if id(schema) in self._paths:
            self._loosened.append(self._paths[id(schema)])

    def _spend(self, amount: int) -> None:
        self._work.spend(amount, self._schema.nodes[0][1])

    def _types(self, schema: Any) -> set[str]:
        """Every value's grammar starts here, so this is where its work is counted."""
        self._spend(sum(_WORK_OF_A_PART + own_size(it) for it in alternatives(schema, self._schema.root)))
        return json_types(schema, self._schema.root)

    def _json(self, schema: Any) -> Json:
        copy = self._schema.standalone(schema)
        self._spend(len(str(copy)))
        return Json(copy)

    def _single(self, schema: Any) -> dict[str, Any]:
        """The schema itself, or what it merely refers to."""
        for _ in range(_MAX_REFERENCES):
            if isinstance(schema, dict) and "$ref" in schema:
                schema = self._schema.target(schema["$ref"])
        return schema if isinstance(schema, dict) else {}

    def _members(self, schema: Any, separator: str, member: Callable[[Node, Any], Node]) -> Node:
        """An object's properties, in the schema's order."""
        schema = self._single(schema)
        properties, required = schema.get("properties") or {}, set(required_names(schema))
        if schema.keys() & {"anyOf", "oneOf", "allOf", "patternProperties"} or (properties and self._is_open(schema)):
            self._loosen(schema)
        if not properties:
            is_closed = "properties" in schema and not self._is_open(schema)
            extra = schema.get("additionalProperties", True)
            return "" if is_closed or extra is False else _listed(member(_ANY_KEY, extra), separator)
        names = sorted(properties, key=str.lower) if self._syntax.body == "quoted" else list(properties)
        before = self._work.done
        members = [(member(name, properties[name]), name in required) for name in names]
        if not separator:
            return _following(members, "")
        self._spend((self._work.done - before) * (_repeats(len(names)) - 1))
        return _some_of(members, separator) if required & {*names} else Maybe(_some_of(members, separator))

    def _share(self, schema: Any, room: int) -> int:
        """The room for each member of an object, which `_members` writes out several times."""
        count = len(self._single(schema).get("properties") or ())
        return room // max(2, count * _repeats(count))

    def _only(self, schema: Any, kept: set[str]) -> Json:
        """The schema's values of some types, as JSON. The syntax writes the others in a way of its own."""
        root = self._schema.root
        types = json_types(schema, root)
        if types and types <= kept:
            return self._json(schema)
        options: list[Any] = [] if types else [{"type": name} for name in sorted(kept)]
        for it in alternatives(schema, root):
            if "enum" in it or "const" in it:
                values = [
                    value for value in it.get("enum") or [it["const"]] if json_types({"const": value}, None) <= kept
                ]
                options += [{"enum": values}] if values else []
            elif declared := it.get("type"):
                names = declared if isinstance(declared, list) else [declared]
                options += [it | {"type": name} for name in names if json_types({"type": name}, None) <= kept]
        return self._json({"anyOf": options or [schema]})

    def _is_open(self, schema: dict[str, Any]) -> bool:
        return bool(schema.get("additionalProperties"))

    def _strings(self, schema: Any) -> list[str] | None:
        """The only strings allowed, if the schema lists them."""
        listed: list[Any] = []
        for option in alternatives(schema, self._schema.root):
            if "enum" in option or "const" in option:
                listed += option.get("enum") or [option["const"]]
            elif "string" in json_types({"type": option.get("type")}, None):
                if option.keys() & set(_STRING_RULES):
                    self._loosen(option)
                return None
        self._spend(_WORK_OF_A_PART * len(listed))
        return [value for value in listed if isinstance(value, str)] or None

    def _text(self, schema: Any, end: str) -> Node:
        strings = self._strings(schema)
        return one_of(*(text + end for text in strings)) if strings else Through(end)

    def _tag(self, key: Node, schema: Any) -> Node:
        syntax, types = self._syntax, self._types(schema)
        start, end = syntax.parameter.split("{value}")
        names = dict(syntax.type_names)
        if syntax.body == "tree":
            end = end.replace("{key}", key) if isinstance(key, str) else end.partition("{key}")[0]
            if types & _CONTAINERS or not types:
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
            value = one_of(self._only(schema, _SCALARS | _CONTAINERS), *_words(types if not names else set()))
            options.append((*filled(start, key=key, type=one_of(*words)), value, end))
        return one_of(*options)

    def _literal(self, schema: Any, room: int) -> Node:
        """A value with the syntax's own quotes, or in Python."""
        single, quote = self._single(schema), self._syntax.quote
        options = single.get("anyOf") or single.get("oneOf")
        if options and "properties" not in single and room >= max(2, len(options)):
            return one_of(*(self._literal(option, room // max(2, len(options))) for option in options))
        types, inner = self._types(single), self._share(single, room)
        if not types or (types & _CONTAINERS and not inner):
            self._loosen(single if types else None)
            self._spend(_WORK_OF_A_FREE_VALUE)
            return _any_literal(quote)
        forms: list[Node] = [] if quote else [*_words(types)]
        comma = "," if quote else ", "
        if "string" in types:
            forms.append((quote, self._text(single, quote)) if quote else self._python_string(single))
        if scalars := types & _SCALARS:
            forms.append(self._only(single, scalars))
        if "object" in types:
            members = self._members(single, comma, lambda key, it: _pair(key, self._literal(it, inner), quote))
            forms.append(("{", members, "}"))
        if "array" in types:
            if single.keys() & {"minItems", "maxItems", "prefixItems"}:
                self._loosen(single)
            forms.append(("[", _listed(self._literal(single.get("items"), inner), comma), "]"))
        return one_of(*forms)

    def _python_string(self, schema: Any) -> Node:
        strings = self._strings(schema)
        if not strings:
            return _PYTHON_STRING
        return one_of(*dict.fromkeys(form for it in strings for form in (repr(it), json.dumps(it, ensure_ascii=False))))


def _pair(key: Node, value: Node, quote: str) -> Node:
    return (key, ":", value) if quote else (one_of(*((mark, key, mark) for mark in "'\"")), ": ", value)


def _any_literal(quote: str) -> Node:
    comma = "," if quote else ", "
    texts = [(quote, Through(quote))] if quote else [_PYTHON_STRING, *_words(_SCALARS)]
    pair = (_ANY_KEY, ":", Itself()) if quote else (_PYTHON_STRING, ": ", Itself())
    containers = ("{", _listed(pair, comma), "}"), ("[", _listed(Itself(), comma), "]")
    return Recursive(one_of(*texts, _NUMBER, "true", "false", "null", *containers))


def _words(types: set[str]) -> list[str]:
    return [word for name, words in _PYTHON_WORDS.items() if name in types for word in words]


def calls_grammar(
    syntax: CallSyntax, schemas: Mapping[str, Schema], parallel: bool, loosened: list[str]
) -> tuple[str, Sequence[Node]]:
    """The markup that starts the calls ("" if they have none), and the grammar of all that follows it."""
    trigger = first_marker(syntax.opener + syntax.head)
    work = _Work()
    arguments = {name: _Arguments(syntax, schema, loosened, work).grammar() for name, schema in schemas.items()}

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
