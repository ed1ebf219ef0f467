"""The routes, over real HTTP."""

import asyncio
import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest
from openai import OpenAI

from foreword.server import App
from tests.models import (
    PLAIN_TEMPLATE,
    TOOLS_TEMPLATE,
    WEATHER,
    assistant,
    call,
    oracle,
    oracle_ids,
    reference_text,
    result,
    user,
    write_model,
)
from tests.scripted import wait_until
from tests.serving import metric, serving

RENDER = "/v1/chat/completions/render"
HI = {"messages": [user("hi")]}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    config = {"bos_token": "<s>", "chat_template": TOOLS_TEMPLATE, "name_or_path": str(folder), "vocab_file": "a/b"}
    write_model(folder, tokenizer_config=config, generation_config={"temperature": 0.6, "top_k": 20})
    with serving(folder, "--served-model-name", "m", "alias", "--max-body-bytes", 1_000_000) as client:
        yield client


def test_render_and_tokenize_agree_with_the_reference(client):
    messages = [user("hi"), assistant("", reasoning_content="hm", tool_calls=[call({"a": 1})]), result("20C")]
    request = {"messages": messages, "tools": [WEATHER], "cache_salt": "s", "return_token_strs": True}
    expected = oracle_ids(reference_text(TOOLS_TEMPLATE, messages, tools=[WEATHER]))
    rendered = client.post(RENDER, json=request).json()
    assert (rendered["token_ids"], rendered["model"], rendered["cache_salt"]) == (expected, "m", "s")
    assert rendered["parse_context"]["history_tool_call_cnt"] == 1
    assert client.post("/tokenize", json=request).json() == {
        "count": len(expected),
        "max_model_len": 4096,
        "tokens": expected,
        "token_strs": [oracle().id_to_token(id) for id in expected],
    }


def test_sampling_settings(client):
    rendered = client.post(RENDER, json=HI).json()
    params = rendered["sampling_params"]
    assert (params["temperature"], params["top_k"]) == (0.6, 20)
    assert params["max_tokens"] == 4096 - len(rendered["token_ids"])
    settings = {"temperature": 0, "stop": "x", "max_completion_tokens": 9, "logprobs": True, "logit_bias": {"5": 1}}
    params = client.post(RENDER, json=HI | settings).json()["sampling_params"]
    assert [params[key] for key in ("temperature", "stop", "max_tokens", "logprobs")] == [0, ["x"], 9, 0]
    assert params["logit_bias"] == {"5": 1}
    params = client.post(RENDER, json=HI | {"top_p": 0, "logit_bias": {"5": -1000}}).json()["sampling_params"]
    assert [params[key] for key in ("top_p", "top_k", "logit_bias")] == [1, 1, {"5": -100}]


def test_completions_and_detokenize(client):
    rendered = client.post("/v1/completions/render", json={"prompt": ["a", "b é"], "request_id": "r"}).json()
    assert [it["request_id"] for it in rendered] == ["cmpl-r-0", "cmpl-r-1"]
    assert rendered[1]["token_ids"] == oracle().encode("b é").ids
    assert client.post("/detokenize", json={"tokens": rendered[1]["token_ids"]}).json() == {"prompt": "<s>b é"}


def test_only_tokenize_counts_past_the_context(client):
    request = {"messages": [user("hi there " * 30_000)]}
    assert client.post("/tokenize", json=request).json()["count"] > 60_000
    assert "maximum context length is 4096" in client.post(RENDER, json=request).json()["error"]["message"]


