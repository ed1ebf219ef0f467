"""Finds the assistant's turns among the ids by their control tokens alone: no tracing, and no offsets.

The ids are read as a string of one character each, so that searching them runs at the speed of `str.find`.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from foreword.origins.markup import Opening, TurnMarkup, end_patterns
from foreword.origins.turns import supplied
from foreword.protocol.requests import JsonObject
from foreword.reply.pieces import Pieces
from foreword.tokenizer import TokenIds, Tokenizer

Ranges = list[tuple[int, int]]


@dataclass(frozen=True, slots=True)
class _Header:
    opening: Opening
    stem: str
    whole: str
    """The ids of the stem, and of the stem with the rest."""
    is_spelled: bool
    """Whether the tokens' bytes are exactly the text. A tokenizer may add or swallow white space."""


def _as_string(ids: TokenIds) -> str:
    """Ids of 0 at the very end are lost."""
    text: str = ids.view(f"U{len(ids)}").item() if len(ids) else ""
    return text


class TurnCounter:
    def __init__(self, markup: TurnMarkup, tokenizer: Tokenizer, pieces: Pieces) -> None:
        assert markup.after_user and markup.after_result and tokenizer.vocab_size <= sys.maxunicode
        self._tokenizer = tokenizer
        self._pieces = pieces
        self.takes_calls = True
        """False for a template whose calls and results must be traced."""
        self._after_user, self._after_result = self._header(markup.after_user), self._header(markup.after_result)
        ends = markup.closing.enders, markup.closing.call_enders
        spelled = ([chr(tokenizer.added[token].id) for token in tokens] for tokens in ends)
        self._end_of_text, self._end_of_calls = end_patterns(*spelled)

    def _header(self, opening: Opening) -> _Header:
        stem, whole = (self._tokenizer.encode(opening.stem + rest).tolist() for rest in ("", opening.rest))
        is_spelled = b"".join(map(self._pieces.bytes_of, whole)) == (opening.stem + opening.rest).encode()
        return _Header(opening, "".join(map(chr, stem)), "".join(map(chr, whole)), is_spelled)

    def generated(self, ids: TokenIds, messages: Sequence[JsonObject], is_open: bool) -> Ranges | None:
        """For ids in which only the template wrote markup. None unless that tallies with the messages.

        `is_open` says that they end with a generation prompt.
        """
        text = _as_string(ids).ljust(len(ids), "\0")
        ranges, position, previous = [], 0, "user"
        for message in messages:
            role = message["role"]
            if role == "assistant":
                has_calls = "tool_calls" in message
                if previous == role or not (has_calls or message.get("content")):
                    return None
                if (has_calls or previous == "tool") and not self.takes_calls:
                    return None
                header = self._after_result if previous == "tool" else self._after_user
                stem, search = header.stem, (self._end_of_calls if has_calls else self._end_of_text).search
                if (begin := text.find(stem, position)) < 0:
                    return None
                found = search(text, begin + len(stem))
                # Some templates leave the very last turn open.
                if found is None and (is_open or message is not messages[-1]):
                    return None
                position = found.end() if found else len(text)
                if text.find(stem, begin + 1, position) >= 0:
                    return None
                # Some formats write reasoning as a message of its own.
                while text.startswith(stem, position) and (found := search(text, position + len(stem))):
                    position = found.end()
                if text.startswith(header.whole, begin):
                    ranges.append((begin + len(header.whole), position))
                elif header.is_spelled:
                    ranges.append((self._after_partial(header, text, begin + len(stem), position), position))
                else:
                    return None
            previous = role
        last = self._after_result if previous == "tool" else self._after_user
        # No turn may be left over. Some templates write a generation prompt whether or not they are asked to.
        return ranges if not 0 <= text.find(last.stem, position) < len(text) - len(last.whole) else None

    def _after_partial(self, header: _Header, text: str, start: int, end: int) -> int:
        """For a turn that lacks some of the rest, or whose first token reaches into it."""
        rest = header.opening.rest
        pieces: list[bytes] = []
        wanted = 2 * len(rest.encode())
        while wanted >= 0 and start + len(pieces) < end:
            pieces.append(self._pieces.bytes_of(ord(text[start + len(pieces)])))
            wanted -= len(pieces[-1])
        window = b"".join(pieces).decode(errors="replace")
        skipped = len(window[: supplied(rest, window, 0)].encode())
        for piece in pieces:
            if (skipped := skipped - len(piece)) < 0:
                break
            start += 1
        return start
