"""A text with its ids, which another text can take over in part: a turn then costs what is new in it."""

import re
from collections.abc import Callable, Set
from itertools import pairwise
from sys import getsizeof

import msgspec
import numpy as np
import orjson

from foreword.tokenizer.controls import ControlTokens
from foreword.tokenizer.tokenizer import TokenIds, Tokenizer

_SEARCHED_IDS = 32  # enough to pass the generation prompt
_JSON_BYTES_PER_ID = 7
_IDS_AT_ONCE = 1 << 17  # so that other threads need not wait long for the GIL
_MARGIN = 64  # characters
_WORD_END = re.compile("(?<=[a-z])(?= [a-z])")


def _json(ids: TokenIds) -> bytes:
    if len(ids) <= _IDS_AT_ONCE:
        return orjson.dumps(ids, option=orjson.OPT_SERIALIZE_NUMPY)
    parts = [_json(ids[start : start + _IDS_AT_ONCE])[1:-1] for start in range(0, len(ids), _IDS_AT_ONCE)]
    parts[0], parts[-1] = b"[" + parts[0], parts[-1] + b"]"
    return b",".join(parts)


class Encoded(msgspec.Struct, gc=False, eq=False):
    text: str
    ids: TokenIds
    weight: int
    """Of the control tokens among the ids."""
    _known: tuple[int, int, memoryview] | None = None
    """The start and end of some ids whose JSON is there already, and that JSON, with a comma after it."""
    _json: bytes | None = None

    @property
    def size(self) -> int:
        return getsizeof(self.text) + len(self.ids) * (self.ids.itemsize + _JSON_BYTES_PER_ID)

    def json(self) -> bytes:
        if self._json is None:
            if (known := self._known) is None:
                self._json = _json(self.ids)
            else:
                start, end, between = known
                head = (memoryview(_json(self.ids[:start]))[:-1], b",") if start else (b"[",)
                self._json, self._known = b"".join((*head, between, memoryview(_json(self.ids[end:]))[1:])), None
        return self._json


class Passage(msgspec.Struct, gc=False, eq=False):
    """A text that recurs among others, such as the tools. The ids of its inside are the same wherever it stands."""

    text: str
    start: int
    inside: Encoded
    json: memoryview


class ResumingEncoder:
    """What is known beforehand is only a hint: the ids are those of the whole text in any case."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        controls: ControlTokens,
        ids_of: Callable[[str], TokenIds] | None = None,
        unspelled: Set[str] = frozenset(),
    ) -> None:
        """`ids_of` replaces plain encoding. It may give the ids of `unspelled` tokens for other text."""
        self._ids_of = ids_of or tokenizer.encode
        self._tokenizer = tokenizer
        self._controls = controls
        self.is_fast = tokenizer.is_fast
        self._joints = {id: text for id, text in _joints(tokenizer, controls).items() if text not in unspelled}
        self._margin = _MARGIN + max(map(len, tokenizer.added), default=0)

    def encode(self, text: str) -> Encoded:
        ids = self._ids_of(text)
        return Encoded(text, ids, self._controls.weigh_ids(ids))

    def resume(self, text: str, earlier: Encoded) -> Encoded | None:
        """None if the texts do not begin alike."""
        characters, count = self._last_joint(earlier) if text.startswith(earlier.text) else (0, 0)
        if not count:
            characters, count = self._last_common_joint(text, earlier)
        if not count:
            return None
        kept, replaced, tail = earlier.ids[:count], earlier.ids[count:], self.encode(text[characters:])
        known = None
        if len(replaced) <= _SEARCHED_IDS:
            dropped = replaced.tolist()
            weight = earlier.weight - self._controls.weigh_list(dropped)
            known = earlier._json and (0, count, memoryview(earlier._json)[1 : 1 - len(orjson.dumps(dropped))])
        else:
            weight = self._controls.weigh_ids(kept)
        return Encoded(text, np.concatenate((kept, tail.ids)), weight + tail.weight, known or None)

    def _last_joint(self, earlier: Encoded) -> tuple[int, int]:
        """The characters and the ids before it."""
        for count, token_id in enumerate(earlier.ids[: -_SEARCHED_IDS - 1 : -1].tolist(), 1):
            if token := self._joints.get(token_id):
                return earlier.text.rfind(token), len(earlier.ids) - count
        return 0, 0

    def _last_common_joint(self, text: str, earlier: Encoded) -> tuple[int, int]:
        places = self._controls.places(earlier.ids)
        found, end = (0, 0), 0
        for count, token_id in zip(places.tolist(), earlier.ids[places].tolist(), strict=True):
            if token := self._joints.get(token_id):
                start = earlier.text.find(token, end)
                if start < 0 or not text.startswith(earlier.text[end : start + len(token)], end):
                    break
                found, end = (start, count), start + len(token)
        return found

    def passage(self, text: str) -> Passage | None:
        """Its inside lies between two ends of words, far enough in for nothing outside to reach them."""
        ends = [it.start() for it in _WORD_END.finditer(text, self._margin, max(len(text) - self._margin, 0))]
        if len(ends) < 2 or not self._tokenizer.splits_words:
            return None
        head, inside, tail = map(self.encode, (text[: ends[0]], text[ends[0] : ends[-1]], text[ends[-1] :]))
        if not np.array_equal(np.concatenate((head.ids, inside.ids, tail.ids)), self._ids_of(text)):
            return None
        return Passage(text, ends[0], inside, memoryview(_json(inside.ids)[1:-1] + b",")) if len(inside.ids) else None

    def encode_around(self, text: str, passage: Passage) -> Encoded:
        position = text.find(passage.text[: self._margin])
        if position < 0 or not text.startswith(passage.text, position):
            return self.encode(text)
        start, inside = position + passage.start, passage.inside
        head, tail = self._ids_of(text[:start]), self._ids_of(text[start + len(inside.text) :])
        ids = np.concatenate((head, inside.ids, tail))
        known = (len(head), len(ids) - len(tail), passage.json) if len(tail) else None
        return Encoded(text, ids, self._controls.weigh_ids(ids), known)


def _joints(tokenizer: Tokenizer, controls: ControlTokens) -> dict[int, str]:
    """The control tokens that split a text wherever they are spelled, whatever stands around them."""
    inner = {character for text in tokenizer.added for character in text[1:]}
    ordered = sorted(tokenizer.added)
    extended = {text for text, after in pairwise(ordered) if after.startswith(text)}
    return {
        token.id: text
        for text, token in tokenizer.added.items()
        if text in controls.tokens and text[0] not in inner and text not in extended and not text[0].isspace()
        if token.id != tokenizer.unknown_id and text not in tokenizer.conditional and not tokenizer.can_form(text)
    }
