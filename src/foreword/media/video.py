"""Stands in for transformers' video processors that cut a clip into a grid of patches, since those need torchvision.

The checkpoint's own processor still writes the tokens, from the grid that this gives it.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from transformers.video_utils import VideoMetadata

from foreword.media.streams import Clip

_MIN_FRAMES, _MAX_FRAMES, _FPS = 4, 768, 2


@dataclass(frozen=True, slots=True)
class _Kind:
    size: tuple[int, int]
    """The default least and most pixels."""
    shares_pixels: bool
    """Whether those are for the whole clip, not for each frame. Such a kind also samples bare frames."""


# By the class that a checkpoint, or transformers for its model type, names.
KINDS = {
    "Qwen2VLVideoProcessor": _Kind((128 * 28 * 28, 768 * 28 * 28), shares_pixels=False),
    "Qwen3VLVideoProcessor": _Kind((128 * 32 * 32, 768 * 32 * 32), shares_pixels=True),
}


@dataclass(frozen=True, slots=True)
class Plan:
    indices: list[int]
    width: int
    height: int


class GridVideoProcessor:
    def __init__(self, kind: str, config: dict[str, Any], images: Any) -> None:
        self._kind = KINDS[kind]
        self._config = config
        self._images = images
        self.patch_size, self.merge_size, self.temporal_patch_size = (
            config.get(name, getattr(images, name)) for name in ("patch_size", "merge_size", "temporal_patch_size")
        )

    def plan(self, clip: Clip, options: dict[str, Any]) -> Plan:
        indices = self._sample(clip, self._config | options)
        least, most = self._kind.size
        for settings in (self._config, options):
            size = settings.get("size") or {}
            least = settings.get("min_pixels") or size.get("shortest_edge") or least
            most = settings.get("max_pixels") or size.get("longest_edge") or most
        unit = self.patch_size * self.merge_size
        width, height = clip.size
        frames = 1
        if self._kind.shares_pixels:
            frames = math.ceil(len(indices) / self.temporal_patch_size) * self.temporal_patch_size
            if min(width, height) < unit:
                scale = max(unit / height, unit / width)
                width, height = int(width * scale), int(height * scale)
        sides = [round(side / unit) * unit for side in (width, height)]
        if frames * sides[0] * sides[1] > most:
            scale = math.sqrt(frames * height * width / most)
            sides = [max(unit, math.floor(side / scale / unit) * unit) for side in (width, height)]
        elif frames * sides[0] * sides[1] < least:
            scale = math.sqrt(least / (frames * height * width))
            sides = [math.ceil(side * scale / unit) * unit for side in (width, height)]
        return Plan(indices, *sides)

    def _sample(self, clip: Clip, settings: dict[str, Any]) -> list[int]:
        total, step = clip.frame_count, self.temporal_patch_size
        is_asked = "fps" in settings or "num_frames" in settings
        if not settings.get("do_sample_frames", clip.is_file or self._kind.shares_pixels or is_asked):
            return list(range(total))
        count = settings.get("num_frames") or total / clip.fps * (settings.get("fps") or _FPS)
        least = 1 if settings.get("num_frames") else settings.get("min_frames", _MIN_FRAMES)
        count = int(min(max(count, least), settings.get("max_frames", _MAX_FRAMES), total))
        if self._kind.shares_pixels:
            return list(map(int, np.linspace(0, total - 1, count).round()))
        count = max(count // step * step, 1)
        return [int(np.float32(number * (total / count))) for number in range(count)]

    def __call__(self, videos: list[tuple[Clip, Plan]], **_: Any) -> dict[str, Any]:
        """What the processor needs to write a video's tokens. No pixel is read."""
        ((clip, plan),) = videos
        groups = math.ceil(len(plan.indices) / self.temporal_patch_size)
        metadata = VideoMetadata(total_num_frames=clip.frame_count, fps=clip.fps, frames_indices=list(plan.indices))
        grid = [groups, plan.height // self.patch_size, plan.width // self.patch_size]
        return {"video_grid_thw": np.array([grid]), "video_metadata": [metadata]}

    def pixels(self, clip: Clip, plan: Plan, background: tuple[int, ...], normalized: bool) -> NDArray[Any]:
        patch, merge, step = self.patch_size, self.merge_size, self.temporal_patch_size
        size = plan.width, plan.height
        frames = [np.asarray(it.resize(size, Image.Resampling.BICUBIC)) for it in clip.frames(plan.indices, background)]
        video: NDArray[Any] = np.stack(frames + frames[-1:] * (-len(frames) % step))
        if normalized:
            mean, std = (
                np.float32(self._config.get(it, getattr(self._images, it))) for it in ("image_mean", "image_std")
            )
            video = (video * np.float32(1 / 255) - mean) / std
        rows, columns = plan.height // (patch * merge), plan.width // (patch * merge)
        video = video.reshape(-1, step, rows, merge, patch, columns, merge, patch, 3)
        return video.transpose(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 3 * step * patch * patch)
