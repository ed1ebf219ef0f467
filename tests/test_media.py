"""Media, on a small model with LLaVA's processor."""

import base64
import io
import subprocess
import sys
import time
import zlib
from pathlib import Path

import av
import msgspec
import numpy as np
import pytest
from PIL import Image, ImageOps

from foreword import Frontend, RequestError
from foreword.media import MediaLimits
from foreword.media.fetch import Fetcher
from foreword.media.images import Picture
from foreword.media.streams import Clip, Timer, read_audio
from tests.models import (
    PARTS_TEMPLATE,
    PLAIN_TEMPLATE,
    data_url,
    image_bytes,
    image_part,
    noise,
    oracle_ids,
    text_parts,
    user,
)
from tests.sounds import moving_frames, sound_bytes, tone, video_bytes, wav_bytes

PAD = 6
WHITE = (255, 255, 255)


def chat(front, *parts, **fields):
    return front.chat({"messages": [user(list(parts))], **fields}, tensors=True)


def refusal(front, *parts, **fields):
    with pytest.raises(RequestError) as caught:
        chat(front, *parts, **fields)
    return caught.value


def shown(data):
    return Picture(data, 10**6, "image").pixels(WHITE)


class TestPlaces:
    def test_images_keep_their_place_and_hint(self, seeing):
        a, b = text_parts("a", "b")
        prompt = chat(seeing, a, image_part(noise(), modalities="multi-images"), b, image_part(noise(seed=1), uuid="u"))
        assert prompt.token_ids.tolist() == oracle_ids(prompt.text.replace("<|image|>", "<|image|>" * 4))
        assert "a<|see|><|image|><|seen|>b<|see|>" in prompt.text
        places = [at for item in prompt.media for at in range(item.offset, item.offset + item.length)]
        assert places == np.flatnonzero(prompt.token_ids == PAD).tolist()
        assert [(it.modalities, it.uuid) for it in prompt.media] == [("multi-images", None), (None, "u")]

    def test_a_quoted_placeholder_is_text(self, seeing):
        prompt = chat(seeing, *text_parts("<|image|>"), image_part(noise()))
        assert np.count_nonzero(prompt.token_ids == PAD) == 4

    def test_in_given_ids_only_placeholders_change(self, seeing):
        letters = [id for letter in "the" for id in oracle_ids(letter)]
        for pads in ([PAD], [PAD] * 4):
            prompt = seeing.prepare({"prompt_token_ids": letters + pads, "multi_modal_data": {"image": noise()}})
            assert prompt.token_ids.tolist() == letters + [PAD] * 4

    @pytest.mark.parametrize("text", ["none", "<|image|> <|image|>"])
    def test_each_item_needs_one_placeholder(self, seeing, text):
        with pytest.raises(RequestError, match="placeholders for 1 items"):
            seeing.prepare({"prompt": text, "multi_modal_data": {"image": noise()}})

    @pytest.mark.parametrize(
        "template",
        [PLAIN_TEMPLATE, "{% for m in messages %}{% for p in m.content %}{{ p.text }}{{ '<|image|>' if p.type == 'image' and loop.last }}{% endfor %}{% endfor %}"],
    )  # fmt: skip
    def test_an_image_that_the_template_drops_is_refused(self, vision_folder, template):
        error = refusal(Frontend.load(vision_folder, chat_template=template), image_part(noise()), image_part(noise()))
        assert (error.code, error.param) == ("content_dropped", "messages[0].content[0]")

    def test_truncation_never_cuts_an_item(self, seeing):
        parts = [*text_parts("some words first"), image_part(noise())]
        whole = chat(seeing, *parts)
        tail = whole.length - whole.media[0].offset
        cut = chat(seeing, *parts, truncate_prompt_tokens=tail, truncation_side="left")
        assert (cut.length, cut.media[0].offset, cut.token_ids[0]) == (tail, 0, PAD)
        error = refusal(seeing, *parts, truncate_prompt_tokens=tail - 1, truncation_side="left")
        assert error.param == "truncate_prompt_tokens"

    def test_counting_reads_only_the_header(self, seeing):
        part = image_part(image_bytes(noise())[:200])
        count = chat(seeing, image_part(noise())).length
        assert seeing.tokenize({"messages": [user([part])]}).count == count
        assert len(seeing.generate_request(chat(seeing, part, mm_payload="none")).token_ids) == count
        assert "not a whole image" in str(refusal(seeing, part))


