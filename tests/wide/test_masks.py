"""Spans and masks on every corpus template, against transformers: its generation tags, and its renders of prefixes."""

import json
import re
from collections import Counter

import numpy as np
import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from foreword import Frontend, RequestError
from tests.models import NAMED, WEATHER, assistant, call, definition, result, text_parts, user, write_model
from tests.wide import corpus
from tests.wide.test_templates import reference

pytestmark = corpus.needs_corpus
_TAG = r"<[^<>\s'\"{}]{2,40}>|\[/?[A-Z_]{3,20}\]|\[e~\[|\]~!?b[\[\]]"
_UNIT = re.compile(rf"{_TAG}|\w+|\S")
_GENERATION = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")
CHAT = [user("qoneq"), assistant("qtwoq"), user("qthreeq"), assistant("qfourq")]
CALLING = assistant("", tool_calls=[call({"z": "qtwoq"}, id="qcallidq0")])
AGENT = [CHAT[0], CALLING, {**result("qthreeq", "qcallidq0"), "name": "weather"}, CHAT[3]]

# A reply's mask ends where transformers' render of the conversation up to that reply does. These templates end a last
# turn in another way than a past one, so their masks end at the first of these tokens, which were read off each.
CLOSED_BY = {
    # After the last turn they write an end of text, or always a generation prompt.
    "microsoft-Phi-|vllm-phi4_mini|unsloth-Apriel": ["<|end|>"],
    "CohereForAI-c4ai-command-r": ["<|END_OF_TURN_TOKEN|>"],
    "vllm-toolace": ["<|eot_id|>"],
    "tencent-Hy-MT2": ["<｜hy_place▁holder▁no▁2｜>"],
    # They leave the last turn open.
    "ServiceNow-AI-Apriel": ["<|end|>"],
    "deepseek-ai-DeepSeek-V3--xinference": ["<｜end▁of▁sentence｜>"],
    "swiss-ai-Apertus|vllm-apertus": ["<|assistant_end|>"],
    "vllm-chatml": ["<|im_end|>"],
    "tencent-Hy3": ["<｜hy_eos:opensource｜>"],
    # The model stops by writing the next speaker's token.
    "zai-org": ["<|user|>", "<|observation|>"],
    "openbmb-MiniCPM-2B": ["<用户>"],
    "nvidia-Mistral-NeMo-Minitron": ["<extra_id_1>"],
    "baichuan": ["<reserved_106>"],
    # Harmony has one token for a last answer, and another for past ones.
    "llm-jp|openai-gpt-oss|trl-gptoss": ["<|end|>", "<|return|>", "<|call|>"],
}
# What each template's tags cover that a model does not write: the generation prompt, or the line break after a turn.
ONLY_TAGGED = {
    "HuggingFaceTB-SmolLM3-3B--onnxruntime-extensions": {"<|im_start|>assistant\n", "\n"},
    "IFM-K2-Horizon": {"<ifm|think>\n"},
    "LiquidAI-LFM2.5-230M": {"\n"},
    "LiquidAI-LFM2.5-VL": {"\n"},
    "LiquidAI-LFM3": {"<think>", "\n"},
    # No token ends its turns. The tags take the space after a reply, and we take the one that the model writes first.
    "llava-hf-llava-1.5-7b-hf": {" "},
    "poolside-Laguna-S-2.1": {"<assistant><think>", "\n"},
    "poolside-Laguna-XS-2.1": {"<assistant>\n</think>", "<assistant>\n", "\n"},
    "poolside-Laguna-XS.2": {"<assistant>\n</think>", "<assistant>\n", "\n"},
    "trl-gptoss-training": {"<|start|>assistant"},
    "trl-llama3-training": set(),
    "trl-qwen3-training": {"\n"},
}
ONLY_OURS = {"llava-hf-llava-1.5-7b-hf": {" "}}


