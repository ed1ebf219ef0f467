"""Strings that know which of their characters came from the request, and from where. The rest is the template's."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsIndex

from markupsafe import Markup

Path = tuple[str | int, ...]
Span = tuple[int, int, Path]


class Traced(str):
    _spans: tuple[Span, ...] = ()  # in order, not overlapping; the underscore hides them from templates

    def __str__(self) -> str:
        return self if type(self) is Traced else with_spans(str.__str__(self), self._spans)

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        text = str.__getitem__(self, key)
        taken = range(len(self))[key if isinstance(key, slice) else slice(key, key.__index__() + 1 or None)]
        if taken.step == 1:
            spans = clip(self._spans, taken.start, taken.start + len(text))
        else:
            spans = ((0, len(text), self._spans[0][2]),)
        return with_spans(Markup(text) if isinstance(self, Markup) else text, spans)

    def __iter__(self) -> Iterator[str]:
        return (str(self[index]) for index in range(len(self)))

    def __add__(self, other: Any) -> Any:
        if type(other) is str and type(self) is Traced:
            return _traced(str.__add__(self, other), self._spans)
        return _sum(self, other) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return _sum(other, self) if isinstance(other, str) else NotImplemented


class TracedMarkup(Traced, Markup):  # type: ignore[misc]
    """A traced string that a template marked with `safe`."""

    def __repr__(self) -> str:
        return repr(plain(self))  # Markup's own prints the name of the class


def _traced(text: str, spans: tuple[Span, ...]) -> Traced:
    """For a plain `text` and spans that are not empty."""
    result = Traced(text)
    result._spans = spans
    return result


def with_spans(text: str, spans: Iterable[Span]) -> str:
    spans = tuple(spans)
    if not spans or not text:
        return text
    result = str.__new__(TracedMarkup if isinstance(text, Markup) else Traced, str.__str__(text))
    result._spans = spans
    return result


def spans_of(value: Any) -> tuple[Span, ...]:
    return value._spans if isinstance(value, Traced) else ()


def plain(text: str) -> str:
    if not isinstance(text, Traced):
        return text
    return Markup(str.__str__(text)) if isinstance(text, Markup) else str.__str__(text)


def clip(spans: Iterable[Span], start: int, end: int) -> tuple[Span, ...]:
    return tuple((max(a, start) - start, min(b, end) - start, path) for a, b, path in spans if a < end and b > start)


def join(pieces: Iterable[str]) -> str:
    pieces = list(pieces)
    spans: list[Span] = []
    offset = 0
    for piece in pieces:
        if isinstance(piece, Traced):
            spans += [(start + offset, end + offset, path) for start, end, path in piece._spans]
        offset += len(piece)
    return with_spans("".join(pieces), spans)


def piecewise(text: str, change: Callable[[str], str]) -> str:
    """Apply a change that works character by character, such as escaping, to each span and each gap alone."""
    source = str.__str__(text)
    pieces: list[str] = []
    position = 0
    for start, end, path in spans_of(text):
        changed = str(change(source[start:end]))
        pieces += change(source[position:start]), with_spans(changed, [(0, len(changed), path)])
        position = end
    return join([*pieces, change(source[position:])])


def _sum(left: str, right: str) -> str:
    if not isinstance(left, Markup) and not isinstance(right, Markup):
        return join((left, right))
    result = join(side if isinstance(side, Markup) else piecewise(side, Markup.escape) for side in (left, right))
    return with_spans(Markup(plain(result)), spans_of(result))


def trace(value: Any, path: Path) -> Any:
    """A copy of a JSON value whose strings, keys included, carry their paths."""
    if type(value) is str:
        return value and _traced(value, ((0, len(value), path),))
    if isinstance(value, str):
        return with_spans(value, ((0, len(value), path),))
    if isinstance(value, dict):
        return {trace(key, path): trace(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)([trace(item, (*path, index)) for index, item in enumerate(value)])
    return value
