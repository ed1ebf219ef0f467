"""Finds stop strings at the end of a growing text, at little cost however many or long they are."""

from bisect import bisect_left
from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._all = frozenset(stops)
        self._sorted = sorted(stops)
        self._lengths = {len(stop) for stop in stops}
        self._lasts = frozenset(stop[-1] for stop in stops)
        self.starts = frozenset(stop[0] for stop in stops)

    def find(self, text: str, new: int) -> tuple[int, int] | None:
        """The span of the earliest stop that ends in the last `new` characters."""
        ends = (end for end in range(len(text) - new + 1, len(text) + 1) if text[end - 1] in self._lasts)
        spans = ((end - length, end) for end in ends for length in self._lengths if length <= end)
        return min(((start, end) for start, end in spans if text[start:end] in self._all), default=None)

    def possible_start(self, text: str) -> int:
        """Where a stop may have begun, or else the text's length."""
        for position, character in enumerate(text):
            if character in self.starts:
                after = bisect_left(self._sorted, text[position:])
                if after < len(self._sorted) and self._sorted[after].startswith(text[position:]):
                    return position
        return len(text)
