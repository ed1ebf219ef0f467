"""Media, embeddings and encoder-decoder prompts on the local engine, against transformers' own `generate`."""

import asyncio
import base64
import io

import httpx
import numpy as np
import pytest
from PIL import Image

from foreword import Frontend
from foreword.engines import Gateway, open_engine
from foreword.server import App, ServedModel
from tests.models import user

pytestmark = pytest.mark.wide

GREEDY = {"temperature": 0, "max_tokens": 6}


def completed(name, prompt, **options):
    front = Frontend.load(name, **options)
    gateway = Gateway(front, open_engine("local", model=name))
    response = asyncio.run(gateway.completion(front.prepare(prompt, **GREEDY)))
    return response["choices"][0]["text"].strip(), response["usage"]


def reference(kind, name):
    import torch
    import transformers

    return getattr(transformers, kind).from_pretrained(
        name, dtype=torch.float32
    ), transformers.AutoProcessor.from_pretrained(name)


def test_an_encoder_decoder_prompt():
    name, text = "google-t5/t5-small", "translate English to German: The house is wonderful."
    model, tokenizer = reference("AutoModelForSeq2SeqLM", name)
    ids = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=6)[0]
    assert completed(name, text)[0] == tokenizer.decode(ids, skip_special_tokens=True) == "Das Haus ist wunderbar."


def test_embeddings():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = reference("AutoModelForCausalLM", name)
    embeds = model.get_input_embeddings()(tokenizer("The capital of France is", return_tensors="pt").input_ids).detach()
    expected = tokenizer.decode(model.generate(inputs_embeds=embeds, max_new_tokens=6)[0], skip_special_tokens=True)
    text, usage = completed(name, {"prompt_embeds": embeds[0].numpy()}, enable_prompt_embeds=True)
    assert (text, usage["prompt_tokens"]) == (expected.strip(), embeds.shape[1])


def test_audio():
    name, start = "openai/whisper-tiny", "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    model, processor = reference("AutoModelForSpeechSeq2Seq", name)
    tone = np.sin(np.arange(16_000) / 6).astype(np.float32)
    inputs = processor(tone, sampling_rate=16_000, return_tensors="pt")
    ids = model.generate(**inputs, language="en", task="transcribe", max_new_tokens=6)[0]
    prompt = {"encoder_prompt": {"multi_modal_data": {"audio": (tone, 16_000)}}, "decoder_prompt": start}
    assert completed(name, prompt)[0] == processor.decode(ids, skip_special_tokens=True).strip() != ""


def test_an_image_over_http():
    name, question = "HuggingFaceTB/SmolVLM-256M-Instruct", {"type": "text", "text": "What colour is it?"}
    image, file = Image.new("RGB", (64, 48), "red"), io.BytesIO()
    image.save(file, "png")
    model, processor = reference("AutoModelForImageTextToText", name)
    text = processor.apply_chat_template([user([{"type": "image"}, question])], add_generation_prompt=True)
    inputs = processor(text=text, images=[image], do_image_splitting=False, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=6)[0, inputs.input_ids.shape[1] :]
    part = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    request = {"messages": [user([part, question])], "mm_processor_kwargs": {"do_image_splitting": False}, **GREEDY}

    async def scenario():
        app = App({"m": ServedModel(Frontend.load(name), engine=open_engine(f"local={name}"))})
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app")
        response = (await client.post("/v1/chat/completions", json=request)).json()
        assert (
            response["choices"][0]["message"]["content"].strip()
            == processor.decode(ids, skip_special_tokens=True).strip()
        )
        assert "red" in response["choices"][0]["message"]["content"].lower()
        await client.post("/v1/chat/completions/render", json=request)
        hits = []
        for _ in range(2):
            await client.post("/v1/chat/completions/render", json=request)
            hits.append((await client.get("/media_cache")).json()["total"]["hits"])
            await client.post("/reset_mm_cache")
        assert hits[0] == hits[1] > 0
        assert (
            f'foreword_cache_hits_total{{cache="media",model="m"}} {hits[0]}.0' in (await client.get("/metrics")).text
        )

    asyncio.run(scenario())
