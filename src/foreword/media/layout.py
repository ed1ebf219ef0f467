"""The tokens that stand for one item, and putting them in the place of its placeholder."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from foreword.errors import RequestError
from foreword.media.item import SentMedia, Tensors
from foreword.tokenizer import TokenIds


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    placeholder: int
    ids: TokenIds
    """From the first added token to the last."""
    is_embed: NDArray[np.bool_] | None
    token_fields: Tensors = field(default_factory=dict)
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    """Ordinary text around `ids`, which may merge with the prompt's own."""
    wrapper: tuple[int, int] | None = None
    """Tokens on each side of the placeholder that `ids` replace too."""


def _find(ids: TokenIds, part: TokenIds, start: int) -> int | None:
    candidates = np.flatnonzero(ids[start : max(len(ids) - len(part) + 1, 0)] == part[0]) + start
    return next((int(at) for at in candidates if np.array_equal(ids[at : at + len(part)], part)), None)


def splice(
    ids: TokenIds, layouts: Sequence[Layout], sent: Sequence[SentMedia], *, adds_text: bool
) -> tuple[TokenIds, list[int]]:
    """The expanded ids, and each item's offset. Items of one kind are in order, and may already be expanded."""
    edits: list[tuple[int, int, int, bool]] = []
    for token in dict.fromkeys(layout.placeholder for layout in layouts):
        numbers = [number for number, layout in enumerate(layouts) if layout.placeholder == token]
        places = np.flatnonzero(ids == token).tolist()
        end = 0
        for order, number in enumerate(numbers):
            layout = layouts[number]
            start = _find(ids, layout.ids, end) if len(places) >= len(numbers) else None
            if start is not None and len(places) == sum(np.count_nonzero(layouts[it].ids == token) for it in numbers):
                end = start + len(layout.ids)
                edits.append((start, end, number, False))
            elif len(places) == len(numbers):
                at = places[order]
                is_wrapped = layout.wrapper is not None and ids[max(at - 1, 0) : at + 2 : 2].tolist() == [
                    *layout.wrapper
                ]
                edits.append((at - is_wrapped, at + 1 + is_wrapped, number, adds_text))
            else:
                raise RequestError(
                    f"the prompt has {len(places)} {sent[number].modality} placeholders for {len(numbers)} items. "
                    "Give each item one.",
                    sent[number].param,
                )
    pieces: list[Sequence[int] | TokenIds] = []
    offsets = [0] * len(layouts)
    position = length = 0
    for start, end, number, with_text in sorted(edits):
        layout = layouts[number]
        before, after = (layout.before, layout.after) if with_text else ((), ())
        offsets[number] = length + start - position + len(before)
        length = offsets[number] + len(layout.ids) + len(after)
        pieces += [ids[position:start], before, layout.ids, after]
        position = end
    return np.concatenate([*pieces, ids[position:]], dtype=np.uint32, casting="unsafe"), offsets
