"""Checks and bounds a request's options for processing and decoding media."""

from collections.abc import Callable, Mapping
from typing import Any

from foreword.errors import RequestError
from foreword.protocol.requests import JsonObject

WHITE = (255, 255, 255)
VIDEO_OPTIONS = frozenset(["fps", "num_frames", "do_sample_frames", "size", "min_pixels", "max_pixels"])
_MAX_PIXELS = 1 << 25
_MAX_LEAST_PIXELS = 1 << 22  # even the smallest file is scaled up to this
_Rule = tuple[Callable[[Any], bool], str]


def _between(low: float, high: float, *kinds: type) -> _Rule:
    return lambda value: type(value) in kinds and low <= value <= high, f"a number from {low:,} to {high:,}"


_FLAG: _Rule = lambda value: type(value) is bool, "true or false"
_RULES: dict[str, _Rule] = {
    **dict.fromkeys(["do_image_splitting", "do_pan_and_scan", "crop_to_patches", "do_sample_frames"], _FLAG),
    "min_pixels": _between(256, _MAX_LEAST_PIXELS, int),
    "max_pixels": _between(256, _MAX_PIXELS, int),
    **dict.fromkeys(["min_patches", "max_patches", "pan_and_scan_max_num_crops"], _between(1, 64, int)),
    "pan_and_scan_min_crop_size": _between(32, 8192, int),
    "pan_and_scan_min_ratio_to_activate": _between(1, 200, int, float),
    "max_soft_tokens": _between(1, 4096, int),
    "fps": _between(0.01, 60, int, float),
    "num_frames": _between(1, 768, int),
}


def check_processor_options(options: JsonObject, known: set[str], default_size: Mapping[str, int]) -> None:
    """Only options whose cost can be bounded are taken, and only if this model's processor has them."""
    # Another kind of edge would be another rule: a short side as long as the longest may be gives a huge image.
    most = dict.fromkeys(default_size, max(default_size.values(), default=0))
    if "shortest_edge" in most:
        most["shortest_edge"] = min(most["shortest_edge"], _MAX_LEAST_PIXELS)

    def is_size(value: Any) -> bool:
        has_keys = isinstance(value, dict) and value and value.keys() <= most.keys()
        return bool(has_keys) and all(type(side) is int and 16 <= side <= most[key] for key, side in value.items())

    rules = {**_RULES, "size": (is_size, f"an object with numbers from 16 up to {most}")}
    for name, value in options.items():
        if name not in rules or name not in known:
            allowed = ", ".join(sorted(rules.keys() & known)) or "none"
            raise RequestError(f"this model takes only these options: {allowed}.", f"mm_processor_kwargs.{name}")
        if not rules[name][0](value):
            raise RequestError(f"it must be {rules[name][1]}.", f"mm_processor_kwargs.{name}")


def background_of(options: JsonObject) -> tuple[int, ...]:
    """The colour behind transparent pixels, from vLLM's `media_io_kwargs`."""
    match options:
        case {"image": {"rgba_background_color": [_, _, _] as colour, **others}, **more} if not (others or more):
            if all(type(value) is int and 0 <= value <= 255 for value in colour):
                return tuple(colour)
        case _ if not any(options.values()):
            return WHITE
    raise RequestError('only {"image": {"rgba_background_color": [R, G, B]}} is supported.', "media_io_kwargs")
