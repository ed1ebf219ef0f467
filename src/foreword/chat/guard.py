"""Keeps a request's text from becoming control tokens.

Most prompts are settled by their tally (see `template/tally.py`). Most others are by `disguise.py`. The rest are
rendered again with traced strings, which tell the template's occurrences from those that the request had a hand in.
"""

from bisect import bisect_right
from collections.abc import Callable, Set

import numpy as np

from foreword.chat.content import MEDIA_KINDS
from foreword.protocol.requests import JsonObject
from foreword.template import Path, spans_of, trace
from foreword.tokenizer import ControlTokens, Occurrence, TokenIds, Tokenizer

MAY_HOLD_MARKERS = ("assistant", "system")


def trace_variables(variables: JsonObject, from_request: Set[str]) -> JsonObject:
    """Roles and part types stay plain: they come from fixed sets, and templates spell tokens with them."""
    traced = {name: trace(value, (name,)) if name in from_request else value for name, value in variables.items()}
    for copy, message in zip(traced["messages"], variables["messages"], strict=True):
        copy["role"] = message["role"]
        if isinstance(message.get("content"), list):
            for part_copy, part in zip(copy["content"], message["content"], strict=True):
                if part["type"] in MEDIA_KINDS or part["type"] == "text":
                    part_copy["type"] = part["type"]
    return traced


def genuine_occurrences(
    traced: str, messages: list[JsonObject], controls: ControlTokens, markers: Callable[[], Set[str]]
) -> tuple[list[Occurrence], bool]:
    """The occurrences that count as control tokens, and whether there are others."""
    spans = spans_of(traced)
    ends = [end for _, end, _ in spans]
    forged = False

    def may_hold_markers(path: Path) -> bool:
        if len(path) < 3 or path[0] != "messages" or path[2] != "content":
            return False
        return messages[int(path[1])]["role"] in MAY_HOLD_MARKERS

    def is_genuine(found: Occurrence) -> bool:
        nonlocal forged
        index = bisect_right(ends, found.start)
        while index < len(spans) and spans[index][0] < found.end:
            if not (may_hold_markers(spans[index][2]) and found.token in markers()):
                forged = True
                return False
            index += 1
        return True

    return list(controls.find(str.__str__(traced), is_genuine)), forged


def has_more_controls(ids: TokenIds, genuine: list[Occurrence], tokenizer: Tokenizer, controls: ControlTokens) -> bool:
    """A normalizer can make a control token out of text that does not spell one."""
    known = ids[np.not_equal(ids, tokenizer.unknown_id)] if tokenizer.unknown_id is not None else ids
    return controls.weigh_ids(known) > sum(controls.weight(token) for _, _, token in genuine)
