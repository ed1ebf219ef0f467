"""Media on real checkpoints' files, against transformers' processors on their Pillow path."""

import base64
import io
import json
import shutil
import zlib
from functools import cache

import msgspec
import numpy as np
import pytest
import transformers
from PIL import Image, ImageOps

from foreword import Frontend, RequestError
from tests.models import data_url, image_part, noise, text_parts, user
from tests.sounds import moving_frames, video_bytes
from tests.wide import corpus

pytestmark = corpus.needs_corpus
MODELS = ["smolvlm", "qwen2.5-vl", "qwen3.8", "llava-1.5", "gemma-3"]
SIZES = [(1, 1), (27, 29), (512, 512), (513, 511), (2050, 90), (60, 1500), (1920, 1080), (333, 777)]


@cache
def load(model):
    folder = corpus.CORPUS / "models" / model
    return Frontend.load(folder, max_model_len=10**6), reference_processor(folder)


def reference_processor(folder):
    """Video processors need torchvision, so the class is taken without its own."""
    configs = [json.loads(path.read_text()) for path in sorted(folder.glob("*processor_config.json"))]
    whole = getattr(transformers, next(it["processor_class"] for it in configs if "processor_class" in it))
    attributes = classmethod(lambda _: [name for name in whole.get_attributes() if name != "video_processor"])
    return type(whole.__name__, (whole,), {"get_attributes": attributes}).from_pretrained(folder, backend="pil")


def as_viewed(data):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    if image.mode == "I;16":
        image = Image.fromarray((np.asarray(image) // 256).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def assert_same(model, sent, images, **options):
    front, processor = load(model) if isinstance(model, str) else model
    parts = [part for it in sent for part in (image_part(it), *text_parts("\nWhat is this?\n"))]
    prompt = front.chat({"messages": [user(parts)], "mm_processor_kwargs": options})
    plain = [{"type": "image"} if "image_url" in part else part for part in parts]
    text = processor.apply_chat_template([user(plain)], add_generation_prompt=True)
    expected = processor(text=[text], images=[images], add_special_tokens=False, return_tensors="np", **options)
    ours = prompt.model_inputs()
    assert ours.keys() == expected.keys()
    for name, value in expected.items():
        assert ours[name].shape == value.shape, name
        assert np.abs(ours[name] - value).max() <= 1e-5, name
    embedded = np.zeros(prompt.length, bool)
    for item in prompt.media:
        embedded[item.offset : item.offset + item.length] = True if item.is_embed is None else item.is_embed
    token = getattr(processor.tokenizer, "image_token", None) or str(processor.image_token)
    assert np.array_equal(embedded, expected["input_ids"][0] == processor.tokenizer.convert_tokens_to_ids(token))


@pytest.mark.parametrize("model", MODELS)
def test_the_corpus_images(model):
    for path in sorted((corpus.CORPUS / "images").iterdir()):
        assert_same(model, [path.read_bytes()], [as_viewed(path.read_bytes())])


@pytest.mark.parametrize("model", MODELS)
def test_many_sizes_two_at_a_time(model):
    for sizes in zip(SIZES[::2], SIZES[1::2], strict=True):
        images = [noise(*size) for size in sizes]
        assert_same(model, images, images)


@pytest.mark.parametrize("model", MODELS[:3])
def test_counts_from_the_header(model):
    front, processor = load(model)
    for width, height in np.random.default_rng(0).integers(20, 2300, (12, 2)).tolist():
        image, text = Image.new("RGB", (width, height)), str(processor.image_token)
        expected = processor(text=[text], images=[[image]], do_rescale=False, do_normalize=False)["input_ids"][0]
        prompt = front.prepare({"prompt": text, "multi_modal_data": {"image": image}}, mm_payload="none")
        assert prompt.token_ids.tolist() == list(expected)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("smolvlm", {"do_image_splitting": False}),
        ("smolvlm", {"size": {"longest_edge": 1024}}),
        ("qwen2.5-vl", {"min_pixels": 3136, "max_pixels": 50176}),
        ("gemma-3", {"do_pan_and_scan": True}),
    ],
)
def test_options(model, options):
    assert_same(model, [noise(900, 300)], [noise(900, 300)], **options)


