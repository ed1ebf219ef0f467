"""From the items of one prompt to their hashes, tokens and tensors."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import Any

import msgspec
import numpy as np
from blake3 import blake3
from pybase64 import b64encode_as_string

from foreword.errors import RequestError
from foreword.media.cache import MediaCache
from foreword.media.fetch import Fetcher, too_large
from foreword.media.images import Picture
from foreword.media.item import MediaLimits, SentMedia, Tensors
from foreword.media.layout import Layout
from foreword.media.options import background_of, check_processor_options
from foreword.media.processor import Processor
from foreword.media.sizes import ImageLayouts
from foreword.media.streams import Clip, Timer, read_audio, wav_file
from foreword.protocol.requests import JsonObject

_HASH_VERSION = b"1"
_LARGEST_IMAGES = 8  # the pixels of so many may be in one prompt; a small file can hold a large image
_canonical = msgspec.json.Encoder(order="sorted").encode


@dataclass(frozen=True, slots=True)
class Planned:
    """An item whose tokens are known, and whose pixels have not been touched."""

    hash: str
    layout: Layout | None
    load: Callable[[bool], Tensors]
    file: Callable[[], str] | None


@dataclass(frozen=True, slots=True)
class _Common:
    """What the items of one prompt have in common."""

    options: JsonObject
    background: tuple[int, ...]
    timer: Timer


@dataclass(frozen=True, slots=True)
class _Opened:
    content: tuple[bytes, ...]
    layout: Layout | None
    make: Callable[[bool], Tensors]
    file: Callable[[], tuple[str, bytes]] | None = None
    pixels: int = 0

    def data_url(self) -> str:
        assert self.file
        kind, data = self.file()
        return f"data:{kind};base64,{b64encode_as_string(data)}"


def _digest(*fields: bytes) -> str:
    """Each field comes after its length, so that none can pose as a part of another."""
    hasher = blake3()
    for field in fields:
        hasher.update(len(field).to_bytes(8, "little")).update(field)
    return hasher.hexdigest()


class Pipeline:
    def __init__(self, processor: Processor, fetcher: Fetcher, limits: MediaLimits, cache: MediaCache) -> None:
        self.processor = processor
        self._fetcher = fetcher
        self._limits = limits
        self._cache = cache
        self._identity = _digest(_canonical(processor.configs)).encode()
        self._layouts = lru_cache(maxsize=16)(self._new_layouts)

    def _new_layouts(self, options: bytes) -> ImageLayouts:
        # Probes are cheap only for plain processors, and a request can bring new options every time.
        may_probe = options == b"{}" or self._layouts(b"{}").is_a_run
        return ImageLayouts(self.processor, msgspec.json.decode(options), may_probe)

    def plan(
        self, sent: Sequence[SentMedia], options: JsonObject, io_options: JsonObject, salt: str | None
    ) -> list[Planned]:
        limits, processor = self._limits, self.processor
        if len(sent) > limits.max_items:
            raise RequestError(f"a prompt may have {limits.max_items} media items.", sent[limits.max_items].param)
        check_processor_options(options, processor.known_options, processor.default_size)
        common = _Common(options, background_of(io_options), Timer(limits.timeout))
        settings = _canonical([options, common.background])
        self._cache.count("requests")
        room, deadline = limits.max_bytes, time.monotonic() + limits.timeout
        planned: list[Planned] = []
        pixels = _LARGEST_IMAGES * limits.max_pixels
        for item in sent:
            if planned and time.monotonic() > deadline:
                raise RequestError(f"reading the media takes over {limits.timeout:g} seconds. Send fewer.", item.param)
            open_item = self._opener(item)
            source = self._source(item, salt, room, deadline)
            room -= len(source) if isinstance(source, bytes) else 0
            if room < 0:
                raise too_large(item.param)
            opened = open_item(source, common, item.param)
            pixels -= opened.pixels
            if pixels < 0:
                raise RequestError("the prompt's images have too many pixels together. Scale them down.", item.param)
            if item.modality == "image":
                processor.check_separable(sum(it.modality == "image" for it in sent), item.param)
            hash = _digest(_HASH_VERSION, self._identity, item.modality.encode(), settings, *opened.content)
            load = _Loader(self._cache, (salt, hash), opened.make)
            planned.append(Planned(hash, opened.layout, load, opened.data_url if opened.file else None))
        return planned

    def _opener(self, item: SentMedia) -> Callable[[Any, _Common, str], _Opened]:
        processor = self.processor
        part, opener = {
            "image": (processor.images, self._image),
            "audio": (processor.audio, self._audio),
            "video": (processor.videos, self._video),
        }[item.modality]
        if part is None:
            raise RequestError(f"this model takes no {item.modality} here. Remove it.", item.param)
        return opener

    def _source(self, item: SentMedia, salt: str | None, room: int, deadline: float) -> Any:
        """A uuid never names an item by itself: the content does. Only its own cache salt can recall it."""
        source, key = item.source, ("uuid", salt, item.modality, item.uuid)
        if source is None:
            source = self._cache.entries.get(key) if salt else None
            if source is None:
                raise RequestError(
                    "send its data. A uuid alone recalls only a recent item of the same cache_salt.", item.param
                )
        elif isinstance(source, str):
            source = self._fetcher.fetch(source, item.param, room, deadline)
        elif isinstance(source, PathLike):  # only Python code can give one
            try:
                source = Path(source).read_bytes()
            except (OSError, ValueError) as error:
                raise RequestError(f"it cannot be read: {getattr(error, 'strerror', error)}.", item.param) from None
        elif isinstance(source, bytearray | memoryview):
            source = bytes(source)
        if salt and item.uuid and isinstance(source, bytes):
            self._cache.entries.put(key, source, len(source) + len(salt) + len(item.uuid))
        return source

    def _image(self, source: Any, common: _Common, param: str) -> _Opened:
        picture, own = Picture(source, self._limits.max_pixels, param), self.processor.for_images(common.options)
        background = common.background
        if self.processor.placeholder("image") is None:
            raise RequestError("this model's processor has no placeholder for an image.", param)

        def make(normalized: bool) -> Tensors:
            return self.processor.tensors("image", picture.pixels(background), own, normalized, param)

        layout = self._layouts(_canonical(own)).of(picture.size, param)
        return _Opened(picture.content(), layout, make, partial(picture.file, background), math.prod(picture.size))

    def _audio(self, source: Any, common: _Common, param: str) -> _Opened:
        processor = self.processor
        samples = read_audio(source, processor.audio.sampling_rate, self._limits, common.timer, param)
        if len(samples) > (most := processor.max_samples or len(samples)):
            seconds = most / processor.audio.sampling_rate
            raise RequestError(f"this model hears {seconds:g} seconds at a time. Split the audio.", param)
        layout = processor.layout("audio", samples, {}, param) if processor.placeholder("audio") else None
        content = (b"file", source) if isinstance(source, bytes) else (b"samples", samples.tobytes())
        make = partial(processor.tensors, "audio", samples, {}, param=param)
        return _Opened(content, layout, make, partial(wav_file, samples, processor.audio.sampling_rate))

    def _video(self, source: Any, common: _Common, param: str) -> _Opened:
        clip, videos = Clip(source, self._limits, common.timer, param), self.processor.videos
        assert videos
        plan = videos.plan(clip, common.options)
        if len(plan.indices) * plan.width * plan.height > 4 * self._limits.max_pixels:
            raise RequestError("its frames have too many pixels together. Lower fps or max_pixels.", param)
        layout, others = self.processor.video_layout(clip, plan, param)

        def make(normalized: bool) -> Tensors:
            return {"pixel_values_videos": videos.pixels(clip, plan, common.background, normalized), **others}

        return _Opened(clip.content(), layout, make)


class _Loader:
    """Asks the cache once for each form of an item's tensors."""

    def __init__(self, cache: MediaCache, key: tuple[Any, ...], make: Callable[[bool], Tensors]) -> None:
        self._cache = cache
        self._key = key
        self._make = make
        self._loaded: dict[bool, Tensors] = {}

    def __call__(self, normalized: bool) -> Tensors:
        if normalized not in self._loaded:
            make = partial(self._frozen, normalized)
            self._loaded[normalized] = self._cache.get_or_make((*self._key, normalized), make, _size)
        return self._loaded[normalized]

    def _frozen(self, normalized: bool) -> Tensors:
        tensors = {key: np.ascontiguousarray(value) for key, value in self._make(normalized).items()}
        for key, value in tensors.items():
            if not normalized and key.endswith("_mask"):
                tensors[key] = value = value.astype(np.bool_)  # an eighth of the bytes to keep and to send
            value.setflags(write=False)
        return MappingProxyType(tensors)


def _size(tensors: Tensors) -> int:
    return sum(value.nbytes for value in tensors.values())
