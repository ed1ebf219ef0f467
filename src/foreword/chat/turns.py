"""Remembers the last prompt of each conversation, for its next turn to resume from."""

from collections.abc import Hashable

from foreword.cache import BoundedCache
from foreword.protocol.requests import JsonObject
from foreword.tokenizer import Encoded, ResumingEncoder

CACHE_BYTES = 192 << 20
_WORTH_KEEPING = 4096  # characters; shorter prompts are encoded faster than they are found


class Turns:
    def __init__(self, encoder: ResumingEncoder, max_bytes: int = CACHE_BYTES) -> None:
        self._encoder = encoder
        self.hits = self.queries = 0
        self._latest: BoundedCache[Hashable, Encoded] = BoundedCache(max_bytes)

    def encode(self, text: str, messages: list[JsonObject], cache_salt: str | None) -> Encoded:
        if len(text) < _WORTH_KEEPING:
            return self._encoder.encode(text)
        # The previous request of a conversation ended just before the latest reply.
        replied = len(messages) - 1
        while replied and messages[replied]["role"] != "assistant":
            replied -= 1
        earlier = self._latest.take(_key(messages, replied, cache_salt)) if replied else None
        self.queries += 1
        self.hits += earlier is not None
        encoded = self._encoder.encode(text, earlier)
        self._latest.put(_key(messages, len(messages), cache_salt), encoded, encoded.size)
        return encoded


def _key(messages: list[JsonObject], count: int, cache_salt: str | None) -> Hashable:
    """Only a way to find a likely prefix, which is then compared in full."""
    last = messages[count - 1]
    content = last.get("content")
    sample = content[-1].get("text") if type(content) is list and content else content
    ending = sample[-256:] if type(sample) is str else None
    return cache_salt, count, hash((ending, str(last.get("tool_call_id"))))
