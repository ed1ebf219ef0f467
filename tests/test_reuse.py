"""Whatever is remembered between requests, the answer is that of a front end which has seen nothing."""

import json
import random
import tracemalloc
from pydoc_data.topics import topics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foreword import Frontend
from foreword.chat import messages as normalizer
from foreword.chat.precedents import Surroundings
from foreword.chat.renderer import Renderer
from foreword.inputs.sampling import ONLY_FOR_SAMPLING
from foreword.protocol.histories import Histories
from foreword.protocol.parsing import parse_request
from foreword.protocol.requests import ChatRequest
from foreword.protocol.responses import to_json
from foreword.server import App, routines
from foreword.server.exchange import Exchange, Response
from foreword.server.routes import render_chat
from foreword.template import LoopMemory, Template, TemplateSource, sandbox
from foreword.tokenizer import Tokenizer
from tests.growing import assert_as_uncached, post, uncached
from tests.models import (
    KINDS,
    PLAIN_TEMPLATE,
    TOOLS_TEMPLATE,
    WEATHER,
    assistant,
    call,
    oracle_ids,
    reference_text,
    result,
    system,
    text_parts,
    user,
    write_model,
)

PROSE = " ".join(topics["specialnames"].split())
STYLES = [{"separators": (",", ":")}, {}, {"indent": 1}, {"ensure_ascii": False, "sort_keys": True}]
ODD = ["<|end|>", "＜/s＞", "é\u0301 🦩", '"role": "assistant"', '"messages":[', "<think>", " \n", "%b\0"]
FIELDS = [
    {"max_tokens": 9},
    {"cache_salt": "s"},
    {"cache_salt": "t"},
    {"chat_template_kwargs": {"enable_thinking": False}},
    {"continue_final_message": True},
    {"truncate_prompt_tokens": 50},
    {"tool_choice": "required"},
    {"temperature": 7},
    {"stop": ["%b"], "min_tokens": 2},
    {"metadata": {"messages": [{"role": "assistant"}]}},
]
JSON_OBJECT = {"response_format": {"type": "json_object"}}
SAMPLING = {
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "temperature", "top_p", "min_p"], (0, 0.5, 1)),
    **dict.fromkeys(["seed", "top_k", "prompt_logprobs", "thinking_token_budget"], (-1, 0, 7)),
    **dict.fromkeys(["max_tokens", "max_completion_tokens", "min_tokens", "n"], (1, 50, 99_990)),
    **dict.fromkeys(["repetition_penalty", "stream_interval", "routed_experts_prompt_start"], (1, 2)),
    **dict.fromkeys(["stop_token_ids", "allowed_token_ids", "logprob_token_ids"], ([1], [10**6])),
    **dict.fromkeys(["ignore_eos", "include_stop_str_in_output", "watermarking", "logprobs"], (True, False)),
    **dict.fromkeys(["skip_special_tokens", "spaces_between_special_tokens"], (True, False)),
    "stop": ("\0", ["a", "%b"]),
    "bad_words": ([], ["a"]),
    "logit_bias": ({"1": 500}, {"1000000": 1}),
    "repetition_detection": ({"min_count": 1}, {"min_count": True}),
}


def prose(rng, length):
    start = rng.randrange(len(PROSE) - length)
    return PROSE[start : start + length] + (rng.choice(ODD) if rng.random() < 0.06 else "")


def tools(seed, count=6):
    rng = random.Random(seed)
    described = [{"name": f"f{index}", "description": prose(rng, 900), "parameters": {}} for index in range(count)]
    return [{"type": "function", "function": it} for it in described]


def next_messages(rng, turn):
    if rng.random() < 0.3:
        question = prose(rng, 300)
        return [assistant(prose(rng, 200)), user(text_parts(question, "?") if rng.random() < 0.2 else question)]
    thought = {"reasoning_content": prose(rng, 50)} if rng.random() < 0.5 else {}
    arguments = json.dumps({"a": rng.choice([1, 1.0, True, 1e-5, "x"])})
    return [
        assistant(None, tool_calls=[call(arguments, id=f"c{turn}")], **thought),
        result(prose(rng, 600), f"c{turn}"),
    ]


