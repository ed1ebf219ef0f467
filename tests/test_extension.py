"""Turn extension. Texts are checked against transformers, and ids against `tokenizers`."""

import numpy as np
import pytest

from foreword import RequestError
from tests.models import (
    PLAIN_TEMPLATE,
    TOOLS_TEMPLATE,
    WEATHER,
    assistant,
    call,
    image_part,
    noise,
    oracle_ids,
    reference_text,
    result,
    system,
    text_parts,
    user,
)
from tests.test_origins import masked

CALL = '<tool_call>{"name": "weather", "arguments": {"a": 1}}</tool_call><|end|>'
YES = oracle_ids("Yes<|end|>")
OPENS = "{% if add_generation_prompt %}<|turn|>assistant{{ '\\n' }}{% endif %}"


def spelled(*pieces):
    return [id for piece in pieces for id in oracle_ids(piece)]


@pytest.mark.parametrize("ending", ["<|end|>", ""])
def test_extension_keeps_the_sampled_ids(front, ending):
    first = front.chat({"messages": [user("Hi")]})
    sampled = spelled("<think>", *"the", "</think>", *"the", ending)
    second = front.extend(first, sampled, [user("More")])
    joint = ("" if ending else "<|end|>") + "\n<|turn|>user\nMore<|end|>\n<|turn|>assistant\n"
    assert second.token_ids.tolist() == [*first.token_ids.tolist(), *sampled, *oracle_ids(joint)]
    assert second.text == front.decode(second.token_ids)
    third = front.extend(second, np.array(sampled), [user("<|end|>")])
    assert masked(front, third) == [f"<think>the</think>the{ending}"] * 2
    assert third.token_ids.tolist().count(oracle_ids("<|end|>")[0]) == 5


def test_the_request_holds_what_the_model_said(front):
    first = front.chat({"messages": [system("Be brief."), user("Rain?")], "tools": [WEATHER]})
    second = front.extend(first, oracle_ids("<think>Hm</think>" + CALL), [result("Yes", "mine")])
    calling = assistant("", reasoning_content="Hm", tool_calls=[call('{"a": 1}', id="mine")])
    assert second.request.messages[2:] == [calling, result("Yes", "mine")]
    calling["tool_calls"] = [call({"a": 1})]
    messages = [*first.request.messages, calling, result("Yes")]
    assert second.text == reference_text(TOOLS_TEMPLATE, messages, tools=[WEATHER]) == front.chat(second.request).text
    third = front.extend(second, YES, [user(text_parts("A", "B"))])
    assert third.text.startswith(second.text) and "<think>" not in front.chat(third.request).text
    texts = {span.source: third.text[span.char_start : span.char_end] for span in third.spans}
    assert (texts["messages[3].content"], texts["messages[4]"], texts["messages[5].content"]) == (
        "Yes",
        "Yes<|end|>",
        "A\nB",
    )
    assert [note.partition(":")[0] for note in third.notes] == ["messages[5].content"]


def test_a_prefill_is_part_of_the_reply(front):
    first = front.chat({"messages": [user("Hi"), assistant("Oh")], "continue_final_message": True})
    second = front.extend(first, YES, [user("More")])
    assert second.request.messages == [user("Hi"), assistant("OhYes"), user("More")]
    assert second.text == reference_text(TOOLS_TEMPLATE, second.request.messages)


def test_a_template_that_numbers_its_turns(load):
    template = PLAIN_TEMPLATE.replace("{{ m.role", "{{ loop.index if m.role == 'user' }}{{ m.role") + OPENS
    front, messages = load(template), [user("Hi")]
    prompt = front.chat({"messages": messages})
    for _ in range(3):
        prompt, messages = front.extend(prompt, YES, [user("More")]), [*messages, assistant("Yes"), user("More")]
        assert prompt.token_ids.tolist() == oracle_ids(reference_text(template, messages))


def test_a_reply_cut_between_its_two_closing_tokens_gets_the_second(load):
    template = (
        "{% for m in messages %}<|turn|>{{ m.role + '\\n' }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}"
        "</tool_call>{% endfor %}{% if m.content is string %}{{ m.content }}<|end|>{% endif %}{% endfor %}" + OPENS
    )
    front, messages = load(template), [user("Hi"), assistant("", tool_calls=[call({"a": 1})]), result("Yes")]
    for sampled in (CALL, CALL.removesuffix("<|end|>")):
        prompt = front.extend(front.chat({"messages": messages[:1]}), oracle_ids(sampled), messages[2:])
        assert prompt.text == reference_text(template, messages)