def load_marked(source, folder):
    """With a tokenizer in which each tag that the template spells or prints is a token."""
    printed = reference(source, {"messages": CHAT}) or ""
    tags = {*re.findall(_TAG, source + printed)} - {"<required>", "<enum>", "<type>", "<description>"}
    tokenizer = tokenizers.Tokenizer.from_str(definition("byte_level"))
    tokenizer.add_special_tokens(sorted(tags))
    write_model(folder, template=source, tokenizer=json.loads(tokenizer.to_str()), config={})
    return Frontend.load(folder), tokenizer


def runs(mask):
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def edges(prompt):
    return runs(prompt.assistant_mask)


def forms(messages):
    """As they are, and as the templates take them that insist on parts, on reasoning or on arguments as text."""
    yield messages
    yield [{**it, "content": text_parts(it["content"])} for it in messages]
    yield [{**it, "reasoning_content": ""} if it["role"] == "assistant" else it for it in messages]
    as_text = [call('{"z": "qtwoq"}', id="qcallidq0")]
    yield [{**it, "tool_calls": as_text} if "tool_calls" in it else it for it in messages]


def in_form(source, request, text):
    """The request as transformers must be given it to render `text`."""
    candidates = ({**request, "messages": messages} for messages in forms(request["messages"]))
    return next((it for it in candidates if _timeless(reference(source, it) or "") == _timeless(text)), None)


def _timeless(text):
    return re.sub(r"\d\d:\d\d(:\d\d)?", "", text)


def check_start(name, before, reply, lead):
    """`before` and `lead` run from the previous message: to the mask's start, and to the generation prompt's end."""
    if (before + reply).startswith(lead) and not reply[0].isspace():
        assert before == lead, name
        return
    # A past turn lacks some of the generation prompt, such as "<think>". What it has of it is still not the model's.
    supplied = iter(_UNIT.findall(lead))
    assert all(unit in supplied for unit in _UNIT.findall(before)), name
    assert _UNIT.findall(reply)[0] not in supplied, name


def check_end(name, ours, as_last, in_whole):
    """Each runs from the reply's text: to the mask's end, to the end of its prefix, and to the end of the whole."""
    closers = next((tokens for names, tokens in CLOSED_BY.items() if re.match(names, name)), [])
    ends = [in_whole.index(token) + len(token) for token in closers if token in in_whole]
    if ends:
        assert ours == in_whole[: min(ends)], name
    elif name.startswith("NVIDIA-Nemotron-Nano-v2"):  # a past call has a line break more than a last one
        assert ours.replace("\n", "") == as_last.replace("\n", ""), name
    else:
        assert ours in (as_last.rstrip(), as_last) and (ours == ours.rstrip() or not re.search(_TAG, ours)), name


def check_edges(name, request, prompt, tokenizer):
    source, messages, text = corpus.template(name), request["messages"], prompt.text
    offsets = tokenizer.encode(text, add_special_tokens=False).offsets
    markers = (1, "qoneq", "qtwoq"), (3, "qthreeq", "qfourq")
    for (first, last), (at, asked, said) in zip(edges(prompt), markers, strict=True):
        start, end = offsets[first][0], offsets[last - 1][1]
        lead = reference(source, {**request, "messages": messages[:at], "add_generation_prompt": True})
        prefix = reference(source, {**request, "messages": messages[: at + 1]})
        assert asked in text[:start] and said in text[start:end], name
        check_start(name, text[:start].rpartition(asked)[2], text[start:end], lead.rpartition(asked)[2])
        check_end(name, *(it.rpartition(said)[2] for it in (text[:end], prefix, text)))


def test_masks_begin_and_end_where_the_prefixes_do(tmp_path):
    counts = Counter()
    for name in corpus.TEMPLATE_NAMES:
        front, tokenizer = load_marked(corpus.template(name), tmp_path)
        for messages, tools in ((CHAT, None), (AGENT, [WEATHER])):
            request = {"messages": messages, "tools": tools, "add_generation_prompt": False}
            try:
                prompt = front.chat(request)
            except RequestError:
                continue
            assert [at for span in prompt.spans for at in range(span.start, span.end)] == [*range(prompt.length)], name
            assert {"messages[0]", "messages[3]"} <= {span.source.partition(".")[0] for span in prompt.spans}, name
            assert len(edges(prompt)) == 2, name
            counts["rendered"] += 1
            if request := in_form(corpus.template(name), request, prompt.text):
                check_edges(name, request, prompt, tokenizer)
                counts["compared"] += 1
    print(counts)
    assert counts["rendered"] >= 360 and counts["compared"] >= counts["rendered"] - 3


