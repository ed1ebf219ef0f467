"""The tokens that stand for one item, and putting them in the place of its placeholder."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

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


class _Place(NamedTuple):
    """The ids that stand for the item of this number."""

    start: int
    end: int
    number: int
    is_expanded: bool


def _find(ids: TokenIds, part: TokenIds, start: int) -> int | None:
    candidates = np.flatnonzero(ids[start : max(len(ids) - len(part) + 1, 0)] == part[0]) + start
    return next((int(at) for at in candidates if np.array_equal(ids[at : at + len(part)], part)), None)


def _places(ids: TokenIds, layouts: Sequence[Layout], sent: Sequence[SentMedia]) -> Iterator[_Place]:
    """Items of one kind are in order."""
    for token in dict.fromkeys(layout.placeholder for layout in layouts):
        numbers = [number for number, layout in enumerate(layouts) if layout.placeholder == token]
        places = np.flatnonzero(ids == token).tolist()
        expanded_count = sum(np.count_nonzero(layouts[number].ids == token) for number in numbers)
        may_be_expanded = len(numbers) <= len(places) == expanded_count
        end = 0
        for order, number in enumerate(numbers):
            layout = layouts[number]
            if may_be_expanded and (start := _find(ids, layout.ids, end)) is not None:
                end = start + len(layout.ids)
                yield _Place(start, end, number, is_expanded=True)
            elif len(places) == len(numbers):
                at = places[order]
                is_wrapped = tuple(ids[max(at - 1, 0) : at + 2 : 2].tolist()) == layout.wrapper
                yield _Place(at - is_wrapped, at + 1 + is_wrapped, number, is_expanded=False)
            else:
                raise RequestError(
                    f"the prompt has {len(places)} {sent[number].modality} placeholders for {len(numbers)} items. "
                    "Give each item one.",
                    sent[number].param,
                )


def splice(
    ids: TokenIds, layouts: Sequence[Layout], sent: Sequence[SentMedia], *, adds_text: bool
) -> tuple[TokenIds, list[int]]:
    """The expanded ids, and each item's offset. Items may already be expanded."""
    pieces: list[Sequence[int] | TokenIds] = []
    offsets = [0] * len(layouts)
    position = length = 0
    for start, end, number, is_expanded in sorted(_places(ids, layouts, sent)):
        layout = layouts[number]
        before, after = (layout.before, layout.after) if adds_text and not is_expanded else ((), ())
        offsets[number] = length + start - position + len(before)
        length = offsets[number] + len(layout.ids) + len(after)
        pieces += [ids[position:start], before, layout.ids, after]
        position = end
    return np.concatenate([*pieces, ids[position:]], dtype=np.uint32, casting="unsafe"), offsets
