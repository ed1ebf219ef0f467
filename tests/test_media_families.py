"""What sets the families of processor apart, and what vLLM expects of each."""

import base64
import io
import itertools
import json
from types import SimpleNamespace

import av
import msgspec
import numpy as np
import pytest
import transformers

from foreword import Frontend, RequestError
from foreword.media import streams
from tests.models import (
    assistant,
    data_url,
    image_part,
    noise,
    text_parts,
    user,
    write_model,
    write_vision_model,
)
from tests.sounds import tone, wav_bytes
from tests.test_media import PAD, chat, refusal


class TestFamilies:
    """Processors with their default configs, on the small tokenizer."""

    TEMPLATE = "{% for m in messages %}{% for p in m.content %}{{ p.text if p.type == 'text' else '<|see|><|image|><|seen|>' if p.type == 'audio' else '' }}{% endfor %}{% endfor %}"  # fmt: skip

    def load(self, folder, tokens, **config):
        named = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "pad_token": "<unk>"}
        write_model(folder, tokenizer_config={**named, "extra_special_tokens": tokens}, processor_config=config)
        return Frontend.load(folder, chat_template=self.TEMPLATE, max_model_len=10**5)

    @pytest.fixture
    def hearing(self, tmp_path):
        tokens = {"audio_token": "<|image|>", "audio_bos_token": "<|see|>", "audio_eos_token": "<|seen|>"}
        extractor = {"feature_extractor_type": "WhisperFeatureExtractor"}
        return self.load(tmp_path, tokens, processor_class="Qwen2AudioProcessor", feature_extractor=extractor)

    @pytest.fixture
    def gemma(self, tmp_path):
        """Its config holds all parts in one file, as transformers 5 saves them."""
        tokens = {"image_token": "<|image|>", "audio_token": "<|turn|>"}
        tokens |= {"boi_token": "<|see|>", "eoi_token": "<|seen|>", "boa_token": "<|see|>", "eoa_token": "<|seen|>"}
        return self.load(
            tmp_path,
            tokens,
            processor_class="Gemma4Processor",
            image_processor={"image_processor_type": "Gemma4ImageProcessor"},
            feature_extractor={"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
            video_processor={"video_processor_type": "Gemma4VideoProcessor"},
        )

    def test_audio_parts(self, hearing, tmp_path):
        sounds = [np.rint(tone(seconds=seconds) * 2**15) / 2**15 for seconds in (1, 2, 0.5)]
        urls = [data_url(wav_bytes(it)) for it in sounds]
        prompt = chat(
            hearing,
            {"type": "audio_url", "audio_url": {"url": urls[0]}},
            {"type": "input_audio", "input_audio": {"data": urls[1].partition(",")[2], "format": "wav"}},
            {"type": "input_audio", "input_audio": {"data": urls[2]}},
        )
        expected = transformers.Qwen2AudioProcessor.from_pretrained(tmp_path)(
            text=prompt.text, audio=sounds, sampling_rate=16000, add_special_tokens=False, return_tensors="np"
        )
        ours = prompt.model_inputs()
        assert ours.keys() == expected.keys()
        for name, value in expected.items():
            np.testing.assert_allclose(ours[name], value, atol=1e-5)

    def test_sounds_share_the_time_for_decoding(self, hearing, tmp_path, monkeypatch):
        clock = SimpleNamespace(monotonic=itertools.count().__next__)  # a second for each frame
        monkeypatch.setattr(streams, "time", clock)
        part = {"type": "audio_url", "audio_url": {"url": data_url(wav_bytes(tone()))}}
        chat(hearing, part)
        front = Frontend.load(tmp_path, chat_template=self.TEMPLATE, media_limits={"timeout": clock.monotonic()})
        assert [len(chat(front, part).media) for _ in range(2)] == [1, 1]
        assert "decoding the media takes over" in str(refusal(front, part, part, part))

    def test_a_sound_is_sent_on_exactly(self, hearing):
        (item,) = hearing.prepare({"prompt": "<|image|>", "multi_modal_data": {"audio": tone()}}).media
        with av.open(io.BytesIO(base64.b64decode(item.file().removeprefix("data:audio/wav;base64,")))) as file:
            assert np.array_equal(np.hstack([frame.to_ndarray()[0] for frame in file.decode()]), tone())

    def test_truncation_counts_a_sound_as_expanded(self, hearing):
        part = {"type": "audio_url", "audio_url": {"url": data_url(wav_bytes(tone()))}}
        messages = [user(text_parts("words " * 20)), assistant(text_parts("a"), reasoning="b"), user([part])]
        request = {"messages": messages, "truncation_side": "left"}
        prompt = hearing.chat(request | {"truncate_prompt_tokens": 30})
        assert (prompt.length, prompt.media[0].length) == (30, 25)  # Qwen2-Audio has 25 tokens a second
        with pytest.raises(RequestError, match="would cut"):
            hearing.chat(request | {"truncate_prompt_tokens": 20})

    def test_a_template_that_takes_sound_and_no_text(self, hearing, tmp_path):
        template = self.TEMPLATE.replace("p.text if p.type == 'text' else ", "")
        front = Frontend.load(tmp_path, chat_template=template)
        part = {"type": "audio_url", "audio_url": {"url": data_url(wav_bytes(tone()))}}
        assert chat(front, part).media[0].length == 25
        assert refusal(front, part, *text_parts("lost")).param == "messages[0].content[1]"

    def test_tensors_have_the_names_that_vllm_reads(self, gemma):
        """As in `_get_mm_fields_config` of its Gemma 4."""
        prompt = gemma.prepare({"prompt": "<|image|><|turn|>", "multi_modal_data": {"image": noise(), "audio": tone()}})
        data = gemma.generate_request(prompt).features["kwargs_data"]
        image, audio = (msgspec.msgpack.decode(base64.b64decode(data[kind][0])) for kind in ("image", "audio"))
        for fields, name in [(image, "pixel_values"), (image, "pixel_position_ids"), (audio, "input_features_padded")]:
            assert (fields[name]["field"][0], len(fields[name]["data"][1])) == ("batched", 2)

    def test_a_video_part_in_the_config_is_left_out(self, gemma):
        prompt = gemma.prepare({"prompt": "<|image|>", "multi_modal_data": {"image": noise()}})
        expected = transformers.Gemma4ImageProcessorPil()([noise()], return_tensors="np")
        assert np.count_nonzero(prompt.token_ids == PAD) == expected["num_soft_tokens_per_image"][0]
        assert np.array_equal(prompt.media[0].tensors["pixel_values"], expected["pixel_values"])

    @pytest.mark.parametrize(("seconds", "reason"), [(31, "30 seconds"), (0.001, "too short")])
    def test_audio_is_never_cut_or_dropped(self, gemma, seconds, reason):
        with pytest.raises(RequestError, match=reason):
            gemma.prepare({"prompt": "<|turn|>", "multi_modal_data": {"audio": tone(seconds=seconds)}})

    @pytest.mark.parametrize(
        ("family", "count", "reason"), [("Mllama", 1, "rewrites the text"), ("LlavaOnevision", 2, "as a whole")]
    )
    def test_a_processor_that_looks_beyond_one_item(self, tmp_path, family, count, reason):
        config = {"image_processor": {"image_processor_type": f"{family}ImageProcessor"}, "num_image_tokens": 729}
        front = self.load(tmp_path, {"image_token": "<|image|>"}, processor_class=f"{family}Processor", **config)
        with pytest.raises(RequestError, match=reason):
            front.prepare({"prompt": "<|image|>" * count, "multi_modal_data": {"image": [noise()] * count}})


@pytest.mark.parametrize(
    ("architecture", "option", "kind"),
    [
        ("LlavaForConditionalGeneration", None, "uint8"),
        ("AriaForConditionalGeneration", None, "float32"),
        ("LlavaForConditionalGeneration", False, "float32"),
    ],
)
def test_pixels_have_the_form_that_vllm_expects_of_the_architecture(tmp_path, architecture, option, kind):
    config = write_vision_model(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": [architecture]}))
    front = Frontend.load(tmp_path, mm_device_do_normalize=option)
    data = front.generate_request(chat(front, image_part(noise()))).features["kwargs_data"]["image"][0]
    assert msgspec.msgpack.decode(base64.b64decode(data))["pixel_values"]["data"][0] == kind