def test_request_ids(client):
    response = client.post(RENDER, json=HI | {"request_id": "body"}, headers={"X-Request-Id": "header"})
    assert (response.headers["x-request-id"], response.json()["request_id"]) == ("header", "chatcmpl-header")
    response = client.post(RENDER, json=HI | {"request_id": "é\r\nX-Evil: 1"})
    assert "x-evil" not in response.headers
    assert response.json()["request_id"] == "chatcmpl-é\r\nX-Evil: 1"
    assert client.post(RENDER, content="{", headers={"X-Request-Id": "a"}).headers["x-request-id"] == "a"
    assert len({client.post(RENDER, json=HI).headers["x-request-id"] for _ in range(3)}) == 3


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        (RENDER, {}, 400, "messages"),
        (RENDER, {"messages": [{"role": "bogus", "content": "x"}]}, 400, "messages[0].role"),
        (RENDER, HI | {"model": "nope"}, 404, "model"),
        (RENDER, HI | {"logit_bias": {"99999": 1}}, 400, "logit_bias"),
        (RENDER, HI | {"logit_bias": {"x": 1}}, 400, "logit_bias"),
        (RENDER, HI | {"min_tokens": 9, "max_tokens": 3}, 400, "min_tokens"),
        (RENDER, HI | {"use_beam_search": True}, 400, "use_beam_search"),
        (RENDER, HI | {"chat_template": "{{ 1 }}"}, 400, "chat_template"),
        (RENDER, {"messages": [user("a\ud800")]}, 400, "messages[0].content"),
        (RENDER, {"messages": [user("a" * 1_000_000)]}, 413, None),
        ("/v1/completions/render", {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        ("/tokenize", {}, 400, "prompt"),
        ("/tokenize", HI | {"prompt": "a"}, 400, "prompt"),
        ("/detokenize", {"tokens": [-1]}, 400, "tokens[0]"),
        ("/detokenize", {"tokens": [99999]}, 400, "tokens"),
        ("/health", {}, 405, None),
        ("/reset_mm_cache?model=nope", {}, 404, "model"),
        ("/nope", {}, 404, None),
    ],
)
def test_errors_have_openais_shape(client, path, body, status, param):
    response = client.post(path, content=json.dumps(body))
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (status, status, param)
    assert error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(("path", "body"), [("/v1/chat/completions", HI), ("/v1/completions", {"prompt": "a"})])
def test_without_an_engine_completions_say_how_to_add_one(client, path, body):
    response = client.post(path, json=body)
    assert response.status_code == 404
    assert "--engine" in response.json()["error"]["message"]


def test_a_chunked_body_is_limited_too(client):
    assert client.post("/tokenize", content=iter([b'{"prompt":', b'"a"}'])).json()["count"] == 2
    assert client.post("/tokenize", content=iter([b" " * 600_000] * 2)).status_code == 413


def test_information_routes(client):
    info = client.get("/tokenizer_info").json()
    assert (info["chat_template"], info["bos_token"]) == (TOOLS_TEMPLATE, "<s>")
    assert info["tokenizer_class"]
    assert not {"name_or_path", "vocab_file"} & info.keys()
    models = OpenAI(base_url=str(client.base_url.join("/v1")), api_key="none").models.list()
    assert [(model.id, model.max_model_len) for model in models] == [("m", 4096), ("alias", 4096)]


def test_openapi_describes_what_is_served(client):
    response = client.get("/openapi.json")
    document = response.json()
    for path, operations in document["paths"].items():
        assert client.request(next(iter(operations)), path).status_code in (200, 400)
    for reference in response.text.split('"#/components/schemas/')[1:]:
        assert reference.partition('"')[0] in document["components"]["schemas"]
    assert "messages" in document["components"]["schemas"]["ChatRequest"]["required"]
    responses = document["paths"]["/v1/chat/completions"]["post"]["responses"]
    assert ("text/event-stream" in responses["200"]["content"], "5XX" in responses) == (True, True)


