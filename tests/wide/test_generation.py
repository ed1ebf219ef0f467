"""Real models say the same from our inputs as from their own processor's."""

import base64
import io

import numpy as np
import pytest
import transformers
from PIL import Image, ImageDraw

from foreword import Frontend, RequestError
from tests.models import image_part, text_parts, user
from tests.sounds import tone, wav_bytes

pytestmark = pytest.mark.wide


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


def greedy(model, inputs, tokens=12):
    import torch

    tensors = {name: torch.as_tensor(value) for name, value in inputs.items()}
    return model.generate(**tensors, max_new_tokens=tokens, do_sample=False, num_beams=1)[0].tolist()


def test_an_image():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    image = Image.new("RGB", (200, 100), "white")
    ImageDraw.Draw(image).ellipse((60, 10, 140, 90), "red")
    question, options = text_parts("What colour is the circle?"), {"do_image_splitting": False}
    request = {"messages": [user([image_part(image), *question])], "mm_processor_kwargs": options}
    processor = transformers.AutoProcessor.from_pretrained(name, backend="pil")
    text = processor.apply_chat_template([user([{"type": "image"}, *question])], add_generation_prompt=True)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    expected = greedy(model, processor(text=text, images=[image], return_tensors="np", **options))
    assert greedy(model, Frontend.load(name).chat(request).model_inputs()) == expected
    assert "red" in processor.decode(expected[-12:]).lower()


def test_t5():
    name, text = "google-t5/t5-small", "translate English to German: The house is small."
    front, tokenizer = Frontend.load(name), transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    inputs = tokenizer(text, return_tensors="np")
    assert greedy(model, front.prepare(text).model_inputs()) == greedy(model, inputs)
    start = tokenizer("Mein", add_special_tokens=False, return_tensors="np")["input_ids"]
    ours = front.prepare({"encoder_prompt": text, "decoder_prompt": "Mein"}).model_inputs()
    assert greedy(model, ours) == greedy(model, {**inputs, "decoder_input_ids": start})


def test_bart_starts_as_generate_does():
    """Its real configs and tokenizer, with small random weights."""
    name, text = "facebook/bart-large-cnn", "The house is small."
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.from_pretrained(name, **sizes))
    model.generation_config = transformers.GenerationConfig.from_pretrained(name, min_length=0)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="np")
    prompt = Frontend.load(name).prepare(text)
    assert prompt.encoder.token_ids.tolist() == inputs["input_ids"][0].tolist()
    assert prompt.token_ids.tolist() == greedy(model.eval(), inputs)[: prompt.length]


def test_whisper():
    name = "openai/whisper-tiny"
    front, processor = Frontend.load(name), transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    samples = np.rint(tone(seconds=2) * tone(seconds=2, pitch=3) * 32768) / 32768
    features = processor(samples, sampling_rate=16000, return_tensors="pt")["input_features"]
    text = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    prompt = front.prepare({"prompt": text, "multi_modal_data": {"audio": wav_bytes(samples)}})
    assert np.abs(prompt.model_inputs()["input_features"] - features.numpy()).max() < 1e-4
    expected = model.generate(
        features, language="en", task="transcribe", max_new_tokens=12, return_dict_in_generate=True
    )
    expected = expected.sequences[0].tolist()
    assert prompt.token_ids.tolist() == expected[:4]
    assert processor.decode(greedy(model, prompt.model_inputs()), True) == processor.decode(expected, True)
    assert front.prepare({"multi_modal_data": {"audio": samples}}).token_ids.tolist() == expected[:1]
    with pytest.raises(RequestError, match="30 seconds"):
        front.prepare({"multi_modal_data": {"audio": tone(seconds=31)}})


def test_embeddings(torch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    front = Frontend.load(name, enable_prompt_embeds=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    inputs = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    embeds = model.get_input_embeddings()(inputs["input_ids"]).detach()
    expected = greedy(model, inputs)[embeds.shape[1] :]
    for tensor in (embeds, embeds.bfloat16()):  # the weights are stored as bfloat16, so nothing is lost
        torch.save(tensor, file := io.BytesIO())
        for sent in (tensor, base64.b64encode(file.getvalue()).decode()):
            assert greedy(model, front.prepare({"prompt_embeds": sent}).model_inputs()) == expected


def test_a_torch_file_holds_a_plain_tensor_or_is_refused(torch, folder):
    front = Frontend.load(folder, enable_prompt_embeds=True)
    for value in (Image.new("L", (1, 1)), torch.zeros(1, 8).expand(10**9, 8), torch.eye(8).to_sparse()):
        torch.save(value, file := io.BytesIO())
        with pytest.raises(RequestError, match="one array of floats"):
            front.prepare({"prompt_embeds": base64.b64encode(file.getvalue()).decode()})
