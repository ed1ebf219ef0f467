"""Completions through the real server and the `openai` client, with stand-ins for vLLM and SGLang."""

import asyncio
import base64
import io
import itertools
import json
import ssl
import subprocess

import numpy as np
import openai
import pytest
from canitoolcall.probe import BUILTIN_SCENARIOS, probe
from PIL import Image

from foreword.engines import EngineError, Gateway, open_engine
from tests.models import (
    TOOLS_TEMPLATE,
    WEATHER,
    image_bytes,
    image_part,
    noise,
    oracle,
    oracle_ids,
    reference_text,
    text_parts,
    user,
)
from tests.scripted import OTHER_ID, ScriptedEngine, plain_response, wait_until
from tests.serving import metric, openai_client, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

CHAT = "/v1/chat/completions"
HI = [user("hi")]
both = pytest.mark.parametrize("model", ["vllm", "sglang"])


def said(text):
    return oracle_ids(text + "<|end|>")


@pytest.fixture(scope="module")
def engine():
    with ScriptedEngine() as engine:
        yield engine


@pytest.fixture(scope="module")
def client(folder, engine):
    kinds = ["vllm", "sglang", "llama.cpp"]
    engines = [f"{kind}={engine.url}" for kind in kinds]
    adapter = json.dumps({"name": "tuned", "path": str(folder), "base_model_name": "vllm"})
    options = ["--engine", *engines, "--engine-api-key", "secret", "--lora-modules", adapter, "--log-level", "off"]
    with serving(*[folder] * 3, "--served-model-name", *kinds, *options) as client:
        yield client


@pytest.fixture(scope="module")
def api(client):
    return openai_client(client)


@both
@pytest.mark.parametrize("is_incremental", [False, True])
def test_a_stream_adds_up_to_the_whole_reply(api, engine, model, is_incremental):
    ids = said('<think>hm</think>한국 🦩<tool_call>{"name": "weather", "arguments": {"z": "é"}}</tool_call>')
    engine.play(ids, cached=7, is_incremental=is_incremental)
    request = {"model": model, "messages": HI, "tools": [WEATHER]}
    whole = api.chat.completions.create(**request)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in api.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
    prompt = oracle_ids(reference_text(TOOLS_TEMPLATE, HI, tools=[WEATHER]))
    for response in (whole, state.get_final_completion()):
        (choice,), usage = response.choices, response.usage
        assert (choice.message.reasoning, choice.message.content) == ("hm", "한국 🦩")
        assert json.loads(choice.message.tool_calls[0].function.arguments) == {"z": "é"}
        assert (choice.finish_reason, response.model) == ("tool_calls", model)
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), len(ids))
        assert usage.prompt_tokens_details.cached_tokens == 7
        assert usage.completion_tokens_details.reasoning_tokens == len(oracle_ids("hm"))
    assert engine.requests[0]["token_ids" if model == "vllm" else "input_ids"] == prompt
    assert engine.connections <= 1


@both
def test_each_choice_has_its_own_seed_and_stop(api, engine, model):
    def ids(body):
        seed = body["sampling_params"]["seed" if model == "vllm" else "sampling_seed"]
        return itertools.cycle(oracle_ids(f"seed {seed} STOP now")) if seed == 6 else said(f"seed {seed}")

    engine.play(ids, delay=0.001)
    response = api.chat.completions.create(model=model, messages=HI, n=3, seed=5, stop=[" STOP"])
    assert [choice.message.content for choice in response.choices] == ["seed 5", "seed 6", "seed 7"]
    assert response.usage.prompt_tokens == len(oracle_ids(reference_text(TOOLS_TEMPLATE, HI)))
    wait_until(lambda: engine.aborted == 1)
    assert not any(body["sampling_params"].get("stop") for body in engine.requests)


@both
def test_logprobs(api, engine, model):
    engine.play(oracle_ids("a🦩"), "length")
    (choice,) = api.chat.completions.create(model=model, messages=HI, logprobs=True, top_logprobs=2).choices
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == "a🦩"
    tops = [(it.token, it.logprob) for it in choice.logprobs.content[0].top_logprobs]
    assert (tops, choice.finish_reason) == ([("a", -0.5), (oracle().decode([OTHER_ID]), -2.0)], "length")


