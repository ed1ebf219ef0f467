"""Matches a format's text against a stream, in which a match may still be on its way.

A control token travels through the parser as one lone surrogate, its *mark*. No decoded text holds one, so text that
merely spells the token is never taken for it.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from foreword.formats.syntax import SLOT, literals

FIRST_MARK = 0xDC00
MAX_SPACE = 64
"""A longer run of white space is text, not layout. Every look-ahead is bounded, which keeps the cost linear."""
SPACE = re.compile(rf"\s{{0,{MAX_SPACE}}}+")
_MARKS = "\udc00-\udfff"
_NAME = rf"""[^\s<>"'`()\[\]{{}},=;{_MARKS}]"""
_SLOTS = {
    "name": rf"{_NAME}{{1,128}}",
    "id": rf"{_NAME}{{1,128}}",
    "index": r"[0-9]{1,9}",
    "key": rf"[^\n{_MARKS}]{{1,256}}?",
    "type": r"\w{1,16}",
}
USUAL_NAME = re.compile(_SLOTS["name"])
ANY_NAME = re.compile(rf"[^\n{_MARKS}]{{1,256}}")


class Marks:
    """Swaps control tokens and their marks."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self._of_token = {token: chr(FIRST_MARK + number) for number, token in enumerate(sorted(ids))}
        self.of_id = {ids[token]: mark for token, mark in self._of_token.items()}
        self._spelling = {ord(mark): token for token, mark in self._of_token.items()}
        self._tokens = re.compile("|".join(map(re.escape, sorted(ids, key=len, reverse=True))) or "(?!)")

    def mark(self, text: str) -> str:
        return self._tokens.sub(lambda match: self._of_token[match[0]], text)

    def spell(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._spelling)


class Pattern:
    """`full` matches the text. `partial` matches any start of it that runs to the end of what has come so far."""

    def __init__(self, text: str, odd_names: Sequence[str] = ()) -> None:
        """`{name}` takes any usual name, and `odd_names`, which look like markup or prose."""
        names = [*map(re.escape, sorted(odd_names, key=len, reverse=True)), _SLOTS["name"]]
        atoms = _atoms(text.strip(), "|".join(names))
        self.is_empty = not atoms
        self.full = re.compile("".join(atoms))
        if odd_names:
            atoms = _atoms(text.strip(), ANY_NAME.pattern)  # to wait a little longer costs less than an exact pattern
        unnamed = [re.sub(r"\(\?P<\w+>", "(?:", atom) for atom in atoms]
        self.partial = re.compile("".join([*unnamed[:1], *(rf"(?:{atom}|\Z)" for atom in unnamed[1:]), r"\Z"]))
        self.either = f"{''.join(unnamed)}|{self.partial.pattern}"


compiled = lru_cache(maxsize=2048)(Pattern)


def finder(patterns: Iterable[Pattern]) -> re.Pattern[str]:
    """Finds where any of the patterns matches, or may be about to."""
    return re.compile("|".join(pattern.either for pattern in patterns if not pattern.is_empty) or "(?!)")


def _atoms(text: str, name: str) -> list[str]:
    atoms: list[str] = []
    named: set[str] = set()
    previous = ""
    end = re.escape(literals(text)[-1].rstrip("{( ")) or "(?!)"
    slots = {**_SLOTS, "name": name, "any": rf"(?:(?!{end})[^\n]){{0,96}}?"}
    for position, piece in enumerate(SLOT.split(text)):
        for character in ["w"] if position % 2 else piece:
            in_word = (previous + character).replace("_", "w").isalnum()
            if atoms and not in_word and atoms[-1] != SPACE.pattern:
                atoms.append(SPACE.pattern)
            if position % 2:
                group = "?:" if piece in named else f"?P<{piece}>"
                atoms.append(f"({group}{slots[piece]})")
                named.add(piece)
                if piece == "name":
                    atoms.append(rf"(?=(?!{_NAME})[\s\S]|:)" if "{name}:" in text else rf"(?=(?!{_NAME})[\s\S])")
            elif not character.isspace():
                atoms.append(re.escape(character))
            previous = character
    return atoms
