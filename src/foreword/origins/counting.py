"""Counts marks among the ids, which spares the offsets that turns in the text need.

The ids are read as a string of one character each, so that a regex can search them.
"""

import re
from dataclasses import dataclass

from foreword.origins.markup import Opening, TurnMarkup, any_of
from foreword.origins.steps import Plan, split
from foreword.origins.turns import CONTINUED, supplied
from foreword.reply.pieces import Pieces
from foreword.tokenizer import TokenIds, Tokenizer


@dataclass(frozen=True, slots=True)
class _Header:
    opening: Opening
    stem: str
    whole: str
    """The ids of the stem, and of the stem with the rest."""
    is_spelled: bool
    """Whether the tokens' bytes are exactly the text. A tokenizer may add or swallow white space."""


def _as_string(ids: TokenIds) -> str:
    text: str = ids.view(f"U{len(ids)}").item() if len(ids) else ""
    return text.ljust(len(ids), "\0")  # NumPy drops zeros at the end


class TurnCounter:
    def __init__(self, markup: TurnMarkup, marks: set[str], tokenizer: Tokenizer, pieces: Pieces) -> None:
        self._tokenizer = tokenizer
        self._pieces = pieces
        self._headers = {it: self._header(it) for it in (markup.after_user, markup.after_result, CONTINUED) if it}
        spelled = {_as_string(tokenizer.encode(mark)): mark for mark in marks}
        self._pattern = re.compile(f"({any_of(spelled).pattern})")
        self._marks = {**spelled, "": ""}

    def _header(self, opening: Opening) -> _Header:
        stem, whole = (self._tokenizer.encode(opening.stem + rest) for rest in ("", opening.rest))
        is_spelled = b"".join(map(self._pieces.bytes_of, whole.tolist())) == (opening.stem + opening.rest).encode()
        return _Header(opening, _as_string(stem), _as_string(whole), is_spelled)

    def generated(self, ids: TokenIds, plan: Plan) -> list[tuple[int, int, int]] | None:
        """For ids in which only the template wrote markup. None unless that tallies with the plan."""
        text = _as_string(ids)
        found, ends = split(self._pattern, text)
        if list(map(self._marks.get, found)) != plan.marks:
            return None
        ranges = []
        for reply, opening, first, last in plan.turns:
            start, end = ends[first], ends[last]
            if opening is not None:
                header = self._headers[opening]
                if text.startswith(header.whole, begin := start - len(header.stem)):
                    start = begin + len(header.whole)
                elif header.is_spelled:
                    start = self._after_partial(header, text, start, end)
                else:
                    return None
            ranges.append((reply, start, end))
        return ranges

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
