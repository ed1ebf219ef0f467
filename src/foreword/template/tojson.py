"""The `tojson` filter of transformers: the output of `json.dumps`, written by msgspec wherever the two agree."""

import json
import re
from typing import Any

import msgspec

from foreword.template.budget import deep_size, reserve

_ENCODER = msgspec.json.Encoder(enc_hook=str.__str__)  # the hook takes subclasses of str, and nothing else
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"000000000")
# msgspec writes 1e16, 1e-7 and 0.00001 where Python writes 1e+16, 1e-07 and 1e-05.
_UNLIKE_FLOAT = re.compile(rb'(?:^|[:,\["])-?(?:0\.0000|\d(?:\.\d+)?e-?\d+(?:[,\]}"]|$))')
_CONTAINERS = (dict, list)


def tojson(
    x: Any, ensure_ascii: Any = False, indent: Any = None, separators: Any = None, sort_keys: Any = False
) -> str:
    usual_indent = indent is None or (type(indent) is int and 0 < indent <= 8)
    text = None
    if usual_indent and separators is None and not ensure_ascii and not sort_keys:
        text = _quickly(x, indent or 0)
    elif not usual_indent or separators is not None:
        reserve(
            deep_size(x) // 4 * ((indent if isinstance(indent, int) else deep_size(indent)) + deep_size(separators))
        )
    if text is None:
        text = json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    reserve(len(text))
    return text


def _quickly(value: Any, indent: int) -> str | None:
    try:
        if type(value) is str:
            return _ENCODER.encode(value).decode()
        if type(value) not in _CONTAINERS:
            return None
        data = _ENCODER.encode(value)
    except (TypeError, ValueError):
        return None
    digits = data.translate(_DIGITS_TO_ZERO)
    if (b"0e" in digits or b"0.0000" in digits) and _UNLIKE_FLOAT.search(data):
        return None
    # NaN and the infinities come out as null, or as "nan" and "inf" in a key.
    if (b"null" in data or b'nan":' in data or b'inf":' in data) and msgspec.json.decode(data) != value:
        return None
    return msgspec.json.format(data, indent=indent).decode()
