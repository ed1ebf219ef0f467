"""The origins of a prompt that was extended: those of the first prompt, and of each piece that was added."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from foreword.inputs.prompt import Mask, Origins, Span
from foreword.origins.offsets import Offsets
from foreword.origins.tokens import spans_from
from foreword.protocol.requests import JsonObject


@dataclass(frozen=True, slots=True)
class Piece:
    """Tokens added to a prompt. Their offsets are in the whole text."""

    labels: NDArray[np.int64]
    names: list[str]
    offsets: Offsets
    is_sampled: bool = False


class ExtendedOrigins:
    source_offsets = None

    def __init__(self, earlier: Origins, pieces: Sequence[Piece], outline: list[JsonObject]) -> None:
        self._first: Origins = earlier._first if isinstance(earlier, ExtendedOrigins) else earlier
        self._pieces: list[Piece] = [*(earlier._pieces if isinstance(earlier, ExtendedOrigins) else ()), *pieces]
        self.outline = outline
        """The conversation with stand-ins for the sampled replies, which a template may refuse as they are."""

    @cached_property
    def spans(self) -> tuple[Span, ...]:
        spans = list(self._first.spans)
        for piece in self._pieces:
            at = spans[-1].end
            added = spans_from(piece.labels, piece.names, piece.offsets)
            spans += [span._replace(start=span.start + at, end=span.end + at) for span in added]
        return tuple(spans)

    @cached_property
    def assistant_mask(self) -> Mask:
        added = (np.full(len(piece.labels), piece.is_sampled) for piece in self._pieces)
        mask = np.concatenate([self._first.assistant_mask, *added])
        mask.setflags(write=False)
        return mask

    @cached_property
    def token_offsets(self) -> Offsets | None:
        first = self._first.token_offsets
        return None if first is None else np.concatenate([first, *(piece.offsets for piece in self._pieces)])
