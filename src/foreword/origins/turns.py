"""Finds the characters that the model would have generated: from after each opening through the end of its turn."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from foreword.chat.messages import REASONING_KEYS
from foreword.errors import RequestError
from foreword.origins.markup import Opening, TurnMarkup, shared
from foreword.protocol.requests import JsonObject
from foreword.template import spans_of

_LONGEST_TAG = 64
_TEXT_KEYS = frozenset(["content", *REASONING_KEYS])
_NAME = ("function", "name")
_TAG = re.compile(r"\s*(<[^<>\n]{1,60}>)")
CONTINUED = Opening("", "\n")
"""Of a turn that follows a closed one with no header."""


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
    is_resumed: bool = False
    """Whether the message began in an earlier run, as when a reply's text is written after its calls' results."""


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


def generated(text: str, turns: list[Turn]) -> list[tuple[int, int, int]]:
    """Each turn's message and range, without what a generation prompt supplies."""
    starts = (it.start + (supplied(it.opening.rest, text, it.start) if it.opening else 0) for it in turns)
    return [(it.message, start, it.end) for it, start in zip(turns, starts, strict=True) if start < it.end]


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
        current = -1
        for start, end, path in spans_of(self._traced):
            if path and path[0] != "messages":
                continue
            if len(path) < 2:
                raise no_mask("the chat template prints the messages as data", "messages")
            index, key = int(path[1]), path[2] if len(path) > 2 else "content"
            if key == "tool_calls":
                # The header of a result may repeat the name or the id of its call.
                is_name = path[4:] == _NAME and path in seen
                is_label = is_name or (path[4:] == ("id",) and index in seen)
                if is_label and (index != current or self._has_ended(runs[-1], start)):
                    current = -1 if is_name and index == current else current
                    continue
                seen.add(path)
            elif index == current and key not in _TEXT_KEYS and self._has_ended(runs[-1], start):
                reason = "the chat template writes this after the reply's end. Send it as a message of its own"
                raise no_mask(reason, f"messages[{index}].{key}")
            if index == current:
                runs[-1].end = end
            else:
                runs.append(Run(index, start, end, index in seen))
                seen.add(current := index)
        return runs

    def _has_ended(self, run: Run, position: int) -> bool:
        return self._role(run.index) == "assistant" and self.ending(run, position) is not None

    def ending(self, run: Run, bound: int) -> tuple[int, int] | None:
        """Where the end-of-turn token after a run is."""
        found = self._markup.ender(self._messages[run.index]).search(self._skeleton, run.end, bound)
        return found.span() if found else None

    def turns(self) -> list[Turn]:
        roles, shown = [message["role"] for message in self._messages], {run.index for run in self.runs}
        blank = [index for index in reversed(range(len(roles))) if roles[index] == "assistant" and index not in shown]
        last = Run(len(roles), len(self._skeleton), len(self._skeleton))
        runs = [*self.runs, last]
        # Templates move instructions, so only the other messages tell whether an empty reply's place is reached.
        fixed = [last.index if self._role(run.index) in ("system", "developer") else run.index for run in runs]
        earliest = list(accumulate(reversed(fixed), min))[::-1]
        turns: list[Turn] = []
        before, position, is_closed = Run(-1, 0, 0), 0, True
        for (run, following), unseen in zip(pairwise([*runs, last]), earliest, strict=True):
            while blank and blank[-1] < unseen:
                if turn := self._blank_turn(blank[-1], position, run.start):
                    turns.append(turn)
                    position = turn.end
                elif self._role(run.index) in ("system", "developer"):
                    break
                blank.pop()
            if self._role(run.index) == "assistant":
                opening, start = self._start(run, before, position, is_closed)
                position, is_closed = self._end(run, following)
                turns.append(Turn(run.index, opening, start, position))
            else:
                position = run.end
            before = run
        return turns

    def _role(self, index: int) -> str:
        return str(self._messages[index]["role"]) if 0 <= index < len(self._messages) else ""

    def _start(self, run: Run, before: Run, position: int, is_closed: bool) -> tuple[Opening | None, int]:
        previous = before.index if run.is_resumed else run.index - 1
        while self._role(previous + 1) == "tool":  # an empty result has no run
            previous += 1
        role, is_adjacent = self._role(previous), previous == before.index
        follows_resumed = before.is_resumed and self._role(before.index) == "assistant" and not run.is_resumed
        opening = self._markup.opening(role)
        if opening is not None and (opening.stem or is_adjacent):
            may_repeat = role == "user" and not is_adjacent and "tool_calls" in self._messages[run.index]
            if may_repeat and self._skeleton.count(opening.stem, position, run.start) > 1:
                raise no_mask("this message is empty, which hides where the reply begins", f"messages[{previous}]")
            find = self._skeleton.find if is_adjacent else self._skeleton.rfind
            if (start := find(opening.stem, position, run.start)) >= 0:
                return opening, start + len(opening.stem)
        between = self._skeleton[position : run.start]
        if role == "tool" and follows_resumed and (header := self._markup.after_user):
            if header.stem and header.stem in between:
                return header, position + between.index(header.stem) + len(header.stem)
        elif role != "assistant" or (is_closed and between.strip()):
            raise no_mask("the chat template does not begin this turn as it begins a reply", f"messages[{run.index}]")
        return CONTINUED if is_closed else None, position

    def _end(self, run: Run, following: Run) -> tuple[int, bool]:
        """Also whether a token ends the turn."""
        stem = self._markup.after_user.stem if self._markup.after_user else ""
        is_own = self._role(following.index) in ("assistant", "")
        header = self._skeleton.find(stem, run.end, following.start) if stem else -1
        found = self.ending(run, following.start)
        # Without a generation prompt the stem is what closes any message, so it may stand just before the end.
        if found and not (is_own and 0 <= header < found[0] - len(stem)):
            return found[1], True
        is_before_empty = following.index > run.index and self._role(run.index + 1) == "user"
        if is_own and not is_before_empty:  # the markup of an empty message would count as the reply's
            return following.start if header < 0 else header, False
        if self._markup.closing.is_unmarked and "tool_calls" not in self._messages[run.index]:
            return run.end, False
        raise no_mask("the chat template does not mark the end of this turn", f"messages[{run.index}]")

    def _blank_turn(self, index: int, position: int, bound: int) -> Turn | None:
        """A template may leave out a message without text."""
        opening = self._markup.opening(self._role(index - 1))
        if opening is None or not opening.stem:
            raise no_mask("this turn is empty, and the chat template does not mark its start", f"messages[{index}]")
        if (start := self._skeleton.find(opening.stem, position, bound)) < 0:
            return None
        start += len(opening.stem)
        if found := self._markup.end_of_text.search(self._skeleton, start, bound):
            later = self._skeleton.rfind(opening.stem, start, found.start())  # after an empty message before it
            return Turn(index, opening, start if later < 0 else later + len(opening.stem), found.end())
        is_left_open = index == len(self._messages) - 1 and opening.stem not in self._skeleton[start:]
        return Turn(index, opening, start, len(self._skeleton)) if is_left_open else None
