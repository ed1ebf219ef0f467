"""The checkpoint's own processor from transformers, run on one item at a time, on Pillow and NumPy."""

import inspect
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image

from foreword.checkpoint.files import read_object
from foreword.errors import RequestError
from foreword.media.item import Tensors
from foreword.media.layout import Layout
from foreword.media.options import VIDEO_OPTIONS
from foreword.media.streams import Clip
from foreword.media.video import KINDS, GridVideoProcessor, Plan
from foreword.protocol.requests import JsonObject
from foreword.tokenizer import Tokenizer

CONFIG_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_TEXT_OUTPUTS = ("input_ids", "token_type_ids")
_FAILURES = (ValueError, TypeError, ArithmeticError, LookupError, ImportError)
_RAW_PIXELS = {"do_rescale": False, "do_normalize": False}
_TILING = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches")


def _load(folder: Path, configs: list[JsonObject], model_type: str) -> Any:
    """Like AutoProcessor, but without the video part and with no code from the checkpoint."""
    # transformers would load that second model by name, and offer to run its code.
    if any("audio_tokenizer" in it for it in configs) or (folder / "audio_tokenizer_config.json").exists():
        raise ValueError("it needs a model of its own as an audio tokenizer, which is not supported.")
    auto: Any = import_module("transformers.models.auto.processing_auto")
    named = (config.get("processor_class") for config in (*configs, read_object(folder / "tokenizer_config.json")))
    whole = getattr(transformers, next(filter(None, named), None) or auto.PROCESSOR_MAPPING_NAMES[model_type])
    parts = [name for name in whole.get_attributes() if name != "video_processor"]
    options: JsonObject = {"backend": "pil"} if "image_processor" in parts else {}
    if parts != whole.get_attributes():  # a part that is given is not loaded, and the others keep their positions
        options["video_processor"] = False
    unchecked: Any = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    processor = unchecked.from_pretrained(folder, trust_remote_code=False, local_files_only=True, **options)
    unchecked.get_attributes = classmethod(lambda _: parts)
    vars(processor).pop("video_processor", None)
    return processor


