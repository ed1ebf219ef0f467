"""Masks against transformers' generation tags, and extension over real agent runs."""

import re
from itertools import pairwise

import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast

from foreword import Frontend
from tests.models import NAMED, assistant, user
from tests.wide import corpus
from tests.wide.test_templates import load_with_markup

pytestmark = corpus.needs_corpus
CHAT = [user("One"), assistant("Two"), user("Three"), assistant("Four")]


@pytest.mark.parametrize("model", ["qwen3", "llama-3.1", "deepseek-v4", "gpt-oss"])
def test_extension_never_breaks_the_prefix(model):
    front, turns = Frontend.load(corpus.CORPUS / "models" / model, max_model_len=10**6), 0
    for run in corpus.rows("conversations/tau-bench-airline.jsonl")[:5]:
        messages, tools = run["messages"], run.get("tools")
        replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        prompt = front.chat({"messages": messages[: replies[0]], "tools": tools})
        for at, following in pairwise(replies):
            whole = front.chat({"messages": messages[: at + 1], "tools": tools, "add_generation_prompt": False})
            edges = np.flatnonzero(np.diff(whole.assistant_mask, append=False)) + 1
            sampled = whole.token_ids[edges[-2] : edges[-1]].tolist()
            prefix = [*prompt.token_ids.tolist(), *sampled]
            prompt = front.extend(prompt, sampled, messages[at + 1 : following])
            fresh = front.chat({"messages": messages[:following], "tools": tools}).token_ids.tolist()
            assert prompt.token_ids[: len(prefix)].tolist() == prefix
            joint = prompt.token_ids[len(prefix) :].tolist()
            assert joint and fresh[-len(joint) :] == joint
            if fresh[: len(prefix)] == prefix:
                assert prompt.token_ids.tolist() == fresh
            turns += 1
    assert turns > 20


@pytest.mark.parametrize("name", ["trl-llama3-training.jinja", "LiquidAI-LFM3.jinja"])
def test_masks_agree_with_generation_tags(name, tmp_path):
    source = corpus.template(name)
    stripped = re.sub(
        r"(\{%-?\s*)(end)?generation(\s*-?%\})", lambda m: m[1] + ("endif" if m[2] else "if true") + m[3], source
    )
    front, tokenizer, _ = load_with_markup(stripped, tmp_path)
    expected = PreTrainedTokenizerFast(tokenizer_object=tokenizer, **NAMED).apply_chat_template(
        CHAT, chat_template=source, return_dict=True, return_assistant_tokens_mask=True
    )
    prompt = front.chat({"messages": CHAT, "add_generation_prompt": False})
    assert prompt.token_ids.tolist() == expected["input_ids"]
    theirs = np.array(expected["assistant_masks"], bool)
    assert not (prompt.assistant_mask & ~theirs).any()
    # Some tags also cover the newline after a turn, or a "<think>" that the generation prompt supplies.
    supplied = ["<think>"] * 2 if front.chat({"messages": CHAT[:1]}).text.rstrip().endswith("<think>") else []
    assert front.decode(prompt.token_ids[theirs & ~prompt.assistant_mask]).split() == supplied
