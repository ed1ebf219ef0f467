"""Which characters each token stands for."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray

from foreword.errors import RequestError
from foreword.media import MediaItem
from foreword.reply.pieces import Pieces
from foreword.tokenizer import ControlTokens, Occurrence, TokenIds, Tokenizer

Offsets = NDArray[np.int64]
"""A row of start and end for each token."""
Guarding = Callable[[], tuple[ControlTokens, Sequence[Occurrence]]]
"""Gives the control tokens of a guarded text, and the occurrences that count as such."""

_MEDIA_SURROUNDINGS = 6  # tokens that a processor may add, replace or merge on one side of an item


class Ruler:
    """fastokens gives no offsets. Where the tokens spell their text, adding up their lengths does, and far sooner."""

    def __init__(self, tokenizer: Tokenizer, pieces: Pieces, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._pieces = pieces
        self._vocab_size = vocab_size

    @cached_property
    def _sizes(self) -> NDArray[np.int64]:
        """By id, filled as tokens are met: the length in bytes times 256, plus the first byte."""
        return np.zeros(self._vocab_size, np.int64)

    def byte_ends(self, data: bytes, ids: TokenIds) -> NDArray[np.int64] | None:
        """None if the tokenizer changed the text."""
        sizes = self._sizes.take(ids)
        if not sizes.all():
            for token_id in np.unique(ids[sizes == 0]).tolist():
                piece = self._pieces.bytes_of(token_id)
                self._sizes[token_id] = len(piece) << 8 | piece[0] if piece else 0
            sizes = self._sizes.take(ids)
            if not sizes.all():
                return None
        lengths = sizes >> 8
        ends = lengths.cumsum()
        if not len(ends) or ends[-1] != len(data):
            return None
        firsts = np.frombuffer(data, np.uint8).take(ends - lengths)
        return ends if firsts.tobytes() == sizes.astype(np.uint8).tobytes() else None

    def of_encoded(self, text: str, ids: TokenIds, guarding: Guarding) -> Offsets:
        """As `tokenizers` gives them: tokens that share a character each have all of it."""
        if (offsets := self._spelled(text, ids)) is not None:
            return offsets
        found, pairs = self._tokenizer.encode_with_offsets(text)
        if found != ids.tolist():
            found, pairs = self._tokenizer.encode_with_offsets(text, guarding())
        if found != ids.tolist():
            raise RequestError("this tokenizer's tokens cannot be matched with the text.", "messages", "no_origins")
        return np.array(pairs, np.int64).reshape(-1, 2)

    def of_decoded(self, text: str, ids: TokenIds) -> Offsets:
        """For a text that is the decoding of `ids`."""
        if (offsets := self._spelled(text, ids)) is not None:
            return offsets
        ends = np.minimum(np.cumsum(self._tokenizer.decoded_lengths(ids.tolist()), dtype=np.int64), len(text))
        ends[-1:] = len(text)
        return np.column_stack((np.concatenate(([0], ends))[:-1], ends))

    def without_stripped(self, text: str, ids: TokenIds, offsets: Offsets) -> Offsets:
        """Some added tokens swallow the white space beside them, which does not make them the request's."""
        if not self._stripping:
            return offsets
        offsets = offsets.copy()
        for at in np.flatnonzero(np.isin(ids, list(self._stripping))).tolist():
            token = self._stripping[int(ids[at])]
            if (start := text.find(token, *offsets[at].tolist())) >= 0:
                offsets[at] = start, start + len(token)
        return offsets

    @cached_property
    def _stripping(self) -> dict[int, str]:
        return {token.id: text for text, token in self._tokenizer.added.items() if token.lstrip or token.rstrip}

    def _spelled(self, text: str, ids: TokenIds) -> Offsets | None:
        data = text.encode()
        if (ends := self.byte_ends(data, ids)) is None:
            return None
        starts = np.concatenate(([0], ends[:-1]))
        if len(data) != len(text):
            begun = np.cumsum(np.frombuffer(data, np.uint8) & 0xC0 != 0x80)  # characters, up to each byte
            starts, ends = begun[starts] - 1, begun[ends - 1]
        return np.column_stack((starts, ends))


def with_media(
    offsets: Offsets, before: TokenIds, after: TokenIds, media: Sequence[MediaItem], placeholders: Sequence[int]
) -> Offsets:
    """Carry offsets over from `before` expansion to `after`. What an item adds has the characters that it replaced."""
    places = np.flatnonzero(np.isin(before, placeholders)).tolist()
    if len(before) == len(after) and np.array_equal(before, after):
        return offsets
    if len(places) != len(media):
        raise RequestError("the text spells out some of its media's tokens itself.", "messages", "no_origins")
    result = np.zeros((len(after), 2), np.int64)
    old_runs = zip([0, *(at + 1 for at in places)], [*places, len(before)], strict=True)
    new_runs = zip(
        [0, *(it.offset + it.length for it in media)], [*(it.offset for it in media), len(after)], strict=True
    )
    old_done = new_done = 0
    for (old_start, old_end), (new_start, new_end) in zip(old_runs, new_runs, strict=True):
        old_skip, new_skip, count = _overlap(before[old_start:old_end], after[new_start:new_end])
        old, new = old_start + old_skip, new_start + new_skip
        if new > new_done:
            result[new_done:new] = offsets[old_done, 0], offsets[max(old - 1, old_done), 1]
        result[new : new + count] = offsets[old : old + count]
        old_done, new_done = old + count, new + count
    if new_done < len(after):
        result[new_done:] = offsets[min(old_done, len(before) - 1), 0], offsets[-1, 1]
    return result


def _overlap(old: TokenIds, new: TokenIds) -> tuple[int, int, int]:
    """The longest run that begins early in both: where in each, and its length."""
    skips = product(range(_MEDIA_SURROUNDINGS), repeat=2)
    return max(((a, b, common_length(old[a:], new[b:])) for a, b in skips), key=lambda run: run[2])


def common_length(a: TokenIds, b: TokenIds) -> int:
    count = min(len(a), len(b))
    different = np.flatnonzero(a[:count] != b[:count])
    return int(different[0]) if len(different) else count
