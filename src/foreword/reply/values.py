"""Turns a value into JSON as it arrives, and checks it on the way. JSON itself passes through unchanged."""

import json
import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from foreword.reply.patterns import Marks

Dialect = Literal["json", "python", "quoted"]

_MAX_DEPTH = 200
_MAX_WORD = 400
_SPACE = re.compile(r"[ \t\r\n]*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_WORD = re.compile(rf"[^,\]}})\n\udc00-\udfff]{{0,{_MAX_WORD}}}")
_KEY = re.compile(rf"[^:=,\[\]{{}}()\n\udc00-\udfff]{{0,{_MAX_WORD}}}")
JSON_RUN = re.compile(r'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+')
_PYTHON_RUN = {quote: re.compile(rf"[^{quote}\\]*") for quote in "'\""}
_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|[^uxU])")
_OPEN_ESCAPE = re.compile(r"\\(?:[uxU][0-9a-fA-F]{0,7})?\Z")
_PYTHON_ESCAPES = {"'": "'", "\n": "", "a": r"\u0007", "v": r"\u000b", "0": r"\u0000"}
_JSON_WORDS = {word: word for word in ("true", "false", "null")}
_PYTHON_WORDS = _JSON_WORDS | {"True": "true", "False": "false", "None": "null"}
# An open bracket on the stack: what closes it, and what that is in JSON. "k" is a call's keyword arguments.
_CLOSERS = {"{": ("}", "}"), "[": ("]", "]"), "(": (")", "]"), "k": (")", "}")}


class Malformed(Exception):
    def __init__(self, position: int) -> None:
        self.position = position


class ValueState(Struct, omit_defaults=True):
    expects: Literal["value", "keywords", "key", "colon", "more", "nothing"] = "value"
    stack: str = ""
    quote: str = ""
    in_key: bool = False
    may_close: bool = False
    owes_comma: bool = False

    def is_possible(self, quotes: Sequence[str]) -> bool:
        is_inside = self.expects in ("key", "colon", "more") or (self.quote and self.in_key)
        return {*self.stack} <= _CLOSERS.keys() and self.quote in ("", *quotes) and bool(self.stack or not is_inside)


def escaped(text: str) -> str:
    return json.encoder.encode_basestring(text)[1:-1]