@pytest.fixture(scope="module", params=KINDS)
def served(request, tmp_path_factory):
    front = Frontend.load(write_model(tmp_path_factory.mktemp("reuse"), request.param), max_model_len=100_000)
    return App({"m": front}), front


@settings(max_examples=12)
@given(rng=st.integers(0, 2**32).map(random.Random))
def test_growing_conversations(served, rng):
    opening, style = system(prose(random.Random(rng.randrange(2)), 3000)), rng.choice(STYLES)
    request = {"messages": [opening, user(prose(rng, 1500))], "tools": tools(rng.randrange(2))}
    request = dict(rng.sample([*request.items()], 2))
    for turn in range(9):
        messages = request["messages"]
        match rng.randrange(14):
            case 0:
                messages[rng.randrange(len(messages))]["content"] = prose(rng, 40)
            case 1:
                request["tools"] = rng.choice([tools(rng.randrange(3)), None, []])
            case 2:
                pass  # a retry
            case _:
                messages += next_messages(rng, turn)
        fields = rng.choice(FIELDS) if rng.random() < 0.2 else {}
        fields = fields | sampling(rng) if rng.random() < 0.3 else fields
        sent = fields | request if rng.random() < 0.5 else request | fields
        assert_as_uncached(*served, json.dumps(sent, **style).encode())


def sampling(rng):
    return {name: rng.choice(SAMPLING[name]) for name in rng.sample(sorted(SAMPLING), rng.randrange(4))}


def test_every_field_that_a_routine_leaves_open_is_tried():
    assert SAMPLING.keys() > ONLY_FOR_SAMPLING


@settings(max_examples=40)
@given(rng=st.integers(0, 2**32).map(random.Random))
def test_short_chats_that_differ_in_their_texts_and_sampling(served, rng):
    roles = rng.choices(["system", "user", "assistant", "developer", "tool", "x"], [3, 9, 3, 1, 1, 1], k=2)
    kinds = rng.choices([None, "text", "input_text", "refusal"], [9, 6, 1, 1], k=2)
    fields = rng.choice([{}, *FIELDS]) | rng.choice([{}, {}, {"tools": [WEATHER]}, JSON_OBJECT])
    varies = rng.random() < 0.5
    for _ in range(8):
        texts = [rng.choice([*ODD, ""]) if rng.random() < 0.1 else prose(rng, rng.choice([60, 900])) for _ in roles]
        contents = [[{"type": kind, "text": text}] if kind else text for kind, text in zip(kinds, texts, strict=True)]
        messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]
        request = {"messages": messages, **fields, **(sampling(rng) if varies else {})}
        assert_as_uncached(*served, json.dumps(request).encode())


@pytest.mark.parametrize(
    "fields", [{}, JSON_OBJECT, {"tools": [WEATHER]}, {"tools": tools(0), "tool_choice": "required"}], ids=range(4)
)
def test_a_new_seed_does_not_send_a_request_the_whole_way(speaking, monkeypatch, fields):
    front, whole = speaking("hermes", max_model_len=100_000), []
    monkeypatch.setattr(routines, "render_chat", lambda *it: whole.append(it[1].seed) or render_chat(*it))
    app, rng = App({"m": front}), random.Random(0)
    for seed in range(6):
        request = {"messages": [user(text_parts(PROSE[seed:50]))], "seed": seed, "top_p": rng.random(), **fields}
        assert assert_as_uncached(app, front, to_json(request))["sampling_params"]["seed"] == seed
    assert whole == [0, 1]


def test_a_routines_constraint_follows_how_the_prompt_ends(load):
    source = TOOLS_TEMPLATE + "{% if 'why' in messages[-1].content %}<think>{% endif %}"
    front = load(source, call_format="hermes")
    app = App({"m": front})
    answers = [
        assert_as_uncached(app, front, to_json({"messages": [user(text)], **JSON_OBJECT}))
        for text in ("a", "b", "c", "why", "d")
    ]
    kinds = [[*it["sampling_params"]["structured_outputs"]] for it in answers]
    assert kinds == [["json_object"]] * 3 + [["structural_tag"], ["json_object"]]