def test_every_template_with_tags_is_compared():
    tagged = {name for name in corpus.TEMPLATE_NAMES if _GENERATION.search(corpus.template(name))}
    assert tagged == {f"{name}.jinja" for name in ONLY_TAGGED}


@pytest.mark.parametrize("name", ONLY_TAGGED)
def test_masks_agree_with_generation_tags(name, tmp_path):
    source = corpus.template(f"{name}.jinja")
    front, tokenizer = load_marked(
        _GENERATION.sub(lambda it: it[1] + ("endif" if it[2] else "if true") + it[3], source), tmp_path
    )
    theirs = PreTrainedTokenizerFast(tokenizer_object=tokenizer, **NAMED)
    reasoned = [{**it, "reasoning_content": "Hm"} if it["role"] == "assistant" else it for it in CHAT]
    only_tagged, only_ours, compared = set(), set(), 0
    for messages, tools in ((CHAT, None), (reasoned, None), (AGENT, [WEATHER])):
        request = {"messages": messages, "tools": tools, "add_generation_prompt": False}
        try:
            prompt = front.chat(request)
        except RequestError:
            continue
        expected = theirs.apply_chat_template(
            in_form(source, request, prompt.text)["messages"],
            tools,
            chat_template=source,
            return_assistant_tokens_mask=True,
        )
        ids, mask = expected["input_ids"], np.array(expected["assistant_masks"], bool)
        assert prompt.token_ids.tolist() == ids
        only_tagged |= {tokenizer.decode(ids[a:b], False) for a, b in runs(mask & ~prompt.assistant_mask)}
        only_ours |= {tokenizer.decode(ids[a:b], False) for a, b in runs(prompt.assistant_mask & ~mask)}
        compared += 1
    assert compared >= 2
    assert (only_tagged, only_ours) == (ONLY_TAGGED[name], ONLY_OURS.get(name, set()))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("qwen3", ["qtwoq<|im_end|>", "<think>\n\n</think>\n\nqfourq<|im_end|>"]),
        ("qwen3.8", ["\n\n</think>\n\nqtwoq<|im_end|>", "\n\n</think>\n\nqfourq<|im_end|>"]),
        ("llama-3.1", ["qtwoq<|eot_id|>", "qfourq<|eot_id|>"]),
        ("gemma-3", ["qtwoq<end_of_turn>", "qfourq<end_of_turn>"]),
        ("gpt-oss", ["<|channel|>final<|message|>qtwoq<|end|>", "<|channel|>final<|message|>qfourq<|return|>"]),
        ("phi-3-mini", ["qtwoq<|end|>", "qfourq<|end|>"]),
    ],
)
def test_two_turns_on_stock_models(model, expected):
    folder = corpus.CORPUS / "models" / model
    prompt = Frontend.load(folder).chat({"messages": CHAT, "add_generation_prompt": False})
    oracle = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    assert [oracle.decode(prompt.token_ids[a:b].tolist(), False) for a, b in edges(prompt)] == expected
    assert [*map(tuple, prompt.token_offsets.tolist())] == oracle.encode(prompt.text, add_special_tokens=False).offsets


@pytest.mark.parametrize("name", corpus.TEMPLATE_NAMES)
def test_an_empty_question_leaves_the_masked_text_as_it_was(name, tmp_path):
    front = load_marked(corpus.template(name), tmp_path)[0]

    def masked(question, reply):
        try:
            prompt = front.chat({"messages": [*CHAT[:2], user(question), reply], "add_generation_prompt": False})
            return [front.decode(prompt.token_ids[start:end]) for start, end in runs(prompt.assistant_mask)]
        except RequestError:
            return None

    for reply in (CHAT[3], CALLING):
        if usual := masked("qthreeq", reply):
            assert masked("", reply) in (usual, None)