class TestPixels:
    @pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
    @pytest.mark.parametrize("orientation", range(1, 9))
    def test_exif(self, format, orientation):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = image_bytes(noise(24, 16), format, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert Picture(data, 10**6, "image").size == expected.size == ((16, 24) if orientation > 4 else (24, 16))
        assert np.array_equal(shown(data), expected)

    @pytest.mark.parametrize(
        ("image", "format", "options", "colour"),
        [
            (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", {}, WHITE),
            (Image.new("LA", (4, 4), (0, 128)), "PNG", {}, (127, 127, 127)),
            (Image.new("P", (4, 4), 0), "GIF", {"transparency": 0}, WHITE),
            (Image.new("RGB", (4, 4), (1, 2, 3)), "PNG", {"transparency": (1, 2, 3)}, WHITE),
            (Image.new("I;16", (4, 4), 0x8080), "PNG", {}, (128, 128, 128)),
            (Image.new("I;16", (4, 4), 7), "PNG", {"transparency": 7}, WHITE),
            (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "TIFF", {}, (0, 255, 255)),
        ],
    )
    def test_colours(self, image, format, options, colour):
        assert shown(image_bytes(image, format, **options)).getpixel((0, 0)) == colour

    def test_every_form_of_an_image_gives_the_same_tensors(self, seeing, tmp_path):
        image = noise()
        image.save(path := tmp_path / "a.png")
        forms = [image, np.asarray(image), np.asarray(image).transpose(2, 0, 1) / 255, path, path.read_bytes()]
        prompt = seeing.prepare({"prompt": "<|image|>" * 5, "multi_modal_data": {"image": forms}})
        assert len({item.tensors["pixel_values"].tobytes() for item in prompt.media}) == 1

    @pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (44100, 2), (16000, 2)])
    def test_audio_is_resampled(self, rate, channels):
        for source in (wav_bytes(tone(rate), rate, channels), (tone(rate), rate)):
            samples = read_audio(source, 16000, MediaLimits(), Timer(30), "audio")
            assert len(samples) == 16000
            assert np.abs(samples - tone())[100:-100].max() < 1e-3

    @pytest.mark.parametrize(("kind", "scale", "middle"), [(np.uint8, 128, 128), (np.int16, 2**15, 0)])
    def test_integer_samples(self, kind, scale, middle):
        samples = read_audio(np.rint(tone() * scale + middle).astype(kind), 16000, MediaLimits(), Timer(30), "audio")
        assert np.abs(samples - tone()).max() < 0.01

    def test_plain_integers_are_eight_bit_pixels(self):
        grey = noise().convert("L")
        assert np.array_equal(shown(np.asarray(grey, np.int32)), grey.convert("RGB"))
        assert np.array_equal(shown(np.asarray(noise(), np.int64)), noise())

    def test_a_turned_mp4(self):
        frames, file = moving_frames(3, 64, 32), io.BytesIO()
        with av.open(file, "w", format="mp4") as container:
            stream = container.add_stream("libx264", rate=3, width=64, height=32)
            stream.set_display_rotation(90)  # counter-clockwise
            for frame in [*(av.VideoFrame.from_ndarray(it, format="rgb24") for it in frames), None]:
                container.mux(stream.encode(frame))
        clip = Clip(file.getvalue(), MediaLimits(), Timer(30), "video")
        assert clip.size == (32, 64)
        assert np.abs(np.asarray(next(clip.frames([2], WHITE)), int) - np.rot90(frames[2])).mean() < 10

    def test_video_frames(self):
        frames = moving_frames(6, 32, 24)
        clip = Clip(video_bytes(frames, 3), MediaLimits(), Timer(30), "video")
        assert (clip.size, clip.fps, clip.frame_count) == ((32, 24), 3, 6)
        assert np.array_equal([np.asarray(it) for it in clip.frames([0, 2, 2, 5], WHITE)], frames[[0, 2, 2, 5]])


