"""Close watch on a template that a request brought.

The budget alone reads the clock now and then, and looks at one value at a time. That stops a mistake, but not a
thousand large values, or a slow loop inside one of Jinja's filters. So Python's profiling hook reports each call and
each result. A render takes about ten times as long with it.
"""

import sys
from collections.abc import Callable
from time import perf_counter
from types import FrameType
from typing import Any, TypeVar

from foreword.template.budget import CURRENT, Budget, check_work

T = TypeVar("T")

_WORTH_COUNTING = 128  # bytes; the time runs out before smaller values add up
_BYTES_PER_ITEM = 64
_LISTS = frozenset([list, tuple, dict, set])
_BETWEEN_COUNTS = 8 << 20  # bytes
_BETWEEN_READINGS = 0.002  # seconds
_MAX_STEP = 1 << 32
_TEMPLATE = "foreword.template"  # compiled code has no module
# Other code, such as a cache or a finalizer, may hold a lock or swallow the error.
_INTERRUPTIBLE = (_TEMPLATE, "jinja2", "markupsafe", "textwrap", "pprint", "json", "html", "encodings", "stringprep")


def _size(value: Any) -> int:
    if type(value) in _LISTS:
        return _BYTES_PER_ITEM * len(value)
    return sys.getsizeof(value) if isinstance(value, (str, bytes, int)) else 0


class _Stop(BaseException):
    """Carries an error past Jinja, which catches Exception here and there. Python drops a hook that has raised."""


class _Watch:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._values: dict[int, Any] = {}
        self._uncounted = 0
        self._next_reading = 0.0

    def __call__(self, frame: FrameType, event: str, value: Any) -> None:
        try:
            if event == "return":
                self._note(value)
            is_due = self._uncounted > _BETWEEN_COUNTS or perf_counter() > self._next_reading
            if is_due and frame.f_globals.get("__name__", _TEMPLATE).startswith(_INTERRUPTIBLE):
                if self._uncounted > _BETWEEN_COUNTS:
                    self._count()
                self._budget.read_clock()
                self._next_reading = perf_counter() + _BETWEEN_READINGS
        except Exception as error:
            raise _Stop(error) from None

    def _note(self, value: Any) -> None:
        if type(value) is range and abs(value.step) > _MAX_STEP:
            check_work(len(value) ** 2)  # its numbers may all have one hash
        elif (size := _size(value)) > _WORTH_COUNTING and id(value) not in self._values:
            self._values[id(value)] = value
            self._uncounted += size

    def _count(self) -> None:
        """Let go of the values that nothing else holds, and check the rest."""
        values, self._uncounted = self._values, 0
        for key in reversed([*values]):
            if sys.getrefcount(values[key]) <= 2:  # this table, and the argument
                del values[key]
        self._budget.check_memory(sum(map(_size, values.values())))


def watched(render: Callable[..., T], *arguments: Any) -> T:
    profiler = sys.getprofile()
    try:
        try:
            sys.setprofile(_Watch(CURRENT.get()))
            return render(*arguments)
        finally:
            sys.setprofile(None)  # the hook sees this call too, and may raise
    except _Stop as stop:
        raise stop.args[0] from None
    finally:
        if callable(profiler):
            sys.setprofile(profiler)
