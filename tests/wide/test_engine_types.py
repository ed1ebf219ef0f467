"""What we send to vLLM and SGLang, and what their stand-in answers, against their own types."""

import asyncio
import json
import sys
import types
import zipfile
from functools import cache
from pathlib import Path

import jsonschema
import pytest

from foreword import Frontend, RequestError
from foreword.engines import Gateway, open_engine
from tests.models import WEATHER, data_url, image_part, oracle_ids, user
from tests.scripted import Script, ScriptedEngine, _vllm_events, _vllm_whole
from tests.sounds import moving_frames, video_bytes
from tests.wide.corpus import ROOT, needs_corpus

pytestmark = needs_corpus

SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": 2**63 - 1, "n": 2, "stop": "x"}
PENALTIES = {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.1, "logit_bias": {"5": 2}}
CHATS = [
    {},
    SAMPLING | PENALTIES,
    {"min_tokens": 1, "max_tokens": 9, "ignore_eos": True, "stop_token_ids": [7], "stream_interval": 2, "top_k": -1},
    {"logprobs": True, "top_logprobs": 2, "cache_salt": "s", "priority": 1},
    {"tools": [WEATHER], "tool_choice": "required"},
    {"response_format": {"type": "json_object"}},
    {"structured_outputs": {"json": {"type": "integer"}}},
    {"structured_outputs": {"regex": "a+"}},
    {"structured_outputs": {"choice": ["a.b", "c"]}},
    {"structured_outputs": {"grammar": 'root ::= "a"'}},
]


def sent_bodies(front, kind):
    async def send():
        gateway = Gateway(front, open_engine(f"{kind}={engine.url}"), model="tuned", is_adapter=True)
        for fields in CHATS:
            await gateway.chat({"messages": [user("hi")], **fields})
        await gateway.completion({"prompt": "a b", "echo": True, "logprobs": 1})

    with ScriptedEngine() as engine:
        engine.play(oracle_ids("ok"))
        asyncio.run(send())
    assert len(engine.requests) == len(CHATS) + 2
    return engine.requests


def test_sglang_takes_what_we_send(front, monkeypatch):
    (wheel,) = (Path(__file__).parents[2] / ".cache").glob("sglang-1.0.1-*.whl")
    # This module is the contract that its route enforces. The package around it needs a GPU's libraries.
    contract = types.ModuleType("sglang_contract")
    monkeypatch.setitem(sys.modules, contract.__name__, contract)
    exec(zipfile.ZipFile(wheel).read("sglang/api/v1/api_types.py"), vars(contract))
    for body in sent_bodies(front, "sglang"):
        contract.GenerateRequest.from_json_value(body)
        assert body.keys() <= set(contract.GenerateRequest.__struct_fields__)
        assert body["sampling_params"].keys() <= set(contract.SamplingParams.__struct_fields__)
    with pytest.raises(contract.JsonContractError):
        contract.GenerateRequest.from_json_value({"input_ids": [1], "sampling_params": {"top_k": "a"}})


@cache
def vllm_components():
    return json.loads((ROOT / "wire/vllm-py/openapi.json").read_text())["components"]


def check(value, name):
    jsonschema.validate(value, {"$ref": f"#/components/schemas/{name}", "components": vllm_components()})
    assert value.keys() <= vllm_components()["schemas"][name]["properties"].keys()


def test_vllm_takes_what_we_send_and_gives_what_we_script(front):
    for body in sent_bodies(front, "vllm"):
        check(body, "GenerateRequest")
        check(_vllm_whole(body, [5], Script()), "GenerateTokensResponse")
        for event in _vllm_events(body, [5, 6], Script(cached=1)):
            check(event, "GenerateTokensStreamResponse")


def test_media_reach_vllm_as_files_but_a_video_as_features():
    front = Frontend.load(ROOT / "corpus/models/qwen2.5-vl")
    image = image_part((ROOT / "corpus/images/greyscale.jpg").read_bytes())
    video = {"type": "video_url", "video_url": {"url": data_url(video_bytes(moving_frames(4, 96, 64), 2))}}
    options = {"max_pixels": 50176}
    with ScriptedEngine() as engine:
        engine.play([100])
        for parts in ([image], [image, video]):
            request = {"messages": [user(parts)], "mm_processor_kwargs": options}
            asyncio.run(Gateway(front, open_engine(f"vllm={engine.url}")).chat(request))
        with pytest.raises(RequestError, match="cannot take images"):
            asyncio.run(Gateway(front, open_engine(f"sglang={engine.url}")).chat(request))
    files, features = engine.requests
    for body in engine.requests:
        check(body, "GenerateRequest")
    assert files["token_ids"].count(front.tokenizer.token_id("<|image_pad|>")) == len(files["content_parts"]) == 1
    assert files["mm_processor_kwargs"] == options
    (place,) = features["features"]["mm_placeholders"]["video"]
    assert {*features["token_ids"][place["offset"] :][: place["length"]]} == {front.tokenizer.token_id("<|video_pad|>")}
    assert features["features"]["kwargs_data"].keys() == {"image", "video"}