@both
def test_completions_echo_with_the_same_offsets_in_a_stream(api, engine, model):
    engine.play(oracle_ids(" and so"), "length")
    request = {"model": model, "prompt": ["one two", "three"], "echo": True, "logprobs": 1}
    whole = api.completions.create(**request)
    assert [choice.text for choice in whole.choices] == ["one two and so", "three and so"]
    size = len(oracle().encode("three").ids)
    logprobs = whole.choices[1].logprobs
    assert logprobs.token_logprobs == [None, *[-1.5] * (size - 1), *[-0.5] * len(engine.script.ids)]
    parts = [it.choices[0] for it in api.completions.create(**request, stream=True) if it.choices[0].index == 1]
    assert "".join(part.text for part in parts) == "three and so"
    assert [offset for part in parts for offset in part.logprobs.text_offset] == logprobs.text_offset


@both
def test_a_prompt_is_scored_with_max_tokens_0(api, engine, model):
    """As evaluation harnesses ask for it."""
    engine.play(oracle_ids("x"), "length")
    request = {"model": model, "prompt": "one two", "echo": True, "logprobs": 1, "max_tokens": 0}
    whole, (chunk,) = api.completions.create(**request), api.completions.create(**request, stream=True)
    for (choice,) in (whole.choices, chunk.choices):
        assert (choice.text, choice.finish_reason) == ("one two", "length")
        assert choice.logprobs.token_logprobs == [None, *[-1.5] * (len(oracle().encode("one two").ids) - 1)]
    assert whole.usage.completion_tokens == 0
    assert engine.requests[0]["sampling_params"]["max_tokens" if model == "vllm" else "max_new_tokens"] == 1


def test_an_empty_reply_is_an_empty_string_in_a_stream_too(api, engine):
    engine.play(said(""))
    whole = api.chat.completions.create(model="vllm", messages=HI)
    (chunk,) = api.chat.completions.create(model="vllm", messages=HI, stream=True)
    assert whole.choices[0].message.content == chunk.choices[0].delta.content == ""


def test_a_named_call_ends_in_stop(api, engine):
    engine.play(said('<tool_call>{"name": "weather", "arguments": {}}</tool_call>'))
    for choice, reason in [({"type": "function", "function": {"name": "weather"}}, "stop"), ("required", "tool_calls")]:
        (reply,) = api.chat.completions.create(model="vllm", messages=HI, tools=[WEATHER], tool_choice=choice).choices
        assert (reply.finish_reason, len(reply.message.tool_calls)) == (reason, 1)


def test_a_chats_prompt_stands_where_vllm_puts_it(client, api, engine):
    engine.play(said("a b"), delay=0.02)
    text = reference_text(TOOLS_TEMPLATE, HI, tools=[WEATHER])
    request = {"model": "vllm", "messages": HI, "tools": [WEATHER]}
    extra = {"return_token_ids": True, "return_prompt_text": True, "session_id": "s2"}
    whole = api.chat.completions.create(**request, extra_body=extra)
    first, *others = api.chat.completions.create(**request, extra_body=extra, stream=True)
    for response in (whole, first):
        assert (response.prompt_token_ids, response.prompt_text) == (oracle_ids(text), text)
    assert not any(hasattr(it, "prompt_text") for it in others)
    assert engine.headers[0]["x-session-id"] == "s2"
    assert client.post("/tokenize", json=request).json()["count"] == whole.usage.prompt_tokens


def test_hidden_reasoning_does_not_show_in_ids_or_logprobs(client, engine):
    engine.play(said("<think>hm</think>ok"))
    fields = {"include_reasoning": False, "logprobs": True, "return_token_ids": True}
    (choice,) = client.post(CHAT, json={"model": "vllm", "messages": HI, **fields}).json()["choices"]
    assert (choice["message"]["content"], choice["message"]["reasoning"]) == ("ok", None)
    assert not choice["logprobs"] and not choice["token_ids"]


@pytest.mark.parametrize("fields", [{}, {"mm_payload": "none"}, {"truncate_prompt_tokens": 20}])
def test_vllm_gets_files_and_bare_placeholders(seeing, engine, fields):
    plain, clear = image_bytes(noise(), "JPEG"), Image.new("RGBA", (8, 8))
    parts = [*text_parts("many words " * 9), image_part(plain), image_part(clear)]
    request = {"messages": [user(parts)], "truncation_side": "left", **fields}
    engine.play(said("a"))
    queries = seeing.media_cache_stats()["total"]["queries"]
    response = asyncio.run(Gateway(seeing, open_engine(f"vllm={engine.url}")).chat(request))
    assert seeing.media_cache_stats()["total"]["queries"] == queries  # no tensor was made
    (body,), ids = engine.requests, oracle_ids(seeing.chat(request | {"truncate_prompt_tokens": None}).text)
    count = fields.get("truncate_prompt_tokens", len(ids) + 6)  # each image grows by three tokens
    assert (body["token_ids"], response["usage"]["prompt_tokens"]) == (ids[6 - count :], count)
    first, second = (base64.b64decode(part["url"].partition(",")[2]) for part in body["content_parts"])
    assert first == plain
    assert np.array_equal(Image.open(io.BytesIO(second)), Image.new("RGB", (8, 8), "white"))


