"""Finds a column type that holds JSON values without changing them.

Arrow's own inference pads objects with each other's keys, and fails where types vary. Such a column stays JSON.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

Kind = str | list["Kind"] | dict[str, "Kind"]
"""A scalar's name, a list of one item kind, or the kinds of an object's fields."""

JSON = "json"
_DEEPEST = 16  # Parquet readers refuse deep schemas
_SCALARS = {bool: "bool", float: "float", str: "string"}


def kind_of(values: Sequence[Any], depth: int = 0) -> Kind:
    present = [value for value in values if value is not None]
    types = set(map(type, present))
    if depth > _DEEPEST:
        return JSON
    if types == {list}:
        item = kind_of(list(chain.from_iterable(present)), depth + 1)
        return JSON if item == JSON else [item]
    if types == {dict}:
        # A null in a struct would be read back as padding.
        if len(set(map(tuple, present))) > 1 or any(None in it.values() for it in present):
            return JSON
        return _struct({key: kind_of([it[key] for it in present], depth + 1) for key in present[0]})
    kind: Kind = "null"
    for each in types:
        kind = merged(kind, _integer_kind(present) if each is int else _SCALARS.get(each, JSON))
    return kind


def _integer_kind(values: Sequence[Any]) -> str:
    """A "long" is too large to share a column with floats."""
    largest = max(abs(value) for value in values if type(value) is int)
    return "int" if largest <= 2**53 else "long" if largest < 2**63 else JSON


def _struct(fields: dict[str, Kind]) -> Kind:
    return JSON if not fields or JSON in fields.values() else fields


def merged(a: Kind, b: Kind) -> Kind:
    if a == "null" or b == "null":
        return b if a == "null" else a
    if isinstance(a, list) and isinstance(b, list):
        item = merged(a[0], b[0])
        return JSON if item == JSON else [item]
    if isinstance(a, dict) and isinstance(b, dict):
        return _struct({key: merged(a[key], b[key]) for key in a}) if list(a) == list(b) else JSON
    if a == b:
        return a
    return next((wider for wider in ("float", "long") if [a, b] in (["int", wider], [wider, "int"])), JSON)
