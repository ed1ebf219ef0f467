"""The forms in which `Frontend.prepare` takes a prompt, read into one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from foreword.errors import RequestError
from foreword.media import SentMedia
from foreword.protocol.parsing import plain_values
from foreword.protocol.requests import JsonObject

_KINDS = ("prompt", "prompt_token_ids", "prompt_embeds")
_BESIDE = ("multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs", "media_io_kwargs", "cache_salt")
_PAIR = ("encoder_prompt", "decoder_prompt")
_MODALITIES = {"image", "audio", "video"}


@dataclass(slots=True)
class Given:
    param: str
    text: str | None = None
    ids: Any = None
    embeds: Any = None
    media: list[SentMedia] = field(default_factory=list)
    processor_options: JsonObject | None = None
    io_options: JsonObject | None = None
    cache_salt: Any = None
    is_pair: bool = False
    """If so, this is the encoder's prompt."""
    decoder: "Given | None" = None


def is_batch(value: Any) -> bool:
    """A list of prompts, as against one list of ids."""
    if isinstance(value, np.ndarray):
        return value.ndim == 2 and value.dtype.kind in "iu"
    return isinstance(value, list | tuple) and bool(value) and not isinstance(value[0], int | float | np.number)


def read_given(value: Any, param: str) -> Given:
    if isinstance(value, str):
        return Given(param, text=value)
    if not isinstance(value, Mapping):
        return Given(param, ids=value)
    if unknown := value.keys() - {*_KINDS, *_BESIDE, *_PAIR}:
        raise RequestError(
            f"it is not one of {', '.join((*_KINDS, *_BESIDE, *_PAIR))}.", f"{param}.{min(map(str, unknown))}"
        )
    if value.keys() & _PAIR:
        given = _read_pair(value, param)
    else:
        kinds = [kind for kind in _KINDS if value.get(kind) is not None]
        data, uuids = (_mapping(value, key, param) for key in ("multi_modal_data", "multi_modal_uuids"))
        if len(kinds) > 1 or not (kinds or data):
            raise RequestError(f"give one of {', '.join(_KINDS)}.", param)
        if not isinstance(value.get("prompt", ""), str | None):
            raise RequestError("it must be a string.", f"{param}.prompt")
        given = Given(
            param, value.get("prompt") if kinds else "", value.get("prompt_token_ids"), value.get("prompt_embeds")
        )
        given.media = _read_media(data, uuids, param)
    given.cache_salt = given.cache_salt if value.get("cache_salt") is None else value["cache_salt"]
    given.processor_options = _object(value, "mm_processor_kwargs", param) or given.processor_options
    given.io_options = _object(value, "media_io_kwargs", param) or given.io_options
    return given


def _mapping(value: Mapping[str, Any], key: str, param: str) -> Mapping[str, Any]:
    if not isinstance(found := value.get(key), Mapping | None):
        raise RequestError("it must be an object.", f"{param}.{key}")
    return found or {}


def _object(value: Mapping[str, Any], key: str, param: str) -> JsonObject:
    options: JsonObject = plain_values(_mapping(value, key, param))
    return options


def _read_pair(value: Mapping[str, Any], param: str) -> Given:
    if value.get("encoder_prompt") is None or value.keys() & {*_KINDS, "multi_modal_data"}:
        raise RequestError("a pair needs this, with its text, ids and media inside it.", f"{param}.encoder_prompt")
    encoder, decoder = (None if value.get(key) is None else read_given(value[key], f"{param}.{key}") for key in _PAIR)
    assert encoder
    if encoder.is_pair or (decoder and decoder.is_pair):
        raise RequestError("a pair cannot hold another.", param)
    encoder.is_pair, encoder.decoder = True, decoder
    return encoder


def _read_media(data: Mapping[str, Any], uuids: Mapping[str, Any], param: str) -> list[SentMedia]:
    if (data.keys() | uuids.keys()) - _MODALITIES:
        raise RequestError("its keys are image, audio and video.", f"{param}.multi_modal_data")
    media = []
    for modality in dict.fromkeys([*data, *uuids]):
        names = uuids.get(modality)
        names = [] if names is None else names if isinstance(names, list) else [names]
        sources = _items(modality, data.get(modality), len(names))
        if (names and len(names) != len(sources)) or not all(isinstance(name, str | None) for name in names):
            raise RequestError("it needs a string or None for each item.", f"{param}.multi_modal_uuids.{modality}")
        for index, source in enumerate(sources):
            where = f"{param}.multi_modal_data.{modality}[{index}]"
            media.append(SentMedia(modality, source, where, names[index] if names else None))
    return media


def _items(modality: str, data: Any, named: int) -> list[Any]:
    if not isinstance(data, list):
        return [None] * named if data is None else [data]
    # A list of samples is one sound, and a list of pictures one video.
    first = data[0] if data else None
    is_picture = hasattr(first, "getbands") or getattr(first, "ndim", None) == 3
    return [data] if isinstance(first, float | np.floating) or (modality == "video" and is_picture) else data
