"""SmolLM2 on a real llama-server and on the local engine, through the `openai` client. Run `.ci/engines` first."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import jsonschema
import pytest

from tests.models import user
from tests.scripted import wait_until
from tests.serving import free_port, openai_client, serving

pytestmark = [pytest.mark.wide, pytest.mark.filterwarnings("ignore:deprecated")]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path(__file__).parents[2] / ".cache"
QUESTION = [user("What is the capital of France?")]
GREEDY = {"temperature": 0, "max_tokens": 10}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "days": {"type": "integer", "minimum": 1, "maximum": 5}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
# SmolLM2's own template has no place for tools.
WITH_TOOLS = (
    "<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    '{% for call in m.tool_calls %}<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>{% endfor %}'
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
both = pytest.mark.parametrize("model", ["llama.cpp", "local"])


@pytest.fixture(scope="module")
def llama():
    def is_ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return client.get("/health").status_code == 200

    port = free_port()
    options = f"--host 127.0.0.1 --port {port} -c 2048 -np 1 -t 1 --offline --no-webui --log-disable".split()
    process = subprocess.Popen([CACHE / "llama.cpp/bin/llama-server", "-m", CACHE / "smollm2.gguf", *options])
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client:
            wait_until(is_ready, 60)
            yield client
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def api(llama):
    engines = ["--engine", f"llama.cpp={llama.base_url}", "local", "--served-model-name", "llama.cpp", "local"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        with serving(MODEL, MODEL, *engines, "--trust-request-chat-template") as client:
            yield openai_client(client)


def streamed(api, **request):
    chunks = list(api.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    return "".join(it.choices[0].delta.content or "" for it in chunks[:-1]), chunks[-1].usage


def test_greedy_text_is_that_of_llama_cpps_own_route(api, llama):
    request = {"model": "llama.cpp", "messages": QUESTION, **GREEDY}
    expected = openai_client(llama).chat.completions.create(**request)
    text, usage = streamed(api, **request)
    assert "Paris" in text
    assert (
        text == expected.choices[0].message.content == api.chat.completions.create(**request).choices[0].message.content
    )
    assert (usage.prompt_tokens, usage.completion_tokens) == (
        expected.usage.prompt_tokens,
        expected.usage.completion_tokens,
    )
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


def test_greedy_text_and_logprobs_are_those_of_transformers(api):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
    )
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    for penalty in (1.0, 1.5):
        ids = model.generate(**inputs, max_new_tokens=10, do_sample=False, repetition_penalty=penalty)[
            0, inputs.input_ids.shape[1] :
        ]
        text, usage = streamed(
            api, model="local", messages=QUESTION, extra_body={"repetition_penalty": penalty}, **GREEDY
        )
        assert (text, usage.completion_tokens) == (tokenizer.decode(ids, skip_special_tokens=True), len(ids))

    (choice,) = api.completions.create(
        model="local", prompt="One, two, three,", echo=True, logprobs=1, temperature=0, max_tokens=2
    ).choices
    ids = tokenizer(choice.text, return_tensors="pt").input_ids
    expected = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None]).flatten().tolist()
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)


@both
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "forecast"}}])
def test_a_forced_call_fits_its_schema(api, model, choice):
    tools = [{"type": "function", "function": {"name": "forecast", "parameters": CITY}}]
    request = {
        "tools": tools,
        "tool_choice": choice,
        "parallel_tool_calls": False,
        "extra_body": {"chat_template": WITH_TOOLS},
    }
    (reply,) = api.chat.completions.create(
        model=model, messages=[user("Rome?")], temperature=0, max_tokens=80, **request
    ).choices
    (call,) = reply.message.tool_calls
    assert (reply.finish_reason, call.function.name) == ("tool_calls" if choice == "required" else "stop", "forecast")
    jsonschema.validate(json.loads(call.function.arguments), CITY)


@both
def test_structured_output(api, model):
    format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    text, _ = streamed(api, model=model, messages=QUESTION, response_format=format, temperature=0, max_tokens=60)
    jsonschema.validate(json.loads(text), CITY)


@both
def test_a_seed_repeats_and_choices_differ(api, model):
    def texts():
        response = api.completions.create(model=model, prompt="My word is", n=2, seed=1, temperature=1.5, max_tokens=4)
        return [choice.text for choice in response.choices]

    texts()  # llama.cpp rounds differently once the prompt is cached
    first = texts()
    assert first == texts() != first[::-1]


@both
def test_characters_of_several_tokens(api, model):
    text = 'a🦩 "한\\국"\n😂'
    request = {"model": model, "messages": QUESTION, "temperature": 0, "logprobs": True}
    forced = {"structured_outputs": {"choice": [text]}}
    exact = api.chat.completions.create(**request, extra_body=forced | {"return_token_ids": True})
    whole = api.chat.completions.create(**request, extra_body=forced | {"return_tokens_as_token_ids": True})
    assert whole.choices[0].message.content == exact.choices[0].message.content == text
    assert [it.token for it in whole.choices[0].logprobs.content] == [
        f"token_id:{id}" for id in exact.choices[0].token_ids
    ]
    assert whole.usage.completion_tokens == len(exact.choices[0].token_ids)
    assert (
        -100
        < exact.choices[0].logprobs.content[0].logprob
        == pytest.approx(whole.choices[0].logprobs.content[0].logprob, abs=0.1)
    )


@both
def test_a_stop_string_and_a_disconnect_free_the_engine(api, llama, model):
    endless = {
        "model": model,
        "prompt": "1, 2, 3,",
        "temperature": 0,
        "max_tokens": 1500,
        "extra_body": {"ignore_eos": True},
    }
    assert api.completions.create(**endless, stop=" 5").choices[0].text == " 4,"
    with api.completions.create(**endless, stream=True) as stream:
        next(stream)
    # The local engine has one thread, which either request would hold for minutes.
    assert api.completions.create(**endless | {"max_tokens": 1}, timeout=20).choices[0].finish_reason == "length"
    wait_until(lambda: not any(slot["is_processing"] for slot in llama.get("/slots").json()))


def test_a_penalty_does_not_count_a_long_prompt(api):
    """OpenAI's penalties count only the reply, so they cannot change its first token."""
    prompt = "I love Paris. " * 40 + "It is a nice day, and so on. " * 8 + "The capital of France is"
    request = {"model": "llama.cpp", "prompt": prompt, "temperature": 0, "max_tokens": 1}
    texts = [api.completions.create(**request, frequency_penalty=it).choices[0].text for it in (0, 1)]
    assert texts == [" Paris"] * 2
