"""Foreword: the front end of LLM inference, for any engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from foreword.errors import ForewordError, LoadError, RequestError, TemplateError

if TYPE_CHECKING:
    from foreword.frontend import Frontend
    from foreword.inputs.prompt import Prompt

__version__ = "0.1.0"
__all__ = ["ForewordError", "Frontend", "LoadError", "Prompt", "RequestError", "TemplateError"]

# Imported on first use, so that `foreword --help` does not wait for NumPy and the tokenizers.
_LAZY = {"Frontend": "foreword.frontend", "Prompt": "foreword.inputs.prompt"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'foreword' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
