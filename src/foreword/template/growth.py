"""Upper bounds on operations that can return far more than they are given, or take quadratic time.

Each bound takes the operation's own arguments, so that the budget can refuse before anything is allocated.
"""

import re
from collections.abc import Callable
from typing import Any

from foreword.template.budget import deep_size

CHARACTERS_PER_DATE_CHARACTER = 512  # Python's strftime gives up beyond that
_FIELD = re.compile(r"%(?:%|[-+ #\d.*]*)")
_NAMED_FIELD = re.compile(r"[%)][-+ #\d.*]*")  # a name may hold any character, so any bracket may end one
_NUMBER = re.compile(r"\d+")


def _width(value: Any) -> int:
    return value if isinstance(value, int) else len(value) if isinstance(value, (str, bytes)) else 0


def _length(value: Any) -> int:
    return len(value) if isinstance(value, (str, bytes)) else len(str(value))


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


def widths_in(field: str) -> int:
    return sum(map(int, _NUMBER.findall(field)))


def formatted(pattern: Any, /, *args: Any, **kwargs: Any) -> int:
    """For `%`, whose widths are in the pattern or among the arguments."""
    values = [*args, *kwargs.values()]
    for value in values[:]:
        values += value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else ()
    text = pattern.decode("latin-1") if isinstance(pattern, bytes) else str(pattern)
    fields = " ".join((_NAMED_FIELD if "%(" in text else _FIELD).findall(text))
    given = sum(abs(value) for value in values if isinstance(value, int)) if "*" in fields else 0
    return fields.count("%") * max(map(_length, values), default=0) + widths_in(fields) + given


def searched(subject: Any, sought: Any = None, *_: Any) -> int:
    return _length(subject) * len(sought) if isinstance(sought, (str, bytes)) else 0


def _summed(items: list[Any], attribute: Any = None, start: Any = 0) -> int:
    return len(items) * (deep_size(items) + deep_size(start)) if isinstance(start, (list, tuple)) else 0


SEARCHES = frozenset(["strip", "lstrip", "rstrip", "rfind", "rindex", "rsplit", "rpartition"])
"""The methods that may compare each character of a text with each of another."""
FILTER_WORK: dict[str, Callable[..., int]] = {
    "sum": _summed,
    # These two copy the rest of a text at each step.
    "wordwrap": lambda value, *_, **__: sum(len(word) ** 2 for word in str(value).split()),
    "striptags": lambda value: _length(value) * str(value).count("<") // 16,
    "urlize": lambda value, *_, **__: sum(len(word) ** 3 for word in str(value).split()),  # its patterns backtrack
}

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
