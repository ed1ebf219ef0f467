"""A text with its ids, which a longer text can take over: a turn then costs what is new in it."""

from dataclasses import dataclass
from itertools import pairwise
from sys import getsizeof

import numpy as np
import orjson

from foreword.tokenizer.controls import ControlTokens
from foreword.tokenizer.tokenizer import TokenIds, Tokenizer

_JOINTS_TRIED = 4  # the last few belong to the generation prompt, which the next turn may not repeat
_SEARCHED_IDS = 64
_JSON_BYTES_PER_ID = 7


def _json(ids: TokenIds) -> bytes:
    return orjson.dumps(ids, option=orjson.OPT_SERIALIZE_NUMPY)


@dataclass(slots=True, eq=False)
class Encoded:
    text: str
    ids: TokenIds
    weight: int
    """Of the control tokens among the ids."""
    _json: bytes | None = None
    _json_head: tuple[memoryview, int] | None = None
    """The JSON of the first ids, without its end, and their number."""

    @property
    def size(self) -> int:
        return getsizeof(self.text) + len(self.ids) * (self.ids.itemsize + _JSON_BYTES_PER_ID)

    def json(self) -> bytes:
        if self._json is None:
            if (known := self._json_head) is None:
                self._json = _json(self.ids)
            else:
                self._json = b"".join((known[0], memoryview(_json(self.ids[known[1] :]))[1:]))
                self._json_head = None
        return self._json


class ResumingEncoder:
    def __init__(self, tokenizer: Tokenizer, controls: ControlTokens) -> None:
        self._tokenizer = tokenizer
        self._controls = controls
        self._joints = _joints(tokenizer, controls)

    def encode(self, text: str, earlier: Encoded | None = None) -> Encoded:
        """`earlier` is only a hint: the ids are those of the whole text in any case."""
        if earlier is None or (shared := self._shared(text, earlier)) is None:
            ids = self._tokenizer.encode(text)
            return Encoded(text, ids, self._controls.weigh_ids(ids))
        characters, replaced = shared
        count, tail = len(earlier.ids) - len(replaced), self._tokenizer.encode(text[characters:])
        weight = earlier.weight - self._controls.weigh_list(replaced) + self._controls.weigh_ids(tail)
        result = Encoded(text, np.concatenate((earlier.ids[:count], tail)), weight)
        if (json := earlier._json) is not None and count:
            result._json_head = memoryview(json)[: 1 - len(orjson.dumps(replaced))], count
        return result

    def _shared(self, text: str, earlier: Encoded) -> tuple[int, list[int]] | None:
        """Where a late control token stands in both texts, and the earlier ids from there on."""
        end, tries = len(earlier.text), _JOINTS_TRIED
        is_prefix = text.startswith(earlier.text)  # the usual case, which needs no copy
        last_ids = earlier.ids[-_SEARCHED_IDS:].tolist()
        for count, token_id in enumerate(reversed(last_ids), 1):
            if token := self._joints.get(token_id):
                end = earlier.text.rfind(token, 0, end)
                if end >= 0 and (is_prefix or (text.startswith(token, end) and text.startswith(earlier.text[:end]))):
                    return end, last_ids[-count:]
                if end < 0 or not (tries := tries - 1):
                    break
        return None


def _joints(tokenizer: Tokenizer, controls: ControlTokens) -> dict[int, str]:
    """The control tokens that split a text wherever they are spelled, whatever stands around them."""
    inner = {character for text in tokenizer.added for character in text[1:]}
    ordered = sorted(tokenizer.added)
    extended = {text for text, after in pairwise(ordered) if after.startswith(text)}
    return {
        token.id: text
        for text, token in tokenizer.added.items()
        if text in controls.tokens and text[0] not in inner and text not in extended and not text[0].isspace()
        if token.id != tokenizer.unknown_id and text not in tokenizer.conditional
    }
