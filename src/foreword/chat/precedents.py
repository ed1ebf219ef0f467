"""Spares the audit for a conversation whose every message stands as one did in a conversation that passed.

Each turn of a chat has a new shape, but is made of few kinds of neighbourhood. Templates decide on a message by its
neighbours, by whether a user turn follows, and by the facts in `Surroundings.frame`.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from itertools import chain, repeat
from operator import add
from typing import Any

from foreword.cache import BoundedCache

_CACHE_BYTES = 8 << 20
_BYTES_PER_PLACE = 250
_FRAME_BYTES = 1000


class Surroundings:
    __slots__ = ("_settled", "first", "instructions", "last", "length", "places", "roles", "user_turns")

    def __init__(self, shapes: Sequence[tuple[Any, ...]], earlier: "Surroundings | None" = None) -> None:
        """`earlier` is of the first messages, and spares looking at all but the last of them again."""
        known = earlier.length if earlier else 0
        roles = [shape[0] for shape in shapes[known:]]
        codes = [*map(hash, shapes[known - 2 :]), 0] if known > 1 else [0, *map(hash, shapes), 0]
        self.length: int = len(shapes)
        self.first, self.last = hash(shapes[0]), codes[-2]
        self.roles: frozenset[str] = frozenset(roles)
        self.user_turns: int = roles.count("user")
        self.instructions: tuple[int, int] = roles.count("system"), roles.count("developer")
        settled: Set[tuple[Any, ...]] = earlier._settled if earlier else frozenset()
        asked = 0  # how many of these places are up to and with the last user turn
        if self.user_turns:
            asked = len(codes) - 2 - roles[::-1].index("user")
            settled = {(*place[:3], True) for place in settled}
        elif known and shapes[known - 1][0] == "user":
            asked = 1
        *inner, final = zip(codes, codes[1:], codes[2:], chain(repeat(True, asked), repeat(False)), strict=False)
        self._settled: Set[tuple[Any, ...]] = {*settled, *inner}
        self.places = {*self._settled, final}
        if earlier:
            self.roles |= earlier.roles
            self.user_turns += earlier.user_turns
            self.instructions = tuple(map(add, self.instructions, earlier.instructions))

    def frame(self, setting: tuple[Any, ...]) -> tuple[Any, ...]:
        return hash(setting), self.first, self.last, self.roles, self.instructions


@dataclass(frozen=True, slots=True)
class _Passed:
    length: int = 0
    user_turns: int = 0
    places: frozenset[tuple[Any, ...]] = field(default_factory=frozenset)


class Precedents:
    def __init__(self) -> None:
        self._passed: BoundedCache[Any, _Passed] = BoundedCache(_CACHE_BYTES)

    def cover(self, setting: tuple[Any, ...], new: Surroundings) -> bool:
        passed = self._passed.get(new.frame(setting))
        if passed is None or not passed.places.issuperset(new.places):
            return False
        # A template might keep only so many messages, or turns.
        return new.length <= passed.length and new.user_turns <= passed.user_turns

    def add(self, setting: tuple[Any, ...], new: Surroundings) -> None:
        old = self._passed.get(new.frame(setting)) or _Passed()
        passed = _Passed(max(old.length, new.length), max(old.user_turns, new.user_turns), old.places | new.places)
        self._passed.put(new.frame(setting), passed, _FRAME_BYTES + _BYTES_PER_PLACE * len(passed.places))
