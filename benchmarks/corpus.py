"""The real material that requests are made of: prose, code, tool definitions and model folders."""

import json
import re
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

Json = dict[str, Any]

MAX_MODEL_LEN = 1_000_000
# The corpus has no config.json for these models, and vllm-rs needs one.
MODEL_CONFIGS: dict[str, Json] = {
    "qwen3": {"model_type": "qwen3", "vocab_size": 151_936},
    "llama-3.1": {"model_type": "llama", "vocab_size": 128_256},
}
# Foreword encodes these spellings as text and its peers as control tokens, so the ids would differ by design.
CONTROL_TOKEN = re.compile(r"<\||</?(?:think|tool_call|tool_response)>")


@dataclass(frozen=True, slots=True)
class Corpus:
    prose: str
    code: str
    tools: list[Json]


def load_corpus(root: Path) -> Corpus:
    chats = _read_records(root / "conversations" / "tau-bench-airline.jsonl")
    said = {m["content"] for chat in chats for m in chat["messages"] if m["role"] != "tool" and m["content"]}
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    tools = [record["tool"] for record in _read_records(root / "schemas" / "mcp-github-tools.jsonl")]
    return Corpus(
        prose=_without_control_tokens("\n".join([*sorted(said), *topics.values()])),
        code=_without_control_tokens("\n".join(module.read_text("utf-8") for module in modules)),
        tools=[tool for tool in tools if _is_usable(tool)],
    )


def assemble_model(root: Path, model: str, parent: Path) -> Path:
    # vllm-rs picks its tool parser by the folder's name, and refuses tools without one.
    folder = parent / model
    folder.mkdir()
    for file in (root / "models" / model).iterdir():
        shutil.copyfile(file, folder / file.name)
    config = MODEL_CONFIGS[model] | {"max_position_embeddings": MAX_MODEL_LEN}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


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
