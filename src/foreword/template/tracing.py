"""Runs compiled templates on traced strings.

Every result is computed from the plain values, so the text is that of a plain render. Its spans then follow by a rule
for the operation. One without a rule is run again with the request's characters masked, to see where they land.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any

from markupsafe import Markup

from foreword.template.budget import reserve
from foreword.template.runtime import Runtime
from foreword.template.sandbox import Namespace, Sandbox
from foreword.template.traced import Path, Traced, join, piecewise, plain, spans_of, with_spans

_MASK = "\u01c2"  # a letter without case, which no escaping touches
_MASKED = re.compile(r"""[^\s"'\\&\x00-\x1f\x7f-\xa0]""")
_MASK_RUN = re.compile(f"{_MASK}+")
# Filters that hand on their arguments, or parts of them, as they are.
_SELECTING_FILTERS = frozenset(
    "default d first last min max random list items dictsort sort unique map select reject selectattr rejectattr "
    "groupby batch slice attr length count sum".split()
)
_CUTTING = frozenset(
    "trim strip lstrip rstrip split rsplit splitlines partition rpartition removeprefix removesuffix".split()
)


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_strings(item, change) for item in value)
    return value


def _strings(value: Any) -> Iterator[str]:
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict):
            pending += item.items()
        elif isinstance(item, Namespace) and id(item) not in seen:
            seen.add(id(item))
            pending.append(item.__dict__)
        elif isinstance(item, (list, tuple, type({}.items()), type({}.keys()), type({}.values()))):
            pending += item


def _mask(text: str) -> str:
    pieces: list[str] = []
    source, position = str.__str__(text), 0
    for start, end, _ in spans_of(text):
        pieces += source[position:start], _MASKED.sub(_MASK, source[start:end])
        position = end
    masked = "".join(pieces) + source[position:]
    return Markup(masked) if isinstance(text, Markup) else masked


def _own_characters(text: str) -> int:
    return len(text) - sum(end - start for start, end, _ in spans_of(text))


def _locate(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that has no rule of its own. When in doubt, all of its result is the request's."""
    strings = list(_strings([*args, *kwargs.values()]))
    paths = [path for text in strings for _, _, path in spans_of(text)]
    if not paths:
        return function(*args, **kwargs)
    result = function(*_map_strings(args, plain), **_map_strings(kwargs, plain))
    origin: Path = tuple(steps[0] for steps in takewhile(lambda steps: len(set(steps)) == 1, zip(*paths, strict=False)))
    if isinstance(result, bytes):
        raise TypeError("a chat template cannot turn the request's text into bytes")
    if isinstance(result, str) and any(map(_own_characters, strings)):
        masked_args, masked_kwargs = _map_strings((args, kwargs), _mask)
        masked = ""
        # Masking does not reach into a namespace or a view of a dict.
        if not any(map(spans_of, _strings([masked_args, masked_kwargs]))):
            with suppress(TypeError, ValueError, LookupError):
                masked = function(*masked_args, **masked_kwargs)
        runs = [match.span() for match in _MASK_RUN.finditer(masked)]
        if len(masked) == len(result) and _agree_outside(result, masked, runs):
            return with_spans(result, [(start, end, origin) for start, end in runs])
    return _map_strings(result, lambda text: with_spans(text, [(0, len(text), origin)]))


def _agree_outside(text: str, masked: str, runs: Sequence[tuple[int, int]]) -> bool:
    gaps = zip([0, *(end for _, end in runs)], [*(start for start, _ in runs), len(text)], strict=True)
    return all(str.__getitem__(text, slice(*gap)) == str.__getitem__(masked, slice(*gap)) for gap in gaps)


def _cut(text: str, name: str, result: Any, args: Sequence[Any]) -> Any:
    """Give spans to pieces that were cut from `text` in order."""
    source = str.__str__(text)
    if isinstance(result, str):
        start = len(source) - len(result) if name in ("lstrip", "removeprefix") else source.find(result)
        return text[start : start + len(result)]
    gap = len(args[0]) if name in ("split", "rsplit") and args and args[0] else 0
    spans, pieces, position, first = spans_of(text), [], 0, 0
    for piece in result:
        start = source.find(piece, position)
        end = start + len(piece)
        while first < len(spans) and spans[first][1] <= start:
            first += 1
        last = first
        while last < len(spans) and spans[last][0] < end:
            last += 1
        inside = [(max(a, start) - start, min(b, end) - start, path) for a, b, path in spans[first:last]]
        pieces.append(with_spans(piece, inside))
        position = end + gap
    return type(result)(pieces)


def _interleave(separator: str, items: Sequence[str]) -> str:
    return join([piece for item in items for piece in (separator, item)][1:])


def _apply(name: str, function: Callable[..., Any], value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the string method or filter `name`; `function` takes the subject first."""
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    if name in _CUTTING and isinstance(value, Traced):
        result = function(plain(value), *_map_strings(args, plain), **_map_strings(kwargs, plain))
        return _cut(value, name, result, [*args, kwargs.get("sep")])
    if (name in _CUTTING and isinstance(value, str)) or (name == "reverse" and not isinstance(value, str)):
        return function(value, *args, **kwargs)
    if name == "safe" and isinstance(value, str):
        return with_spans(Markup(plain(value)), spans_of(value))
    if name == "string" and isinstance(value, str):
        return value
    if name == "replace" and is_text and len(args) == 2 and not kwargs and all(isinstance(a, str) for a in args):
        old, new = args
        if old:
            function(plain(value), plain(old), plain(new))  # for its check of the budget
            return _interleave(new, _cut(value, "split", plain(value).split(plain(old)), [old]))
    if name == "tojson" and type(value) is Traced and not args and not kwargs:
        return join(('"', piecewise(value, lambda text: function(text)[1:-1]), '"'))
    return _locate(function, value, *args, **kwargs)


def _text(value: Any) -> str:
    return str(value) if isinstance(value, str) else _locate(str, value)


class TracingSandbox(Sandbox):
    def __init__(self) -> None:
        super().__init__()
        strftime_now: Any = self.globals["strftime_now"]
        self.globals["strftime_now"] = lambda format: _locate(strftime_now, format)

    def _filter(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        budgeted = super()._filter(name, function)
        if name == "join":
            return partial(self._join_filter, budgeted)
        return budgeted if name in _SELECTING_FILTERS else partial(_apply, name, budgeted)

    def _join_filter(self, function: Callable[..., Any], value: Any, d: Any = "", attribute: Any = None) -> str:
        items = list(value if attribute is None else self.filters["map"](value, attribute=attribute))
        function(items, d)  # for its check of the budget
        return _interleave(_text(d), [_text(item) for item in items])

    def call_method(self, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        call = super().call_method
        if name == "join" and isinstance(owner, str) and not isinstance(owner, Markup):
            call(owner, name, *args, **kwargs)  # for its checks
            return _interleave(owner, args[0])
        return _apply(name, lambda value, /, *rest, **named: call(value, name, *rest, **named), owner, *args, **kwargs)


class TracingRuntime(Runtime):
    def finish(self, pieces: Sequence[str], tally: int) -> str:
        reserve(sum(map(len, pieces)))
        return join(pieces)

    def text(self, value: Any) -> str:
        return value if type(value) is Traced else _text(value)

    def multiply(self, left: Any, right: Any) -> Any:
        if isinstance(left, Traced) or isinstance(right, Traced):
            return _locate(super().multiply, left, right)
        return super().multiply(left, right)

    def modulo(self, left: Any, right: Any) -> Any:
        return _locate(super().modulo, left, right)
