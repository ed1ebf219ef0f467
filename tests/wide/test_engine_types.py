"""What we send to vLLM and SGLang, and what their stand-in answers, against their own types."""

import asyncio
import base64
import json
import sys
import types
import zipfile
from pathlib import Path

import jsonschema
import pytest

from foreword import Frontend, RequestError
from foreword.engines import Gateway, open_engine
from tests.models import WEATHER, oracle_ids, user
from tests.scripted import Script, ScriptedEngine, _vllm_events, _vllm_whole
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


def test_vllm_takes_what_we_send_and_gives_what_we_script(front):
    components = json.loads((ROOT / "wire/vllm-py/openapi.json").read_text())["components"]

    def check(value, name):
        jsonschema.validate(value, {"$ref": f"#/components/schemas/{name}", "components": components})
        assert value.keys() <= components["schemas"][name]["properties"].keys()

    for body in sent_bodies(front, "vllm"):
        check(body, "GenerateRequest")
        check(_vllm_whole(body, [5], Script()), "GenerateTokensResponse")
        for event in _vllm_events(body, [5, 6], Script(cached=1)):
            check(event, "GenerateTokensStreamResponse")


def test_media_reach_vllm_as_features():
    front = Frontend.load("HuggingFaceTB/SmolVLM-256M-Instruct")
    data = base64.b64encode((ROOT / "corpus/images/greyscale.jpg").read_bytes()).decode()
    part = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{data}"}}
    request = {"messages": [user([part])], "mm_processor_kwargs": {"do_image_splitting": False}}
    with ScriptedEngine() as engine:
        engine.play([100])
        asyncio.run(Gateway(front, open_engine(f"vllm={engine.url}")).chat(request))
        with pytest.raises(RequestError, match="cannot take images"):
            asyncio.run(Gateway(front, open_engine(f"sglang={engine.url}")).chat(request))
    ((body,), image_token) = engine.requests, front.tokenizer.token_id("<image>")
    (place,) = body["features"]["mm_placeholders"]["image"]
    assert body["token_ids"][place["offset"] :][: place["length"]].count(image_token) == 64
    assert body["features"]["kwargs_data"]["image"][0]
