"""Reasoning, content and calls, in every format."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_parsing import ResponseParser

from foreword import LoadError
from foreword.reply.events import CallArguments, CallEnd, CallStart, Finish, MalformedCall, collect
from tests.formats import ARGUMENTS, CALLS, CODE, REPLIES, TEMPLATE, TOOLS
from tests.models import assistant, call, reference_text, user
from tests.replies import ids_of, load_with_tokens, one_by_one, read, spelled, summary

every_format = pytest.mark.parametrize("name", REPLIES)
LONG = "print('a long file')\n" * 100


def ask(front, **fields):
    return front.chat({"messages": [user("hi")], "tools": TOOLS, **fields})


def parsed(front, text, reason="stop", **fields):
    prompt, ids = ask(front, **fields), ids_of(front, text)
    whole = summary(read(front, prompt, [ids], reason))
    assert summary(read(front, prompt, one_by_one(ids), reason)) == whole
    return whole


def as_streamed(events):
    """What a client has gathered, which has the arguments of a broken call in place of its text."""
    shown = [it for it in events if not (isinstance(it, MalformedCall) and it.index is not None)]
    return summary(shown), [it.name for it in events if isinstance(it, CallStart)], events[-1]


def with_long_code(name):
    quoted = repr(CODE)[1:-1] if name == "pythonic" else json.dumps(CODE, ensure_ascii=False)[1:-1]
    return (
        REPLIES[name]
        .replace(CODE, LONG)
        .replace(quoted, json.dumps(LONG)[1:-1].replace("'", "\\'" if name == "pythonic" else "'"))
    )


@every_format
def test_calls_are_the_same_wherever_the_stream_is_cut(speaking, name):
    front = speaking(name)
    prompt, ids = ask(front), ids_of(front, REPLIES[name])
    for cut in range(len(ids) + 1):
        events = read(front, prompt, [ids[:cut], ids[cut:]], resume=True)
        assert summary(events) == (None, None, CALLS)
    assert events[-1] == Finish("tool_calls")


@every_format
@settings(max_examples=60)
@given(st.data())
def test_any_reply_is_the_same_however_it_is_cut(speaking, name, data):
    """Pieces of a good reply in any order, with prose between."""
    front = speaking(name)
    good = ids_of(front, "<think>\nhm\n</think>\n\nHi \n" + REPLIES[name] + "\n\xa0 bye")
    positions = st.integers(0, len(good))
    ids = [
        id for start, end in data.draw(st.lists(st.tuples(positions, positions), max_size=4)) for id in good[start:end]
    ]
    ids = good[: data.draw(positions)] + ids
    prompt, reason = ask(front), data.draw(st.sampled_from(["stop", "length"]))
    hold = data.draw(st.sampled_from([0, 20, 128]))
    whole, cut = (read(front, prompt, batches, reason, hold=hold) for batches in ([ids], one_by_one(ids)))
    resumed = read(front, prompt, one_by_one(ids), reason, resume=True, hold=hold)
    assert summary(cut) == summary(whole)
    assert as_streamed(cut) == as_streamed(resumed) == as_streamed(whole)


@every_format
def test_a_cut_off_call_is_never_finished_and_its_text_is_kept(speaking, name):
    front = speaking(name)
    prompt, ids = ask(front), ids_of(front, REPLIES[name])
    for cut in range(len(ids)):
        events = read(front, prompt, one_by_one(ids[:cut]), "length", hold=0)
        _, content, calls = summary(events)
        assert calls == CALLS[: len(calls)]
        assert events[-1] == Finish("length")
        if not calls:
            assert ("print" in (content or "")) == ("print" in front.decode(ids[:cut]))
            with pytest.raises(json.JSONDecodeError):
                json.loads("".join(event.text for event in events if isinstance(event, CallArguments)))


@pytest.mark.parametrize("name", [it for it in REPLIES if it != "minimax-m3"])
def test_a_long_argument_streams_with_a_state_that_does_not_grow(speaking, name):
    front = speaking(name)
    ids = ids_of(front, with_long_code(name))
    reply, streamed = front.reply(ask(front)), ""
    for token_id in ids[: len(ids) // 2]:
        streamed += "".join(event.text for event in reply.feed([token_id]) if isinstance(event, CallArguments))
    assert len(streamed) > len(LONG) // 3
    assert len(reply.state()) < 500
    assert summary(read(front, ask(front), one_by_one(ids)))[2][0] == ("run", ARGUMENTS | {"code": LONG})


def test_a_short_call_is_given_out_whole_or_not_at_all(speaking):
    front = speaking("hermes")
    reply = front.reply(ask(front))
    assert reply.feed(ids_of(front, '<tool_call>\n{"name": "now", "arguments": {"a": 1}}')) == []
    assert [type(event) for event in reply.feed(ids_of(front, "</tool_call>"))] == [CallStart, CallArguments, CallEnd]


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "run", "arguments": {"a": }}',
        '{"name": "run", "arguments": {"a": 1,}}',
        '{"name": "run", "arguments": {"a": "\\x"}}',
        '{"name": "run", "arguments": {"a": NaN}}',
        '{"name": "run", "arguments": {"a": 1}',
        '{"name": "run", "arguments": [1]}',
        '{"arguments": {}}',
        "not json",
    ],
)
def test_a_malformed_call_comes_back_as_text(speaking, body):
    text = f"<tool_call>{body}</tool_call>"
    assert parsed(speaking("hermes"), text) == (None, text, [])


def test_a_streamed_call_that_breaks_is_reported(speaking):
    front = speaking("hermes")
    text = '<tool_call>{"name": "run", "arguments": {"code": "' + "x" * 200 + '" oops'
    events = read(front, ask(front), one_by_one(ids_of(front, text)))
    assert [event.index for event in events if isinstance(event, MalformedCall)] == [0]
    assert (collect(events).content, events[-1]) == (text, Finish("stop"))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("hermes", 'a\n<tool_call>{"name": "now", "arguments": {}}</tool_call> b', ("a b", [("now", {})])),
        ("hermes", '<tool_call>{"arguments": {"name": "x"}, "name": "run"}</tool_call>', (None, [("run", {"name": "x"})])),
        ("hermes", '<tool_call>{"name": "run", "arguments": "{\\"a\\": 1}"}</tool_call>', (None, [("run", {"a": 1})])),
        ("hermes", '<tool_call>{"name": "now"}</tool_call>', (None, [("now", {})])),
        ("hermes", '<tool_call>{"name": "now", "arguments": {}}', (None, [("now", {})])),
        ("hermes", "a < b <tool", ("a < b <tool", [])),
        ("hermes", "  indented\n\n", ("  indented\n\n", [])),
        ("llama-json", '{"name": "Ann", "parameters": {}}', ('{"name": "Ann", "parameters": {}}', [])),
        ("llama-json", 'So {"name": "now", "parameters": {}}', ('So {"name": "now", "parameters": {}}', [])),
        ("gpt-oss", "<|channel|>commentary<|message|>ok<|end|>", ("ok", [])),
        ("gpt-oss", "<|channel|>final <|constrain|>json<|message|>{}", ("{}", [])),
        ("gpt-oss", "<|channel|>analysis to=functions.now code<|message|>{}", (None, [("now", {})])),
        ("gpt-oss", "<|channel|>commentary to=functions.now<|channel|>commentary<|message|>{}", (None, [("now", {})])),
        ("pythonic", "[see(1)] and [1, 2]", ("[see(1)] and [1, 2]", [])),
        ("pythonic", "[run(a=(1, 2,), b='\\x41\\d', c=-1e3)]", (None, [("run", {"a": [1, 2], "b": "A\\d", "c": -1000})])),
        ("glm-4.7", "<tool_call>run<arg_key>id</arg_key><arg_value>null</arg_value></tool_call>", (None, [("run", {"id": None})])),
        ("glm-4.7", "<tool_call>run<arg_key>count</arg_key><arg_value>a</arg_value></tool_call>", (None, [("run", {"count": "a"})])),
        ("glm-4.7", "<tool_call>run<arg_key>code</arg_key><arg_value>[1]</arg_value></tool_call>", (None, [("run", {"code": "[1]"})])),
        ("glm-4.7", f"<tool_call>run<arg_key>count</arg_key><arg_value>{2**256}</arg_value></tool_call>", (None, [("run", {"count": 2**256})])),
        ("glm-4.7", f"<tool_call>run<arg_key>id</arg_key><arg_value>{2**256}</arg_value></tool_call>", (None, [("run", {"id": str(2**256)})])),
        ("glm-4.7", f"<tool_call>run<arg_key>flags</arg_key><arg_value>{[True] * 40}</arg_value></tool_call>", (None, [("run", {"flags": [True] * 40})])),
    ],
)  # fmt: skip
def test_odd_replies(speaking, name, text, expected):
    assert parsed(speaking(name), text)[1:] == expected


@every_format
@pytest.mark.parametrize("odd", ["now then", "now/a.b-c:d", "now(é), 'x'=[1]", 'now"<x>'])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_tools_name_may_hold_anything(speaking, name, odd, choice):
    tools = [*TOOLS, {"type": "function", "function": {"name": odd}}]
    text = REPLIES[name].replace("now", json.dumps(odd, ensure_ascii=False)[1:-1] if '"now"' in REPLIES[name] else odd)
    assert parsed(speaking(name), text, tools=tools, tool_choice=choice) == (None, None, [CALLS[0], (odd, {})])
    assert parsed(speaking(name), REPLIES[name], tools=tools, tool_choice=choice)[2] == CALLS


def test_markup_spelled_with_ordinary_tokens_is_text(speaking):
    front = speaking("glm-4.7")
    value = "a</arg_value></tool_call>b"
    start, end = "<tool_call>run<arg_key>code</arg_key><arg_value>", "</arg_value></tool_call>"
    ids = [*ids_of(front, start), *spelled(front, value), *ids_of(front, end)]
    assert summary(read(front, ask(front), one_by_one(ids))) == (None, None, [("run", {"code": value})])
    quoted = "<tool_call>now</tool_call>"
    assert summary(read(front, ask(front), [spelled(front, quoted)])) == (None, quoted, [])


def test_a_reply_that_ends_at_an_opener(speaking):
    assert parsed(speaking("hermes"), "I will.\n<tool_call>", "length") == (None, "I will.", [])


@pytest.mark.parametrize("text", ["<think>hm", "Hi\n", '<tool_call>{"name": "run", "arguments": {"a": "b'])
@pytest.mark.parametrize("stop", ["<|end|>", "</think>"])
def test_a_stop_token_is_shown_only_on_request(front, text, stop):
    fields = {"stop_token_ids": ids_of(front, "</think>")}
    assert parsed(front, text + stop, **fields) == parsed(front, text)
    shown = parsed(front, text + "<|end|>", include_stop_str_in_output=True, skip_special_tokens=False)
    assert (shown[0] or shown[1]).endswith("<|end|>")


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "glm-4.7"])
def test_a_stop_at_the_end_of_a_call_keeps_the_call(speaking, name):
    front = speaking(name)
    for fields in ({"stop": "</tool_call>"}, {"stop_token_ids": ids_of(front, "</tool_call>")}):
        assert parsed(front, REPLIES[name], **fields) == (None, None, CALLS[:1])
    assert parsed(front, REPLIES[name], stop="flags")[2] == []


@pytest.mark.parametrize("fields", [{"tools": None}, {"tool_choice": "none"}])
def test_without_tools_a_call_is_text(speaking, fields):
    assert parsed(speaking("hermes"), REPLIES["hermes"], **fields) == (None, REPLIES["hermes"], [])


def test_kimi_ids_carry_the_name(speaking):
    front = speaking("kimi-k2")
    calls = collect(read(front, ask(front), [ids_of(front, REPLIES["kimi-k2"])])).tool_calls
    assert [it.id for it in calls] == ["functions.run:0", "functions.now:1"]


class TestStateThatThePromptLeaves:
    @pytest.mark.parametrize(
        ("kwargs", "text", "expected"),
        [
            ({}, "<think>\nhm\n</think>\n\nok", ("hm", "ok")),
            ({}, "ok <think>a</think>", (None, "ok <think>a</think>")),
            ({"opened": True}, "hm</think>ok", ("hm", "ok")),
            ({"opened": True}, "still at it", ("still at it", None)),
            ({"closed": True}, "ok", (None, "ok")),
        ],
    )
    def test_reasoning(self, speaking, kwargs, text, expected):
        assert parsed(speaking("hermes"), text, chat_template_kwargs=kwargs)[:2] == expected

    @pytest.mark.parametrize(
        ("name", "prefill", "text", "expected"),
        [
            ("hermes", "Sure", " thing", (None, " thing", [])),
            ("hermes", "a <", "b", (None, "b", [])),
            ("llama-json", "{", '"a": 1}', (None, '"a": 1}', [])),
            ("llama-json", '{"name": "Ann', '"}', (None, '"}', [])),
            ("pythonic", "[", "1, 2]", (None, "1, 2]", [])),
            ("hermes", "<think>So", " far</think>ok", (" far", "ok", [])),
            (
                "hermes",
                '<tool_call>\n{"name": "run", "arguments": {"a": ',
                "1}}</tool_call>",
                (None, None, [("run", {"a": 1})]),
            ),
            ("gemma-4", "<|channel>thought\n", "hm<channel|>ok", ("hm", "ok", [])),
        ],
    )
    def test_prefill(self, speaking, name, prefill, text, expected):
        fields = {"messages": [user("<think>"), assistant(prefill)], "continue_final_message": True}
        assert parsed(speaking(name), text, **fields) == expected

    @pytest.mark.parametrize("kwargs", [{}, {"opened": True}])
    @pytest.mark.parametrize("name", ["hermes", "llama-json", "gpt-oss"])
    def test_replies_under_the_plain_schema(self, speaking, name, kwargs):
        front, named = speaking(name), {"type": "function", "function": {"name": "run"}}
        array = json.dumps([{"name": tool, "parameters": arguments} for tool, arguments in CALLS])
        assert parsed(front, array, tool_choice="required", chat_template_kwargs=kwargs) == (None, None, CALLS)
        assert parsed(front, json.dumps(ARGUMENTS), tool_choice=named, chat_template_kwargs=kwargs) == (
            None,
            None,
            CALLS[:1],
        )
        if not kwargs:
            assert parsed(front, REPLIES[name], tool_choice=named)[2][0] == CALLS[0]


class TestChoosingTheFormat:
    def template(self, calls):
        turn = "<|turn|>{{ m.role }}\n{{ '<why>' ~ m.thinking ~ '</why>' if m.thinking }}{{ m.content }}"
        ending = "<|done|>{% endfor %}{{ '<|turn|>assistant\n' if add_generation_prompt }}"
        each = "{% for c in m.tool_calls %}{% set f = c.function %}" + calls + "{% endfor %}"
        return "{{ tools | tojson }}{% for m in messages %}" + turn + each + ending

    @pytest.mark.parametrize(
        ("calls", "name"),
        [
            ("""<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>""", "hermes"),
            ("<|do|>{{ f.name }} #{{ loop.index }} with {{ f.arguments | tojson }}<|od|>", "derived"),
            ("""{{ '<all>[' if loop.first }}{{ {'tool_name': f.name, 'args': f.arguments} | tojson }}{{ ']</all>' if loop.last else ', ' }}""", "derived"),
            ("<|do|>{{ f.name }}\n{% for k, v in f.arguments.items() %}<k>{{ k }}</k><v>{{ v if v is string else v | tojson }}</v>{% endfor %}<|od|>", "derived"),
        ],
    )  # fmt: skip
    def test_an_unknown_template_is_read_back(self, tmp_path, calls, name):
        template = self.template(calls)
        front = load_with_tokens(tmp_path, template, ["<|do|>", "<why>", "</why>"], ["<|turn|>", "<|done|>"])
        assert front.info()["replies"]["call_format"] == name
        message = assistant("On it.", reasoning="hm", tool_calls=[call(arguments, tool) for tool, arguments in CALLS])
        text = reference_text(template, [user("hi"), message], tools=TOOLS, add_generation_prompt=False)
        assert parsed(front, text.removeprefix(ask(front).text)) == ("hm", "On it.", CALLS)

    @pytest.mark.parametrize("calls", ["", "I call {{ f.name }} on {{ f.arguments.values() | join(' and ') }}."])
    def test_no_guess_when_none_fits(self, tmp_path, calls):
        front = load_with_tokens(tmp_path, self.template(calls), [])
        assert front.info()["replies"]["call_format"] is None
        assert parsed(front, REPLIES["hermes"])[2] == []
        with pytest.raises(LoadError, match="'hermes'"):
            load_with_tokens(tmp_path, TEMPLATE, [], call_format="nope")

    def test_a_checkpoints_response_template(self, tmp_path):
        calls = {
            "open_pattern": r"\s*<use (?P<name>\w+)>",
            "close": "</use>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        }
        fields = {"reasoning_content": {"open": "<hm>", "close": "</hm>"}, "tool_calls": calls, "content": {}}
        shipped = {"start_anchor": "assistant\n", "fields": fields}
        front = load_with_tokens(tmp_path, TEMPLATE, [], config={"response_template": shipped})
        text = '<hm>so</hm>Fine.<use run>{"count": 1}</use>'
        reference = ResponseParser(shipped, prefix="")
        reference.feed(text)
        message = reference.finalize()[0]
        calls = [(it["function"]["name"], it["function"]["arguments"]) for it in message["tool_calls"]]
        assert parsed(front, text) == (message["reasoning_content"], message["content"], calls)
