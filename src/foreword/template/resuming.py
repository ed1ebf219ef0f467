"""Lets a loop over messages or tools go on from where an earlier render's had come to.

A template can change nothing but a namespace. So a loop repeats its earlier rounds exactly if it has the same items and
the same values in every variable that it reads. `loops.py` finds those variables; this compares them.
"""

from collections.abc import Callable, Mapping
from operator import is_
from typing import Any, NamedTuple

from jinja2 import Undefined

from foreword.template.budget import CURRENT
from foreword.template.sandbox import Namespace
from foreword.template.tally import Tallied

_SCALARS = frozenset([str, int, bool, type(None)])
_VALUES = _SCALARS | {float, Tallied, Undefined}


class _Progress(NamedTuple):
    """A loop as it stood before its last round, which alone could tell that it was the last."""

    items: list[Any]
    inputs: list[Any]
    """A namespace is there as a `_Frozen`."""
    indexed: tuple[Any, ...]
    written: list[str]
    size: int
    tally: int
    assigned: list[tuple[int, dict[str, Any]]]
    """What the rounds so far put into the namespace at each position of `inputs`."""


class _Frozen(dict[str, Any]):
    """A namespace's attributes at one time."""


class LoopMemory:
    """How far a template's loops had come over one list. Its items must never change."""

    __slots__ = ("earlier", "later", "repeated", "room")

    def __init__(self, earlier: "LoopMemory | None", room: int) -> None:
        self.earlier: dict[int, _Progress] = earlier.later if earlier else {}
        self.later: dict[int, _Progress] = {}
        self.room = room
        """The characters that it may still keep."""
        self.repeated = ""
        """The longest first piece of text that a loop took over."""


Memories = Mapping[int, LoopMemory]
"""By the id of an item with which a loop may begin."""


class Resumed:
    """One run of a loop. It starts at round `first`, with `tally` to add, and calls `keep` before round `last`."""

    def __init__(
        self,
        memory: LoopMemory,
        number: int,
        items: list[Any],
        inputs: tuple[Any, ...],
        indexed: tuple[Any, ...],
        out: list[str],
        tally: int,
        get_item: Callable[[Any, Any], Any],
    ) -> None:
        """`indexed` has the variables of which the loop reads single items only. Such a list may have grown."""
        self._memory, self._number, self._live, self._get_item = memory, number, inputs, get_item
        frozen = [_Frozen(it.__dict__) if type(it) is Namespace else it for it in inputs]
        namespaces = [it for it in inputs if type(it) is Namespace]
        self._is_repeatable = len(namespaces) < 2 or len(set(namespaces)) == len(namespaces)
        progress = memory.earlier.get(number)
        if progress and self._is_repeatable and _repeats(progress, items, frozen, indexed):
            out += progress.written
            if progress.written and len(progress.written[0]) > len(memory.repeated):
                memory.repeated = progress.written[0]
            for position, attributes in progress.assigned:
                inputs[position].__dict__.update(attributes)
            self.first = len(progress.items) - 1
        else:
            progress, self.first = _Progress(items, frozen, indexed, [], 0, 0, []), 0
        self.last, self.tally = len(items) - 1, progress.tally
        if self.first == self.last and self.first and progress.size <= memory.room:  # nothing was added
            memory.later[number], self.last = progress, -1
            memory.room -= progress.size
        self._begun = items, frozen, indexed, progress, len(out), tally, CURRENT.get().dates_read

    def item(self, value: Any, key: Any) -> Any:
        if type(value) is list:
            if type(key) is int and 0 <= key < len(value):
                return value[key]
            self._is_repeatable = False  # a longer list would give something else
        return self._get_item(value, key)

    def keep(self, out: list[str], tally: int) -> None:
        items, frozen, indexed, before, start, first_tally, dates_read = self._begun
        if not self._is_repeatable or CURRENT.get().dates_read != dates_read:
            return
        assigned = []
        size = before.size + sum(map(len, out[start:]))
        for position, old in enumerate(frozen):
            if type(old) is _Frozen:
                now = self._live[position].__dict__
                if changed := {key: it for key, it in now.items() if key not in old or it is not old[key]}:
                    assigned.append((position, changed))
        held = _size_if_plain([changed for _, changed in assigned]) if assigned else 0
        if held is not None and size + held <= self._memory.room:
            self._memory.room -= size + held
            written = [*before.written, "".join(out[start:])] if len(out) > start else before.written
            progress = _Progress(items, frozen, indexed, written, size, tally - first_tally, assigned)
            self._memory.later[self._number] = progress


def _repeats(progress: _Progress, items: list[Any], inputs: list[Any], indexed: tuple[Any, ...]) -> bool:
    try:
        return (
            _begins_with(items, progress.items)
            and all(map(_same, inputs, progress.inputs))
            and all(map(_same_or_longer, indexed, progress.indexed))
        )
    except RecursionError:
        return False


def _begins_with(new: list[Any], old: list[Any]) -> bool:
    return len(new) >= len(old) and all(map(is_, new, old))


def _same_or_longer(new: Any, old: Any) -> bool:
    return (type(new) is list is type(old) and _begins_with(new, old)) or _same(new, old)


def _same(new: Any, old: Any) -> bool:
    """Stricter than `==`, for which 1 is true and the order of keys is nothing. What has a state is never the same."""
    if new is old:  # it is older than either render, and so cannot change
        return True
    kind = type(new)
    if kind is not type(old):
        return False
    if kind in _SCALARS:
        return bool(new == old)
    if kind is dict or kind is _Frozen:
        return len(new) == len(old) and all(map(_same, new, old)) and all(map(_same, new.values(), old.values()))
    if kind is list or kind is tuple:
        return len(new) == len(old) and all(map(_same, new, old))
    if kind is Tallied:
        return bool(new == old and new._tally == old._tally)
    return kind is Undefined or (kind is float and repr(new) == repr(old))


def _size_if_plain(pending: list[Any]) -> int | None:
    """None if anything in there has a state, such as a namespace or an iterator, which renders cannot share."""
    size = 0
    while pending:
        value = pending.pop()
        kind = type(value)
        size += len(value) if isinstance(value, str) else 8
        if kind is dict:
            pending += value
            pending += value.values()
        elif kind is list or kind is tuple:
            pending += value
        elif kind not in _VALUES:
            return None
    return size
