"""`str.format` as Jinja's sandbox does it, with a budget. A field's width is known only once it is reached."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import Environment
from jinja2.sandbox import SandboxedEscapeFormatter, SandboxedFormatter
from markupsafe import Markup

from foreword.template.budget import reserve, spend
from foreword.template.growth import widths_in


class _Formatter(SandboxedFormatter):
    _size = 0

    def format_field(self, value: Any, format_spec: str) -> str:
        spend()
        reserve(self._size + widths_in(format_spec))
        text: str = super().format_field(value, format_spec)
        self._size += len(text)
        return text


class _EscapingFormatter(_Formatter, SandboxedEscapeFormatter):
    pass


def format_text(sandbox: Environment, pattern: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    if isinstance(pattern, Markup):
        return Markup(_EscapingFormatter(sandbox, escape=pattern.escape).vformat(pattern, args, kwargs))
    return _Formatter(sandbox).vformat(pattern, args, kwargs)
