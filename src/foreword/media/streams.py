"""Decodes audio and video with PyAV."""

import io
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, groupby
from numbers import Real
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foreword.errors import RequestError
from foreword.media.images import Picture, as_array, check_frame
from foreword.media.item import MediaLimits

# FFmpeg also knows playlists, which would have it open other files and URLs.
_CONTAINERS = "mov,matroska,avi,gif,mpegts,mpeg,flv,wav,mp3,flac,ogg,aac,aiff"
# PyAV 18 refuses a title that is not UTF-8. 19 takes it, and has no such option.
_ANY_METADATA: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
_DEFAULT_FPS = 24.0  # what transformers assumes of bare frames
_RATES = range(1000, 768_001)  # a resampler takes seconds to set up for a far higher one
_MAX_SAMPLE = 2.0**31  # a spectrogram of much more would overflow


@contextmanager
def _opened(data: bytes, kind: str, limits: MediaLimits, param: str) -> Iterator[tuple[Any, Any]]:
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none", "max_pixels": str(limits.max_pixels)}
    try:
        with av.open(io.BytesIO(data), "r", options=options, **_ANY_METADATA) as container:
            _check_duration((container.duration or 0) / av.time_base, limits, param)
            stream = getattr(container.streams, kind)[0]
            stream.codec_context.options = {"max_pixels": str(limits.max_pixels)}  # frames can outgrow the header
            yield container, stream
    except (av.FFmpegError, IndexError, StopIteration, ValueError, AttributeError):
        otherwise = ", or its frames are too large" if kind == "video" else ""
        raise RequestError(f"it is not whole {kind} in a known format{otherwise}.", param) from None


def _check_duration(seconds: float, limits: MediaLimits, param: str) -> None:
    if seconds > limits.max_seconds:
        raise RequestError(f"it lasts longer than {limits.max_seconds:g} seconds. Send a part of it.", param)


class Timer:
    """The time that one prompt's files may take to decode. It is no deadline, as frames may be asked for much later."""

    def __init__(self, seconds: float) -> None:
        self._seconds = self._left = seconds

    def over(self, items: Iterable[Any], param: str) -> Iterator[Any]:
        last = time.monotonic()
        for item in items:
            now = time.monotonic()
            self._left, last = self._left - (now - last), now
            if self._left < 0:
                raise RequestError(f"decoding the media takes over {self._seconds:g} seconds. Send less.", param)
            yield item


def read_audio(source: Any, rate: int, limits: MediaLimits, timer: Timer, param: str) -> NDArray[np.float32]:
    """Mono samples at `rate`, from a file, from (samples, their rate), or from samples already at that rate."""
    if isinstance(source, bytes):
        with _opened(source, "audio", limits, param) as (container, stream):
            return _resampled(_decoded(timer.over(container.demux(stream), param)), rate, limits, param)
    samples, own_rate = source if isinstance(source, tuple) and len(source) == 2 else (source, rate)
    try:
        samples, own_rate = _as_floats(np.asarray(as_array(samples))), int(own_rate)
        samples = samples.mean(int(np.argmin(samples.shape))) if samples.ndim == 2 else samples
        is_sound = samples.ndim == 1 and len(samples) and own_rate in _RATES and _is_audible(samples)
    except (TypeError, ValueError, OverflowError):
        is_sound = False
    if not is_sound:
        raise RequestError("audio is a file, or (samples, rate) with finite floats or 8- to 32-bit integers.", param)
    _check_duration(len(samples) / own_rate, limits, param)
    if own_rate == rate:
        return np.asarray(samples, np.float32)
    return _resampled([_frame(samples, own_rate)], rate, limits, param)


def _decoded(packets: Iterable[Any]) -> Iterator[av.AudioFrame]:
    for packet in packets:
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # An MP3 file has no container, so tags at its end, or between joined files, come as packets too.
            if packet.stream.container.format.name != "mp3":
                raise


def wav_file(samples: NDArray[np.float32], rate: int) -> tuple[str, bytes]:
    """A type and a file that holds exactly these samples."""
    file, frame = io.BytesIO(), _frame(samples, rate)
    with av.open(file, "w", format="wav") as container:
        container.mux(container.add_stream("pcm_f32le", rate=rate, layout="mono").encode(frame))
    return "audio/wav", file.getvalue()


def _frame(samples: NDArray[np.float32], rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None]), format="flt", layout="mono")
    frame.sample_rate = rate
    return frame


