"""What a contender reports for one batch."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.workloads import Batch


class Fingerprint(NamedTuple):
    """Stands in for a request's token ids, which come to hundreds of megabytes a batch."""

    tokens: int
    checksum: int


@dataclass(frozen=True, slots=True)
class Sample:
    cpu_seconds: float
    fingerprints: list[Fingerprint]


Contender = Callable[[Batch], Sample]


def fingerprint(token_ids: ArrayLike | str) -> Fingerprint:
    """A text stands as its bytes."""
    array = np.ascontiguousarray(list(token_ids.encode()) if isinstance(token_ids, str) else token_ids, np.uint32)
    return Fingerprint(len(array), zlib.crc32(array.data))