def test_several_models_adapters_workers_and_a_key(folder, tmp_path):
    other = write_model(tmp_path / "other", "unigram")
    (tmp_path / "chat_template.jinja").write_text(PLAIN_TEMPLATE)
    adapter = json.dumps({"name": "tuned", "path": str(tmp_path), "base_model_name": "a"})
    options = ["--served-model-name", "a", "b", "--lora-modules", adapter, "--workers", 2, "--api-key", "k"]
    with serving(folder, other, *options) as client:
        assert len(psutil.Process(client.process.pid).children()) >= 2
        assert (client.get("/health").status_code, client.get("/v1/models").status_code) == (200, 401)
        client.headers["Authorization"] = "Bearer k"
        for model, kind, template in [
            ("a", "byte_level", TOOLS_TEMPLATE),
            ("b", "unigram", TOOLS_TEMPLATE),
            ("tuned", "byte_level", PLAIN_TEMPLATE),
        ]:
            expected = oracle_ids(reference_text(template, HI["messages"]), kind)
            assert client.post(RENDER, json=HI | {"model": model}).json()["token_ids"] == expected
        assert client.post(RENDER, json=HI).json()["error"]["param"] == "model"
        assert [model["parent"] for model in client.get("/v1/models").json()["data"]] == [None, None, "a"]
        assert client.get("/tokenizer_info?model=tuned").json()["chat_template"] == PLAIN_TEMPLATE

        # A new connection may go to either worker, and each must count for both.
        client.headers["Connection"] = "close"
        with ThreadPoolExecutor(4) as threads:
            counts = list(
                threads.map(lambda _: client.post("/tokenize", json=HI | {"model": "a"}).json()["count"], range(60))
            )
        wait_until(lambda: metric(client, "requests_total", route="/tokenize", model="a", status="200") == 60)
        assert {metric(client, "tokens_total", kind="tokenize") for _ in range(8)} == {sum(counts)}


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the workers share one socket")
def test_connections_that_come_together_are_spread_over_the_workers(folder):
    with serving(folder, "--workers", 2) as client, ExitStack() as stack:
        port = client.base_url.port

        def sockets(status):
            children = psutil.Process(client.process.pid).children()
            return sorted(
                sum(it.status == status and it.laddr.port == port for it in child.net_connections())
                for child in children
            )

        wait_until(lambda: sum(sockets("LISTEN")) == 2, 60)
        for _ in range(100):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        wait_until(lambda: sum(sockets("ESTABLISHED")) >= 100)
        assert sockets("ESTABLISHED")[-2] >= 20
        second = subprocess.run([*client.process.args], capture_output=True, timeout=60)
        assert (second.returncode != 0, b"in use" in second.stderr) == (True, True)


def in_process(app, root_path=""):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app, root_path=root_path), base_url="http://app")


def test_a_large_request_does_not_stall_a_small_one(front, monkeypatch):
    started, small_is_done = threading.Event(), threading.Event()
    encode = front.tokenizer.encode

    def held_back(text):
        if len(text) > 500_000:
            started.set()
            assert small_is_done.wait(20)
        return encode(text)

    async def scenario():
        client = in_process(App({"m": front}), "/mounted")
        large = asyncio.create_task(client.post("/mounted/tokenize", json={"prompt": "a b " * 200_000}))
        await asyncio.to_thread(started.wait, 20)
        small = await client.post("/mounted/tokenize", json={"prompt": "a"})
        small_is_done.set()
        return small.status_code, (await large).status_code

    monkeypatch.setattr(front.tokenizer, "encode", held_back)
    assert asyncio.run(scenario()) == (200, 200)


def test_media_are_prepared_off_the_loop(front, monkeypatch):
    threads = []
    chat = front.chat
    monkeypatch.setattr(front, "chat", lambda request, **_: threads.append(threading.current_thread()) or chat(request))
    for content in ("hi", [{"type": "image_url", "image_url": {"url": "data:,"}}]):
        asyncio.run(in_process(App({"m": front})).post(RENDER, json={"messages": [user(content)]}))
    assert [it is threading.main_thread() for it in threads] == [True, False]


def test_a_fault_of_ours_logs_no_text(front, monkeypatch, caplog):
    def broken(text):
        raise KeyError(text)

    monkeypatch.setattr(front.tokenizer, "encode", broken)
    response = asyncio.run(in_process(App({"m": front})).post("/tokenize", json={"prompt": "canary"}))
    assert response.status_code == 500
    assert "KeyError" in caplog.text
    assert "canary" not in caplog.text + response.text
