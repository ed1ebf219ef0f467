"""What a run is asked to do."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from foreword.errors import ForewordError


class BatchError(ForewordError):
    """The run as a whole cannot go on. One bad row never raises this."""


@dataclass(frozen=True, slots=True)
class Settings:
    model: str
    column: str | None = None
    """The column with the conversation, if it has an unusual name."""
    prefix: str = ""
    """Goes before the name of each added column."""
    mask: bool = True
    notes: bool = False
    truncate: int | None = None
    load_options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def added(self) -> dict[str, str]:
        """The name of each added column, by the field of `Tokenized` that fills it."""
        fields = ["input_ids", "num_tokens"]
        fields += ["assistant_masks", "num_assistant_tokens"] if self.mask else []
        fields += ["notes"] if self.notes else []
        return {name: self.prefix + name for name in fields}


def refuse_clash(present: Iterable[str], added: Iterable[str]) -> None:
    if clashes := set(added).intersection(present):
        raise BatchError(f"{min(clashes)}: this column already exists. Give the new ones a prefix (--prefix).")


def require(module: str, purpose: str) -> None:
    if find_spec(module) is None:
        raise BatchError(f"{purpose} needs the extra 'batch'. Run: pip install 'foreword[batch]'")