def test_a_short_chat_meets_the_length_rules_each_time(load):
    front = load(max_model_len=60)
    app = App({"m": front})
    for fields in ({}, {"max_tokens": 20}, {"min_tokens": 20}):
        answers = [
            assert_as_uncached(app, front, to_json({"messages": [user("a" * size)], **fields})) for size in range(1, 70)
        ]
        assert {"error" in answer for answer in answers} == {True, False}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"max_tokens": 900},
        {"min_tokens": 900},
        {"request_id": "%b"},
        {"truncate_prompt_tokens": 99},
        {"return_token_offsets": True},
        {"add_special_tokens": True},
    ],
)
def test_the_same_tools_and_settings_with_other_messages(load, fields):
    front, rng = load(max_model_len=5500), random.Random(0)
    app, messages, statuses = App({"m": front}), [user("go")], set()
    for turn in range(14):
        messages += next_messages(rng, turn)
        for sent in (messages, messages[-2:], [{"role": "nobody"}]):
            statuses.add(
                "error" in assert_as_uncached(app, front, to_json({"messages": sent, "tools": tools(1), **fields}))
            )
    assert statuses == {True, False}


def test_a_turn_costs_what_is_new_in_it(folder, monkeypatch):
    encoded, normalized = [], []
    encode, fit_call = Tokenizer.encode, normalizer.fit_call
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: encoded.append(len(text)) or encode(self, text))
    front = Frontend.load(folder, max_model_len=100_000)
    app, rng = App({"m": front}), random.Random(1)
    messages = [system(PROSE[:5000]), user("go")]
    monkeypatch.setattr(normalizer, "fit_call", lambda *it: normalized.append(it[2]) or fit_call(*it))
    for turn in range(8):
        encoded.clear(), normalized.clear()
        messages += [
            assistant("", tool_calls=[call({"a": turn}, id=f"c{turn}")]),
            result(PROSE[turn : turn + 500], f"c{turn}"),
        ]
        _, answer = post(app, to_json({"messages": messages, "tools": tools(3), "seed": rng.randrange(9)}))
        assert answer["token_ids"] == oracle_ids(reference_text(TOOLS_TEMPLATE, messages, tools=tools(3)))
    assert (sum(encoded) < 700, normalized) == (True, [len(messages) - 2])
    for question in ("one", "two", "three"):
        encoded.clear()
        post(app, to_json({"messages": [user(question)], "tools": tools(3)}))
    assert sum(encoded) < 2000 < len(to_json(tools(3)))


def test_salts_share_nothing():
    histories, messages = Histories(), [user(PROSE[:5000])]

    def parse(salt):
        body = to_json({"messages": messages, "tools": tools(0), "cache_salt": salt})
        return histories.parse(body, ChatRequest, histories.find(body))

    for _ in range(3):
        messages += [assistant("a"), user("b")]
        first = parse("a")
    same, other = parse("a"), parse("b")
    assert (same.messages[0] is first.messages[0], same.tools is first.tools) == (True, True)
    assert (other.messages[0] is first.messages[0], other.tools is first.tools) == (False, False)


@pytest.mark.parametrize(
    "form",
    [
        '{"messages":[%s],"messages":[{"role":"user","content":"other"}]}',
        '{"x":{"messages":[%s]},"messages":[{"role":"user","content":"other"}]}',
        '{"messages":[%s],"documents":[{"a":"b"}]}',
        '{"messages":[%s,{"role":"user","content":"more"}]}',
        '\ufeff{"messages":[%s]}',
    ],
)
def test_known_bytes_count_only_where_they_are_the_messages(form):
    histories, messages = Histories(), [user(PROSE[:5000])]
    for body_form in ['{"messages":[%s]}'] * 3 + [form] * 3:
        messages += [assistant("a"), user("b")]
        body = (body_form % to_json(messages).decode()[1:-1]).encode()
        assert to_json(histories.parse(body, ChatRequest, histories.find(body))) == to_json(
            parse_request(body, ChatRequest)
        )


