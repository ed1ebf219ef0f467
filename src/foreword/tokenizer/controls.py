"""A set of control tokens: finding them in text, and weighing them in text and in ids."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_PREFIX = 3
# A weight is this plus the id, so that equal sums mean an equal count and no token swapped for another.
_UNIT = 1 << 32


class Occurrence(NamedTuple):
    start: int
    end: int
    token: str


_occurrence: Callable[[tuple[int, int, str]], Occurrence] = partial(tuple.__new__, Occurrence)  # without Python code


class ControlTokens:
    def __init__(self, ids: Mapping[str, int], vocab_size: int, conditional: Set[str] = frozenset()) -> None:
        """`conditional` has the tokens that a text may spell without getting their id."""
        self._conditional = conditional
        self.ids = dict(ids)
        self.tokens = frozenset(ids)
        # Vocabularies have thousands of these: one pattern of them all would be slow to build and to run.
        lengths = defaultdict(set)
        for token in ids:
            for size in range(1, _PREFIX + 1):
                lengths[token[:size]].add(len(token))
        self._lengths = {first: sorted(sizes, reverse=True) for first, sizes in lengths.items()}
        self._starts = re.compile("|".join(map(re.escape, sorted({token[:_PREFIX] for token in ids}))) or "(?!)")
        self._weights = {id: id + _UNIT for id in ids.values()}
        ordered = np.array(sorted(ids.values()), np.int64)
        # Control ids sit together at one end of the vocabulary or at both, so one range, wrapping round, holds them.
        ring = ordered if len(ordered) else np.zeros(1, np.int64)
        gaps = np.diff(ring, append=ring[0] + vocab_size)
        last = int(gaps.argmax())
        self._first = np.uint32(ring[(last + 1) % len(ring)])
        self._extent = np.uint32((int(ring[last]) - int(self._first)) % (1 << 32))
        self._are_last = self._first == ring[0] and ring[0] > vocab_size // 2

    def find(self, text: str, accept: Callable[[Occurrence], bool] | None = None) -> Iterator[Occurrence]:
        """The leftmost longest occurrences. One that is not accepted hides no other."""
        position = 0
        while match := self._starts.search(text, position):
            start = match.start()
            position = start + 1
            for length in self._lengths[match[0]]:
                token = text[start : start + length]
                if token in self.tokens:
                    found = _occurrence((start, start + len(token), token))
                    if accept is None or accept(found):
                        yield found
                        position = start + len(token)
                        break

    def weight(self, token: str) -> int:
        return self.ids[token] + _UNIT

    def weigh_text(self, text: str) -> int:
        """A lower bound: tokens that may not get their id, or that stripping white space could break, are left out."""
        found = (token for _, _, token in self.find(text))
        return sum(self.weight(token) for token in found if token == token.strip() and token not in self._conditional)

    def weigh_ids(self, ids: NDArray[np.uint32]) -> int:
        return self.weigh_list(ids.take(self.places(ids)).tolist())

    def places(self, ids: NDArray[np.uint32]) -> NDArray[np.intp]:
        """Of all the control ids, and perhaps of some others."""
        return (ids >= self._first if self._are_last else ids - self._first <= self._extent).nonzero()[0]

    def weigh_list(self, ids: list[int]) -> int:
        return sum(filter(None, map(self._weights.get, ids)))


def surround(
    text: str, occurrences: Iterable[Occurrence], around: Mapping[str, Sequence[tuple[str, str]]]
) -> tuple[str, list[Occurrence]]:
    """Put texts before and after the occurrences of some tokens, in order. Also gives where each occurrence now is."""
    waiting = {token: iter(pairs) for token, pairs in around.items()}
    pieces, moved = [], []
    position = shift = 0
    for start, end, token in occurrences:
        before, after = next(waiting.get(token, iter(())), ("", ""))
        pieces += [text[position:start], before, token, after]
        moved.append(Occurrence(start + shift + len(before), end + shift + len(before), token))
        position, shift = end, shift + len(before) + len(after)
    return "".join(pieces) + text[position:], moved
