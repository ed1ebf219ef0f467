"""Encoding, BOS, truncation and the context limit."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from foreword import Frontend, RequestError
from foreword.cache import BoundedCache
from foreword.protocol.responses import to_json
from foreword.tokenizer import Tokenizer
from tests.models import KINDS, PLAIN_TEMPLATE, assistant, definition, oracle, oracle_ids, user, write_model

TEXT = "The quick brown fox jumps over the lazy dog"
BOS = 1
_TURN_TEXTS = ["", " a ", "é\n", "<|end|>", "<think>", "<|"]


@pytest.mark.parametrize("kind", KINDS)
@given(st.lists(st.text(max_size=5) | st.sampled_from(["<|end|>", "<think>", " ", "\n\n\n", "the"])).map("".join))
def test_ids_and_text_equal_tokenizers(load, kind, text):
    front, expected = load(kind=kind), oracle(kind).encode(text).ids
    assert front.encode(text).tolist() == expected
    assert front.decode(expected) == oracle(kind).decode(expected, skip_special_tokens=False)


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
@pytest.mark.parametrize("change", ["lstrip", "rstrip", "normalized", "single_word", "gap", "no decoder", "limits"])
def test_unusual_tokenizer_files(tmp_path, kind, change):
    spec = json.loads(definition(kind))
    if change == "gap":
        spec["added_tokens"][-1]["id"] += 50
    elif change == "no decoder":
        spec["decoder"] = None
    elif change != "limits":
        spec["added_tokens"] = [token | {change: True} for token in spec["added_tokens"]]
    expected = tokenizers.Tokenizer.from_str(json.dumps(spec))
    if change == "limits":
        limited = tokenizers.Tokenizer.from_str(json.dumps(spec))
        limited.enable_truncation(3)
        limited.enable_padding(length=99)
        spec = json.loads(limited.to_str())
    front = Frontend.load(write_model(tmp_path, tokenizer=spec))
    for text in ("a <think> b<think>c </s>\n\n\n", "<|end|>  x", TEXT):
        ids = expected.encode(text).ids
        assert front.encode(text).tolist() == ids
        assert front.decode(ids) == expected.decode(ids, skip_special_tokens=False)


_COMMON_SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@pytest.mark.parametrize(
    ("pattern", "is_fast"),
    [
        *((it, False) for it in (r"\s+$", r"^\w", r"\h+", r"[\h]+", r"(?m).+")),
        *((it, True) for it in (_COMMON_SPLIT, r"[^\s$]+|\s+", r"\$")),
    ],
)
def test_regexes_mean_what_they_do_to_tokenizers(pattern, is_fast):
    reference = tokenizers.Tokenizer.from_str(definition("byte_level"))
    steps = tokenizers.pre_tokenizers
    reference.pre_tokenizer = steps.Sequence(
        [steps.Split(tokenizers.Regex(pattern), "isolated"), steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    spec = json.loads(reference.to_str())
    spec["model"]["vocab"]["Ġá"] = spec["model"]["vocab"].pop("".join(spec["model"]["merges"].pop()))
    spec["model"]["merges"].insert(0, ["Ġ", "á"])  # a space, and the first byte of U+180E
    ours, reference = Tokenizer(json.dumps(spec)), tokenizers.Tokenizer.from_str(json.dumps(spec))
    for text in ("the\n\n ß |\nthe\r\n the", "a \u180eb"):
        expected = reference.encode(text, add_special_tokens=False).ids
        assert ours.encode(text).tolist() == list(ours.encode_cheaply(text)) == expected
    assert ours.is_fast == is_fast


def test_the_template_alone_decides_on_bos(front, load):
    request = {"messages": [user("hi")]}
    assert front.chat(request).token_ids.tolist().count(BOS) == 1
    assert front.chat(request | {"add_special_tokens": True}).token_ids.tolist().count(BOS) == 1
    assert BOS not in load(PLAIN_TEMPLATE).chat(request).token_ids
    assert load(PLAIN_TEMPLATE).chat(request | {"add_special_tokens": True}).token_ids[0] == BOS


def test_a_rendered_chat_sent_as_a_completion_gets_no_second_bos(front):
    chat = front.chat({"messages": [user("hi")]})
    assert front.completion({"prompt": chat.text})[0].token_ids.tolist() == chat.token_ids.tolist()


def test_completion_prompts_of_every_form(front):
    def ids(prompt):
        return [it.token_ids.tolist() for it in front.completion({"prompt": prompt})]

    assert ids([5, 6]) == [[5, 6]]
    assert ids([[5], [6, 7]]) == [[5], [6, 7]]
    assert ids(["a", "b c"]) == [oracle().encode(text).ids for text in ("a", "b c")]
    for wrong in ([], "", [[]], [5, "a"], [99999], [-1], None):
        with pytest.raises(RequestError) as caught:
            ids(wrong)
        assert caught.value.param.startswith("prompt")


@pytest.mark.parametrize("side", [None, "left", "right"])
def test_chat_truncation(front, side):
    request = {"messages": [user(TEXT)]}
    whole = front.chat(request).token_ids.tolist()
    prompt = front.chat(request | {"truncate_prompt_tokens": 10, "truncation_side": side})
    assert prompt.token_ids.tolist() == (whole[:10] if side == "right" else whole[-10:])
    assert prompt.text == oracle().decode(prompt.token_ids.tolist(), skip_special_tokens=False)
    assert prompt.notes == (f"truncate_prompt_tokens: {len(whole) - 10} tokens were cut.",)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", KINDS)
def test_truncation_spares_special_tokens_as_tokenizers_does(load, kind, side):
    expected = tokenizers.Tokenizer.from_str(definition(kind))
    expected.enable_truncation(6, direction=side)
    (prompt,) = load(kind=kind).completion({"prompt": TEXT, "truncate_prompt_tokens": 6, "truncation_side": side})
    assert prompt.token_ids.tolist() == expected.encode(TEXT).ids


def test_context_limit(load):
    front = load(max_model_len=20)
    assert len(front.completion({"prompt": [5] * 19})[0].token_ids) == 19
    assert len(front.completion({"prompt": [5] * 99, "truncate_prompt_tokens": -1, "max_tokens": 5})[0].token_ids) == 15
    for method, request, param in [
        (front.completion, {"prompt": [5] * 20}, "prompt"),
        (front.completion, {"prompt": [5] * 19, "max_tokens": 2}, "max_tokens"),
        (front.chat, {"messages": [user(TEXT)]}, "messages"),
        (front.chat, {"messages": [user(TEXT * 9999)]}, "messages"),
        (front.chat, {"messages": [user("")], "max_completion_tokens": 19}, "max_completion_tokens"),
    ]:
        with pytest.raises(RequestError) as caught:
            method(request)
        assert (caught.value.code, caught.value.param) == ("context_length_exceeded", param)
    assert front.tokenize({"messages": [user(TEXT)]}).count > 20


def test_threads_share_a_frontend(front):
    requests = [
        {"messages": [user(f"{TEXT} {number} {'<s>' * (number % 2)}")] * (1 + number % 7)} for number in range(300)
    ]
    with ThreadPoolExecutor(8) as pool:
        prompts = list(pool.map(front.chat, requests))
    assert [it.token_ids.tolist() for it in prompts] == [front.chat(it).token_ids.tolist() for it in requests]
    assert prompts[0].token_ids.tolist() == oracle_ids(prompts[0].text)


def test_a_cache_keeps_what_is_used_within_its_bound():
    cache = BoundedCache(100)
    cache.put("huge", 1, 101)
    cache.put("used", 1, 10)
    for key in range(1000):
        cache.put(key, 1, 10)
        assert cache.get("used") == 1
    assert cache.get("huge") is None
    assert sum(cache.get(key) or 0 for key in range(1000)) < 10


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(["user", "tool"]), st.sampled_from(_TURN_TEXTS)), min_size=2, max_size=6))
def test_a_growing_conversation_equals_fresh_renders(load, kind, turns):
    """Later turns resume from earlier ones, unless a salt keeps them apart."""
    front = load(kind=kind, max_model_len=10**6)
    messages = [user(TEXT * 100)]
    for role, text in turns:
        messages += [assistant(text, reasoning="hm"), {"role": role, "content": text}]
        resumed, fresh = (front.chat({"messages": messages, "cache_salt": salt}) for salt in (None, str(len(messages))))
        assert resumed.token_ids.tolist() == fresh.token_ids.tolist()
        assert json.loads(to_json(resumed.ids_for_json())) == fresh.token_ids.tolist()
        if "<" not in "".join(text for _, text in turns):
            assert resumed.token_ids.tolist() == oracle_ids(resumed.text, kind)


def test_a_turn_encodes_only_what_is_new(folder, monkeypatch):
    encode, lengths = Tokenizer.encode, []
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text))
    front = Frontend.load(folder, max_model_len=10**6)
    messages = [user(TEXT * 4000)]
    front.chat({"messages": messages})
    lengths.clear()
    for salt in (None, "other"):
        front.chat({"messages": [*messages, assistant("ok"), user("more")], "cache_salt": salt})
    assert lengths[0] < 100 < len(TEXT) * 4000 < lengths[1]


def test_very_many_ids_are_written_whole(load):
    prompt = load(max_model_len=10**6).chat({"messages": [user("é " * 140_000)]})
    assert len(prompt.token_ids) > 2 << 17
    assert json.loads(to_json(prompt.ids_for_json())) == oracle_ids(prompt.text)
