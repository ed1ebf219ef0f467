"""A cache bounded in bytes."""

import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class BoundedCache(Generic[K, V]):
    """Keeps two generations and drops the older when the newer fills, so that a hit needs no lock or reordering."""

    def __init__(self, max_bytes: int) -> None:
        self._generation_bytes = max_bytes // 2
        self._used = 0
        self._new: dict[K, tuple[V, int]] = {}
        self._old: dict[K, tuple[V, int]] = {}
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        entry = self._new.get(key)
        if entry is None:
            entry = self._old.get(key)
            if entry is None:
                return None
            self.put(key, *entry)
        return entry[0]

    def take(self, key: K) -> V | None:
        """Remove an entry and give its value."""
        if key not in self._new and key not in self._old:
            return None
        with self._lock:
            if entry := self._new.pop(key, None):
                self._used -= entry[1]
            entry = self._old.pop(key, entry)
        return None if entry is None else entry[0]

    def put(self, key: K, value: V, size: int) -> None:
        if size > self._generation_bytes:
            return
        with self._lock:
            if self._used + size > self._generation_bytes:
                self._old, self._new, self._used = self._new, {}, 0
            self._new[key] = value, size
            self._used += size
