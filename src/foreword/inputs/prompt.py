"""The result of preparing a request."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from foreword.chat.renderer import OtherTexts, Rendering
from foreword.constraints.constraint import Constraint
from foreword.errors import RequestError
from foreword.media import MediaItem
from foreword.protocol.requests import PromptRequest
from foreword.tokenizer import Encoded, TokenIds

Mask = NDArray[np.bool_]


class Span(NamedTuple):
    """A run of tokens with one source: "template", or a field of the request such as "messages[3].content"."""

    start: int
    end: int
    char_start: int
    char_end: int
    source: str


class Origins(Protocol):
    @property
    def spans(self) -> tuple[Span, ...]: ...
    @property
    def assistant_mask(self) -> Mask: ...
    @property
    def token_offsets(self) -> NDArray[np.int64] | None: ...
    @property
    def source_offsets(self) -> NDArray[np.int64] | None:
        """As vLLM gives them: in the text before truncation, and None with media."""


class Expansion(NamedTuple):
    """How media were put in."""

    ids: TokenIds
    """From before."""
    media: tuple[MediaItem, ...]
    params: list[str]
    placeholders: Callable[[], list[int]]


class Fit(NamedTuple):
    """How a text and its ids were cut to `ids[start:stop]`, with `added` special tokens put before."""

    text: str | None
    ids: TokenIds
    start: int
    stop: int
    added: int


@dataclass(slots=True, eq=False)
class Prompt:
    """What a model must be fed. Its repr shows no content, so it is safe in a log."""

    text: str | None = field(repr=False)
    """None for a prompt given as ids or embeddings. After truncation, the text of the ids that remain."""
    token_ids: TokenIds = field(repr=False)
    """Read-only, with media expanded. For an encoder-decoder model, the decoder's."""
    request: PromptRequest = field(repr=False)
    note_sources: tuple[Callable[[], Iterable[str]], ...] = field(default=(), repr=False)
    encoded: Encoded | None = field(default=None, repr=False)
    rendering: Rendering | None = field(default=None, repr=False, kw_only=True)
    for_other_texts: Callable[[], OtherTexts | None] | None = field(default=None, repr=False, kw_only=True)
    """Gives, if it can, a short way to the ids of the same request with other texts."""
    media: tuple[MediaItem, ...] = ()
    embeds: NDArray[Any] | None = field(default=None, repr=False)
    encoder: "Prompt | None" = None
    constraint: Constraint | None = field(default=None, repr=False)
    """What the reply must look like, or None if it is free."""
    batch_axes: Callable[[], Mapping[str, int]] = field(default=dict, repr=False)
    expansion: Expansion | None = field(default=None, repr=False)
    fit: Fit | None = field(default=None, repr=False)
    find_origins: "Callable[[Prompt], Origins] | None" = field(default=None, repr=False)
    _origins: Origins | None = field(default=None, repr=False)

    @property
    def origins(self) -> Origins:
        if self._origins is None:
            if self.find_origins is None:
                raise RequestError("only a prompt made by a Frontend knows its origins.", "prompt", "no_origins")
            self._origins = self.find_origins(self)
        return self._origins

    @property
    def spans(self) -> tuple[Span, ...]:
        """Every token once, in order, with where it came from. Worked out when read."""
        return self.origins.spans

    @property
    def assistant_mask(self) -> Mask:
        """True for the tokens that the model would have generated. Raises `RequestError` if it cannot be right."""
        return self.origins.assistant_mask

    @property
    def token_offsets(self) -> NDArray[np.int64] | None:
        """A row for each token: its start and end in `text`. None without a text."""
        return self.origins.token_offsets

    @property
    def notes(self) -> tuple[str, ...]:
        """What was rewritten or left out, each as "field: what happened". Worked out when read."""
        return tuple(note for source in self.note_sources for note in source())

    @property
    def cache_salt(self) -> str | None:
        return self.request.cache_salt

    @property
    def length(self) -> int:
        """The positions that the prompt takes in the context."""
        return len(self.token_ids if self.embeds is None else self.embeds)

    def ids_for_json(self) -> TokenIds | Raw:
        """The ids, already written as JSON if earlier turns have done most of that work."""
        encoded = self.encoded
        return Raw(encoded.json()) if encoded is not None and encoded.ids is self.token_ids else self.token_ids

    def model_inputs(self) -> dict[str, NDArray[Any]]:
        """A batch of one, as the `generate` of a transformers model takes it."""
        ids = self.token_ids.astype(np.int64)[None]
        if self.encoder is not None:
            return {**self.encoder.model_inputs(), "decoder_input_ids": ids}
        inputs: dict[str, NDArray[Any]] = {}
        if self.length:
            inputs = {"input_ids": ids} if self.embeds is None else {"inputs_embeds": self.embeds[None].copy()}
            inputs["attention_mask"] = np.ones((1, self.length), np.int64)
        for item in self.media:
            for name, values in item.token_fields.items():
                inputs.setdefault(name, np.zeros_like(ids))[0, item.offset : item.offset + item.length] = values
        for name in dict.fromkeys(name for item in self.media for name in item.tensors if name != "timestamps"):
            arrays = [item.tensors[name] for item in self.media if name in item.tensors]
            inputs[name] = _joined(arrays, self.batch_axes().get(name, 0) if len(arrays) > 1 else 0)
        return inputs


def _joined(arrays: Sequence[NDArray[Any]], axis: int) -> NDArray[Any]:
    """Along the other axes, smaller arrays are padded with zeros, as processors do."""
    largest = np.max([array.shape for array in arrays], axis=0)
    widths = (
        [(0, 0 if at == axis else most - size) for at, (size, most) in enumerate(zip(it.shape, largest, strict=True))]
        for it in arrays
    )
    return np.concatenate([np.pad(array, width) for array, width in zip(arrays, widths, strict=True)], axis)
