"""Where fastokens reads a tokenizer's regexes otherwise than `tokenizers` does.

It has matchers of its own for the common patterns, and those are exact. The others go to PCRE2, not to Oniguruma.
"""

import re
from typing import Any

import fastokens
import msgspec
import tokenizers

VOWEL_SEPARATOR = "\u180e"
"""Of Mongolian. It is white space to PCRE2 alone."""
_WITH_SEPARATORS = "a _b __. _\n._ c".replace("_", VOWEL_SEPARATOR)
_PLAIN = re.compile(r"\\[pP]\{[^}]*\}|\\[^hH]|\[(?:\\[^hH]|[^\\\]])*\]", re.DOTALL)
# To Oniguruma, anchors match at each line, \h is a hex digit, and (?m) lets a dot match a newline.
_UNLIKE = re.compile(r"[$^]|\\[hH]|\(\?[a-z]*m")

EMPTY = '{"model": {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}}'


def has_unlike_regex(part: Any) -> bool:
    """Of a part of `tokenizer.json`."""
    match part:
        case {"Regex": str(pattern)}:
            return _UNLIKE.search(_PLAIN.sub("_", pattern)) is not None
        case dict():
            return any(map(has_unlike_regex, part.values()))
    return isinstance(part, list) and any(map(has_unlike_regex, part))


def words(pre_tokenizer: dict[str, Any] | None, text: str) -> list[str]:
    """The pieces into which `tokenizers` cuts a text."""
    definition = msgspec.json.decode(EMPTY) | {"pre_tokenizer": pre_tokenizer}
    splitter = tokenizers.Tokenizer.from_buffer(msgspec.json.encode(definition)).pre_tokenizer
    return [word for word, _ in splitter.pre_tokenize_str(text)] if splitter else [text]


def splits_separators_alike(pre_tokenizer: dict[str, Any] | None) -> bool:
    """fastokens does not show its pieces, so it gets a vocabulary in which each right one is a token."""
    pieces = words(pre_tokenizer, _WITH_SEPARATORS)
    spellings = dict.fromkeys([*tokenizers.pre_tokenizers.ByteLevel.alphabet(), *pieces])
    vocab = {spelling: id for id, spelling in enumerate(spellings)}
    model = {"type": "BPE", "vocab": vocab, "merges": [], "ignore_merges": True}
    definition = msgspec.json.encode({"model": model, "pre_tokenizer": pre_tokenizer}).decode()
    try:
        ids: list[int] = fastokens.Tokenizer.from_json_str(definition).encode(_WITH_SEPARATORS).ids
    except ValueError:
        return False
    return ids == [vocab[piece] for piece in pieces]
