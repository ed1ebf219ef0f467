"""Models from the Hub."""

import os
import subprocess
import sys

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from foreword import Frontend
from tests.serving import free_port

pytestmark = pytest.mark.wide
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("model", "context"),
    [
        (SMOLLM, 8192),
        ("google-bert/bert-base-uncased", 512),
        ("google-t5/t5-small", 512),
        ("FacebookAI/xlm-roberta-base", 512),
        ("openai-community/gpt2", 1024),
    ],
)
def test_every_kind_of_tokenizer(model, context):
    front, oracle = Frontend.load(model), tokenizers.Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    text = "Héllo, wörld! 日本語 🙂 </s> [SEP] 12345"
    assert front.encode(text).tolist() == oracle.encode(text).ids
    assert front.max_model_len == context
    reference = AutoTokenizer.from_pretrained(model).special_tokens_map
    for name in ("bos_token", "eos_token", "pad_token"):
        assert front.special_tokens.get(name) == reference.get(name)


def test_only_small_files_are_fetched_and_then_it_works_offline(tmp_path):
    def render(**environment):
        command = [sys.executable, "-m", "foreword", "render", SMOLLM, "--revision", "main", "hi"]
        environment = {**os.environ, "HF_HUB_CACHE": str(tmp_path), **environment}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert "HF_HUB_OFFLINE is set" in render(HF_HUB_OFFLINE="1").stderr
    online = render().stdout
    assert online.endswith("hi<|im_end|>\n<|im_start|>assistant\n")
    assert sum(path.lstat().st_size for path in tmp_path.rglob("*")) < 5 << 20
    assert render(HF_HUB_OFFLINE="1").stdout == online
    assert render(HF_ENDPOINT=f"http://127.0.0.1:{free_port()}").stdout == online
