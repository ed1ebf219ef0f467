"""The real material that requests are made of: prose, code, tool definitions and model folders."""

import json
import re
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

Json = dict[str, Any]

MAX_MODEL_LEN = 1_000_000
# The corpus has no config.json for these models, and vllm-rs needs one.
MODEL_CONFIGS: dict[str, Json] = {
    "qwen3": {"model_type": "qwen3", "vocab_size": 151_936},
    "llama-3.1": {"model_type": "llama", "vocab_size": 128_256},
}
MORE_CONFIGS: dict[str, Json] = {
    "gpt-oss": {"model_type": "gpt_oss", "vocab_size": 201_088},
    "gemma-4": {"model_type": "gemma4", "vocab_size": 262_400},
    "phi-3-mini": {"model_type": "phi3", "vocab_size": 32_064},
    "smollm2": {"model_type": "llama", "vocab_size": 49_152},
    "bert": {"model_type": "bert", "vocab_size": 30_522},
}
_CJK = ["cmn_hans", "cmn_hant", "yue", "jpn", "kor"]
# Foreword encodes these spellings as text and its peers as control tokens, so the ids would differ by design.
CONTROL_TOKEN = re.compile(r"<\||</?(?:think|tool_call|tool_response)>")


@dataclass(frozen=True, slots=True)
class Corpus:
    prose: str
    code: str
    cjk: str
    tools: list[Json]
    """Those that an author can call."""
    all_tools: list[Json]


def load_corpus(root: Path) -> Corpus:
    chats = _read_records(root / "conversations" / "tau-bench-airline.jsonl")
    said = {m["content"] for chat in chats for m in chat["messages"] if m["role"] != "tool" and m["content"]}
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    tools = [record["tool"] for record in _read_records(root / "schemas" / "mcp-github-tools.jsonl")]
    return Corpus(
        prose=_without_control_tokens("\n".join([*sorted(said), *topics.values()])),
        code=_without_control_tokens("\n".join(module.read_text("utf-8") for module in modules)),
        cjk="\n".join((root / "conversations" / "text" / f"udhr-{it}.txt").read_text("utf-8") for it in _CJK),
        tools=[tool for tool in tools if _is_usable(tool)],
        all_tools=tools,
    )


def assemble_model(root: Path, model: str, parent: Path) -> Path:
    # vllm-rs picks its tool parser by the folder's name, and refuses tools without one.
    folder = parent / model
    folder.mkdir()
    if model == "bert":
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(hf_hub_download("google-bert/bert-base-uncased", name), folder / name)
    elif model == "gemma-4":
        _write_gemma_4(root, folder)
    else:
        shutil.copytree(root / "models" / model, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        folder.chmod(0o755)
    config = (MODEL_CONFIGS | MORE_CONFIGS)[model] | {"max_position_embeddings": MAX_MODEL_LEN}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _write_gemma_4(root: Path, folder: Path) -> None:
    """The corpus has its template alone, so its markup is added to Gemma 3's vocabulary."""
    template = (root / "templates" / "google-gemma-4-it.jinja").read_text("utf-8")
    tokenizer = Tokenizer.from_file(str(root / "models" / "gemma-3" / "tokenizer.json"))
    tokenizer.add_special_tokens(sorted({*re.findall(r'<\|[\w"]+\|?>|<\w+\|>', template)}))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<bos>", "eos_token": "<eos>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))


def required_parameters(tool: Json) -> dict[str, Json]:
    schema = tool["function"]["parameters"]
    return {name: schema["properties"][name] for name in schema.get("required", [])}


def _is_usable(tool: Json) -> bool:
    parameters = required_parameters(tool).values()
    return (
        all(parameter.get("type") in ("string", "number", "integer") for parameter in parameters)
        # A free-text argument is what makes each call to the tool different.
        and any(parameter["type"] == "string" and "enum" not in parameter for parameter in parameters)
        and not CONTROL_TOKEN.search(json.dumps(tool))
    )


def _read_records(path: Path) -> list[Json]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _without_control_tokens(text: str) -> str:
    return "\n".join(line for line in text.splitlines() if not CONTROL_TOKEN.search(line))
