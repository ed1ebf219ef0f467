"""A media item as it is sent, and as it stands in a prompt."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tensors = Mapping[str, NDArray[Any]]


@dataclass(frozen=True, slots=True)
class MediaLimits:
    max_items: int = 64
    max_bytes: int = 64 << 20
    """Of all the files of one prompt."""
    max_pixels: int = 64_000_000
    """Of an image or a frame. A prompt's images may have eight times as many together."""
    max_seconds: float = 1800
    """Of audio or video."""
    timeout: float = 30
    """Seconds for fetching all the files of one prompt, and again for decoding its sounds and videos."""


@dataclass(frozen=True, slots=True)
class SentMedia:
    modality: str
    source: Any = field(repr=False)
    """A URL; from Python, also bytes, a path, an image or an array. None if the uuid stands for it."""
    param: str
    uuid: str | None = None
    modalities: str | None = None


@dataclass(frozen=True, slots=True, eq=False)
class MediaItem:
    modality: str
    offset: int
    length: int
    is_embed: NDArray[np.bool_] | None = field(repr=False)
    """Which tokens of the range take an embedding; None if all do."""
    hash: str
    uuid: str | None
    modalities: str | None
    """The caller's hint, such as "multi-images"."""
    load: Callable[[bool], Tensors] = field(repr=False)
    """Gives the tensors: normalized, or with pixels as uint8."""
    token_fields: Tensors = field(repr=False)
    """What the processor gives for each token of the range, such as `token_type_ids`."""
    file: Callable[[], str] | None = field(repr=False)
    """Gives a data URL of the item as the processor sees it. None for a video."""
    options: Mapping[str, Any] = field(repr=False)
    """The prompt's `mm_processor_kwargs`."""

    @property
    def tensors(self) -> Tensors:
        """What the model's processor gives for this item alone. Read-only."""
        return self.load(True)


def has_media(request: Any) -> bool:
    """Whether a parsed request may fetch files or decode large data."""
    for message in getattr(request, "messages", None) or ():
        content = message.get("content")
        if type(content) is list and any(type(part) is dict and part.get("type") != "text" for part in content):
            return True
    return bool(getattr(request, "prompt_embeds", None))
