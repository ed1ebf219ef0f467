"""A model's media: loads the heavy parts when the first item comes, and expands placeholders."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from foreword.errors import RequestError
from foreword.media.cache import MediaCache
from foreword.media.fetch import Fetcher
from foreword.media.item import MediaItem, MediaLimits, SentMedia
from foreword.media.layout import Layout, splice
from foreword.protocol.requests import JsonObject
from foreword.tokenizer import TokenIds, Tokenizer

if TYPE_CHECKING:
    from foreword.media.pipeline import Pipeline

Payload = Literal["tensors", "metadata", "none"]
Reencode = Callable[[dict[str, list[tuple[str, str]]]], TokenIds]
"""Encodes the prompt again, with a text before and after each occurrence of the given tokens."""


@dataclass(frozen=True, slots=True)
class MediaOptions:
    fetcher: Fetcher
    limits: MediaLimits
    cache_bytes: int
    engine_normalizes: bool | None


class Expander:
    def __init__(self, folder: Path, config: JsonObject, tokenizer: Tokenizer, options: MediaOptions) -> None:
        self._folder = folder
        self._config = config
        self._tokenizer = tokenizer
        self.options = options
        self.cache = MediaCache(options.cache_bytes)
        self._lock = threading.Lock()
        self._pipeline: Pipeline | None = None

    @property
    def has_processor(self) -> bool:
        return any((self._folder / name).exists() for name in ("preprocessor_config.json", "processor_config.json"))

    def pipeline(self, param: str = "messages") -> "Pipeline":
        with self._lock:
            if self._pipeline is None:
                self._pipeline = self._load(param)
            return self._pipeline

    def _load(self, param: str) -> "Pipeline":
        if not self.has_processor:
            raise RequestError("this model takes text only. Remove it, or choose another model.", param)
        try:
            from foreword.media.pipeline import Pipeline
            from foreword.media.processor import Processor
        except ImportError as error:
            raise RequestError(f"media need {error.name}: install foreword[media].", param) from None
        try:
            processor = Processor(self._folder, self._config, self._tokenizer)
        except Exception as error:  # transformers fails in many ways
            reason = str(error).strip().replace(str(self._folder), "the checkpoint")[:300]
            raise RequestError(f"transformers cannot load this model's processor: {reason}", param) from None
        return Pipeline(processor, self.options.fetcher, self.options.limits, self.cache)

    def expand(
        self,
        ids: TokenIds,
        sent: Sequence[SentMedia],
        options: JsonObject | None,
        io_options: JsonObject | None,
        salt: str | None,
        reencode: Reencode | None,
    ) -> tuple[TokenIds, tuple[MediaItem, ...]]:
        """Without `reencode`, as for a prompt given as ids, nothing changes but the placeholders."""
        planned = self.pipeline(sent[0].param).plan(sent, options or {}, io_options or {}, salt)
        layouts = [it.layout for it in planned if it.layout]
        offsets = [0] * len(sent)
        if layouts:
            if reencode and any(layout.before or layout.after for layout in layouts):
                ids = reencode(self._surroundings(layouts))
            ids, offsets = splice(ids, layouts, sent, adds_text=reencode is None)
        items = (
            MediaItem(
                item.modality,
                offset,
                len(it.layout.ids) if it.layout else 0,
                it.layout.is_embed if it.layout else None,
                it.hash,
                item.uuid,
                item.modalities,
                it.load,
                it.layout.token_fields if it.layout else {},
                it.file,
                options or {},
            )
            for item, it, offset in zip(sent, planned, offsets, strict=True)
        )
        return ids, tuple(sorted(items, key=lambda item: item.offset))

    def features(self, items: Sequence[MediaItem], payload: Payload) -> JsonObject:
        from foreword.media.features import features, vllm_normalizes

        as_bytes = self.options.engine_normalizes
        as_bytes = vllm_normalizes(self._config) if as_bytes is None else as_bytes
        tiles = self.pipeline().processor.tiles_images
        return features(items, payload, normalized=not as_bytes, tiles_images=tiles)

    def _surroundings(self, layouts: Sequence[Layout]) -> dict[str, list[tuple[str, str]]]:
        texts: dict[str, list[tuple[str, str]]] = {}
        decode = self._tokenizer.decode
        for layout in layouts:
            texts.setdefault(decode([layout.placeholder]), []).append(
                (decode([*layout.before]), decode([*layout.after]))
            )
        return texts
