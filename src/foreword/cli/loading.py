"""Loads the model that a command names."""

from typing import TYPE_CHECKING, Any

from foreword.cli import options

if TYPE_CHECKING:
    from foreword.frontend import Frontend


def load(model: str, load_options: dict[str, Any]) -> "Frontend":
    options.preload(model)
    from foreword.frontend import Frontend

    return Frontend.load(model, **load_options)
