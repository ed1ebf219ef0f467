"""Which characters each token stands for."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import NDArray

from foreword.errors import RequestError
from foreword.media import MediaItem
from foreword.reply.pieces import Pieces
from foreword.tokenizer import ControlTokens, Occurrence, TokenIds, Tokenizer
from foreword.tokenizer.limits import check_for_spelling
from foreword.tokenizer.tokenizer import AddedToken

Offsets = NDArray[np.int64]
"""A row of start and end for each token."""
Guarding = Callable[[], tuple[ControlTokens, Sequence[Occurrence]]]
"""Gives the control tokens of a guarded text, and the occurrences that count as such."""

_SPACE = re.compile(rb"\s+")
_MEDIA_SURROUNDINGS = 6  # tokens that a processor may add, replace or merge on one side of an item


class Ruler:
    """fastokens gives no offsets. Where the tokens spell their text, adding up their lengths does, and far sooner."""

    def __init__(self, tokenizer: Tokenizer, pieces: Pieces, vocab_size: int) -> None:
        self.tokenizer = tokenizer
        self.pieces = pieces
        self._vocab_size = vocab_size

    @cached_property
    def _sizes(self) -> NDArray[np.int64]:
        """By id, filled as tokens are met: the length in bytes times 256, plus the first byte."""
        return np.zeros(self._vocab_size, np.int64)

    def _measured(self, ids: TokenIds) -> NDArray[np.int64] | None:
        """None if a token has no bytes."""
        check_for_spelling(len(ids))
        sizes = self._sizes.take(ids)
        if not sizes.all():
            for token_id in np.unique(ids[sizes == 0]).tolist():
                piece = self.pieces.bytes_of(token_id)
                self._sizes[token_id] = len(piece) << 8 | piece[0] if piece else 0
            sizes = self._sizes.take(ids)
        return sizes if len(sizes) and sizes.all() else None

    @cached_property
    def _added_spaces(self) -> tuple[bool, NDArray[np.bool_] | None]:
        """Whether a space is put before a text, as SentencePiece does, and by id, the tokens that one is put after."""
        tokenizer = self.tokenizer

        def gains_space(before: str) -> bool:
            return b"".join(map(self.pieces.bytes_of, tokenizer.encode(before + "a").tolist())).endswith(b" a")

        plain = [text for text in tokenizer.added if text not in tokenizer.conditional and not text.isspace()]
        if not plain or not gains_space(plain[0]):
            return gains_space(""), None
        is_splitting = np.zeros(self._vocab_size, np.bool_)
        is_splitting[[tokenizer.added[text].id for text in plain]] = True
        return gains_space(""), is_splitting

    def _with_added_spaces(self, ids: TokenIds, firsts: NDArray[np.uint8]) -> NDArray[np.intp]:
        """The positions of the tokens whose first byte is not in the text."""
        at_start, is_splitting = self._added_spaces
        places = np.zeros(int(at_start), np.intp)
        if is_splitting is not None:
            places = np.concatenate((places, np.flatnonzero(is_splitting.take(ids[:-1])) + 1))
        return np.compress(firsts[places] == ord(" "), places)

    def of_encoded(self, text: str, ids: TokenIds, guarding: Guarding) -> Offsets:
        """As `tokenizers` gives them: tokens that share a character each have all of it."""
        if (offsets := self._spelled(text, ids, is_encoded=True)) is not None:
            return offsets
        found, pairs = self.tokenizer.encode_with_offsets(text)
        if found != ids.tolist():
            found, pairs = self.tokenizer.encode_with_offsets(text, guarding())
        if found != ids.tolist():
            raise RequestError("this tokenizer's tokens cannot be matched with the text.", "messages", "no_origins")
        return np.array(pairs, np.int64).reshape(-1, 2)

    def of_decoded(self, text: str, ids: TokenIds) -> Offsets:
        """For a text that is the decoding of `ids`."""
        if (offsets := self._spelled(text, ids, is_encoded=False)) is not None:
            return offsets
        ends = np.minimum(np.cumsum(self.tokenizer.decoded_lengths(ids.tolist()), dtype=np.int64), len(text))
        ends[-1:] = len(text)
        return np.column_stack((np.concatenate(([0], ends))[:-1], ends))

    def without_stripped(self, text: str, ids: TokenIds, offsets: Offsets) -> Offsets:
        """Some added tokens swallow the white space beside them, which does not make them the request's."""
        if not self._stripping:
            return offsets
        offsets = offsets.copy()
        for at in self._strippers(ids):
            token = self._stripping[int(ids[at])].content
            if (start := text.find(token, *offsets[at].tolist())) >= 0:
                offsets[at] = start, start + len(token)
        return offsets

    @cached_property
    def _stripping(self) -> dict[int, AddedToken]:
        return {token.id: token for token in self.tokenizer.added.values() if token.lstrip or token.rstrip}

    def _spelled(self, text: str, ids: TokenIds, *, is_encoded: bool) -> Offsets | None:
        """None if the tokenizer changed the text, other than by the spaces that it is known to add or swallow."""
        if (sizes := self._measured(ids)) is None:
            return None
        data, lengths, firsts = text.encode(), sizes >> 8, sizes.astype(np.uint8)
        spaced = self._with_added_spaces(ids, firsts) if is_encoded else np.zeros(0, np.intp)
        lengths[spaced] -= 1
        if is_encoded and self._stripping:
            self._swallow(data, ids, lengths)
        ends = lengths.cumsum()
        starts = ends - lengths
        if ends[-1] != len(data) or starts[-1] == len(data):
            return None
        raw = np.frombuffer(data, np.uint8)
        found = raw.take(starts)
        found[spaced] = ord(" ")
        if found.tobytes() != firsts.tobytes():
            return None
        ends[spaced] = np.maximum(ends[spaced], starts[spaced] + 1)  # a space alone stands for the character after it
        if len(data) != len(text):
            begun = np.cumsum(raw & 0xC0 != 0x80, dtype=np.int64)  # characters, up to each byte
            starts, ends = begun[starts] - 1, begun[ends - 1]
        return np.column_stack((starts, ends))

    def _swallow(self, data: bytes, ids: TokenIds, lengths: NDArray[np.int64]) -> None:
        """Add the white space after each token that strips it to that token's length."""
        places, gained = self._strippers(ids), 0
        for at, end in zip(places, lengths.cumsum()[places].tolist(), strict=True):
            if self._stripping[int(ids[at])].rstrip and (space := _SPACE.match(data, end + gained)):
                lengths[at] += len(space[0])
                gained += len(space[0])

    def _strippers(self, ids: TokenIds) -> list[int]:
        places: list[int] = np.flatnonzero(np.isin(ids, list(self._stripping))).tolist()
        return places


def covering(offsets: Offsets, ranges: Sequence[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """For each labelled range of characters, the range of the tokens that hold any of them."""
    firsts = offsets[:, 1].searchsorted([start for _, start, _ in ranges], "right").tolist()
    lasts = offsets[:, 0].searchsorted([end for _, _, end in ranges], "left").tolist()
    return list(zip([label for label, _, _ in ranges], firsts, lasts, strict=True))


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
