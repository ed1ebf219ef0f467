"""Damaged and unusual files, made on the spot."""

import base64
import json
import random

import numpy as np
import pytest
from PIL import Image
from transformers.image_utils import load_image

from foreword import Frontend
from foreword.media import MediaLimits
from foreword.media.streams import Timer, read_audio
from foreword.server import App
from tests.growing import post
from tests.models import data_url, image_bytes, noise, user, write_model
from tests.sounds import moving_frames, sound_bytes, tone, video_bytes, wav_bytes
from tests.test_media import shown

_TEMPLATE = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{{ '<|turn|>' if p.type == 'video' }}{{ '<|see|><|image|><|seen|>' if p.type in ('image', 'audio') }}{% endfor %}{% endfor %}"  # fmt: skip
_TOKENS = {"image_token": "<|image|>", "video_token": "<|turn|>", "audio_token": "<|image|>", "audio_bos_token": "<|see|>", "audio_eos_token": "<|seen|>"}  # fmt: skip
_SEES = {
    "processor_class": "Qwen2VLProcessor",
    "image_processor": {"image_processor_type": "Qwen2VLImageProcessor"},
    "video_processor": {"min_pixels": 3136},
}
_HEARS = {
    "processor_class": "Qwen2AudioProcessor",
    "feature_extractor": {"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 1},
}


def files_of(kind):
    if kind == "image":
        return [image_bytes(noise(), format) for format in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")]
    if kind == "video":
        return [video_bytes(moving_frames(count, 32, 32), 4) for count in (1, 5)]
    forms = [("mp3", "libmp3lame"), ("flac", "flac"), ("mp4", "aac")]
    return [wav_bytes(np.zeros(8000)), *(sound_bytes(tone(seconds=0.5), 16000, *form) for form in forms)]


def damaged(rng, data):
    at = rng.randrange(rng.choice([min(len(data), 200), len(data)]))
    return data[:at] if rng.random() < 0.3 else data[:at] + rng.randbytes(2) + data[at + 2 :]


@pytest.mark.parametrize(("kind", "config"), [("image", _SEES), ("video", _SEES), ("audio", _HEARS)])
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, kind, config):
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<unk>", "extra_special_tokens": _TOKENS}
    write_model(tmp_path, tokenizer_config=named, processor_config=config)
    app = App({"m": Frontend.load(tmp_path, chat_template=_TEMPLATE, media_limits={"max_pixels": 10**6})})

    def outcome(url):
        part = {"type": f"{kind}_url", f"{kind}_url": {"url": url}}
        status, answer = post(app, json.dumps({"messages": [user([part])]}).encode())
        return status, answer.get("error", {}).get("param")

    taken, refused = (200, None), (400, "messages[0].content[0]")
    rng, files = random.Random(0), files_of(kind)
    assert {outcome(data_url(it)) for it in files} == {taken}
    assert {outcome(data_url(damaged(rng, rng.choice(files)))) for _ in range(30)} == {taken, refused}
    wrong = [b"", b"<html>", wav_bytes(np.zeros(0)), wav_bytes(np.zeros(10**5), 10**6)]
    wrong.append(image_bytes(noise()) if kind == "audio" else wav_bytes(tone()))
    assert {outcome(url) for url in [*map(data_url, wrong), data_url(files[0]) + "é", "data:;base64,A"]} == {refused}


def with_late_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = image_bytes(noise(), exif=exif)
    start, end = data.index(b"eXIf") - 4, data.index(b"IDAT") - 4
    return data[:start] + data[end:-12] + data[start:end] + data[-12:]


def test_unusual_images_look_as_in_transformers():
    files = [with_late_exif(), image_bytes(noise(), "GIF", save_all=True, append_images=[noise(seed=1)])]
    for format, mode in [("JPEG", "CMYK"), ("TIFF", "I"), ("TIFF", "YCbCr"), ("PNG", "1"), ("PNG", "P")]:
        files.append(image_bytes(noise().convert(mode), format))
    for data in files:
        assert np.array_equal(shown(data), load_image(base64.b64encode(data).decode()))


def seconds_of(data):
    return len(read_audio(data, 16000, MediaLimits(), Timer(30), "audio")) / 16000


@pytest.mark.parametrize("form", [("mp3", "libmp3lame"), ("adts", "aac")])
def test_joined_sounds_keep_their_length(form):
    joined = b"".join(sound_bytes(tone(rate), rate, *form) for rate in (16000, 44100))
    assert seconds_of(joined) == pytest.approx(2, abs=0.25)  # encoders add silence


def test_a_title_that_is_not_utf8():
    data, title = wav_bytes(tone()), b"LIST\x10\0\0\0INFOINAM\4\0\0\0\xe9t\xe9\0"
    assert seconds_of(data[:36] + title + data[36:]) == 1