def test_only_the_new_placeholders_are_expanded(seeing):
    images = [user([image_part(noise(seed=seed)), *text_parts("What?")]) for seed in range(2)]
    first, sampled = seeing.chat({"messages": images[:1]}), spelled(*"the", "<|end|>")
    assert sampled != oracle_ids("the<|end|>")
    second = seeing.extend(seeing.extend(first, sampled, images[1:]), sampled, [user("Why?")])
    shown = oracle_ids("<|turn|>user\n<|see|>" + "<|image|>" * 4 + "<|seen|>What?<|end|>\n<|turn|>assistant\n")
    last = oracle_ids("\n<|turn|>user\nWhy?<|end|>\n<|turn|>assistant\n")
    expected = [*shown, *sampled, *oracle_ids("\n"), *shown, *sampled, *last]
    assert second.token_ids.tolist() == expected
    places = np.flatnonzero(np.equal(expected, oracle_ids("<|image|>")))
    assert [(item.offset, item.length) for item in second.media] == [(places[0], 4), (places[4], 4)]
    assert next(it.source for it in second.spans if it.start == places[4]) == "messages[2].content[0]"
    fresh = seeing.chat({"messages": [images[0], assistant("the"), images[1]]})
    assert np.array_equal(second.model_inputs()["pixel_values"], fresh.model_inputs()["pixel_values"])
    assert masked(seeing, second) == ["the<|end|>"] * 2


def test_the_joints_are_known_at_load(front, load):
    joints = {"after_reply": "<|end|>\n<|turn|>user\n", "after_call": "<|end|>\n<|turn|>tool\n<result>"}
    assert front.info()["extension"] == joints
    unmarked = load("{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}")
    assert unmarked.info()["extension"] == {"after_reply": None, "after_call": None}
    with pytest.raises(RequestError, match="Render the conversation with chat") as caught:
        unmarked.extend(unmarked.chat({"messages": [user("Hi")]}), YES, [user("More")])
    assert caught.value.code == "no_joint"


def test_a_message_that_the_template_moves_to_the_top_is_refused(load):
    front = load(PLAIN_TEMPLATE.replace("in messages", "in (messages | selectattr('role', 'eq', 'system') | list) + (messages | rejectattr('role', 'eq', 'system') | list)") + OPENS)  # fmt: skip
    with pytest.raises(RequestError) as caught:
        front.extend(front.chat({"messages": [user("Hi")]}), YES, [system("Be brief."), user("More")])
    assert caught.value.code == "no_joint"


@pytest.mark.parametrize(
    ("options", "sampled", "new", "param"),
    [
        ({"add_generation_prompt": False}, YES, [user("a")], "prompt"),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, YES, [user("a")], "prompt"),
        ({}, "Yes", [user("a")], "sampled_ids"),
        ({}, [-1], [user("a")], "sampled_ids"),
        ({}, [10**6], [user("a")], "sampled_ids"),
        ({}, YES, [], "new_messages"),
        ({}, YES, user("a"), "new_messages"),
        ({}, YES, [user(object())], "new_messages"),
        ({}, YES, [user("a"), assistant("b")], "new_messages[1].role"),
        ({}, YES, [user("a"), user(1)], "new_messages[1].content"),
        ({}, YES, [user([image_part(noise())])], "new_messages[0].content[0]"),
        ({}, YES, [user("\ud800")], "new_messages[0].content"),
        ({}, YES * 2000, [user("a")], "new_messages"),
    ],
)
def test_refusals_name_the_field(front, options, sampled, new, param):
    prompt = front.chat({"messages": [system("Be brief."), user("Hi")], **options})
    with pytest.raises(RequestError) as caught:
        front.extend(prompt, sampled, new)
    assert caught.value.param == param


def test_only_a_chat_can_be_extended(front):
    for prompt in (front.prepare("Hi"), {"messages": [user("Hi")]}):
        with pytest.raises(RequestError, match="from chat or extend"):
            front.extend(prompt, YES, [user("More")])
