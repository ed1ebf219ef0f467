"""Typed errors. Only the edges (HTTP, CLI, C) turn them into statuses."""

from typing import Self


class ForewordError(Exception):
    """Base of every error that Foreword raises on purpose."""


class LoadError(ForewordError):
    """A checkpoint, tokenizer or chat template cannot be loaded."""


class RequestError(ForewordError):
    """A request cannot be honoured. `param` names the field; `code` is stable for programs to test."""

    def __init__(self, message: str, param: str | None = None, code: str = "invalid_request") -> None:
        super().__init__(message, param, code)
        self.message = f"{param}: {message}" if param else message
        self.param = param
        self.code = code

    def __str__(self) -> str:
        return self.message

    def at(self, param: str) -> Self:
        """The same error, with the field's path as another caller knows it."""
        return type(self)(self.args[0], param, self.code)


class TemplateError(RequestError):
    """The chat template rejected the request, failed on it, or went past its budget."""


def not_utf8(name: str) -> str:
    return f"{name} is not UTF-8 text. Save it as UTF-8; in PowerShell, with `Out-File -Encoding utf8` in place of `>`."
