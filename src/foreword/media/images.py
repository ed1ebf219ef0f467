"""Reads an image's size from its header, and its pixels as a viewer shows them."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, features

from foreword.errors import RequestError

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", *(["AVIF"] if "avif" in features.modules else []))
_COMMON_TYPES = {"JPEG": "image/jpeg", "PNG": "image/png"}
_MAX_ASPECT_RATIO = 200  # processors scale the short side up, and the long one with it
_ORIENTATION = 0x0112
_LAST_CHUNKS = 1 << 17  # bytes
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our own limit is checked below
warnings.filterwarnings("ignore", module=r"PIL\.\w+ImagePlugin")  # Python would keep each word on a damaged file


def check_frame(width: int, height: int, max_pixels: int, param: str) -> None:
    if width * height > max_pixels:
        raise RequestError(f"it has {width}x{height} pixels, more than {max_pixels:,}. Scale it down.", param)
    if not width * height:
        raise RequestError("it has no pixels. Send a whole file.", param)
    if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
        raise RequestError(f"one side is over {_MAX_ASPECT_RATIO} times the other. Crop it.", param)


class Picture:
    def __init__(self, source: Any, max_pixels: int, param: str) -> None:
        self._param = param
        with self._reading():
            source = as_array(source)
            image = _from_array(source) if isinstance(source, np.ndarray) else _opened(source)
            check_frame(*image.size, max_pixels, param)
            self._orientation = _orientation(image, source)
            self.size = image.size[::-1] if self._orientation in (5, 6, 7, 8) else image.size
            """Width and height, as shown."""
            # Pixels are read after they are hashed, when the caller may have put others in the same buffer.
            is_plain = image.mode in ("RGB", "L") and not image.has_transparency_data and self._orientation in (None, 1)
            self._plain_type = _COMMON_TYPES.get(image.format or "") if is_plain else None
            self._source = source if isinstance(source, bytes) else image.copy()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except RequestError:
            raise
        except Image.DecompressionBombError:
            raise RequestError("it has too many pixels. Scale it down.", self._param) from None
        except Exception:  # decoders fail in many ways
            raise RequestError(
                f"it is not a whole image in a known format ({', '.join(_FORMATS)}).", self._param
            ) from None

    def content(self) -> tuple[bytes, ...]:
        """All that a hash must cover."""
        if isinstance(self._source, bytes):
            return b"file", self._source
        image = self._source
        described = image.mode, image.size, self._orientation, image.getpalette(None), image.info.get("transparency")
        return b"pixels", repr(described).encode(), image.tobytes()

    def pixels(self, background: tuple[int, ...]) -> Image.Image:
        with self._reading():
            image = _on_background(_eight_bits(_opened(self._source)), background)
        return image.transpose(_TRANSPOSES[self._orientation]) if self._orientation in _TRANSPOSES else image

    def file(self, background: tuple[int, ...]) -> tuple[str, bytes]:
        """A type and a file that any decoder reads as `pixels`."""
        if self._plain_type and isinstance(self._source, bytes):
            return self._plain_type, self._source
        image, file = self.pixels(background), io.BytesIO()
        image.info = {}
        image.save(file, "PNG", compress_level=1)
        return "image/png", file.getvalue()


def as_array(value: Any) -> Any:
    """A torch tensor as an array, and anything else as it is."""
    if not hasattr(value, "cpu"):
        return value
    return (value.float() if value.is_floating_point() else value).detach().cpu().numpy()


def _opened(source: Any) -> Image.Image:
    return source if isinstance(source, Image.Image) else Image.open(io.BytesIO(source), formats=_FORMATS)


def _orientation(image: Image.Image, source: Any) -> Any:
    if image.format == "TIFF":  # it turns itself
        return None
    # A PNG's own method decodes the pixels, which is needed only if its EXIF comes after them.
    is_late = isinstance(source, bytes) and "exif" not in image.info and b"eXIf" in source[-_LAST_CHUNKS:]
    return (image.getexif() if is_late else Image.Image.getexif(image)).get(_ORIENTATION)


def _from_array(array: np.ndarray[Any, Any]) -> Image.Image:
    if not np.isfinite(array).all():
        raise ValueError("not finite")
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.dtype.kind == "f":  # from 0 to 1, unless the values say otherwise
        array = np.rint(array * (255 if array.max() <= 1 else 1)).clip(0, 255).astype(np.uint8)
    elif array.dtype.kind == "i" and 0 <= array.min() <= array.max() <= 255:
        array = array.astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.ndim == 3 and array.shape[2] == 1 else array)


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit grey to white."""
    if image.mode in ("I", "F"):  # these do not say what their full scale is
        image = _from_array(np.asarray(image))
    if not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    grey = Image.fromarray((values.clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(np.where(values == clear, 0, 255).astype(np.uint8)))
    return grey


def _on_background(image: Image.Image, background: tuple[int, ...]) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    flat = Image.new("RGB", image.size, background)
    flat.paste(image, mask=image.getchannel("A"))
    return flat
