"""Logprobs in OpenAI's two shapes."""

from collections.abc import Sequence

from foreword.protocol.replies import Candidate, TokenLogprob
from foreword.protocol.requests import JsonObject
from foreword.reply.pieces import Pieces

_LOWEST = -9999.0  # stands for minus infinity, which JSON lacks


class LogprobWriter:
    def __init__(self, pieces: Pieces, top: int | None, as_ids: bool) -> None:
        """`top` is the number of alternatives to show; -1 or None is all that were given."""
        self._pieces = pieces
        self._top = None if top is None or top < 0 else top
        self._as_ids = as_ids

    def _token(self, token_id: int) -> str:
        if self._as_ids:
            return f"token_id:{token_id}"
        data = self._pieces.bytes_of(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)  # as OpenAI writes part of a character

    def _alternatives(self, entry: TokenLogprob) -> list[Candidate]:
        unique = {candidate.token_id: candidate for candidate in entry.top_logprobs}
        return sorted(unique.values(), key=lambda candidate: -candidate.logprob)[: self._top]

    def _chat_entry(self, candidate: Candidate) -> JsonObject:
        data = self._pieces.bytes_of(candidate.token_id)
        return {
            "token": self._token(candidate.token_id),
            "logprob": max(candidate.logprob, _LOWEST),
            "bytes": list(data),
        }

    def chat(self, entries: Sequence[TokenLogprob]) -> JsonObject:
        return {
            "content": [
                {**self._chat_entry(entry), "top_logprobs": list(map(self._chat_entry, self._alternatives(entry)))}
                for entry in entries
            ]
        }

    def completion(self, ids: Sequence[int], entries: Sequence[TokenLogprob | None], offsets: list[int]) -> JsonObject:
        """An entry is None for a token that has no logprob, such as the first of a prompt."""
        return {
            "tokens": list(map(self._token, ids)),
            "token_logprobs": [entry and max(entry.logprob, _LOWEST) for entry in entries],
            "top_logprobs": [entry and self._by_text([entry, *self._alternatives(entry)]) for entry in entries],
            "text_offset": offsets,
        }

    def _by_text(self, candidates: Sequence[Candidate]) -> dict[str, float]:
        shown: dict[str, float] = {}
        for token_id, candidate in {candidate.token_id: candidate for candidate in candidates}.items():
            text = self._token(token_id)
            shown[f"token_id:{token_id}" if text in shown else text] = max(candidate.logprob, _LOWEST)
        return shown