class TestIdentity:
    def test_a_hash_covers_content_and_options(self, seeing):
        part = image_part(noise())
        prompts = [
            chat(seeing, part),
            chat(seeing, image_part(noise(seed=1))),
            chat(seeing, part, mm_processor_kwargs={"size": {"shortest_edge": 20}}),
            chat(seeing, part, media_io_kwargs={"image": {"rgba_background_color": [0, 0, 0]}}),
        ]
        assert len({it.media[0].hash for it in prompts}) == 4

    def test_bytes_after_a_file_cannot_pose_as_options(self, seeing):
        data, options = image_bytes(noise()), {"size": {"shortest_edge": 20}}
        written = [msgspec.json.encode(it) for it in (options, [options, WHITE])]
        posing = {chat(seeing, image_part(data + it)).media[0].hash for it in written}
        assert chat(seeing, image_part(data), mm_processor_kwargs=options).media[0].hash not in posing

    def test_another_process_without_torch_gives_the_same_hash(self, seeing, vision_folder, tmp_path):
        noise().save(path := tmp_path / "a.png")
        program = f"""
import sys; sys.modules["torch"] = None
import pathlib, foreword
data = {{"image": pathlib.Path({str(path)!r})}}
print(foreword.Frontend.load({str(vision_folder)!r}).prepare({{"prompt": "<|image|>", "multi_modal_data": data}}).media[0].hash)"""
        printed = subprocess.check_output([sys.executable, "-c", program], text=True)
        assert printed.strip() == chat(seeing, image_part(path.read_bytes())).media[0].hash

    def test_the_cache_counts_and_is_kept_apart_by_salt(self, vision_folder):
        front = Frontend.load(vision_folder)
        for salt in ("a", "a", "b"):
            chat(front, image_part(noise()), image_part(noise(seed=1)), cache_salt=salt)
        counts = {"requests": 3, "queries": 6, "hits": 2, "cleared": False}
        assert front.media_cache_stats() == {"total": counts, "since_last_read": counts}
        front.clear_media_cache()
        chat(front, image_part(noise()), cache_salt="a")
        assert front.media_cache_stats() == {
            "total": {"requests": 4, "queries": 7, "hits": 2, "cleared": True},
            "since_last_read": {"requests": 1, "queries": 1, "hits": 0, "cleared": True},
        }

    def test_a_render_processes_an_item_once(self, vision_folder):
        front = Frontend.load(vision_folder)
        front.generate_request(front.chat({"messages": [user([image_part(noise())])]}))
        assert front.media_cache_stats()["total"]["queries"] == 1

    def test_reusing_a_buffer_does_not_poison_the_cache(self, seeing):
        def prepared(image, salt, **options):
            given = {"prompt": "<|image|>", "multi_modal_data": {"image": image}, "cache_salt": salt}
            return seeing.prepare(given, **options).media[0]

        buffer = np.array(noise())
        late = prepared(buffer, "reused", mm_payload="none")
        buffer[:] = 0
        assert np.array_equal(late.tensors["pixel_values"], prepared(noise(), "fresh").tensors["pixel_values"])

    def test_the_cache_is_bounded(self, vision_folder):
        front = Frontend.load(vision_folder, mm_processor_cache_gb=1e-4)
        for seed in [*range(30), 29, 0]:
            chat(front, image_part(noise(seed=seed)))
        assert front.media_cache_stats()["total"]["hits"] == 1

    def test_a_uuid_neither_poisons_nor_reveals(self, seeing):
        mine, yours = (chat(seeing, image_part(noise(seed=n), uuid="u"), cache_salt=f"s{n}").media[0] for n in (1, 2))
        assert mine.hash != yours.hash
        alone = {"type": "image_url", "image_url": None, "uuid": "u"}
        assert chat(seeing, alone, cache_salt="s1").media[0].hash == mine.hash
        for seed in (1, 2):
            assert chat(seeing, image_part(noise(seed=seed), uuid="u")).media[0].hash == (mine, yours)[seed - 1].hash
        for salt in (None, "s3"):
            assert "send its data" in str(refusal(seeing, alone, cache_salt=salt))


