"""Strings that know which control tokens the template itself put in them.

A tally is a sum of token weights, and always a lower bound: joining adds tallies, and any other operation gives a plain
string, which counts as zero. So if the ids of a prompt weigh exactly its tally, the request supplied none of them.
"""

from typing import Any


class Tallied(str):
    _tally = 0  # the underscore hides it from templates


def tallied(text: str, tally: int) -> str:
    if not tally:
        return text
    result = Tallied(text)
    result._tally = tally
    return result


def tally_of(value: Any) -> int:
    return value._tally if type(value) is Tallied else 0
