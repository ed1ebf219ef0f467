"""Detokenizing, stops, logprobs and derender."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from foreword import Frontend, RequestError
from foreword.protocol.responses import to_json
from foreword.reply.events import Finish, Text, collect
from foreword.reply.state import ReplyState
from tests.formats import CALLS, REPLIES, TOOLS
from tests.models import KINDS, oracle, oracle_ids, user, write_model
from tests.replies import ids_of, one_by_one, read, spelled

HI = {"messages": [user("hi")]}
DETAILS = "completion_tokens_details"
EOS = oracle().token_to_id("<|end|>")


def logprobs_of(ids):
    return {
        "content": [{"token_id": id, "logprob": -1.0 - number, "top_logprobs": []} for number, id in enumerate(ids)]
    }


def generated(ids, reason="stop", with_logprobs=False, **more):
    choice = {
        "index": 0,
        "token_ids": ids,
        "finish_reason": reason,
        "logprobs": logprobs_of(ids) if with_logprobs else None,
    }
    return {"request_id": "r", "choices": [choice], **more}


def stream(method, batches, with_logprobs=False, reason="stop", **fields):
    """Each chunk and state goes through JSON, as it would between workers."""
    state = None
    for number, batch in enumerate(batches, 1):
        chunk = generated(batch, reason if number == len(batches) else None, with_logprobs)
        request = {"model": "m", "stream": True, "generate_chunk": chunk, "stream_state": state, **fields}
        answer = json.loads(to_json(method(json.dumps(request))))
        state = answer["stream_state"]
        yield answer["chunk"]


@pytest.mark.parametrize("kind", KINDS)
@given(st.lists(st.integers(8, 500), max_size=12))
def test_pieces_join_to_what_tokenizers_decodes(load, kind, ids):
    front = load(kind=kind)
    start = oracle_ids("a", kind)
    ids = [id for id in ids if id < oracle(kind).get_vocab_size(with_added_tokens=False)]
    events = read(front, front.completion({"prompt": "a"})[0], one_by_one(ids), resume=True)
    assert "a" + (collect(events).content or "") == oracle(kind).decode(start + ids).lstrip()


@pytest.mark.parametrize("kind", ["byte_level", "metaspace", "unigram"])
def test_a_chat_reply_does_not_start_with_the_tokenizers_space(load, kind):
    front = load(kind=kind)
    assert collect(read(front, front.chat(HI), one_by_one(oracle_ids("the end", kind)))).content == "the end"


def test_a_character_that_spans_tokens_comes_once_and_whole(front):
    events = read(front, front.chat(HI), one_by_one(oracle_ids("한🙂")))
    assert events == [Text("한"), Text("🙂"), Finish("stop")]


@given(
    st.text("ab é", max_size=12),
    st.lists(st.text("ab é", min_size=1, max_size=3), min_size=1, max_size=3),
    st.booleans(),
)
def test_stop_strings(front, text, stops, is_kept):
    (prompt,) = front.completion({"prompt": "x", "stop": stops, "include_stop_str_in_output": is_kept})
    ids = spelled(front, text)
    ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    end, start = min(ends, default=(len(text), len(text)))
    expected = text[: end if is_kept else start]
    for batches in ([ids], one_by_one(ids)):
        reply = front.reply(prompt)
        events = [event for batch in batches for event in reply.feed(batch)] + reply.finish("length")
        assert (collect(events).content or "") == expected
        assert reply.token_ids == spelled(front, expected)
        assert events[-1] == (Finish("stop", text[start:end]) if ends else Finish("length"))


def test_text_flows_although_every_token_ends_inside_a_character(front):
    reply = front.reply(front.chat(HI))
    events = reply.feed(oracle_ids("🙂")[:1] * 500)
    assert collect(events).content == "\ufffd" * 498
    assert len(reply.state()) < 200


def test_the_earliest_of_two_stops_in_one_token_wins(front):
    (prompt,) = front.completion({"prompt": "x", "stop": ["he", "th"]})
    assert read(front, prompt, [oracle_ids("a the")]) == [Text("a "), Finish("stop", "th")]


def test_stop_tokens(front):
    a, b = oracle_ids("a")[0], oracle_ids("b")[0]

    def outcome(ids, **fields):
        whole = collect(read(front, front.chat(HI | fields), one_by_one(ids), "length"))
        return whole.content, whole.finish

    assert outcome([a, EOS, a]) == ("a", Finish("stop"))
    assert outcome([a, b, a], stop_token_ids=[b]) == ("a", Finish("stop", b))
    assert outcome([a, EOS, a], ignore_eos=True) == ("aa", Finish("length"))
    assert outcome([a, b, a, b], stop="b", min_tokens=2) == ("aba", Finish("stop", "b"))
    assert outcome([a, 1, a]) == ("aa", Finish("length"))
    assert outcome([a, 1, a], skip_special_tokens=False) == ("a<s>a", Finish("length"))


def test_text_ids_and_logprobs_are_trimmed_together(front):
    ids = spelled(front, "ab END more")
    request = {"chat_request": HI | {"stop": "END", "logprobs": True, "return_token_ids": True}, "model": "m"}
    response = front.derender_chat({**request, "generate_response": generated(ids, "length", True)})
    choice = ChatCompletion.model_validate(response).choices[0]
    assert (choice.message.content, choice.finish_reason, choice.token_ids) == ("ab ", "stop", ids[:3])
    assert [entry.token for entry in choice.logprobs.content] == ["a", "b", " "]
    chunks = stream(front.derender_chat, one_by_one(ids), True, **request)
    assert [id for chunk in chunks for choice in chunk["choices"] for id in choice["token_ids"]] == ids[:3]


def test_logprobs_have_true_bytes(front):
    ids = oracle_ids("🙂")
    response = generated(ids, with_logprobs=True)
    response["choices"][0]["logprobs"]["content"][0]["top_logprobs"] = [{"token_id": id, "logprob": -id} for id in ids]
    chat = front.derender_chat(
        {"generate_response": response, "chat_request": HI | {"logprobs": True, "top_logprobs": 2}}
    )
    entries = chat["choices"][0]["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]) == "🙂".encode()
    assert [it["logprob"] for it in entries[0]["top_logprobs"]] == sorted((-id for id in ids), reverse=True)[:2]
    chat = front.derender_chat({"generate_response": response, "chat_request": HI | {"logprobs": True}})
    assert chat["choices"][0]["logprobs"]["content"][0]["top_logprobs"] == []
    completion = front.derender_completion({"generate_responses": [response], "completion_request": {"logprobs": 5}})
    assert len(completion["choices"][0]["logprobs"]["top_logprobs"][0]) == len(set(ids))


def test_two_tokens_with_one_text_both_show(tmp_path):
    front = Frontend.load(write_model(tmp_path, config={"vocab_size": 1000}))
    twins = [998, 999]  # padding past the tokenizer's vocabulary, both without text
    response = generated(twins[:1], with_logprobs=True)
    response["choices"][0]["logprobs"]["content"][0]["top_logprobs"] = [{"token_id": id, "logprob": -2} for id in twins]
    completion = front.derender_completion({"generate_responses": [response], "completion_request": {"logprobs": 2}})
    assert len(completion["choices"][0]["logprobs"]["top_logprobs"][0]) == 2


def test_echo_has_real_offsets_whole_and_streamed(front):
    prompt_ids, ids = oracle().encode("é the").ids, oracle_ids(" 🙂 end")
    of_prompt = [None, *({str(id): {"logprob": -0.5}} for id in prompt_ids[1:])]
    request = {"completion_request": {"prompt": "é the", "echo": True, "logprobs": 0}, "model": "m"}
    response = front.derender_completion(
        {**request, "generate_responses": [generated(ids, "length", True, prompt_logprobs=of_prompt)]}
    )
    choice = response["choices"][0]
    assert choice["text"] == "é the 🙂 end"
    logprobs = choice["logprobs"]
    assert logprobs["token_logprobs"][: len(prompt_ids)] == [None, *[-0.5] * (len(prompt_ids) - 1)]
    for token, offset in zip(logprobs["tokens"][1:], logprobs["text_offset"][1:], strict=True):
        assert token.startswith("bytes:") or choice["text"].startswith(token, offset)
    streamed = [chunk["choices"][0] for chunk in stream(front.derender_completion, one_by_one(ids), True, **request)]
    assert "".join(it["text"] for it in streamed) == choice["text"]
    assert [at for it in streamed if it["logprobs"] for at in it["logprobs"]["text_offset"]] == logprobs["text_offset"]


def test_several_prompts_and_choices(front):
    pair = {"choices": [{"index": index, "token_ids": oracle_ids(text)} for index, text in enumerate("ab")]}
    response = Completion.model_validate(
        front.derender_completion({"model": "m", "generate_responses": [pair, pair], "prompt_tokens": [2, 3]})
    )
    assert [(choice.index, choice.text) for choice in response.choices] == list(enumerate("abab"))
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (5, 4)


@pytest.mark.parametrize("name", ["hermes", "qwen-xml"])
def test_the_openai_client_gathers_a_stream_into_the_whole_reply(speaking, name):
    front = speaking(name)
    ids = ids_of(front, f"hm</think>On it.\n{REPLIES[name]}")
    request = {"chat_request": HI | {"tools": TOOLS, "chat_template_kwargs": {"opened": True}}}
    gathered = ChatCompletionStreamState()
    for chunk in stream(front.derender_chat, one_by_one(ids), **request):
        gathered.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    whole = ChatCompletion.model_validate(
        front.derender_chat({**request, "model": "m", "generate_response": generated(ids)})
    )
    for choice in (whole.choices[0], gathered.get_final_completion().choices[0]):
        assert (choice.message.reasoning, choice.message.content, choice.finish_reason) == (
            "hm",
            "On it.",
            "tool_calls",
        )
        assert [(it.function.name, json.loads(it.function.arguments)) for it in choice.message.tool_calls] == CALLS


@pytest.mark.parametrize(
    ("name", "opener", "closer"),
    [
        ("hermes", "<think>", "</think>"),
        ("kimi-k3", "<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        ("gpt-oss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    ],
)
def test_usage_counts_the_tokens_between_the_markers_as_vllm_does(speaking, name, opener, closer):
    front = speaking(name)
    thought = ids_of(front, "\n한 < 🦩\n")
    ids = [*ids_of(front, opener), *thought, *ids_of(front, closer + "ok")]
    request, expected = {"chat_request": HI | {"include_reasoning": False}}, {"reasoning_tokens": len(thought)}
    assert front.derender_chat({**request, "generate_response": generated(ids)})["usage"][DETAILS] == expected
    state = None
    for chunk in [*(generated([id], None) for id in ids), {"choices": [], "usage": {"completion_tokens": len(ids)}}]:
        last = {**request, "stream": True, "generate_chunk": chunk, "stream_state": state}
        answer = json.loads(to_json(front.derender_chat(last)))
        state = answer["stream_state"]
    assert answer["chunk"]["usage"][DETAILS] == expected
    assert DETAILS not in front.derender_chat(last | {"chat_request": HI | {"n": 2}})["chunk"]["usage"]
    assert DETAILS not in front.derender_completion({"generate_responses": [generated(ids)]})["usage"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({}, "generate_response"),
        ({"stream": True}, "generate_chunk"),
        ({"generate_response": generated([99999])}, "token_ids"),
        ({"generate_response": {"choices": [{"token_ids": [9], "logprobs": logprobs_of([])}]}}, "logprobs"),
        ({"generate_response": generated([9]), "chat_request": HI | {"tools": [{}]}}, "tools[0].function"),
        *(
            (
                {"stream": True, "generate_chunk": generated([9]), "stream_state": {"choices": {"0": state}}},
                "stream_state",
            )
            for state in ("{", "[]", '{"parser":{"mode":"call"}}', '{"parser":{"follows_call":7}}', '{"partial":[999]}')
        ),
    ],
)
def test_bad_input_names_its_field(front, fields, param):
    with pytest.raises(RequestError) as caught:
        front.derender_chat(fields)
    assert caught.value.param == param


ODD_VALUES = {
    str: ["", "x", "'", "k", "\ud800", "\udc00", "\udfff", "more", "colon", "key", "nothing", "json", "done", "call"],
    int: [-1, 1, 300, 10**30],
    bool: [True, False],
    list: [[], ["\udfff"], [240], [[9, "\ud800", "", None]], [[9, "", "\udfff", None]]],
}


def fields_of(state):
    for field in msgspec.structs.fields(state):
        value = getattr(state, field.name)
        yield from fields_of(value) if isinstance(value, msgspec.Struct) else [(state, field.name)]


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "pythonic", "gemma-4", "minimax-m3"])
@given(st.data())
def test_a_changed_state_is_refused_or_read(speaking, name, data):
    front, request = speaking(name), HI | {"tools": TOOLS}
    ids = ids_of(front, REPLIES[name])
    cut = data.draw(st.integers(0, len(ids)))
    reply = front.reply(front.chat(request))
    reply.feed(ids[:cut])
    state = msgspec.convert(json.loads(reply.state()), ReplyState)
    for owner, field in data.draw(st.lists(st.sampled_from(list(fields_of(state))), min_size=1, max_size=3)):
        setattr(owner, field, data.draw(st.sampled_from(ODD_VALUES.get(type(getattr(owner, field)), [0, 1]))))
    changed = {"choices": {"0": json.dumps(msgspec.to_builtins(state))}}
    body = {"stream": True, "chat_request": request, "generate_chunk": generated(ids[cut:]), "stream_state": changed}
    try:
        outcome = json.loads(to_json(front.derender_chat(body)))["chunk"]["object"]
    except RequestError as error:
        outcome = error.param
    assert outcome in ("chat.completion.chunk", "stream_state")


@pytest.mark.parametrize("name", ["hermes", "pythonic"])
def test_half_of_a_surrogate_pair_stays_an_escape(speaking, name):
    front = speaking(name)
    ids = ids_of(front, REPLIES[name].replace("é", "\\ud800\\udbff"))
    chunks = stream(front.derender_chat, one_by_one(ids), chat_request=HI | {"tools": TOOLS})
    calls = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert "\ud800\udbff" in json.loads("".join(it["function"]["arguments"] for it in calls if not it["index"]))["code"]


@pytest.mark.parametrize("text", ["a\n", "a\r\n\n "])
def test_a_newline_before_the_stop_token_is_kept(front, text):
    ids = [*ids_of(front, text), EOS]
    for batches in ([ids], one_by_one(ids)):
        assert collect(read(front, front.chat(HI), batches)).content == text


def test_an_unknown_id_leaves_the_reply_as_it_was(front):
    reply, ids = front.reply(front.chat(HI)), ids_of(front, "a b")
    with pytest.raises(RequestError, match="outside the vocabulary"):
        reply.feed([*ids, 99999])
    assert collect(reply.feed([*ids, EOS, -100])).content == "a b"
    assert reply.token_count == len(ids) + 1
