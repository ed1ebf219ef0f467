"""Loads the model that a command names."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from foreword.frontend import Frontend


def preload(model: str) -> None:
    """Start on the tokenizer now, so that it loads while the library is imported."""
    from foreword.checkpoint.preload import preload

    preload(model)


def load(model: str, load_options: dict[str, Any]) -> "Frontend":
    preload(model)
    from foreword.frontend import Frontend

    return Frontend.load(model, **load_options)
