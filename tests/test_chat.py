"""Messages as clients send them, against transformers."""

import copy
import json

import numpy as np
import pytest
from openai.types.chat import ChatCompletionMessage

from foreword import RequestError
from tests.models import (
    PARTS_TEMPLATE,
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
)

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
HI = [user("hi")]


def refusal(front, messages=HI, **fields):
    with pytest.raises(RequestError) as caught:
        front.chat({"messages": messages, **fields})
    return caught.value


def text_of(front, messages, **fields):
    return front.chat({"messages": messages, **fields}).text


def exchange(arguments, content=None):
    return [user("hi"), assistant(content, tool_calls=[call(arguments)]), result("20C")]


def per_message(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


def calls_template(arguments):
    return per_message("{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}(" + arguments + "){% endfor %}")


def test_dict_bytes_and_text_give_the_reference(front):
    request = {"messages": [system("Be brief."), *exchange({"z": 1e-05, "a": "é"}, "")], "tools": [WEATHER], "bogus": 1}
    expected = reference_text(TOOLS_TEMPLATE, request["messages"], tools=[WEATHER])
    body = json.dumps(request)
    for form in (request, body, body.encode(), body.encode("utf-8-sig")):
        prompt = front.chat(form)
        assert prompt.text == expected
        assert prompt.token_ids.tolist() == oracle_ids(expected)
    assert prompt.token_ids.dtype == np.uint32
    assert not prompt.token_ids.flags.writeable
    assert "brief" not in repr(prompt)


def test_the_callers_objects_are_left_alone(front):
    request = {"messages": [{"role": "developer", "content": text_parts("a", "b")}, *exchange('{"a": 1}')]}
    before = copy.deepcopy(request)
    front.chat(request)
    assert request == before


def test_messages_from_the_openai_client(front):
    message = ChatCompletionMessage(role="assistant", tool_calls=[call('{"a":1}')])
    assert text_of(front, [user("hi"), message, result("20C")]) == reference_text(
        TOOLS_TEMPLATE, exchange({"a": 1}, "")
    )


def test_extra_keys_and_key_order_reach_the_template(load):
    template = per_message("{{ m | tojson }}")
    messages = [{"content": "hi", "zeta": {"b": 1, "a": None}, "role": "user", "name": "ann", "gone": None}]
    assert text_of(load(template), messages) == reference_text(template, messages)


class TestContentFormat:
    def test_text_parts_are_joined_for_a_string_template(self, front):
        assert text_of(front, [user(text_parts("a", "b"))]) == reference_text(TOOLS_TEMPLATE, [user("a\nb")])

    def test_a_template_that_would_print_the_list_gets_a_string(self, load):
        assert text_of(load(per_message("{{ m.content }}")), [user(text_parts("a", "b"))]) == "a\nb"

    def test_a_string_is_wrapped_for_a_loop_behind_a_macro(self, load):
        assert text_of(load(PARTS_TEMPLATE), HI) == reference_text(PARTS_TEMPLATE, [user(text_parts("hi"))])

    def test_nothing_is_converted_for_a_template_that_takes_both(self, load):
        front = load(per_message("{{ m.content if m.content is string else m.content | join('+', 'text') ~ '!' }}"))
        assert text_of(front, [user("a"), assistant(text_parts("b", "c"))]) == "ab+c!"

    def test_each_role_has_its_own_format(self, load):
        front = load(per_message("{{ m.content + '' if m.role == 'system' else m.content | join('+', 'text') }}"))
        assert text_of(front, [system(text_parts("a", "b")), user("c"), user(text_parts("d", "e"))]) == "a\nbcd+e"

    def test_parts_stay_parts_wherever_they_render(self, load):
        body = "{{ m.content if m.content is string or tools else m.content | join('+', 'text') }}"
        front = load("{{ tools | tojson if tools }}" + per_message(body))
        assert text_of(front, [user(text_parts("a", "b"))]) == "a+b"
        assert text_of(front, [user(text_parts("a", "b"))], tools=[WEATHER]).endswith("]a\nb")

    def test_a_template_that_reads_one_part_gets_them_joined(self, load):
        assert text_of(load(per_message("{{ m.content[0].text }}")), [user(text_parts("a", "b"))]) == "a\nb"

    @pytest.mark.parametrize(("content_format", "expected"), [("string", "ab\nc"), ("openai", "[a][b+c]")])
    def test_override(self, load, content_format, expected):
        template = per_message("{{ m.content if m.content is string else '[' ~ m.content | join('+', 'text') ~ ']' }}")
        front = load(template, chat_template_content_format=content_format)
        assert text_of(front, [user("a"), user(text_parts("b", "c"))]) == expected

    def test_other_parts_come_as_they_were_sent(self, load):
        front = load(per_message("{% for p in m.content %}{{ p.text }}{{ p.thinking }}{% endfor %}"))
        assert text_of(front, [*HI, assistant([{"type": "thinking", "thinking": "hm"}, *text_parts("ok")])]) == "hihmok"


class TestNormalization:
    def test_arguments_are_decoded_for_a_template_that_would_quote_them(self, front):
        expected = reference_text(TOOLS_TEMPLATE, exchange({"z": 1, "a": 10**30}, ""))
        assert text_of(front, exchange(json.dumps({"z": 1, "a": 10**30}))) == expected

    def test_arguments_stay_a_string_where_that_renders(self, load):
        template = calls_template("{% set a = c.function.arguments %}{{ a if a is string else a | tojson }}")
        assert 'weather({"a":1})' in text_of(load(template), exchange('{"a":1}'))

    def test_arguments_are_encoded_for_a_template_that_needs_a_string(self, load):
        assert '({"a": "é"})' in text_of(load(calls_template("{{ '' + c.function.arguments }}")), exchange({"a": "é"}))

    @pytest.mark.parametrize(
        ("sent", "shown"), [("", "{}"), (None, "{}"), ("null", "{}"), ("[1]", "[1]"), ('{"a": ', r'"{\"a\": "')]
    )
    def test_odd_arguments_are_kept(self, front, sent, shown):
        assert f'"arguments": {shown}}}' in text_of(front, exchange(sent))

    @pytest.mark.parametrize("sent", ["[1]", '{"a": '])
    @pytest.mark.parametrize("loop", ["c.function.arguments.items()", "c.function.arguments | items if true"])
    def test_odd_arguments_are_refused_where_they_cannot_show(self, load, sent, loop):
        front = load(calls_template("{% for k, v in " + loop + " %}{{ k }}={{ v }}{% endfor %}"))
        assert refusal(front, exchange(sent)).param == "messages[1].tool_calls[0].function.arguments"

    def test_null_content_is_empty(self, front, load):
        messages = [user("hi"), assistant(None, tool_calls=None, name=None), user(None)]
        assert text_of(front, messages) == reference_text(TOOLS_TEMPLATE, [user("hi"), assistant(""), user("")])
        assert text_of(load(calls_template("{{ c.function.arguments | tojson }}")), exchange({})) == "hiweather({})20C"

    def test_null_content_is_passed_to_a_template_that_tests_for_it(self, load):
        front = load(per_message("{{ m.tool_calls | tojson if m.content is none else m.content }}"))
        assert "weather" in text_of(front, exchange({}))

    def test_an_empty_list_of_calls_is_no_call(self, load):
        front = load(per_message("{{ 'calls' if 'tool_calls' in m else m.content }}"))
        assert text_of(front, [assistant("ok", tool_calls=[])]) == "ok"

    def test_a_refusal_is_the_content(self, front):
        assert "\nNo.<|end|>" in text_of(front, [*HI, assistant(None, refusal="No.")])

    def test_developer_becomes_system_only_where_it_must(self, front, load):
        messages = [{"role": "developer", "content": "Be brief."}, *HI]
        prompt = front.chat({"messages": messages})
        assert prompt.text == reference_text(TOOLS_TEMPLATE, [system("Be brief."), *HI])
        assert prompt.notes[0].startswith("messages[0].role")
        assert text_of(load(PLAIN_TEMPLATE), messages) == reference_text(PLAIN_TEMPLATE, messages)

    def test_a_later_system_message_keeps_its_position(self, front):
        earlier = front.chat({"messages": exchange({}), "add_generation_prompt": False}).token_ids.tolist()
        assert front.chat({"messages": [*exchange({}), system("note")]}).token_ids.tolist()[: len(earlier)] == earlier

    @pytest.mark.parametrize("sent", ["reasoning", "reasoning_content", "thinking"])
    @pytest.mark.parametrize("read", ["reasoning", "reasoning_content", "thinking"])
    def test_reasoning_goes_where_the_template_reads_it(self, load, sent, read):
        front = load(per_message("{{ m." + read + " }}{{ m.content }}"))
        assert text_of(front, [*HI, assistant("ok", **{sent: "hm"})]) == "hihmok"

    def test_call_ids_are_shortened_for_a_template_that_demands_it(self, load):
        check = "{{ raise_exception('9 long') if c.id | length != 9 }}{{ c.function.arguments }}<{{ c.id }}>"
        text = text_of(load(calls_template(check) + "<{{ messages[-1].tool_call_id }}>"), exchange({}))
        _, of_call, of_result = (piece.partition(">")[0] for piece in text.split("<"))
        assert of_call == of_result
        assert len(of_call) == 9

    def test_optional_fields_of_a_tool_are_filled_for_a_template_that_needs_them(self, load):
        tools = "{% for t in tools %}{{ t.function.name + t.function.description }}{% endfor %}"
        front = load(tools + per_message("{{ m.content }}"))
        assert text_of(front, HI, tools=[{"type": "function", "function": {"name": "f"}}]) == "fhi"
        assert text_of(front, HI) == "hi"

    def test_a_role_that_the_template_knows(self, load):
        front = load(per_message("{{ '>' if m.role == 'ipython' }}{{ m.content }}"))
        assert text_of(front, [{"role": "ipython", "content": "1"}]) == ">1"

    def test_null_keys_of_a_part_are_left_out(self, load):
        front = load(
            per_message("{% for p in m.content %}{{ '<|image|>' if 'image_url' in p else p.text }}{% endfor %}")
        )
        assert text_of(front, [user([{"type": "text", "text": "a", "image_url": None}])]) == "a"
        assert refusal(front, [user([{"type": "text", "text": "a", "image_url": "x"}])]).code == "content_dropped"

    def test_a_blank_alias_does_not_hide_reasoning(self, front):
        assert "<think>hm</think>" in text_of(front, [*HI, assistant("ok", reasoning_content="", reasoning="hm")])

    def test_a_missing_type_is_filled_for_a_template_that_needs_it(self, load):
        tools = "{% for t in tools if t.type == 'function' %}{{ t.function | tojson }}{% endfor %}"
        front = load(tools + calls_template("{{ c.type + '' }}{{ c.function.arguments }}"))
        messages = [*HI, assistant(None, tool_calls=[{"function": {"name": "f", "arguments": {}}}])]
        tool = {"function": {"name": "f", "parameters": {}}}
        assert text_of(front, messages, tools=[tool]) == '{"name": "f", "parameters": {}}hif(function{})'


class TestOptions:
    def test_kwargs_effort_and_documents(self, load):
        template = "{{ tone }} {{ reasoning_effort }} {{ documents | tojson }}" + per_message("{{ m.content }}")
        fields = {"documents": [{"title": "t", "text": "x"}], "reasoning_effort": "low"}
        expected = reference_text(template, HI, tone="dry", **fields)
        assert text_of(load(template), HI, chat_template_kwargs={"tone": "dry"}, **fields) == expected

    def test_effort_none_turns_thinking_off(self, front):
        assert text_of(front, HI, reasoning_effort="none") == reference_text(TOOLS_TEMPLATE, HI, enable_thinking=False)
        assert front.chat({"messages": HI, "reasoning_effort": "high"}).notes[0].startswith("reasoning_effort")

    @pytest.mark.parametrize("name", ["messages", "tools", "add_generation_prompt", "bos_token", "raise_exception"])
    def test_kwargs_cannot_replace_our_variables(self, front, name):
        assert refusal(front, chat_template_kwargs={name: 1}).param == f"chat_template_kwargs.{name}"

    @pytest.mark.parametrize("template", [TOOLS_TEMPLATE, per_message("<|turn|>{{ m.content | trim }}<|end|>")])
    @pytest.mark.parametrize("prefill", ["Sure", "Sure ", "hi", ""])
    def test_continue_final_message(self, load, template, prefill):
        messages = [*HI, assistant(prefill)]
        prompt = load(template).chat({"messages": messages, "continue_final_message": True})
        assert prompt.text == reference_text(template, messages, continue_final_message=True)
        assert prompt.token_ids.tolist() == oracle_ids(prompt.text)

    def test_a_template_in_a_request_needs_trust(self, front, load):
        assert "--trust-request-chat-template" in str(refusal(front, chat_template=PLAIN_TEMPLATE))
        trusting = load(trust_request_chat_template=True)
        assert text_of(trusting, HI, chat_template=PLAIN_TEMPLATE) == reference_text(PLAIN_TEMPLATE, HI)
        assert refusal(trusting, chat_template="{% if %}").param == "chat_template"
        assert "budget" in str(refusal(trusting, chat_template="{{ 'x' * 10 ** 12 }}"))

    def test_kwargs_are_under_the_budget(self, load):
        front = load("{{ 'x' * (width or 1) }}" + PLAIN_TEMPLATE)
        assert refusal(front, chat_template_kwargs={"width": 10**12}).code == "template_budget"


class TestNothingIsLost:
    FIRST_SYSTEM_ONLY = per_message("{{ m.content if loop.first or m.role != 'system' }}")
    FIRST_CALL_ONLY = per_message("{{ m.content }}{{ m.tool_calls[0] | tojson if m.tool_calls }}")
    TWO_CALLS = assistant(None, tool_calls=[call({"a": 1}), call({"a": 1}, id="call_2")])
    NO_RESULTS = calls_template("{{ c.function.arguments }}").replace(
        "m in messages", "m in messages if m.role != 'tool'"
    )

    @pytest.mark.parametrize(
        ("template", "fields", "param"),
        [
            (PLAIN_TEMPLATE, {"tools": [WEATHER]}, "tools"),
            (PLAIN_TEMPLATE, {"documents": [{"text": "x"}]}, "documents"),
            (PLAIN_TEMPLATE, {"messages": exchange({"a": 1})}, "messages[1].tool_calls[0]"),
            (PLAIN_TEMPLATE, {"messages": [user([*text_parts("a"), IMAGE])]}, "messages[0].content[1]"),
            (PLAIN_TEMPLATE, {"messages": [assistant("", function_call={"name": "f"})]}, "messages[0].function_call"),
            (FIRST_SYSTEM_ONLY, {"messages": [system("hi"), user("hi"), system("hi")]}, "messages[2].content"),
            (FIRST_CALL_ONLY, {"messages": [*HI, TWO_CALLS]}, "messages[1].tool_calls[1]"),
            (NO_RESULTS, {"messages": exchange({"a": 1})}, "messages[2].content"),
            (
                PARTS_TEMPLATE,
                {"messages": [user([{"type": "video_url", "video_url": {"url": "x"}}])]},
                "messages[0].content[0]",
            ),
        ],
    )
    def test_refused_by_default_and_noted_when_allowed(self, load, template, fields, param):
        for _ in range(2):  # the second verdict comes from the cache
            error = refusal(load(template), **fields)
            assert (error.code, error.param) == ("content_dropped", param)
        for option in ("permissive", "allow_dropped_content"):
            notes = load(template, **{option: True}).chat({"messages": HI, **fields}).notes
            assert any(note.startswith(param) for note in notes)

    def test_what_a_model_leaves_out_by_design_is_noted(self, load):
        front = load(per_message("{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}"))
        messages = [user("hi", name="ann"), assistant("Looking.", reasoning="hm", tool_calls=[call({})]), result("20C")]
        assert {note.partition(":")[0] for note in front.chat({"messages": messages}).notes} == {
            "messages[0].name",
            "messages[1].content",
            "messages[1].reasoning",
            "messages[1].tool_calls[0].id",
        }

    def test_a_template_that_checks_the_text_is_audited_too(self, load):
        front = load("{{ raise_exception('say hi') if messages[0].content != 'hi' }}" + self.FIRST_SYSTEM_ONLY)
        assert text_of(front, [user("hi"), user("more")]) == "himore"
        assert refusal(front, [user("hi"), system("hi")]).param == "messages[1].content"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": ["hi"]}, "messages[0]"),
        ({"messages": [{"role": "bogus", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": ["user"]}]}, "messages[0].role"),
        ({"messages": [{}]}, "messages[0].role"),
        ({"messages": [user(5)]}, "messages[0].content"),
        ({"messages": [user("a\ud800")]}, "messages[0].content"),
        ({"messages": [user([5])]}, "messages[0].content[0]"),
        ({"messages": [user([{"type": "text"}])]}, "messages[0].content[0].text"),
        ({"messages": [user("x", tool_calls=[call({})])]}, "messages[0].tool_calls"),
        ({"messages": [assistant("x", tool_calls={})]}, "messages[0].tool_calls"),
        ({"messages": [assistant("x", tool_calls=[{"id": "1"}])]}, "messages[0].tool_calls[0]"),
        ({"messages": [assistant("x", tool_calls=[call({}, id=[])])]}, "messages[0].tool_calls[0]"),
        ({"messages": [assistant("x", reasoning=[1])]}, "messages[0].reasoning"),
        ({"messages": [result("x", id=1)]}, "messages[0].tool_call_id"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"function": {"name": "f", "parameters": "x"}}]}, "tools[0].function.parameters"),
        ({"messages": [assistant(None, audio={"id": "a"})]}, "messages[0].audio"),
        ({"functions": [WEATHER["function"]]}, "functions"),
        ({"cache_salt": ""}, "cache_salt"),
        ({"temperature": -1}, "temperature"),
        ({"reasoning_effort": "lots"}, "reasoning_effort"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ],
)
def test_bad_input_names_its_field(front, fields, param):
    assert refusal(front, **fields).param == param


@pytest.mark.parametrize(
    "body", [b"", b"{bad", b"[]", b"\xff\xfe", b'{"messages":[{"a":' + b"[" * 99999, {"messages": object()}]
)
def test_unreadable_requests(front, body):
    with pytest.raises(RequestError, match=r"JSON|nested"):
        front.chat(body)


@pytest.mark.parametrize("blank", [[], "", False])
def test_blank_parameters_are_an_empty_schema(load, blank):
    front = load(
        "{% for t in tools or [] %}{{ t.function.name }}{{ t.function.parameters.properties.items() | list }}{% endfor %}"
        + PLAIN_TEMPLATE
    )
    assert front.chat({"messages": HI, "tools": [{"function": {"name": "f", "parameters": blank}}]}).text.startswith(
        "f[]"
    )
