"""Limits on what a request may bring, and the cost just below them."""

import json
from bisect import bisect_left

import pytest

from foreword import RequestError
from foreword.reply.events import collect
from foreword.reply.stops import StopStrings
from foreword.server import App
from tests.growing import answer_to
from tests.models import assistant, oracle, oracle_ids, user

HI = {"messages": [user("hi")]}


def tool(parameters, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def forced(*schemas):
    return {"tools": [tool(it, f"f{number}") for number, it in enumerate(schemas)], "tool_choice": "required"}


def wide(count, value=None, **more):
    return {"properties": {f"p{number}": dict(value or {}) for number in range(count)}, **more}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def refused_field(call, request):
    with pytest.raises(RequestError) as caught:
        call(request)
    return caught.value.param


@pytest.mark.parametrize(
    ("name", "limit", "value"),
    [
        ("tools", 4096, lambda count: [tool({})] * count),
        ("n", 1024, int),
        ("top_logprobs", 1024, int),
        ("stop", 256, lambda count: ["a"] * count),
        ("stop", 1024, lambda count: "a" * count),
        ("bad_words", 1024, lambda count: ["a"] * count),
        ("stop_token_ids", 1024, lambda count: [1] * count),
        ("allowed_token_ids", 1 << 19, lambda count: [1] * count),
    ],
)
def test_a_limit_is_taken_and_one_more_is_not(load, name, limit, value):
    front = load(max_model_len=10**7)
    assert getattr(front.chat(HI | {name: value(limit)}).request, name) == value(limit)
    for request in (HI | {name: value(limit + 1)}, json.dumps(HI | {name: value(limit + 1)})):
        assert refused_field(front.chat, request) == name


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [user("a")] * 32_769}, "messages"),
        ({"documents": [{}] * 4097}, "documents"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias"),
        ({"structured_outputs": {"choice": ["a"] * 50_001}}, "structured_outputs.choice"),
        ({"structured_outputs": {"regex": "a" * (4 << 20)}}, "structured_outputs"),
        ({"structured_outputs": {"json": wide(50_000)}}, "structured_outputs.json"),
        ({"structured_outputs": {"json": nested(65)}}, "structured_outputs.json" + ".items" * 65),
        (forced(wide(25_000), wide(25_000)), "tools[1].function.parameters"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_too_large(load, fields, param):
    assert param.startswith(refused_field(load(max_model_len=10**7).chat, HI | fields))


def test_a_batch_is_limited_but_one_prompts_ids_are_not(load):
    front = load(max_model_len=10**7)
    assert [len(front.completion({"prompt": it})) for it in (["a"] * 1024, [9] * 1025)] == [1024, 1]
    assert refused_field(front.completion, {"prompt": [[9]] * 1025}) == "prompt"
    assert refused_field(front.completion, {"prompt": ["a"] * 1024, "vllm_xargs": {"a": "b" * 70_000}}) == "vllm_xargs"


def test_references_cannot_multiply_a_grammar(speaking):
    front = speaking("qwen-xml", max_model_len=10**7)
    schema = wide(600, {"$ref": "#/$defs/a"}, **{"$defs": {"a": {"enum": list(map(str, range(600)))}}})
    prompt = front.chat(HI | forced(schema))
    assert refused_field(front.generate_request, prompt) == "tools[0].function.parameters"


def test_odd_tool_names(front):
    request = {"chat_request": HI | {"tools": [tool({}, "é " * 40_000)]}, "generate_response": {"choices": [{}]}}
    assert refused_field(front.derender_chat, request) == "tools"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"generate_responses": [{"choices": [{}] * 1024}] * 5}, "generate_responses"),
        (
            {
                "generate_responses": [{"choices": [{}] * 1024, "prompt_token_ids": [9] * 4097}],
                "completion_request": {"echo": True},
            },
            "generate_responses",
        ),
        ({"stream_state": {"choices": {0: " " * (9 << 20)}}}, "stream_state.choices"),
    ],
)
def test_derender(front, fields, param):
    assert refused_field(front.derender_completion, fields) == param


def test_a_prefill_counts_for_each_choice(front):
    chat = {"messages": [user("hi"), assistant("a" * 20_000)], "continue_final_message": True}
    request = {"chat_request": chat, "generate_response": {"choices": [{}] * 1024}}
    assert refused_field(front.derender_chat, request) == "generate_response"


def test_a_long_run_without_text_behind_a_possible_stop_is_not_searched_at_each_token(front, monkeypatch):
    searched, find = [], StopStrings.find
    monkeypatch.setattr(StopStrings, "find", lambda self, text, new: searched.append(text) or find(self, text, new))
    reply = front.reply(front.chat(HI | {"stop": "ab"}))
    events = reply.feed([*oracle_ids("xa"), *[oracle().token_to_id("<s>")] * 2000, *oracle_ids("b")])
    assert (collect(events).content, reply.is_finished) == ("x", True)
    assert 0 < len(searched) <= len("xab")


@pytest.mark.parametrize("field", ["vllm_xargs", "moderation", "chat_template_kwargs", "response_format"])
def test_json_that_can_only_just_be_read_is_served_or_refused(load, field):
    app = App({"m": load()})

    def status(depth):
        value = b'{"type":"structural_tag","a":%b}' % (b"[" * depth + b"]" * depth)
        body = b'{"messages":[{"role":"user","content":"hi"}],"%b":%b}' % (field.encode(), value)
        return answer_to(app, body).status

    deepest = bisect_left(range(1 << 17), True, lo=1, key=lambda depth: status(depth) != 200)
    assert {status(depth) for depth in range(deepest - 5, deepest + 25) for _ in range(3)} == {200, 400}
