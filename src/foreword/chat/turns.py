"""Finds ids that a prompt can take over: of its conversation's last turn, of its system message, or of its tools."""

from collections.abc import Hashable
from sys import getsizeof

from foreword.cache import BoundedCache
from foreword.protocol.requests import JsonObject
from foreword.tokenizer import Encoded, Passage, ResumingEncoder

CACHE_BYTES = 192 << 20
_WORTH_KEEPING = 4096  # characters; shorter texts are encoded faster than they are found
_COSTLY = 128 << 10
_LONG_OPENING = 1024
_REPLIES_TRIED = 3  # a load balancer may have sent the turns in between to others
_MARK_BYTES = 300
_BYTES_PER_PASSAGE_CHARACTER = 32


class Turns:
    def __init__(self, encoder: ResumingEncoder, max_bytes: int = CACHE_BYTES) -> None:
        self._encoder = encoder
        self.hits = self.queries = 0
        # Most prompts never come back, and keeping one takes fresh memory. So at first there is only a mark, True.
        self._returning: BoundedCache[Hashable, Encoded | bool] = BoundedCache(max_bytes)
        self._on_trial: BoundedCache[Hashable, Encoded] = BoundedCache(max_bytes // 12)
        """Prompts seen once that are too costly to encode twice."""
        self._passages: BoundedCache[Hashable, Passage | bool] = BoundedCache(max_bytes // 6)

    def encode(self, text: str, messages: list[JsonObject], cache_salt: str | None, repeated: str = "") -> Encoded:
        """`repeated` is a part of the text that other conversations have too."""
        if len(text) < _WORTH_KEEPING:
            return self._encoder.encode(text)
        source = earlier = self._last_turn(messages, cache_salt)
        opening = None
        if type(earlier) is not Encoded and len(messages) > 1 and len(_text_of(messages[0])) >= _LONG_OPENING:
            source = self._returning.get(opening := ("opening", _key(messages, 1, cache_salt))) or False
        encoded = self._encoder.resume(text, source) if type(source) is Encoded else None
        self.queries += 1
        self.hits += encoded is not None
        if encoded is None:
            passage = self._passage(repeated, cache_salt) if len(repeated) >= _WORTH_KEEPING else None
            encoded = self._encoder.encode_around(text, passage) if passage else self._encoder.encode(text)
            if opening:
                self._keep(opening, encoded if source else None, cache_salt)
        key = _key(messages, len(messages), cache_salt)
        self._keep(key, encoded if earlier else None, cache_salt)
        if not earlier and (len(text) >= _COSTLY or not self._encoder.is_fast):
            self._on_trial.put(key, encoded, encoded.size)
        return encoded

    def _keep(self, key: Hashable, encoded: Encoded | None, cache_salt: str | None) -> None:
        self._returning.put(
            key, encoded or True, _MARK_BYTES + getsizeof(cache_salt) + (encoded.size if encoded else 0)
        )

    def _last_turn(self, messages: list[JsonObject], cache_salt: str | None) -> Encoded | bool:
        """A conversation's earlier request ended just before a reply. True if it was seen, but not kept."""
        tries = _REPLIES_TRIED
        for count in range(len(messages) - 1, 0, -1):
            if messages[count]["role"] == "assistant":
                if found := self._returning.take(key := _key(messages, count, cache_salt)):
                    return (self._on_trial.take(key) or True) if found is True else found
                if not (tries := tries - 1):
                    break
        return False

    def _passage(self, text: str, cache_salt: str | None) -> Passage | None:
        if (passage := self._passages.get((cache_salt, text))) is None:
            passage = self._encoder.passage(text) or False
            self._passages.put((cache_salt, text), passage, _BYTES_PER_PASSAGE_CHARACTER * len(text))
        return passage if isinstance(passage, Passage) else None


def _text_of(message: JsonObject) -> str:
    content = message.get("content")
    text = content[-1].get("text") if type(content) is list and content else content
    return text if type(text) is str else ""


def _key(messages: list[JsonObject], count: int, cache_salt: str | None) -> Hashable:
    """Only a way to find a likely prefix, which is then compared in full."""
    last = messages[count - 1]
    return cache_salt, count, hash((_text_of(last)[-256:], str(last.get("tool_call_id"))))