class TestRefusals:
    @pytest.mark.parametrize(
        ("limits", "reason"),
        [({"max_items": 1}, "1 media items"), ({"max_pixels": 1000}, "40x30"), ({"max_bytes": 5000}, "too large")],
    )
    def test_limits(self, vision_folder, limits, reason):
        assert reason in str(refusal(Frontend.load(vision_folder, media_limits=limits), *[image_part(noise())] * 2))

    def test_images_share_a_limit_on_pixels(self, vision_folder):
        front = Frontend.load(vision_folder, media_limits={"max_pixels": 40 * 30})
        assert refusal(front, *[image_part(noise())] * 9).param == "messages[0].content[8]"

    def test_a_huge_size_is_refused_from_the_header(self, seeing):
        data = image_bytes(noise())
        header = b"IHDR" + (9000).to_bytes(4) * 2 + data[24:29]
        part = image_part(data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:])
        assert "9000x9000" in str(refusal(seeing, part))

    def test_duration(self):
        with pytest.raises(RequestError, match="longer than"):
            read_audio(wav_bytes(tone(seconds=2)), 16000, MediaLimits(max_seconds=1), Timer(30), "audio")
        with pytest.raises(RequestError, match="longer than"):
            Clip(video_bytes(moving_frames(6, 32, 24), 3), MediaLimits(max_seconds=1), Timer(30), "video")

    @pytest.mark.parametrize(
        "options",
        [
            {"size": {"shortest_edge": 10**5}},
            {"size": {"height": 20, "width": 20}},
            {"size": 1},
            {"return_tensors": "pt"},
        ],
    )
    def test_processor_options(self, seeing, options):
        assert refusal(seeing, image_part(noise()), mm_processor_kwargs=options).param.startswith("mm_processor_kwargs")

    @pytest.mark.parametrize("url", ["data:,", "data:image/png;base64,A", "data:", "", "a.png", data_url(b"GIF89a")])
    def test_what_is_no_image(self, seeing, url):
        assert refusal(seeing, image_part(url)).param == "messages[0].content[0]"

    @pytest.mark.parametrize(
        "image", [Image.open(io.BytesIO(image_bytes(noise())[:200])), io.BytesIO(), Path("\0"), np.full((9, 9), np.nan)]
    )
    def test_objects_that_are_no_image(self, seeing, image):
        with pytest.raises(RequestError) as caught:
            seeing.prepare({"prompt": "<|image|>", "multi_modal_data": {"image": image}})
        assert caught.value.param == "prompt.multi_modal_data.image[0]"

    @pytest.mark.parametrize("key", ["multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs"])
    def test_an_array_for_an_object(self, seeing, key):
        with pytest.raises(RequestError) as caught:
            seeing.prepare({"prompt": "<|image|>", key: np.asarray(noise())})
        assert caught.value.param == f"prompt.{key}"

    @pytest.mark.parametrize(
        "audio",
        [
            sound_bytes(tone() * np.nan, 16000, "wav", "pcm_f32le"),
            tone() * 1e38,
            tone() * 1j,
            np.arange(99),
            (tone(), np.inf),
        ],
        ids=["nan", "huge", "complex", "int64", "rate"],
    )
    def test_what_is_no_sound(self, audio):
        with pytest.raises(RequestError, match="finite"):
            read_audio(audio, 16000, MediaLimits(), Timer(30), "audio")

    @pytest.mark.parametrize("video", [np.array(1), np.asarray(noise()), ([noise()], {"fps": np.inf})])
    def test_what_is_no_video(self, video):
        with pytest.raises(RequestError, match="video is a file"):
            Clip(video, MediaLimits(), Timer(30), "video")

    def test_items_share_the_time(self, vision_folder, monkeypatch):
        monkeypatch.setattr(Fetcher, "fetch", lambda *_: time.sleep(1.1) or image_bytes(noise()))
        front = Frontend.load(vision_folder, media_limits={"timeout": 1})
        assert refusal(front, *[image_part(noise())] * 2).param == "messages[0].content[1]"

    def test_a_model_for_text(self, load):
        error = refusal(load(PARTS_TEMPLATE), image_part(noise()))
        assert "text only" in str(error)


class TestFiles:
    def part(self, data):
        return {"type": "file", "file": {"filename": "a.txt", "file_data": base64.b64encode(data).decode()}}

    @pytest.mark.parametrize("data", ["é\nb".encode(), "é\r\nb".encode("utf-8-sig")])
    def test_text_is_inlined(self, front, data):
        assert "[File: a.txt]\né\nb\n[End of file]" in chat(front, self.part(data)).text

    def test_base64_is_read_whole_or_refused(self, front):
        text = "a???b>>>" * 20
        for data in (base64.urlsafe_b64encode(text.encode()).rstrip(b"="), base64.encodebytes(text.encode())):
            assert text in chat(front, {"type": "file", "file": {"file_data": data.decode()}}).text
        assert "not valid base64" in str(refusal(front, {"type": "file", "file": {"file_data": "???!!!"}}))

    def test_its_text_stays_text(self, front):
        counts = [np.count_nonzero(chat(front, self.part(data)).token_ids == 4) for data in (b"a", b"<|end|>")]
        assert counts[0] == counts[1]

    @pytest.mark.parametrize("data", [b"%PDF-1.7", b"\x89PNG", b"a\0"])
    def test_others_are_refused(self, front, data):
        assert refusal(front, self.part(data)).param == "messages[0].content[0].file"
