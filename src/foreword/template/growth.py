"""Upper bounds on the results of operations that can return far more than they are given.

Each bound takes the operation's own arguments, so that the budget can refuse before anything is allocated.
"""

import re
from collections.abc import Callable
from typing import Any

from foreword.template.budget import deep_size

_FIELD = re.compile(r"%[-+ #(\d.*][^a-zA-Z%]{0,40}|%\w|\{[^{}]*(?:\{[^{}]*\}[^{}]*){0,2}\}")
_NUMBER = re.compile(r"(?<![\w{])\d+|(?<=[<>^=])\d+")


def _width(value: Any) -> int:
    return value if isinstance(value, int) else len(value) if isinstance(value, (str, bytes)) else 0


def _length(value: Any) -> int:
    return len(value) if isinstance(value, (str, bytes)) else deep_size(value)


def _padded(_subject: Any = None, width: Any = 0, *_: Any, length: Any = 0, **__: Any) -> int:
    return _width(width) + _width(length)


def _replaced(subject: Any, old: Any = "", new: Any = "", *_: Any, **__: Any) -> int:
    same_kind = isinstance(subject, str) and isinstance(old, str)
    return _length(subject) + (subject.count(old) if same_kind else _length(subject)) * _length(new)


def _joined(separator: Any, items: Any = (), *_: Any, **__: Any) -> int:
    return deep_size(items) + len(items) * _length(separator)


def _indented(subject: Any, width: Any = 4, *_: Any, **__: Any) -> int:
    return (len(str(subject).splitlines()) + 1) * _width(width)


def _per_character(subject: Any, *args: Any, **kwargs: Any) -> int:
    return _length(subject) * max((deep_size(arg) for arg in (*args, *kwargs.values())), default=1)


def _tabs_expanded(subject: Any, tabsize: Any = 8) -> int:
    return (subject.count("\t") if isinstance(subject, str) else len(subject)) * _width(tabsize)


def _filled(_subject: Any, *args: Any, **kwargs: Any) -> int:
    values = (*args, *kwargs.values())
    return max(map(_width, values), default=0) * deep_size(values)


def formatted(pattern: Any, /, *args: Any, **kwargs: Any) -> int:
    """Covers both `%` and `str.format`, whose widths are in the pattern or among the arguments."""
    values = [*args, *kwargs.values()]
    for value in values[:]:
        values += value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else ()
    largest = max(map(_length, values), default=0)
    size = 0
    for field in _FIELD.findall(str(pattern)):
        size += largest + sum(int(number[:18]) for number in _NUMBER.findall(field))
        if "*" in field or "{" in field[1:]:
            size += sum(abs(int(value)) for value in values if isinstance(value, int) or str(value).isdecimal())
    return size


METHODS: dict[str, Callable[..., int]] = {
    "center": _padded,
    "ljust": _padded,
    "rjust": _padded,
    "zfill": _padded,
    "to_bytes": _padded,
    "expandtabs": _tabs_expanded,
    "replace": _replaced,
    "join": _joined,
    "translate": _per_character,
    "format": formatted,
    "format_map": formatted,
}

FILTERS: dict[str, Callable[..., int]] = {
    "center": _padded,
    "indent": _indented,
    "replace": _replaced,
    "join": lambda items, d="", *_, **__: _joined(d, items),
    "format": formatted,
    "wordwrap": _per_character,
    "urlize": _per_character,
    "batch": _filled,
    "slice": _filled,
    "round": lambda _value, precision=0, *_, **__: _width(precision) ** 2,
}