@given(
    st.lists(st.sampled_from([("user", 1), ("user", 2), ("system", 1), ("tool", 1)]), min_size=1, max_size=9), st.data()
)
def test_surroundings_are_the_same_however_they_grew(shapes, data):
    grown = None
    for end in [*sorted(data.draw(st.lists(st.integers(1, len(shapes))))), len(shapes)]:
        grown = Surroundings(shapes[:end], grown)
    codes = [0, *map(hash, shapes), 0]
    asked = [any(role == "user" for role, _ in shapes[index:]) for index in range(len(shapes))]
    assert grown.places == set(zip(codes, codes[1:], codes[2:], asked, strict=False))
    assert (grown.frame(()), grown.user_turns) == (Surroundings(shapes).frame(()), Surroundings(shapes).user_turns)


NS = "{% set ns = namespace(n=0, seen=[], it=none) %}"
LOOPS = {
    "{{ m.content }}{{ loop.index }}{{ loop.last }}{{ loop.nextitem }}{{ loop.previtem }}": True,
    "{% set ns.n = ns.n + m.content | length %}{{ ns.n }}": True,
    "{% set alias = ns %}{% set alias.seen = alias.seen + [m.content] %}": True,
    "{{ show(m) }}": True,
    "{{ messages[loop.index0 + 1] }}{% if loop.index0 %}{{ messages[loop.index0 - 1] }}{% endif %}": True,
    "{% if loop.index0 is odd %}{% continue %}{% endif %}{{ m.content }}": True,
    "{{ messages[loop.index0 + 2] }}": False,
    "{{ messages[-1] }}": False,
    "{{ messages | length }}": False,
    "{{ loop.revindex }}": False,
    "{{ count }}": False,
    "{{ late() }}": False,
    "{{ flag }}": False,
    "{{ unset }}": False,
    "{{ box[0].n }}{% set ns.n = ns.n + 1 %}": False,
    "{{ turn.next() }}": False,
    "{% if loop.first %}{% set ns.it = cycler(1, 2, 3) %}{% endif %}{{ ns.it.next() }}": False,
    "{{ strftime_now('%Y')[:0] }}": False,
    "{% if loop.index0 == 2 %}{% break %}{% endif %}{{ m.content }}": False,
}


@pytest.mark.parametrize(("body", "resumes"), LOOPS.items())
def test_a_loop_resumes_only_where_its_rounds_would_repeat(body, resumes):
    before = (
        "{% set count = messages | length %}{% set box = [ns] %}{% set turn = cycler(1, 2, 3) %}"
        "{% macro show(m) %}{{ m.content }}{% set ns.n = ns.n + 1 %}{% endmacro %}{% macro late() %}{{ count }}{% endmacro %}"
        "{% if false %}{% macro unset() %}{% endmacro %}{% endif %}"
    )
    source = NS + before + "{% for m in messages %}." + body + "{% endfor %}{{ ns.n }}{{ ns.seen }}"
    template, memory, messages = Template(TemplateSource(source)), None, []
    for turn, flag in enumerate([1, True, 1.0, 1, True]):
        messages = [*messages, user(f"u{turn}"), assistant("a" * turn)]
        memory = LoopMemory(memory, 1 << 20)
        text, _ = template.run({"messages": messages, "flag": flag, "unset": turn}, {id(messages[0]): memory})
        assert text == reference_text(source, messages, flag=flag, unset=turn)
    assert bool(memory.repeated) == resumes


def test_a_date_in_a_template_is_never_remembered(load, monkeypatch):
    class Clock:
        day = 0
        now = classmethod(lambda cls: cls)
        strftime = classmethod(lambda cls, _: str(cls.day))

    source = "{% for m in messages %}<|turn|>{{ strftime_now('%d') }}{{ m.content }}{% endfor %}"
    app, messages = App({"m": load(source, max_model_len=100_000)}), [user(PROSE[:5000])]
    monkeypatch.setattr(sandbox, "datetime", Clock)
    for Clock.day in range(6):
        messages += [assistant("a"), user("b")]
        for sent in (messages, messages[-2:]):
            expected = "".join(f"<|turn|>{Clock.day}{it['content']}" for it in sent)
            assert post(app, to_json({"messages": sent}))[1]["token_ids"] == oracle_ids(expected)


