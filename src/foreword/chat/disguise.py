"""The guard's quick way, for messages that spell whole control tokens.

Each spelling gets a private character in place of its first, and the template runs again. If the text is otherwise the
same and the tally now adds up, the disguised text says which occurrences are genuine. Its ids depend on nothing else,
so a later turn can take them over.
"""

import re
from collections.abc import Set
from typing import Any

from foreword.chat.guard import MAY_HOLD_MARKERS
from foreword.chat.turns import Turns
from foreword.protocol.requests import JsonObject
from foreword.tokenizer import ControlTokens, Encoded, Occurrence, ResumingEncoder, TokenIds, Tokenizer

CACHE_BYTES = 64 << 20
_FIRST_MASK = 0xF500  # in a private use area; a request that has these itself goes the guard's slow way


class Disguise:
    def __init__(self, tokenizer: Tokenizer, controls: ControlTokens, markers: Set[str], searched: Set[str]) -> None:
        """`searched` has the markers that the template may look for in a reply, which must stay as they are."""
        self._tokenizer, self._controls, self._searched = tokenizer, controls, searched
        masks = map(chr, range(_FIRST_MASK, 0xF900))
        self._for_text = dict(zip(sorted({token[0] for token in controls.tokens}), masks, strict=False))
        self._for_marker = dict(zip(sorted(markers), masks, strict=False))
        self._marker_of = {mask: marker for marker, mask in self._for_marker.items()}
        self._masked_markers = re.compile(
            "|".join(mask + re.escape(it[1:]) for mask, it in self._marker_of.items()) or "(?!)"
        )
        self._originals = {mask: text[0] for text, mask in (*self._for_text.items(), *self._for_marker.items())}
        self._turns = Turns(ResumingEncoder(tokenizer, controls, self._ids, unspelled=markers), CACHE_BYTES)

    def message(self, message: JsonObject) -> JsonObject:
        role = message["role"]
        return {
            key: self._value(value, role if key == "content" and role in MAY_HOLD_MARKERS else None)
            for key, value in message.items()
        }

    def _value(self, value: Any, holder: str | None) -> Any:
        """`holder` is the role, in a content whose markers keep their meaning."""
        if type(value) is dict:
            return {self._value(key, holder): self._value(item, holder) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)([self._value(item, holder) for item in value])
        if type(value) is not str:
            return value
        pieces, position = [], 0
        for start, _, token in self._controls.find(value):
            is_marker = holder is not None and token in self._for_marker
            if not (is_marker and holder == "assistant" and token in self._searched):
                pieces += [
                    value[position:start],
                    self._for_marker[token] if is_marker else self._for_text.get(token[0], token[0]),
                ]
                position = start + 1
        return "".join(pieces) + value[position:] if pieces else value

    def encode(
        self, text: str, disguised: str, tally: int, messages: list[JsonObject], salt: str | None
    ) -> Encoded | None:
        """The ids of `text`, or None if `disguised`, which has this tally, does not settle them."""
        if self._revealed(disguised) != text:
            return None
        for mask, marker in self._marker_of.items():
            tally += disguised.count(mask) * self._controls.weight(marker) if mask in disguised else 0
        encoded = self._turns.encode(disguised, messages, salt)
        return encoded if encoded.weight == tally else None

    def _revealed(self, text: str) -> str:
        for mask, original in self._originals.items():
            if mask in text:
                text = text.replace(mask, original)
        return text

    def _ids(self, disguised: str) -> TokenIds:
        genuine = list(self._controls.find(disguised))
        if markers := [
            Occurrence(*it.span(), self._marker_of[it[0][0]]) for it in self._masked_markers.finditer(disguised)
        ]:
            genuine = sorted(genuine + markers)
        return self._tokenizer.encode_guarded(self._revealed(disguised), self._controls, genuine)
