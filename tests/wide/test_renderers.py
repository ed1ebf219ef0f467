"""Masks against the `renderers` package, which writes each family's format by hand, on the corpus's tokenizers."""

import base64
import json
import re

import pytest
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from foreword import Frontend
from tests.wide import corpus
from tests.wide.test_masks import CHAT, runs
from tests.wide.test_templates import with_decoded_arguments

pytestmark = corpus.needs_corpus
REASONED = [{**it, "reasoning_content": "Hm"} if it["role"] == "assistant" else it for it in CHAT]
# By model: its renderer, and the start of a turn that only its mask has, and that only ours has.
FAMILIES = {
    "qwen3": ("Qwen3RendererConfig", "", ""),
    # The generation prompt writes "<think>\n". Before an empty block, that line break is part of a longer token.
    "qwen3.8": ("Qwen38RendererConfig", "<think>(\n(?!\n))?", ""),
    "llama-3.1": ("Llama3RendererConfig", "", ""),
    "deepseek-v3": ("DeepSeekV3RendererConfig", "", ""),
    "deepseek-v4": ("DeepSeekV4RendererConfig", "", ""),
    # The generation prompt ends at "<|start|>assistant", so the model chooses the channel and the recipient.
    "gpt-oss": ("GptOssRendererConfig", "", r"[^\n]*?<\|message\|>"),
}


def write_harmony_vocabulary(model, folder):
    """Harmony would download this file."""
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary = json.loads((model / "tokenizer.json").read_bytes())["model"]["vocab"]
    ranked = sorted((id, base64.b64encode(bytes(map(byte_of.get, token)))) for token, id in vocabulary.items())
    (folder / "o200k_base.tiktoken").write_bytes(b"".join(b"%b %d\n" % (token, id) for id, token in ranked))


def requests(model):
    yield {"messages": CHAT, "tools": None}
    if model == "gpt-oss":
        # Their prompts differ from the template's: they keep other reasoning, and the text beside calls.
        for request in corpus.conversations()[:20]:
            messages = [{**it, "content": ""} if it.get("tool_calls") else it for it in request["messages"]]
            yield with_decoded_arguments({**request, "messages": messages})
        return
    yield {"messages": REASONED, "tools": None}
    if model != "deepseek-v3":  # its template has no place for tools
        yield from map(with_decoded_arguments, corpus.conversations()[:20])


@pytest.mark.parametrize("model", FAMILIES)
def test_masks_agree_with_renderers(model, tmp_path, monkeypatch):
    import renderers

    folder, (config, only_theirs, only_ours) = corpus.CORPUS / "models" / model, FAMILIES[model]
    monkeypatch.setenv("TIKTOKEN_ENCODINGS_BASE", str(tmp_path))
    if model == "gpt-oss":
        write_harmony_vocabulary(folder, tmp_path)
    front = Frontend.load(folder, max_model_len=10**6)
    named = {name: token for name, token in front.special_tokens.items() if name in ("bos_token", "eos_token")}
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json", **named)
    if model == "llama-3.1":  # the corpus's file has reserved tokens in their place, and the renderer asks for them
        tokenizer.add_tokens(["<|eom_id|>", "<|python_tag|>"])
    renderer = renderers.create_renderer(tokenizer, getattr(renderers.configs, config)())

    def turns(ids, mask, start):
        return [re.sub(f"^{start}", "", tokenizer.decode(ids[a:b])) for a, b in runs(mask)]

    for request in requests(model):
        theirs = renderer.render(request["messages"], tools=request["tools"])
        ours = front.chat({**request, "add_generation_prompt": False})
        found = turns(ours.token_ids.tolist(), ours.assistant_mask, only_ours)
        assert found == turns(theirs.token_ids, theirs.sampled_mask, only_theirs)
        assert len(found) == sum(it["role"] == "assistant" for it in request["messages"])