@pytest.mark.parametrize(
    ("model", "processor"), [("qwen2.5-vl", "qwen2-vl-finetune"), ("qwen3.8", "qwen3-vl-embedding-8b")]
)
def test_other_processor_configs(tmp_path, model, processor):
    for source in (f"models/{model}", f"processors/{processor}"):
        for path in (corpus.CORPUS / source).iterdir():
            if path.name != "config.json" or source.startswith("models"):
                shutil.copyfile(path, tmp_path / path.name)
    assert_same((Frontend.load(tmp_path), reference_processor(tmp_path)), [noise(1500, 1100)], [noise(1500, 1100)])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("smolvlm", {"size": {"shortest_edge": 2048}}),
        ("qwen2.5-vl", {"min_pixels": 1 << 25}),
        ("qwen2.5-vl", {"size": {"shortest_edge": 12_000_000}}),
    ],
)
def test_options_cannot_blow_up_a_small_image(model, options):
    with pytest.raises(RequestError) as caught:
        load(model)[0].tokenize({"messages": [user([image_part(noise())])], "mm_processor_kwargs": options})
    assert caught.value.param.startswith("mm_processor_kwargs")


# As `_get_mm_fields_config` of vLLM's models has them.
@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("llava-1.5", {"pixel_values": ([3, 336, 336], "batched")}),
        ("gemma-3", {"pixel_values": ([1, 3, 896, 896], "flat"), "num_patches": ([], "batched")}),
    ],
)
def test_fields_for_vllm(model, fields):
    front = load(model)[0]
    (data,) = front.generate_request(front.chat({"messages": [user([image_part(noise())])]})).features["kwargs_data"][
        "image"
    ]
    ours = msgspec.msgpack.decode(base64.b64decode(data))
    assert {name: (it["data"][1], it["field"][0]) for name, it in ours.items()} == fields


# Recorded from transformers 5.27 with torchvision, at two frames a second: the grid, and the CRC-32 of the ids' list.
@pytest.mark.parametrize(
    ("model", "clip", "grid", "checksum"),
    [
        ("qwen2.5-vl", (12, 96, 64, 3), [4, 4, 6], 1487055095),
        ("qwen2.5-vl", (7, 450, 330, 1), [3, 24, 32], 1685034174),
        ("qwen2.5-vl", (50, 200, 120, 10), [5, 8, 14], 433304418),
        ("qwen2.5-vl", (3, 40, 20, 5), [1, 4, 6], 621232983),
        ("qwen3.8", (12, 96, 64, 3), [4, 4, 6], 3810175673),
        ("qwen3.8", (7, 450, 330, 1), [4, 20, 28], 3982332571),
        ("qwen3.8", (50, 200, 120, 10), [5, 8, 12], 1271804922),
        ("qwen3.8", (3, 40, 20, 5), [2, 2, 4], 3831418006),
    ],
)
def test_video(model, clip, grid, checksum):
    part = {"type": "video_url", "video_url": {"url": data_url(video_bytes(moving_frames(*clip[:3]), clip[3]))}}
    prompt = load(model)[0].chat({"messages": [user([part, *text_parts("Hi")])]})
    assert prompt.media[0].tensors["video_grid_thw"].tolist() == [grid]
    assert zlib.crc32(str(prompt.token_ids.tolist()).encode()) == checksum


@pytest.mark.parametrize("model", ["qwen2.5-vl", "qwen3.8"])
def test_a_still_video_has_the_pixels_of_its_image(model):
    (front, processor), image = load(model), noise(450, 330)
    prompt = front.prepare({"prompt": "<|video_pad|>", "multi_modal_data": {"video": [image, image]}})
    expected = processor.image_processor([image], return_tensors="np")["pixel_values"]
    assert np.abs(prompt.media[0].tensors["pixel_values_videos"] - expected).max() <= 1e-5