def test_an_extended_prompt_keeps_its_ids_and_goes_with_tensors(seeing, engine):
    prompt = seeing.extend(seeing.chat({"messages": [user([image_part(noise())])]}), said("a"), [user("more")])
    engine.play(said("b"))
    asyncio.run(Gateway(seeing, open_engine(f"vllm={engine.url}")).chat(prompt))
    (body,) = engine.requests
    assert (body["token_ids"], len(body["features"]["kwargs_data"]["image"])) == (prompt.token_ids.tolist(), 1)


def test_an_engine_behind_https(front, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", "req", *options.split(), "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)

    async def ask_twice():
        remote = open_engine(f"vllm={engine.url}")
        replies = [await Gateway(front, remote).chat({"messages": HI}) for _ in range(2)]
        remote.close()
        return [it["choices"][0]["message"]["content"] for it in replies]

    with ScriptedEngine(tls=tls) as engine:
        engine.play(said("safe and sound"))
        with pytest.raises(EngineError, match="SSL_CERT_FILE"):
            asyncio.run(ask_twice())
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert (asyncio.run(ask_twice()), engine.connections) == (["safe and sound"] * 2, 1)


@pytest.mark.parametrize(("text", "count"), [("🦩", 4), ("\ufffd!", 2)])
def test_ids_that_llama_cpp_omits_are_spelled_again(api, engine, text, count):
    """The second text is what it makes of a character that was begun and never finished."""
    events = [
        {"tokens": [], "stop": False, "tokens_predicted": 99, "prompt_progress": {"cache": 3}},
        {"tokens": oracle_ids(text)[-1:], "content": text, "stop": False, "tokens_predicted": count},
        {"tokens": [], "stop": True, "stop_type": "limit", "tokens_predicted": count + 1, "timings": {"cache_n": 3}},
    ]
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
    engine.play(
        raw=b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    )
    response = api.chat.completions.create(model="llama.cpp", messages=HI)
    assert (response.choices[0].message.content, response.choices[0].finish_reason) == (text, "length")
    assert (response.usage.completion_tokens, response.usage.prompt_tokens_details.cached_tokens) == (count + 1, 3)


def test_cached_tokens_are_counted_when_the_engine_gives_none(api, engine):
    def cached(prompt, **extra):
        response = api.completions.create(model="vllm", prompt=prompt, extra_body=extra)
        return response.usage.prompt_tokens_details.cached_tokens

    engine.play(said("a"))
    first = list(range(100, 200))
    assert [cached(first), cached(first), cached(first[:40] + [9] * 30)] == [0, 96, 32]
    assert [cached([9, *first[1:]]), cached(first, cache_salt="other")] == [0, 0]


def test_what_reaches_the_engine(client, engine):
    engine.play(said("{}"))
    parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    headers = {"traceparent": parent, "X-Session-Id": "s1", "X-Request-Id": "r", "Authorization": "Bearer ours"}
    request = {"messages": HI, "response_format": {"type": "json_object"}, "top_k": 3, "max_tokens": 9}
    request["priority"] = -2
    for model in ("vllm", "tuned", "sglang"):
        assert client.post(CHAT, json=request | {"model": model}, headers=headers).json()["id"] == "chatcmpl-r"
    base, tuned, sglang = engine.requests
    assert (base["model"], tuned["model"]) == (None, "tuned")
    assert (base["priority"], sglang["priority"]) == (-2, 2)  # early, on both
    assert base["request_id"] != tuned["request_id"]
    assert base["sampling_params"]["structured_outputs"] == {"json_object": True}
    expected = {"json_schema": '{"type":"object"}', "top_k": 3, "max_new_tokens": 9}
    assert expected.items() <= sglang["sampling_params"].items()
    assert {"traceparent": parent, "x-session-id": "s1", "authorization": "Bearer secret"}.items() <= engine.headers[
        0
    ].items()


