"""Writes media items as vLLM's `features`."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import msgspec
import numpy as np
import pybase64
from numpy.typing import NDArray

from foreword.media.item import MediaItem, Tensors
from foreword.protocol.requests import JsonObject

_RAW_VIEW = 3  # vLLM's msgpack extension for a tensor's bytes
_SMALL = 4  # a tensor with no more dimensions than two, and rows this short, describes the others
# Where the first tensor is present, some of vLLM's models read the second under the third name, and others ignore that.
_ALIASES = (
    ("image_position_ids", "image_position_ids", "pixel_position_ids"),
    ("input_features_mask", "input_features", "input_features_padded"),
)
_NORMALIZED_BY_VLLM = frozenset(
    (files("foreword.media") / "normalized_by_vllm.txt").read_text("utf-8").splitlines()[1:]
)


def vllm_normalizes(config: JsonObject) -> bool:
    """It misreads the other form without an error, and nothing in a checkpoint says which it wants. Most want uint8."""
    names = config.get("architectures")
    return not isinstance(names, list) or not names or not _NORMALIZED_BY_VLLM.isdisjoint(map(str, names))


def _tensor(array: NDArray[Any]) -> list[Any]:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return [array.dtype.name, array.shape, msgspec.msgpack.Ext(_RAW_VIEW, data)]


def _fields(tensors: Tensors, is_tiled: bool) -> JsonObject:
    """vLLM stacks a "batched" field over items, and joins a "flat" one along its first axis."""
    fields: JsonObject = {}
    for name, array in tensors.items():
        is_metadata = name == "timestamps" or (array.ndim <= 2 and len(array) == 1 and array[0].size <= _SMALL)
        if is_tiled and len(array) == 1 and array.ndim > (4 if name == "pixel_values" else 3):
            array = array[0]  # the batch around a list of tiles
        if not is_metadata and (is_tiled or (array.ndim == 2 and name.startswith("pixel_values"))):
            layout = ["flat", {"keep_on_cpu": False, "slices": [[[0, len(array), None]]], "dim": 0}]
            fields[name] = {"data": _tensor(array), "field": layout}
        else:
            data = array[0].tolist() if name == "timestamps" else _tensor(np.asarray(array[0]))
            fields[name] = {"data": data, "field": ["batched", {"keep_on_cpu": is_metadata}]}
    fields |= {alias: fields[name] for sign, name, alias in _ALIASES if sign in fields and name in fields}
    if is_tiled:
        count = np.array(fields["pixel_values"]["data"][1][0], np.int64)
        fields["num_patches"] = {"data": _tensor(count), "field": ["batched", {"keep_on_cpu": True}]}
    return fields


def _encoded(fields: JsonObject) -> str:
    return pybase64.b64encode_as_string(msgspec.msgpack.encode(fields))


def features(items: Sequence[MediaItem], payload: str, *, normalized: bool, tiles_images: bool) -> JsonObject:
    columns: dict[str, dict[str, list[Any]]] = {"mm_hashes": {}, "mm_placeholders": {}}
    for item in items:
        is_embed = None if item.is_embed is None else item.is_embed.tolist()
        values: JsonObject = {
            "mm_hashes": f"content:{item.hash}",
            "mm_placeholders": {"offset": item.offset, "length": item.length, "is_embed": is_embed},
        }
        if payload != "none":
            fields = _fields(item.load(normalized), tiles_images and item.modality == "image")
            metadata = {name: field for name, field in fields.items() if field["field"][1]["keep_on_cpu"]}
            values["mm_metadata"] = _encoded(metadata) if metadata else None
            if payload == "tensors":
                values["kwargs_data"] = _encoded(fields)
        for name, value in values.items():
            columns.setdefault(name, {}).setdefault(item.modality, []).append(value)
    return {"kwargs_data": None, "mm_metadata": None, **columns}
