"""Reads prompt embeddings, from arrays and tensors or from the wire. Nothing is ever unpickled in general."""

import binascii
import io
import math
import zipfile
from importlib import import_module
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from foreword.errors import RequestError

_SAFETENSORS_TYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8", "BF16": "<u2"}


def read_embeds(value: Any, hidden_size: int | None, param: str) -> NDArray[Any]:
    """A read-only array of shape (length, hidden size)."""
    try:
        if isinstance(value, str | bytes):
            value = _from_file(binascii.a2b_base64(value, strict_mode=True), param)
        array = np.array(_from_tensor(value) if hasattr(value, "detach") else value)
    except RequestError:
        raise
    except Exception:  # three file formats, each of which fails in its own ways
        raise RequestError("send one array of floats, as base64 of a safetensors, npy or torch file.", param) from None
    array = array[0] if array.ndim == 3 and len(array) == 1 else array
    if array.ndim != 2 or array.dtype.kind != "f" or not array.size:
        raise RequestError(f"it must be floats of shape (length, hidden size), not {array.dtype} {array.shape}.", param)
    if hidden_size not in (None, array.shape[1]):
        raise RequestError(f"its hidden size is {array.shape[1]}, and this model's is {hidden_size}.", param)
    if not np.isfinite(array).all():
        raise RequestError("it holds NaN or infinity.", param)
    array.setflags(write=False)
    return array


def _from_tensor(tensor: Any) -> Any:
    tensor = tensor.detach().cpu()
    return (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()


def _from_file(data: bytes, param: str) -> Any:
    if data.startswith(b"\x93NUMPY"):
        file = io.BytesIO(data)
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)  # np.load would first allocate whatever the header claims
        return np.frombuffer(data, dtype, math.prod(shape), file.tell()).reshape(
            shape, order="F" if is_fortran else "C"
        )
    return _from_torch_file(data, param) if data.startswith(b"PK\x03\x04") else _from_safetensors(data)


def _from_safetensors(data: bytes) -> Any:
    start = 8 + int.from_bytes(data[:8], "little")
    (entry,) = (value for name, value in msgspec.json.decode(data[8:start]).items() if name != "__metadata__")
    first, last = entry["data_offsets"]
    array = np.frombuffer(data[start:][first:last], _SAFETENSORS_TYPES[entry["dtype"]]).reshape(entry["shape"])
    return (array.astype(np.uint32) << 16).view(np.float32) if entry["dtype"] == "BF16" else array


def _from_torch_file(data: bytes, param: str) -> Any:
    try:
        torch = import_module("torch")
    except ImportError:
        raise RequestError("a torch file needs torch on the server. Send safetensors or npy.", param) from None
    if sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(data)).infolist()) > len(data):
        raise ValueError("torch does not compress")
    tensor = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    # Strides and sparse layouts can describe far more than the file holds.
    if tensor.layout != torch.strided or tensor.numel() * tensor.element_size() > len(data):
        raise ValueError("not a dense tensor")
    return tensor


def embeds_as_base64(array: NDArray[Any]) -> str:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return binascii.b2a_base64(file.getbuffer(), newline=False).decode()