@pytest.mark.parametrize(
    ("model", "fields", "param"),
    [
        ("llama.cpp", {"min_tokens": 2}, "min_tokens"),
        ("llama.cpp", {"cache_salt": "s"}, "cache_salt"),
        ("llama.cpp", {"structured_outputs": {"regex": "a+"}}, "structured_outputs"),
        ("llama.cpp", {"structured_outputs": {"grammar": "root ::= ("}}, "structured_outputs"),
        ("llama.cpp", {"tools": [WEATHER], "parallel_tool_calls": False}, "tool_choice"),
        ("sglang", {"bad_words": ["a"]}, "bad_words"),
        ("sglang", {"thinking_token_budget": 0}, "thinking_token_budget"),
        ("sglang", {"logprobs": True, "top_logprobs": -1}, "top_logprobs"),
        ("vllm", {"prompt_logprobs": 0}, "prompt_logprobs"),
        ("vllm", {"echo": True}, "echo"),
        ("vllm", {"n": 129}, "n"),
        ("vllm", {"max_tokens": 0}, "max_tokens"),
        ("vllm", {"web_search_options": {}}, "web_search_options"),
        ("vllm", {"return_weight_versions": True}, "return_weight_versions"),
    ],
)
def test_what_an_engine_cannot_do_is_refused(client, engine, model, fields, param):
    engine.play()
    response = client.post(CHAT, json={"model": model, "messages": HI, "stream": True, **fields})
    assert (response.status_code, response.json()["error"]["param"], engine.requests) == (400, param, [])


@pytest.mark.parametrize(
    ("raw", "status", "words"),
    [
        (plain_response(400, {"error": {"message": "too long", "code": 400}}), 400, "too long"),
        (plain_response(400, {"error": "bad field"}), 400, "bad field"),
        (plain_response(401, {"error": "secret is wrong"}), 502, "--engine-api-key"),
        (plain_response(404, {"detail": "Not Found"}), 502, "--enable-scale-out"),
        (plain_response(503, {"error": {"message": "Loading model"}}), 503, "Loading"),
        (plain_response(200, [1]), 502, "kind"),
        (plain_response(200, {"choices": [{"token_ids": [10**6]}]}), 502, "another"),
        (b"SSH-2.0\r\n", 502, "HTTP"),
    ],
)
def test_an_engines_early_error_has_a_status(client, engine, raw, status, words):
    engine.play(raw=raw)
    response = client.post(CHAT, json={"model": "vllm", "messages": HI, "stream": True})
    assert response.status_code == status
    assert words in response.json()["error"]["message"]
    assert "secret" not in response.text


@both
@pytest.mark.parametrize("ending", ["die", "error", "silence"])
def test_an_engine_that_fails_midway_gives_an_error(api, engine, model, ending):
    engine.play(oracle_ids("so far"), ending, delay=0.002)
    with pytest.raises(openai.InternalServerError) as whole:
        api.chat.completions.create(model=model, messages=HI, n=2)
    assert whole.value.status_code == 502
    text = ""
    with pytest.raises(openai.APIError, match="engine"):
        for chunk in api.chat.completions.create(model=model, messages=HI, stream=True):
            text += chunk.choices[0].delta.content
    assert text == "so far"


@pytest.mark.parametrize("n", [1, 3])
def test_a_disconnect_aborts_the_engines_request(client, api, engine, n):
    engine.play(oracle_ids("a"), "hang")
    with api.chat.completions.create(model="vllm", messages=HI, n=n, stream=True) as stream:
        next(stream)
        wait_until(lambda: engine.running == n)
    wait_until(lambda: engine.aborted == n)
    with pytest.raises(openai.APITimeoutError):
        api.chat.completions.create(model="vllm", messages=HI, n=n, timeout=1.5)
    wait_until(lambda: engine.aborted == 2 * n and metric(client, "generations_running") == 0)


def test_canitoolcalls_probe_passes(client, engine):
    def call(name, **arguments):
        return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"

    event = {
        "title": "Review",
        "attendees": [{"name": "Ana", "email": "a@example.com"}],
        "location": {"city": "Berlin"},
    }
    replies = {
        "single-call": call("get_weather", city="Paris"),
        "parallel-calls": call("get_weather", city="Paris") + call("get_weather", city="Tokyo"),
        "no-call": "42",
        "nested-args": call("create_event", **event),
        "unicode-args": call("save_note", title="Grüße aus Zürich", body="Café ☕ in 東京 — naïve résumé 🚀"),
        "empty-args": call("get_server_time"),
        "forced-tool-choice": call("get_weather", city="Lisbon"),
        "tool-result-followup": "It is 18 degrees.",
        "reasoning-then-call": "<think>9.9 is larger.</think>" + call("record_answer", answer="9.9"),
    }

    def ids(body):
        prompt = oracle().decode(body["token_ids"])
        return said(next(replies[it.id] for it in BUILTIN_SCENARIOS if it.messages[0]["content"] in prompt))

    engine.play(ids)
    report = probe(str(client.base_url.join("/v1")), "vllm")
    assert report.summary() == {"pass": 27, "fail": 0, "error": 0, "skip": 0}, report.render_text()