class ValueReader:
    def __init__(self, state: ValueState, dialect: Dialect, marks: Marks, quote: str = "") -> None:
        self._state = state
        self._dialect = dialect
        self._spell = marks.spell
        self._quotes = {"json": ('"',), "python": ('"', "'"), "quoted": (quote,)}[dialect]

    def read(self, text: str, position: int, out: list[str]) -> int:
        """Read as far as is certain. The value is whole once the state expects nothing."""
        state = self._state
        while position < len(text) and state.expects != "nothing":
            after = self._string(text, position, out) if state.quote else self._token(text, position, out)
            if after == position:
                break
            position = after
        return position

    def _string(self, text: str, position: int, out: list[str]) -> int:
        state = self._state
        if text.startswith(state.quote, position):
            out.append('"')
            position += len(state.quote)
            state.quote = ""
            state.expects = "colon" if state.in_key else "more" if state.stack else "nothing"
            return position
        if self._dialect == "quoted":
            end = text.find(state.quote, position)
            end = end if end >= 0 else max(position, len(text) - len(state.quote) + 1)
            out.append(escaped(self._spell(text[position:end])))
            return end
        run = (JSON_RUN if self._dialect == "json" else _PYTHON_RUN[state.quote]).match(text, position)
        if run and run[0]:
            piece = run[0] if self._dialect == "json" else escaped(run[0])
            out.append(piece if piece.isascii() else re.sub("[\udc00-\udfff]", self._escaped_mark, piece))
            return run.end()
        if self._dialect == "python" and (escape := _ESCAPE.match(text, position)):
            out.append(_python_escape(self._spell(escape[0])))
            return escape.end()
        if _OPEN_ESCAPE.match(text, position):
            return position
        raise Malformed(position)

    def _escaped_mark(self, match: re.Match[str]) -> str:
        return escaped(self._spell(match[0]))

    def _token(self, text: str, position: int, out: list[str]) -> int:
        state, character = self._state, text[position]
        if character in " \t\r\n":
            end = _SPACE.match(text, position).end()  # type: ignore[union-attr]
            if self._dialect == "json" and state.stack:
                out.append(text[position:end])
            return end
        if state.stack and character == _CLOSERS[state.stack[-1]][0] and (state.expects == "more" or state.may_close):
            out.append(_CLOSERS[state.stack[-1]][1])
            state.stack, state.may_close, state.owes_comma = state.stack[:-1], False, False
            state.expects = "more" if state.stack else "nothing"
        elif state.expects == "more" and (character == "," or state.stack == "k"):
            is_json = self._dialect == "json"
            state.expects = "key" if state.stack[-1] in "{k" else "value"
            state.may_close = state.owes_comma = not is_json  # others allow a comma at the end
            out.append("," if is_json else "")
            return position + 1 if character == "," else self._start(text, position, out)
        elif state.expects == "colon" and character == ("=" if state.stack[-1] == "k" else ":"):
            out.append(":" if self._dialect == "json" else ": ")
            state.expects = "value"
        elif state.expects in ("more", "colon"):
            raise Malformed(position)
        else:
            return self._start(text, position, out)
        return position + 1

    def _start(self, text: str, position: int, out: list[str]) -> int:
        """The start of a key or a value."""
        state, character = self._state, text[position]
        is_key = state.expects == "key"
        quote = next((it for it in self._quotes if it.startswith(text[position : position + len(it)])), None)
        may_close = False
        if state.expects == "keywords":
            if character != "(":
                raise Malformed(position)
            written, end, may_close = "{", position + 1, True
            state.stack, state.expects = "k", "key"
        elif quote:
            written, end = '"', position + len(quote)
            if end > len(text):
                return position
            state.quote, state.in_key = quote, is_key
        elif not is_key and character in ("{[(" if self._dialect == "python" else "{["):
            if len(state.stack) >= _MAX_DEPTH:
                raise Malformed(position)
            written, end, may_close = "{" if character == "{" else "[", position + 1, True
            state.stack += character
            state.expects = "key" if character == "{" else "value"
        else:
            end = (_KEY if is_key else _WORD).match(text, position).end()  # type: ignore[union-attr]
            if end == len(text):
                return position
            written = self._word(text[position:end], is_key, position)
            state.expects = "colon" if is_key else "more" if state.stack else "nothing"
        out.append(", " + written if state.owes_comma else written)
        state.may_close, state.owes_comma = may_close, False
        return end

    def _word(self, text: str, is_key: bool, position: int) -> str:
        word, is_json = text.rstrip(" \t\r"), self._dialect == "json"
        words = _JSON_WORDS if is_json else _PYTHON_WORDS
        if not is_key and (word in words or _NUMBER.fullmatch(word)):
            return text if is_json else words.get(word, word)
        # Some templates teach a model to leave a keyword's text unquoted.
        if word and not is_json and (is_key or (self._state.stack == "k" and not re.search(r"[=('\"]", word))):
            return f'"{escaped(word)}"'
        raise Malformed(position)


def _python_escape(escape: str) -> str:
    kind = escape[1]
    if kind in 'u"\\/bfnrt':
        return escape
    if kind in "xU":
        return json.dumps(chr(int(escape[2:], 16)))[1:-1]
    return _PYTHON_ESCAPES.get(kind, json.dumps(escape)[1:-1])


def as_json(text: str, marks: Marks) -> str | None:
    """A whole JSON or Python value as JSON, or None if the text is not one."""
    dialects: tuple[Dialect, ...] = ("json", "python")
    for dialect in dialects:
        state, out = ValueState(), [""]
        try:
            end = ValueReader(state, dialect, marks).read(text + "\n", 0, out)
        except Malformed:
            continue
        if state.expects == "nothing" and not text[end:].strip():
            return "".join(out).strip()
    return None
