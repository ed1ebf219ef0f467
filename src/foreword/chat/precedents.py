"""Spares the audit for a conversation whose every message stands as one did in a conversation that passed.

Each turn of a chat has a new shape, but is made of few kinds of neighbourhood. Templates decide on a message by its
neighbours, by whether a user turn follows, and by the facts in `Surroundings.frame`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from foreword.cache import BoundedCache

_CACHE_BYTES = 8 << 20
_BYTES_PER_PLACE = 250
_FRAME_BYTES = 1000


class Surroundings:
    __slots__ = ("frame", "length", "places", "user_turns")

    def __init__(self, setting: tuple[Any, ...], shapes: Sequence[tuple[Any, ...]]) -> None:
        roles = [shape[0] for shape in shapes]
        codes = [0, *map(hash, shapes), 0]
        self.length = len(shapes)
        self.user_turns = roles.count("user")
        # The number of messages up to and with the last user turn.
        asked = self.length - roles[::-1].index("user") if self.user_turns else 0
        instructions = roles.count("system"), roles.count("developer")
        self.frame = hash(setting), codes[1], codes[-2], frozenset(roles), instructions
        self.places = set(zip(codes, codes[1:], codes[2:], [True] * asked + [False] * self.length, strict=False))


@dataclass(frozen=True, slots=True)
class _Passed:
    length: int = 0
    user_turns: int = 0
    places: frozenset[tuple[Any, ...]] = field(default_factory=frozenset)


class Precedents:
    def __init__(self) -> None:
        self._passed: BoundedCache[Any, _Passed] = BoundedCache(_CACHE_BYTES)

    def cover(self, new: Surroundings) -> bool:
        passed = self._passed.get(new.frame)
        if passed is None or not passed.places.issuperset(new.places):
            return False
        # A template might keep only so many messages, or turns.
        return new.length <= passed.length and new.user_turns <= passed.user_turns

    def add(self, new: Surroundings) -> None:
        old = self._passed.get(new.frame) or _Passed()
        passed = _Passed(max(old.length, new.length), max(old.user_turns, new.user_turns), old.places | new.places)
        self._passed.put(new.frame, passed, _FRAME_BYTES + _BYTES_PER_PLACE * len(passed.places))
