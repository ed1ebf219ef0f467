"""What one render may spend: CPU time, and memory in proportion to the request."""

import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from itertools import chain
from typing import Any

from foreword.errors import TemplateError

BASE_CHARACTERS = 4 << 20
CHARACTERS_PER_REQUEST_CHARACTER = 16
SMALL = 1 << 16  # values up to this size are not worth a check
_MAX_INTEGER_BITS = 1 << 16
_MAX_COMPARISONS = 1 << 31
_BYTES_PER_CHARACTER = 16
_STEPS_PER_CLOCK_READ = 64
_UNMEASURED_SECONDS = 0.005
_OTHER_CONTAINERS = frozenset([set, *map(type, ({}.keys(), {}.values(), {}.items()))])


class Budget:
    __slots__ = ("began", "dates_read", "deadline", "held", "limit", "seconds", "steps", "variables")

    def __init__(self, variables: dict[str, Any], seconds: float) -> None:
        self.variables: dict[str, Any] | None = variables
        self.seconds = seconds
        self.steps = _STEPS_PER_CLOCK_READ
        self.began = self.deadline = 0.0
        self.limit = BASE_CHARACTERS
        self.held = self.dates_read = 0

    def read_clock(self) -> None:
        self.steps = _STEPS_PER_CLOCK_READ
        # CPU time takes a system call, which a quick render is spared.
        wall = time.perf_counter()
        self.began = self.began or wall
        if wall - self.began < _UNMEASURED_SECONDS:
            return
        now = time.thread_time()
        if not self.deadline:
            self.deadline = now + self.seconds
        elif now > self.deadline:
            raise exceeded(f"work ({self.seconds:.1f} CPU-seconds)")

    def check_size(self, size: int) -> None:
        if size > self.limit and size > self._full_limit():
            raise exceeded(f"output ({self.limit:,} characters)")

    def check_memory(self, size: int) -> None:
        if size > _BYTES_PER_CHARACTER * self.limit and size > _BYTES_PER_CHARACTER * self._full_limit():
            raise exceeded(f"memory ({_BYTES_PER_CHARACTER * self.limit:,} bytes)")

    def _full_limit(self) -> int:
        """Measuring the request is left until a render turns out to be large."""
        if self.variables is not None:
            self.limit += CHARACTERS_PER_REQUEST_CHARACTER * deep_size(self.variables)
            self.variables = None
        return self.limit


CURRENT: ContextVar[Budget] = ContextVar("template_budget")


def exceeded(what: str) -> TemplateError:
    return TemplateError(
        f"the chat template went past its budget of {what}. Simplify the template, its arguments or the request.",
        "messages",
        "template_budget",
    )


def spend(steps: int = 1) -> None:
    budget = CURRENT.get()
    budget.steps -= steps
    if budget.steps < 0:
        budget.read_clock()


def reserve(size: int) -> None:
    """Allow a value of `size` characters to be built, or raise."""
    if size > SMALL:
        budget = CURRENT.get()
        budget.check_size(size)
        budget.read_clock()


def check_bits(bits: int) -> None:
    if bits > _MAX_INTEGER_BITS:
        raise exceeded(f"{_MAX_INTEGER_BITS:,} bits for an integer")


def check_work(comparisons: int) -> None:
    """For one step that cannot be interrupted."""
    if comparisons > _MAX_COMPARISONS:
        raise exceeded("work for one operation")


def hold(container: Any, times: int = 1) -> Any:
    """Charge for a container that the template builds. Shared items count each time, as they would when printed."""
    budget = CURRENT.get()
    budget.held += deep_size(container) * times
    budget.check_size(budget.held)
    return container


def deep_size(value: Any) -> int:
    size = 0
    pending = [value]
    while pending:
        item = pending.pop()
        size += 4
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, dict):
            pending += item
            pending += item.values()
        elif isinstance(item, (list, tuple)):
            pending += item
        elif type(item) is int:
            size += item.bit_length() >> 2
        elif type(item) in _OTHER_CONTAINERS:
            pending += item
        elif type(item) is bytes:
            size += len(item)
    return size


def metered(items: Any) -> Iterable[Any]:
    """The items of a loop, each costing a step."""
    if type(items) is not list:
        return _one_by_one(items)
    if len(items) > _STEPS_PER_CLOCK_READ:
        return chain.from_iterable(_in_slices(items))
    budget = CURRENT.get()
    budget.steps -= len(items) + 1
    if budget.steps < 0:
        budget.read_clock()
    return items


def _one_by_one(items: Iterable[Any]) -> Iterator[Any]:
    budget = CURRENT.get()
    for item in items:
        budget.steps -= 1
        if budget.steps < 0:
            budget.read_clock()
        yield item


def _in_slices(items: list[Any]) -> Iterator[list[Any]]:
    for start in range(0, len(items), _STEPS_PER_CLOCK_READ):
        spend(_STEPS_PER_CLOCK_READ)
        yield items[start : start + _STEPS_PER_CLOCK_READ]
