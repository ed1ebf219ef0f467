"""Reads a request from JSON or from Python objects, with errors that name the field."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from functools import cache, partial
from json import loads
from typing import Any, TypeVar

import msgspec
import numpy as np

from foreword.errors import RequestError

R = TypeVar("R", bound=msgspec.Struct)
RawRequest = Mapping[str, Any] | bytes | bytearray | memoryview | str

MAX_VALUES = 4_000_000
_MAX_PATH = 400
_LOCATION = re.compile(r"(.*) - at (?:`key` in )?`\$\.?(.*)`", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(\w+)`")
_SURROGATE = re.compile("[\ud800-\udfff]")
_decoder = cache(partial(msgspec.json.Decoder, strict=False))  # as lax as vLLM: 20.0 and "20" are integers


def parse_request(request: RawRequest | R, kind: type[R]) -> R:
    """The result shares no container with the caller's objects, and holds JSON values only."""
    try:
        if isinstance(request, (bytes, bytearray, memoryview, str)):
            check_size(request)
            has_mark = not isinstance(request, str) and request[:3] == BOM_UTF8
            parsed: R = _decoder(kind).decode(request[3:] if has_mark else request)
            return parsed
        if isinstance(request, kind):
            return request
        return msgspec.convert(plain_values(request), kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise _field_error(str(error)) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        if isinstance(request, (bytes, str)) and (param := _escaped_half(request, str(error))):
            raise half_a_pair(param) from None
        reason = "it is not UTF-8" if isinstance(error, UnicodeError) else str(error)
        raise RequestError(f"The request is not valid JSON: {reason}.", code="invalid_json") from None
    except RecursionError:
        raise too_deep() from None


def too_deep() -> RequestError:
    return RequestError("The request is nested too deeply.", code="invalid_json")


def check_size(json: bytes | bytearray | memoryview | str) -> None:
    """Parsed, each small object takes twenty times its bytes. Marks inside strings count too, as that is quicker."""
    if len(json) > 2 * MAX_VALUES:
        marks = np.frombuffer(json.encode(errors="replace") if isinstance(json, str) else json, np.uint8)
        objects, arrays, quotes = (np.count_nonzero(marks == mark) for mark in b'{["')
        if objects + arrays + quotes // 2 > MAX_VALUES:
            raise RequestError(
                f"The request has more than {MAX_VALUES:,} objects, arrays and strings.", code="body_too_large"
            )


def plain_values(value: Any) -> Any:
    try:
        return msgspec.to_builtins(value, enc_hook=_plain_value)
    except TypeError as error:
        raise RequestError(f"The request must hold JSON values only: {error}.") from None


def _plain_value(value: Any) -> Any:
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Mapping):
        return dict(value)
    for method in ("model_dump", "tolist"):  # the OpenAI client's objects; NumPy's arrays and scalars
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"found a {type(value).__name__}")


def _field_error(text: str) -> RequestError:
    located = _LOCATION.fullmatch(text)
    reason, path = located.groups() if located else (text, "")
    if missing := _MISSING.fullmatch(reason):
        return RequestError("this field is required.", f"{path}.{missing[1]}".lstrip("."))
    if not path:
        return RequestError(f"The request must be a JSON object. {reason}.")
    return RequestError(f"{reason[0].lower()}{reason[1:200]}.", path.replace("[...]", ""))


def half_a_pair(param: str | None) -> RequestError:
    return RequestError("the text holds half of a surrogate pair. Send valid Unicode.", param)


def _escaped_half(body: bytes | str, reason: str) -> str | None:
    """JavaScript writes one where a text was cut inside an emoji. Near the end, the decoder takes the body as cut."""
    try:
        fields = loads(body) if "surrogate" in reason or "truncated" in reason else None
    except (ValueError, RecursionError):
        return None
    return _field_with_half(fields) if isinstance(fields, dict) else None


def invalid_text_error(request: msgspec.Struct) -> RequestError:
    """For a Python string that cannot be written as UTF-8. The JSON decoder lets none through."""
    return half_a_pair(_field_with_half(msgspec.structs.asdict(request)))


def _field_with_half(fields: dict[str, Any]) -> str | None:
    """Its memory grows with the depth alone."""
    path: list[str] = []
    open_items: list[Iterator[tuple[Any, Any]]] = [iter(fields.items())]
    while open_items:
        for key, value in open_items[-1]:
            path[len(open_items) - 1 :] = [f"[{key}]" if type(key) is int else f".{key}"]
            if _SURROGATE.search(path[-1]) or (isinstance(value, str) and _SURROGATE.search(value)):
                return "".join(path)[1:_MAX_PATH].encode(errors="replace").decode()
            if isinstance(value, (dict, list, tuple)):
                open_items.append(iter(value.items()) if isinstance(value, dict) else enumerate(value))
                break
        else:
            open_items.pop()
    return None
