"""Counts the prompt tokens that an engine could have reused, for when it does not say."""

from bisect import bisect_left
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from foreword.tokenizer import TokenIds

_BLOCK = 16  # tokens, as in vLLM's cache
_GENERATION = 1 << 16  # blocks; two generations remember one to two million tokens


class Prefixes:
    """Remembers a hash of each prompt up to the end of each of its blocks."""

    def __init__(self) -> None:
        self._random = np.random.default_rng()
        self._weights = np.empty(0, np.uint64)
        self._new: set[int] = set()
        self._old: set[int] = set()

    def add(self, ids: TokenIds, owner: Hashable) -> int:
        """Gives the length of the longest known start. Only prompts with the same `owner` share one."""
        blocks = (len(ids) - 1) // _BLOCK  # an engine always computes the last token
        length = blocks * _BLOCK
        if (missing := length - len(self._weights)) > 0:
            self._weights = np.concatenate([self._weights, self._random.integers(2**64, size=missing, dtype=np.uint64)])
        # Adding one keeps token 0 from vanishing in the sum.
        sums = ((ids[:length] + np.uint32(1)) * self._weights[:length]).reshape(blocks, _BLOCK).sum(axis=1)
        hashes = sums.cumsum() + np.uint64(hash(owner) % 2**64)
        if len(self._new) > _GENERATION:
            self._old, self._new = self._new, set()
        recent = _known_blocks(hashes, self._new)
        self._new.update(hashes[recent:].tolist())
        return max(recent, _known_blocks(hashes, self._old)) * _BLOCK


def _known_blocks(hashes: NDArray[np.uint64], generation: set[int]) -> int:
    """A generation that holds a prefix holds all the shorter ones."""
    return bisect_left(range(len(hashes)), True, key=lambda block: hashes.item(block) not in generation)
