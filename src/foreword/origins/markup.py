"""Learns how a template opens and closes the assistant's turns, by rendering small conversations."""

import re
from collections.abc import Callable, Collection, Iterable, Set
from dataclasses import dataclass
from typing import NamedTuple

from foreword.chat import probes
from foreword.chat.probes import LATER, REASONING, REPLY, RESULT, USER, VALUE, message
from foreword.protocol.requests import JsonObject
from foreword.tokenizer import ControlTokens

Render = Callable[[list[JsonObject], bool], str]
"""Renders messages, with or without a generation prompt. Gives "" if the template refuses."""

_UNIT = re.compile(r"<[^<>\n]{1,60}>|\[[^\[\]\s]{1,60}\]|\w+|.", re.DOTALL)
_CALL_ID = "qcallidq0"  # nine characters, as some templates demand
_QUESTION, _REPLY, _LATER = message("user", USER), message("assistant", REPLY), message("user", LATER)
_CALLING = message("assistant", None, tool_calls=[probes.call(id=_CALL_ID)])
_EXCHANGE = [_QUESTION, _CALLING, message("tool", RESULT, tool_call_id=_CALL_ID)]


class Opening(NamedTuple):
    """What stands before a reply."""

    stem: str
    """The part that every turn of the assistant has. It may be empty."""
    rest: str
    """What a generation prompt supplies after that, such as "\\n<think>\\n". A past turn may lack it."""


@dataclass(frozen=True, slots=True)
class Closing:
    enders: frozenset[str]
    """Any of these ends a turn."""
    call_enders: frozenset[str]
    """These too, after a call."""
    is_implied: bool
    """Whether a turn is ended only by the token that begins the next."""
    is_unmarked: bool
    """Whether nothing at all ends a past turn."""


@dataclass(frozen=True, slots=True)
class TurnMarkup:
    after_user: Opening | None
    after_result: Opening | None
    closing: Closing
    end_of_text: re.Pattern[str]
    end_of_calls: re.Pattern[str]

    def opening(self, previous_role: str) -> Opening | None:
        return self.after_result if previous_role == "tool" else self.after_user

    def ender(self, message: JsonObject) -> re.Pattern[str]:
        return self.end_of_calls if "tool_calls" in message else self.end_of_text


def learn(render: Render, controls: ControlTokens, eos: Set[str]) -> TurnMarkup:
    after_user = _opening(render, [_QUESTION], USER, controls)
    after_result = _opening(render, _EXCHANGE, RESULT, controls) if RESULT in render(_EXCHANGE, True) else after_user
    closing = learn_closing(render, controls, eos)
    return TurnMarkup(after_user, after_result, closing, *end_patterns(closing.enders, closing.call_enders))


def end_patterns(enders: Iterable[str], call_enders: Collection[str]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For a text, and for calls. A template may write the usual token after the calls' own only at times."""
    usual, own = any_of(enders), any_of(call_enders)
    return usual, re.compile(f"(?:{own.pattern})(?:{usual.pattern})?|{usual.pattern}") if call_enders else usual


def shared(a: str, b: str) -> int:
    """The length of the common start, in whole tags and words."""
    length = 0
    for left, right in zip(_UNIT.finditer(a), _UNIT.finditer(b), strict=False):
        if left[0] != right[0]:
            break
        length = left.end()
    return length


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def after(text: str, marker: str, until: str = "") -> str | None:
    _, found, rest = text.rpartition(marker)
    if not found or (until and until not in rest):
        return None
    return rest.partition(until)[0] if until else rest


def _opening(render: Render, history: list[JsonObject], marker: str, controls: ControlTokens) -> Opening | None:
    lead = after(render(history, True), marker)
    replies = [render([*history, _REPLY, _LATER], True), render([*history, _REPLY], False)]
    pasts = [past for text in replies if (past := after(text, marker, REPLY)) is not None]
    if lead is None or not pasts:
        return None
    header = lead[shared(lead, after(render(history, False), marker) or "") :].lstrip()
    if length := min(_found_of(header, past) for past in pasts):
        if _breaks_name(header, length):
            return None
        reasoned = {**_REPLY, "reasoning_content": REASONING}
        for others in ([_CALLING], [reasoned], [reasoned, _LATER]):
            found = _found_of(header, after(render([*history, *others], False), marker) or "")
            length = found if 0 < found < length and not _breaks_name(header, found) else length
        stem = header[:length].rstrip()
        return Opening(stem, header[len(stem) :])
    # The reply begins where the message before it ends, as after "[/INST]".
    length = min(shared(lead, past) for past in pasts)
    common = lead[:length].rpartition(_CALL_ID)[2]
    stem = common[next((found.start for found in controls.find(common)), 0) :].strip()
    if _breaks_name(lead, length):
        return None
    return Opening(stem, lead[len(lead[:length].rstrip()) :])


def _found_of(header: str, past: str) -> int:
    """The longest start of `header` that `past` holds."""
    starts = re.finditer(re.escape(header[0]), past) if header else ()
    return max((shared(header, past[start.start() :]) for start in starts), default=0)


def _breaks_name(header: str, length: int) -> bool:
    """Whether the generation prompt goes on to name another speaker than past turns do."""
    return header[length : length + 1].isalnum() and not header[:length].endswith("\n")


def learn_closing(render: Render, controls: ControlTokens, eos: Set[str]) -> Closing:
    def tokens(text: str) -> list[str]:
        return [token for _, _, token in controls.find(text)]

    def leading(text: str) -> list[str]:
        return [token for token in tokens(text)[:1] if text.lstrip().startswith(token.strip())]

    gap = after(render([_QUESTION, _REPLY, _LATER], True), REPLY, LATER) or ""
    tail = after(render([_QUESTION, _REPLY], False), REPLY) or ""
    common = tail[: shared(gap, tail)] if gap else tail
    if candidates := tokens(common):
        users = leading(after(render([_QUESTION], True), USER) or "")
        last = candidates[-1:] if common.strip() == tail.strip() else []
        own = (
            [it for it in candidates if it in eos] or last or [it for it in users if it in candidates] or candidates
        )[:1]
    else:
        own = leading(gap[len(common) :]) or common.split()[-1:]
        own += leading(tail[len(common) :])
    enders = frozenset([*own, *eos])
    is_implied = not candidates and not tokens(tail)

    between, tail = after(render(_EXCHANGE, True), VALUE, RESULT), after(render(_EXCHANGE[:2], False), VALUE) or ""
    call_enders: list[str] = []
    if not any_of(enders).search(tail if between is None else between):
        common = tail if between is None else tail[: shared(between, tail)]
        call_enders = (leading((between or "")[len(common) :]) if is_implied else []) or tokens(common)[-1:]
    return Closing(enders, frozenset(call_enders), is_implied, not any_of(enders).search(gap))
