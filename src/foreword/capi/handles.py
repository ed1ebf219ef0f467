"""What a C caller holds is a number that is never reused, so that a stale handle is an error and not a crash."""

from itertools import count
from typing import Generic, TypeVar

from foreword.errors import ForewordError

T = TypeVar("T")
_numbers = count(0x10000)  # Go's runtime rejects pointers into the first page


class HandleError(ForewordError):
    """A handle was freed, or is of another kind."""


class Handles(Generic[T]):
    def __init__(self, param: str) -> None:
        self._param = param
        self._open: dict[int, T] = {}

    def add(self, value: T) -> int:
        handle = next(_numbers)
        self._open[handle] = value
        return handle

    def get(self, handle: int) -> T:
        try:
            return self._open[handle]
        except KeyError:
            raise HandleError(f"{self._param} was freed, or is not of this kind. Create a new one.") from None

    def remove(self, handle: int) -> None:
        self._open.pop(handle, None)
