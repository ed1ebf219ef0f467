"""Finds the characters that the model would have generated: from after each opening through the end of its turn."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from foreword.errors import RequestError
from foreword.origins.markup import Opening, TurnMarkup, shared
from foreword.protocol.requests import JsonObject
from foreword.template import spans_of

_LONGEST_TAG = 64
_TAG = re.compile(r"\s*(<[^<>\n]{1,60}>)")


class Turn(NamedTuple):
    message: int
    opening: Opening | None
    start: int
    """After the opening's stem."""
    end: int


@dataclass(slots=True)
class Run:
    """Characters of one message, with only the template's own among them."""

    index: int
    start: int
    end: int


def no_mask(reason: str, param: str) -> RequestError:
    return RequestError(f"no mask can be given, as {reason}.", param, "no_mask")


def supplied(rest: str, text: str, start: int) -> int:
    """How much of the rest of a generation prompt a past turn has at `start`."""
    if rest.isspace() and text.startswith(rest, start):
        return len(rest)
    length = shared(rest, text[start : start + len(rest) + _LONGEST_TAG])
    # It may lack the first of them, as "</think>" does of "<think></think>", or be indented in another way.
    if (tag := _TAG.match(text, start + length)) and tag[1] in rest[length:]:
        return tag.end() - start + supplied(rest[length:].partition(tag[1])[2], text, tag.end())
    return length


def generated(text: str, turns: list[Turn]) -> list[tuple[int, int]]:
    """The turns without what a generation prompt supplies."""
    ranges = ((it.start + (supplied(it.opening.rest, text, it.start) if it.opening else 0), it.end) for it in turns)
    return [(start, end) for start, end in ranges if start < end]


class TracedTurns:
    """By where each message's characters landed."""

    def __init__(self, traced: str, messages: list[JsonObject], markup: TurnMarkup) -> None:
        self._traced = traced
        self._messages = messages
        self._markup = markup

    @cached_property
    def _skeleton(self) -> str:
        """The text without the request's own, which could imitate markup."""
        text, position = str.__str__(self._traced), 0
        pieces: list[str] = []
        for start, end, path in spans_of(self._traced):
            if not path or path[0] in ("messages", "tools", "documents"):
                pieces += text[position:start], "\0" * (end - start)
                position = end
        return "".join(pieces) + text[position:]

    @cached_property
    def runs(self) -> list[Run]:
        runs: list[Run] = []
        seen: set[object] = set()
        for start, end, path in spans_of(self._traced):
            if path[:1] not in ((), ("messages",)):
                continue
            if len(path) < 2:
                raise no_mask("the chat template prints the messages as data", "messages")
            index = int(path[1])
            continues = bool(runs) and runs[-1].index == index
            # The header of a result may repeat the name or the id of its call.
            is_label = path[4:] == ("id",) or (path[4:] == ("function", "name") and path in seen)
            is_label = is_label and path[2] == "tool_calls" and index in seen
            if is_label and (not continues or self._markup.end_of_calls.search(self._skeleton, runs[-1].end, start)):
                continue
            seen.update((index, path))
            if continues:
                runs[-1].end = end
            else:
                runs.append(Run(index, start, end))
        return runs

    def ending(self, run: Run, bound: int) -> tuple[int, int] | None:
        """Where the end-of-turn token after a run is."""
        found = self._markup.ender(self._messages[run.index]).search(self._skeleton, run.end, bound)
        return found.span() if found else None

    def turns(self) -> list[Turn]:
        roles, shown = [message["role"] for message in self._messages], {run.index for run in self.runs}
        blank = [index for index in reversed(range(len(roles))) if roles[index] == "assistant" and index not in shown]
        last = Run(len(roles), len(self._skeleton), len(self._skeleton))
        turns: list[Turn] = []
        before, position, is_closed, begun = -1, 0, True, set()
        for run, following in pairwise([*self.runs, last, last]):
            while blank and blank[-1] < run.index and (run is last or roles[run.index] not in ("system", "developer")):
                if turn := self._blank_turn(blank.pop(), position, run.start):
                    turns.append(turn)
                    position = turn.end
            if run is not last and roles[run.index] == "assistant":
                previous = before if run.index in begun else run.index - 1
                begun.add(run.index)
                opening, start = self._start(run, previous, previous == before, position, is_closed)
                position, is_closed = self._end(run, following)
                turns.append(Turn(run.index, opening, start, position))
            else:
                position = run.end
            before = run.index
        return turns

    def _role(self, index: int) -> str:
        return str(self._messages[index]["role"]) if 0 <= index < len(self._messages) else ""

    def _start(
        self, run: Run, previous: int, is_adjacent: bool, position: int, is_closed: bool
    ) -> tuple[Opening | None, int]:
        """`is_adjacent` says that `position` is at the end of the message before."""
        role = self._role(previous)
        opening = self._markup.opening(role)
        if opening is not None and (opening.stem or is_adjacent):
            find = self._skeleton.find if is_adjacent else self._skeleton.rfind
            if (start := find(opening.stem, position, run.start)) >= 0:
                return opening, start + len(opening.stem)
        if role == "assistant" and not (is_closed and self._skeleton[position : run.start].strip()):
            return None, position
        raise no_mask("the chat template does not begin this turn as it begins a reply", f"messages[{run.index}]")

    def _end(self, run: Run, following: Run) -> tuple[int, bool]:
        """Also whether a token ends the turn."""
        stem = self._markup.after_user.stem if self._markup.after_user else ""
        is_own = self._role(following.index) in ("assistant", "")
        header = self._skeleton.find(stem, run.end, following.start) if stem else -1
        found = self.ending(run, following.start)
        # Without a generation prompt the stem is what closes any message, so it may stand just before the end.
        if found and not (is_own and 0 <= header < found[0] - len(stem)):
            return found[1], True
        if is_own:
            return following.start if header < 0 else header, False
        if self._markup.closing.is_unmarked and "tool_calls" not in self._messages[run.index]:
            return run.end, False
        raise no_mask("the chat template does not mark the end of this turn", f"messages[{run.index}]")

    def _blank_turn(self, index: int, position: int, bound: int) -> Turn | None:
        """A template may leave out a message without text."""
        opening = self._markup.opening(self._role(index - 1))
        if opening is None or not opening.stem:
            raise no_mask("this turn is empty, and the chat template does not mark its start", f"messages[{index}]")
        start = self._skeleton.find(opening.stem, position, bound)
        found = self._markup.end_of_text.search(self._skeleton, start + len(opening.stem), bound)
        return Turn(index, opening, start + len(opening.stem), found.end()) if start >= 0 and found else None