def _as_floats(samples: NDArray[Any]) -> NDArray[np.float32]:
    kind = samples.dtype.kind
    if kind in "iu" and samples.itemsize <= 4:  # wider integers do not say what their full scale is
        samples = samples / 2.0 ** (8 * samples.itemsize - 1) - (kind == "u")
    elif kind != "f":
        raise TypeError(kind)
    return samples.astype(np.float32)


def _is_audible(samples: NDArray[Any]) -> bool:
    return bool((np.abs(samples) <= _MAX_SAMPLE).all())


def _resampled(frames: Iterable[Any], rate: int, limits: MediaLimits, param: str) -> NDArray[np.float32]:
    pieces, count = [], 0
    # A resampler keeps the form of its first frame, and joined files may differ in theirs.
    for (own_rate, *_), alike in groupby(frames, lambda it: (it.sample_rate, it.format.name, it.layout.name)):
        if own_rate not in _RATES:
            raise RequestError(f"its sample rate must be from {_RATES[0]:,} to {_RATES[-1]:,}. Resample it.", param)
        resampler = av.AudioResampler("fltp", rate=rate)  # FFmpeg's own mix to mono would change the loudness
        for resampled in chain.from_iterable(map(resampler.resample, chain(alike, [None]))):
            pieces.append(resampled.to_ndarray().mean(0))
            count += len(pieces[-1])
            _check_duration(count / rate, limits, param)  # a header can lie
    if not count:
        raise RequestError("it holds no sound.", param)
    samples = np.concatenate(pieces, dtype=np.float32)
    if not _is_audible(samples):
        raise RequestError("its samples are not finite, or far too large.", param)
    return samples


class Clip:
    """A video's size, rate and length, with its frames decoded only when asked for."""

    def __init__(self, source: Any, limits: MediaLimits, timer: Timer, param: str) -> None:
        self._limits = limits
        self._timer = timer
        self._param = param
        self._data = source if isinstance(source, bytes) else b""
        self._pictures: list[Picture] = []
        self.fps = _DEFAULT_FPS
        if isinstance(source, bytes):
            self._read_header()
        else:
            self._take_frames(*(source if isinstance(source, tuple) and len(source) == 2 else (source, {})))
        check_frame(self.size[0], self.size[1], limits.max_pixels, param)
        _check_duration(self.frame_count / self.fps, limits, param)

    @property
    def is_file(self) -> bool:
        return bool(self._data)

    def _read_header(self) -> None:
        with _opened(self._data, "video", self._limits, self._param) as (container, stream):
            codec = stream.codec_context
            check_frame(codec.width, codec.height, self._limits.max_pixels, self._param)
            self.fps = float(stream.average_rate or stream.guessed_rate or _DEFAULT_FPS)
            self.frame_count = 0
            first = None
            for packet in self._timer.over(container.demux(stream), self._param):
                self.frame_count += bool(packet.size) and not packet.is_discard
                first = first or next(iter(packet.decode()), None)  # only a frame says how it is turned
            self._turns = round(first.rotation / 90) % 4  # type: ignore[union-attr]
            self.size = (codec.height, codec.width) if self._turns % 2 else (codec.width, codec.height)

    def _take_frames(self, frames: Any, metadata: Any) -> None:
        fps = metadata.get("fps", _DEFAULT_FPS) if isinstance(metadata, dict) else None
        frames = as_array(frames)
        are_frames = frames.ndim == 4 if isinstance(frames, np.ndarray) else isinstance(frames, list)
        if not (are_frames and len(frames) and isinstance(fps, Real) and 0 < float(fps) < math.inf):
            raise RequestError('video is a file, a list or array of frames, or (frames, {"fps": ...}).', self._param)
        self._pictures = [Picture(frame, self._limits.max_pixels, self._param) for frame in frames]
        self.fps, self.frame_count, self.size = float(fps), len(frames), self._pictures[0].size

    def content(self) -> tuple[bytes, ...]:
        if self._data:
            return b"file", self._data
        return repr(self.fps).encode(), *(field for picture in self._pictures for field in picture.content())

    def frames(self, indices: Sequence[int], background: tuple[int, ...]) -> Iterator[Image.Image]:
        """`indices` do not go down."""
        if not self._data:
            yield from (self._pictures[index].pixels(background) for index in indices)
            return
        with _opened(self._data, "video", self._limits, self._param) as (container, stream):
            decoded = enumerate(self._timer.over(container.decode(stream), self._param))
            position, frame = next(decoded)
            for index in indices:
                while position < index:
                    position, frame = next(decoded, (index, frame))  # a file may end a little before it says
                yield frame.to_image().rotate(90 * self._turns, expand=True)
