"""Processed items, kept up to a number of bytes, with statistics."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from foreword.cache import BoundedCache

V = TypeVar("V")
_COUNTS = ("requests", "queries", "hits")
_ENTRY_BYTES = 500


class MediaCache:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.entries: BoundedCache[Hashable, Any] = BoundedCache(max_bytes)
        self._total: Counter[str] = Counter()
        self._at_last_read: Counter[str] = Counter()
        self._lock = threading.Lock()

    def count(self, name: str) -> None:
        with self._lock:
            self._total[name] += 1

    def get_or_make(self, key: Hashable, make: Callable[[], V], size: Callable[[V], int]) -> V:
        self.count("queries")
        value: V | None = self.entries.get(key)
        if value is None:
            value = make()
            self.entries.put(key, value, size(value) + _ENTRY_BYTES)
        else:
            self.count("hits")
        return value

    def clear(self) -> None:
        self.entries = BoundedCache(self._max_bytes)
        self.count("clears")

    @property
    def hits_and_queries(self) -> tuple[int, int]:
        return self._total["hits"], self._total["queries"]

    def stats(self) -> dict[str, Any]:
        with self._lock:
            spans = {"total": self._total, "since_last_read": self._total - self._at_last_read}
            self._at_last_read = self._total.copy()
            return {
                name: {**{key: counts[key] for key in _COUNTS}, "cleared": counts["clears"] > 0}
                for name, counts in spans.items()
            }
