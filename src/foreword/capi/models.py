"""Loads models for C callers: with options given as JSON, or by path alone."""

import os
import threading
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import msgspec

from foreword.cache import BoundedCache
from foreword.constraints.constraint import ConstraintFormat
from foreword.errors import LoadError, RequestError
from foreword.frontend import Frontend


@dataclass(frozen=True, slots=True)
class Model:
    front: Frontend
    constraint_format: ConstraintFormat


_by_path: BoundedCache[tuple[bytes, bytes], Model] = BoundedCache(8)  # each model counts as one
_loading = threading.Lock()


def load(path: str, options_json: bytes = b"{}") -> Model:
    options = _read_options(options_json)
    if os.path.basename(path) == "tokenizer.json" and os.path.isfile(path):  # as SGLang's bindings take it
        path = os.path.dirname(os.path.abspath(path))
    front = Frontend.load(path, **options)
    return Model(front, options.get("constraint_format", "auto"))


def load_once(path: bytes) -> Model:
    key = b"" if path.startswith(b"/") else os.getcwdb(), path
    model = _by_path.get(key)
    if model is None:
        with _loading:
            model = _by_path.get(key) or load(path.decode())
            _by_path.put(key, model, 1)
    return model


def _read_options(text: bytes) -> dict[str, Any]:
    try:
        options = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(f"it must be a JSON object ({error}).", "options_json", "invalid_json") from None
    hints = {name: hint for name, hint in get_type_hints(Frontend.load).items() if name not in ("model", "return")}
    if unknown := options.keys() - hints.keys():
        raise LoadError(f"options_json: there is no option {min(unknown)!r}. Choose from {', '.join(hints)}.")
    return {name: _typed(name, value, hints[name]) for name, value in options.items() if value is not None}


def _typed(name: str, value: Any, hint: Any) -> Any:
    """Strict, since the string "false" must not switch a guard off."""
    problems = []
    for kind in get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]:
        if is_dataclass(kind) and isinstance(value, dict) and (unknown := value.keys() - get_type_hints(kind).keys()):
            raise LoadError(f"options_json.{name}: there is no key {min(unknown)!r}.")  # msgspec would pass over it
        with suppress(TypeError):  # a kind that JSON cannot express
            try:
                return msgspec.convert(value, kind)
            except msgspec.ValidationError as error:
                problems.append(str(error))
    raise LoadError(f"options_json.{name}: {problems[0] if problems else 'only Python can set it'}.")
