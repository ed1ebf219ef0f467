"""The bytes of each token, and from those, text that never splits or repeats a character."""

import codecs
import re

from foreword.errors import RequestError
from foreword.tokenizer import Tokenizer
from foreword.tokenizer.byte_level import BYTE_OF

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Pieces:
    """Filled as tokens are met, so the tables are bounded by the vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._anchor = tokenizer.encode("a").tolist()[-1:]
        self._anchor_length = len(tokenizer.decode(self._anchor))
        self._bytes: dict[int, bytes] = {}
        self.special = frozenset(token.id for token in tokenizer.added.values() if token.special)
        self.ordinary: dict[int, str] = {}
        """The text of the tokens that are whole characters, and not added tokens."""

    def bytes_of(self, token_id: int) -> bytes:
        """As the token reads after other text."""
        data = self._bytes.get(token_id)
        if data is None:
            data = self._bytes[token_id] = self._look_up(token_id)
        return data

    def has_all(self, token_ids: list[int]) -> bool:
        return min(token_ids) >= 0 and max(token_ids) < self._vocab_size

    def _look_up(self, token_id: int) -> bytes:
        tokenizer = self._tokenizer
        if not 0 <= token_id < self._vocab_size:
            raise RequestError(f"token id {token_id} is outside the vocabulary.", "token_ids")
        spelling = tokenizer.token_strings([token_id])[0]
        if spelling is None:
            return b""  # models pad their vocabulary past the tokenizer's
        if spelling in tokenizer.added:
            return (spelling.replace("▁", " ") if not spelling.strip("▁") else spelling).encode()
        text = tokenizer.decode([*self._anchor, token_id])[self._anchor_length :]
        if "\ufffd" not in text or "\ufffd" in spelling:
            self.ordinary[token_id] = text
            return text.encode()
        if byte := _BYTE_TOKEN.fullmatch(spelling):
            return bytes.fromhex(byte[1])
        return b"".join(bytes([BYTE_OF[it]]) if it in BYTE_OF else it.encode() for it in spelling)

    def loses_first_space(self, token_id: int) -> bool:
        """SentencePiece and WordPiece decoders drop the space that starts a text."""
        return self.bytes_of(token_id).startswith(b" ") and not self._tokenizer.decode([token_id]).startswith(" ")


def whole_characters(data: bytes, is_last: bool = False) -> tuple[str, bytes]:
    """The text so far, and the bytes of a character that has only begun."""
    text, used = codecs.utf_8_decode(data, "replace", is_last)
    return text, data[used:]
