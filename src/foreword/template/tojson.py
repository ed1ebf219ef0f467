"""The `tojson` filter of transformers: the output of `json.dumps`, written by msgspec wherever the two agree."""

import json
import re
import sys
from typing import Any

import msgspec

from foreword.cache import BoundedCache
from foreword.template.budget import BASE_CHARACTERS, SMALL, deep_size, reserve

_encode = msgspec.json.Encoder(enc_hook=str.__str__).encode  # the hook takes subclasses of str, and nothing else
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
# msgspec writes 1e16, 1e-7 and 0.00001 where Python writes 1e+16, 1e-07 and 1e-05.
_UNLIKE_FLOAT = re.compile(rb'(?:^|[:,\["])-?(?:0\.0000|\d(?:\.\d+)?e-?\d+(?:[,\]}"]|$))')
# NaN and the infinities come out as null, or as "nan" and "inf" in a key.
_NOT_FINITE = re.compile(rb'n(?:ull|an":|f":)')
_CONTAINERS = (dict, list)
# Tool definitions and past calls come again with every turn.
_KNOWN: BoundedCache[tuple[bytes, int], tuple[str, bool]] = BoundedCache(16 << 20)
_ENTRY_BYTES = 300
_WORTH_KEEPING = 256  # bytes


def tojson(
    x: Any, ensure_ascii: Any = False, indent: Any = None, separators: Any = None, sort_keys: Any = False
) -> str:
    if type(x) is str and len(x) < SMALL and not ensure_ascii and indent is None is separators:
        return _encode(x).decode()
    usual_indent = indent is None or (type(indent) is int and 0 < indent <= 8)
    text = None
    if usual_indent and separators is None and not ensure_ascii and not sort_keys:
        text = _quickly(x, indent or 0)
    elif separators is not None:
        reserve(deep_size(x) // 4 * deep_size(separators))
    if text is None:
        if indent:
            _reserve_indentation(x, indent if isinstance(indent, int) else len(indent))
        text = json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if len(text) > SMALL:
        reserve(len(text))
    return text


def _reserve_indentation(value: Any, width: int) -> None:
    """A long list, nested deeply, takes hundreds of times its own size."""
    level, depth, size = [value], 0, 0
    while level:
        size += len(level) * depth * width
        inner: list[Any] = []
        for item in level:
            if isinstance(item, (dict, list, tuple)):
                inner += item.values() if isinstance(item, dict) else item
        level, depth = inner, depth + 1
    reserve(size)


def _quickly(value: Any, indent: int) -> str | None:
    try:
        data = _encode(value)
    except (TypeError, ValueError):
        return None
    if type(value) not in _CONTAINERS:
        return data.decode() if type(value) is str else None
    is_kept = len(data) > _WORTH_KEEPING
    known = _KNOWN.get((data, indent)) if is_kept else None
    if known is None:
        digits = data.translate(_DIGITS_TO_ZERO)
        if (digits.find(b"0e") >= 0 or digits.find(b"0.0000") >= 0) and _UNLIKE_FLOAT.search(data):
            return None
        if indent and len(data) * indent * (data.count(b"[") + data.count(b"{")) > BASE_CHARACTERS:
            _reserve_indentation(value, indent)
        known = msgspec.json.format(data, indent=indent).decode(), _NOT_FINITE.search(data) is not None
        if is_kept:
            _KNOWN.put((data, indent), known, _ENTRY_BYTES + len(data) + sys.getsizeof(known[0]))
    text, may_hide_float = known
    return None if may_hide_float and msgspec.json.decode(data) != value else text