class Processor:
    def __init__(self, folder: Path, config: JsonObject, tokenizer: Tokenizer) -> None:
        self.configs = image_config, own_config, video_config = [read_object(folder / name) for name in CONFIG_FILES]
        self._config = config
        self._tokenizer = tokenizer
        self._added_ids = np.array([token.id for text, token in tokenizer.added.items() if text.strip("▁ \n\t")])
        self._hf = _load(folder, self.configs, config.get("model_type", ""))
        self.images = getattr(self._hf, "image_processor", None)
        self.audio: Any = getattr(self._hf, "feature_extractor", None) or getattr(self._hf, "audio_processor", None)
        self.videos = self._video_processor(video_config or own_config.get("video_processor") or image_config)

    def _video_processor(self, config: JsonObject) -> GridVideoProcessor | None:
        if "video_processor" not in inspect.signature(type(self._hf).__init__).parameters:
            return None
        # Without its own config, a video processor is the twin of the image processor.
        twin = type(self.images).__name__.removesuffix("Pil").replace("Image", "Video")
        kind = config.get("video_processor_type") or twin
        if kind not in KINDS or not hasattr(self._hf, "replace_video_token"):
            return None
        self._hf.video_processor = videos = GridVideoProcessor(kind, config, self.images)
        return videos

    @property
    def tiles_images(self) -> bool:
        return any(name in self.known_options for name in _TILING)

    @cached_property
    def image_options(self) -> set[str]:
        return set(getattr(getattr(self.images, "valid_kwargs", None), "__annotations__", ()))

    @cached_property
    def known_options(self) -> set[str]:
        return self.image_options | (VIDEO_OPTIONS if self.videos else set())

    @cached_property
    def default_size(self) -> dict[str, int]:
        return {key: value for key, value in dict(getattr(self.images, "size", None) or {}).items() if value}

    @cached_property
    def max_samples(self) -> int | None:
        """A feature extractor cuts longer audio without a word."""
        limit = inspect.signature(self.audio.__call__).parameters.get("max_length")
        most = getattr(self.audio, "n_samples", None) or (limit and limit.default)
        return most if isinstance(most, int) else None

    def placeholder(self, modality: str) -> str | None:
        token = getattr(self._hf, f"{modality}_token", None)
        return None if token is None else str(token)

    def for_images(self, options: JsonObject) -> JsonObject:
        chosen = {name: value for name, value in options.items() if name in self.image_options}
        edges = {"shortest_edge": chosen.pop("min_pixels", None), "longest_edge": chosen.pop("max_pixels", None)}
        if any(edges.values()) or "size" in chosen:  # transformers ignores or refuses one edge without the other
            chosen["size"] = self.default_size | chosen.get("size", {}) | {key: it for key, it in edges.items() if it}
        return chosen

    def _run(self, modality: str, data: Any, options: JsonObject, param: str, form: str = "{0}") -> JsonObject:
        """`form` is the text, with the item at each {0}."""
        token, count = self.placeholder(modality), form.count("{0}")
        try:
            if token is None:  # the item goes to an encoder, and has no place in the text
                return dict(self.audio(data, sampling_rate=self.audio.sampling_rate, return_tensors="np"))
            given = {"images": [[data] * count]} if modality == "image" else {"audio": [data] * count}
            if modality == "audio":
                options = {"sampling_rate": self.audio.sampling_rate}
            text = [form.format(token)]
            return dict(self._hf(text=text, **given, **options, add_special_tokens=False, return_tensors="np"))
        except _FAILURES as error:
            raise RequestError(f"this model's processor cannot take it: {str(error)[:300]}", param) from None

    def tensors(self, modality: str, data: Any, options: JsonObject, normalized: bool, param: str) -> Tensors:
        raw = {} if normalized or modality != "image" else _RAW_PIXELS
        output = self._run(modality, data, options | raw, param)
        tensors = {key: np.asarray(value) for key, value in output.items() if not key.endswith(_TEXT_OUTPUTS)}
        tensors.pop("attention_mask", None)
        if raw:
            tensors["pixel_values"] = tensors["pixel_values"].astype(np.uint8, copy=False)
        return tensors

    def layout(self, modality: str, data: Any, options: JsonObject, param: str) -> Layout:
        raw = _RAW_PIXELS if modality == "image" else {}
        output = self._run(modality, data, options | raw, param)
        fields = {key: np.asarray(value)[0] for key, value in output.items() if key.endswith("token_type_ids")}
        return self._layout(modality, np.asarray(output["input_ids"][0], np.uint32), fields, param)

    def _layout(
        self, modality: str, ids: Any, fields: Tensors, param: str, wrapper: tuple[int, int] | None = None
    ) -> Layout:
        placeholder = self._tokenizer.token_id(self.placeholder(modality) or "")
        if placeholder is None:
            raise RequestError(f"this model's {modality} placeholder is not in its vocabulary.", param)
        declared = (self._config.get(f"{modality}_token_{it}") for it in ("id", "index"))
        embedded = next((it for it in declared if it is not None), placeholder)
        # A video's range takes in the timestamp before its first frame.
        added = np.flatnonzero(np.isin(ids, self._added_ids))
        if not len(added) or (modality == "audio" and embedded not in ids):
            raise RequestError("it is too short or small to give a single token.", param)
        start, end = 0 if modality == "video" else added[0], added[-1] + 1
        is_embed = ids[start:end] == embedded
        return Layout(
            placeholder,
            ids[start:end],
            None if is_embed.all() or not is_embed.any() else is_embed,
            {key: value[start:end] for key, value in fields.items()},
            tuple(ids[:start].tolist()),
            tuple(ids[end:].tolist()),
            wrapper,
        )

    def video_layout(self, clip: Clip, plan: Plan, param: str) -> tuple[Layout, Tensors]:
        """The tokens, and all tensors but the pixels."""
        hf, token = self._hf, self.placeholder("video")
        data: Any = hf.video_processor([(clip, plan)])
        try:
            text = hf.replace_video_token(data, video_idx=0)
        except _FAILURES:  # it needs more than a grid, such as the sound track
            raise RequestError("video is not supported for this model. Send its frames as images.", param) from None
        ends = [getattr(hf, f"vision_{end}_token", "") for end in ("start", "end")]
        replaced = hf.get_text_with_replacements([f"{ends[0]}{token}{ends[1]}"], videos_replacements=[text])[0][0]
        first, last = (self._tokenizer.token_id(end) for end in ends)
        wrapper = (first, last) if replaced == text and first is not None and last is not None else None
        ids = self._tokenizer.encode(text)
        fields = {"mm_token_type_ids": np.array(hf.create_mm_token_type_ids([ids])[0])}
        (metadata,), step = data.pop("video_metadata"), hf.video_processor.temporal_patch_size
        if "second_per_grid_ts" in hf.model_input_names:
            data["second_per_grid_ts"] = np.array([step / metadata.sampled_fps], np.float32)
        elif hasattr(hf, "_calculate_timestamps"):
            data["timestamps"] = np.array([hf._calculate_timestamps(list(plan.indices), clip.fps, step)])
        return self._layout("video", ids, fields, param, wrapper), data

    def size_signature(self, size: tuple[int, int], options: JsonObject) -> tuple[Any, ...] | None:
        """What the processor can say of an image from its size: the count of tokens first."""
        width, height = size
        try:
            count = self._hf._get_num_multimodal_tokens(image_sizes=[(height, width)], **options)["num_image_tokens"][0]
        except Exception:  # this private method is missing from some processors, and broken in others
            return None
        patches = getattr(self.images, "get_number_of_image_patches", None) if self.tiles_images else None
        return int(count), patches and patches(height, width, options)

    def check_separable(self, count: int, param: str) -> None:
        """Items are processed one by one, which would give wrong tokens where the processor looks beyond the item."""
        if not self._keeps_text:
            raise RequestError("this model's processor rewrites the text around an image: it is not supported.", param)
        if count > 1 and not self._keeps_images_apart:
            raise RequestError("this model's processor treats several images as a whole. Send one.", param)

    def _probe(self, form: str) -> JsonObject:
        """On a small blank, and without tiles to be quick."""
        options = {name: False for name in _TILING if name in self.image_options}
        return self._run("image", Image.new("RGB", (64, 64)), options, "messages", form)

    @cached_property
    def _keeps_text(self) -> bool:
        text = self._hf.tokenizer.decode(self._probe("a{0}b")["input_ids"][0]).lstrip()
        return bool(text.startswith("a") and text.endswith("b"))

    @cached_property
    def _one_and_two(self) -> tuple[JsonObject, JsonObject]:
        return self._probe("{0}"), self._probe("{0}{0}")

    @cached_property
    def _keeps_images_apart(self) -> bool:
        one, two = (np.count_nonzero(np.isin(it["input_ids"], self._added_ids)) for it in self._one_and_two)
        return bool(two == 2 * one)

    @cached_property
    def batch_axes(self) -> dict[str, int]:
        """The axis along which each tensor of an image grows with a second image."""
        if self.images is None:
            return {}
        one, two = self._one_and_two
        return {key: int(np.argmax(np.not_equal(np.shape(it), np.shape(two[key])))) for key, it in one.items()}
