"""Guarded encoding for any pipeline: a copy of the tokenizer in which control tokens go by secret names."""

import json
import secrets
from bisect import bisect_right
from collections.abc import Iterable, Sequence, Set
from typing import Any

import tokenizers

from foreword.tokenizer.controls import Occurrence


class RenamedTokenizer:
    """No text spells a control token here, so only the occurrences that we rewrite give their ids."""

    def __init__(self, original: tokenizers.Tokenizer, controls: Set[str]) -> None:
        secret = secrets.token_hex(16)
        self._names = {token: f"<{secret}{index}>" for index, token in enumerate(controls)}
        spec = json.loads(original.to_str())
        for added in spec["added_tokens"]:
            if name := self._names.get(added["content"]):
                added.update(content=name, normalized=False, single_word=False)
        self._rename_in_model(spec["model"])
        self.tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))

    def _rename_in_model(self, model: dict[str, Any]) -> None:
        # The model may know the token too: a Unigram one would pick "</s>" out of ordinary text.
        names = self._names
        if isinstance(model["vocab"], dict):
            model["vocab"] = {names.get(piece, piece): index for piece, index in model["vocab"].items()}
        else:
            model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if names.keys().isdisjoint((*pair, "".join(pair)))]

    def encode_with_offsets(self, text: str, genuine: Sequence[Occurrence]) -> tuple[list[int], list[tuple[int, int]]]:
        encoding = self.tokenizer.encode(self.rewrite(text, genuine), add_special_tokens=False)
        ends, shifts = [], [0]
        for _, end, token in genuine:
            shifts.append(shifts[-1] + len(self._names[token]) - len(token))
            ends.append(end + shifts[-1])
        pairs = ((a - shifts[bisect_right(ends, a)], b - shifts[bisect_right(ends, b)]) for a, b in encoding.offsets)
        return encoding.ids, list(pairs)

    def rewrite(self, text: str, genuine: Iterable[Occurrence]) -> str:
        pieces: list[str] = []
        position = 0
        for start, end, token in genuine:
            pieces += text[position:start], self._names[token]
            position = end
        return "".join(pieces) + text[position:]