@settings(max_examples=15)
@given(rng=st.integers(0, 2**32).map(random.Random))
def test_a_conversation_that_quotes_control_tokens_gets_the_ids_of_tracing(served, rng):
    quoted = ["<|end|>", "<|turn|>", "<think>", "</think>", "<tool_call>", "<result>", "<|", "end|>", "\uf500", " a"]
    app, front = served
    messages = [system(PROSE[:4500]), user("go")]
    for turn in range(6):
        texts = ["".join(rng.choices(quoted, [9] * 7 + [3, 0.2, 30], k=4)) for _ in range(3)]
        messages += [
            assistant(texts[0], tool_calls=[call({texts[1]: texts[1]}, id=f"c{turn}")]),
            result(texts[2], f"c{turn}"),
        ]
        body = to_json({"messages": messages})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Renderer, "_encode_disguised", lambda *_: None)
            expected = uncached(front, body)
        assert post(app, body) == expected


@settings(max_examples=15)
@given(rng=st.integers(0, 2**32).map(random.Random))
def test_short_completions_that_differ_in_their_texts(served, rng):
    app, front = served
    fields = rng.choice(
        [
            {},
            {"add_special_tokens": False},
            {"do_lower_case": True},
            {"split_special_tokens": True},
            *FIELDS[:2],
            {"truncate_prompt_tokens": 9},
            JSON_OBJECT,
        ]
    )
    for _ in range(8):
        request = {
            "prompt": rng.choice(["", "", "<s>", *ODD]) + prose(rng, rng.choice([60, 1200])),
            "model": "m",
            **fields,
        }
        request |= rng.choice([{}, {"seed": rng.randrange(999)}])
        expected = json.loads(to_json([front.generate_request(front.completion(request)[0], "cmpl-x")]))
        assert post(app, to_json(request), "/v1/completions/render") == (200, expected)


def test_a_remembered_constraint_is_that_of_the_request(speaking):
    front = speaking("hermes", max_model_len=100_000)
    app, named = App({"m": front}), {"type": "function", "function": {"name": "f1"}}
    wishes = [
        {},
        {"tool_choice": "required"},
        {"tool_choice": named},
        {"parallel_tool_calls": False},
        {"response_format": {"type": "json_object"}},
    ]
    outputs = set()
    for wish, seed in [(wish, seed) for wish in wishes for seed in (6, 7)] * 2:
        answer = assert_as_uncached(app, front, to_json({"messages": [user("hi")], "tools": tools(0, seed), **wish}))
        outputs.add(str(answer["sampling_params"].get("structured_outputs")))
    assert len(outputs) == 8


def test_parsed_arguments_count_towards_the_bound(folder, monkeypatch):
    bound, rows = 2 << 20, json.dumps({"a": [{}] * 5000}, separators=(",", ":"))
    monkeypatch.setattr("foreword.protocol.histories.MESSAGES_CACHE_BYTES", bound)
    front, histories = Frontend.load(folder, chat_template=PLAIN_TEMPLATE, permissive=True), Histories()
    tracemalloc.start()
    for conversation in range(12):
        messages = [user(str(conversation)), assistant("", tool_calls=[call(rows)]), result(str(conversation))]
        for _ in range(2):
            messages += [assistant("a"), user("b")]
            body = to_json({"messages": messages})
            front.chat(histories.parse(body, ChatRequest, histories.find(body)))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < bound


def test_a_large_body_that_only_looks_known_leaves_the_loop(load):
    app, messages = App({"m": load(max_model_len=10**6)}), [user("12:00"), user(PROSE[:5000] * 30)]

    def is_answered_at_once():
        messages.extend([assistant("a"), user("b")])
        body = to_json({"messages": messages})
        answer = app.answer(Exchange("POST", "/tokenize", b"", {}, False), body, None)
        if not isinstance(answer, Response):
            answer.close()
            post(app, body, "/tokenize")
        return isinstance(answer, Response)

    assert [is_answered_at_once() for _ in range(3)][-1]
    messages[0] = user("12:01")
    assert not is_answered_at_once()


def test_only_the_white_space_of_json_may_follow_known_messages(load):
    app, messages = App({"m": load(max_model_len=100_000)}), [user(PROSE[:5000])]
    for space, status in [(b" \r\n\t", 200)] * 3 + [(b"\f", 400)]:
        messages += [assistant("a"), user("b")]
        assert post(app, b'{"messages":%b%b]}' % (to_json(messages)[:-1], space), "/tokenize")[0] == status
