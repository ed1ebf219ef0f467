"""Reads a checkpoint's configs and templates, from wherever transformers looks for them."""

import os
import re
from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any

import msgspec

from foreword.checkpoint.files import read_object, read_text
from foreword.errors import LoadError

LENGTH_KEYS = (
    "max_position_embeddings n_positions max_seq_len seq_length max_target_positions max_sequence_length "
    "max_seq_length seq_len"
).split()
TEXT_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")
SAMPLING_KEYS = {
    **{key: key for key in "temperature top_p top_k min_p repetition_penalty presence_penalty".split()},
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
}

_PATH = re.compile(r"~?/[\w.]|[A-Za-z]:[\\/]|\\\\\w")  # a config may have been saved on any system

_Id = Annotated[int, msgspec.Meta(lt=1 << 32)]  # some configs write -1 for "none"
_Setting = Annotated[float, msgspec.Meta(gt=-1e18, lt=1e18)]
_Types = dict[str, tuple[Any, str]]
_NUMBER = float, "a number"
_OF_IDS: _Types = {
    "eos_token_id": (_Id | list[_Id], "a token id or a list of them"),
    "forced_decoder_ids": (list[list[_Id | None]], "a list of [position, token id] pairs"),
}
_OF_TOKENS: _Types = dict.fromkeys(["bos_token", "eos_token"], (str | dict[str, Any], "a string"))
# To pass over a wrong value here would quietly change prompts, limits or stops. Each may also be null.
_TYPES: dict[str, _Types] = {
    "config.json": {
        **dict.fromkeys([*LENGTH_KEYS, "model_max_length"], _NUMBER),
        **_OF_IDS,
        "is_encoder_decoder": (bool, "true or false"),
    },
    "generation_config.json": {**dict.fromkeys(SAMPLING_KEYS, (_Setting, "a number")), **_OF_IDS},
    "tokenizer_config.json": {"model_max_length": _NUMBER, **_OF_TOKENS},
    "special_tokens_map.json": _OF_TOKENS,
    "sentence_bert_config.json": {"max_seq_length": _NUMBER},
}


def read_config(path: Path) -> dict[str, Any]:
    config = read_object(path)
    _check_types(config, _TYPES[path.name], f"In {path.name}, ")
    return config


def _check_types(config: dict[str, Any], types: _Types, place: str) -> None:
    for key, (kind, description) in types.items():
        if (value := config.get(key)) is not None:
            try:
                msgspec.convert(value, kind)
            except msgspec.ValidationError:
                raise LoadError(f"{place}{key} must be {description}, not {value!r:.60}. Repair the file.") from None
    for key in TEXT_CONFIGS:
        if isinstance(config.get(key), dict):
            _check_types(config[key], types, f"{place}{key}.")


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    config = read_config(folder / "tokenizer_config.json")
    legacy = read_config(folder / "special_tokens_map.json")
    return config if "added_tokens_decoder" in config else config | legacy


def without_paths(value: Any, tokens: Container[str]) -> Any:
    """A config without the paths of the machine that saved it. Some `tokens`, such as "/think", look like one."""

    def is_path(item: Any) -> bool:
        return isinstance(item, str) and item not in tokens and _PATH.match(item) is not None

    if isinstance(value, list):
        return [without_paths(item, tokens) for item in value if not is_path(item)]
    if not isinstance(value, dict):
        return value
    return {
        key: without_paths(item, tokens)
        for key, item in value.items()
        if not (key.endswith(("_file", "_path", "_dir")) or is_path(key) or is_path(item))
    }


def read_templates(folder: Path, tokenizer_config: dict[str, Any]) -> dict[str, str]:
    """Template files come first, then the processor's JSON file, then the tokenizer's config."""
    files = {path.stem: path for path in sorted((folder / "additional_chat_templates").glob("*.jinja"))}
    if os.path.lexists(default := folder / "chat_template.jinja"):
        files["default"] = default
    if files:
        return {name: read_text(path) for name, path in files.items()}
    found = read_object(folder / "chat_template.json").get("chat_template") or tokenizer_config.get("chat_template")
    return named_templates(found, "the checkpoint")


def named_templates(found: Any, where: str) -> dict[str, str]:
    """From the value of a JSON file's `chat_template`."""
    if isinstance(found, list) and all(isinstance(it, dict) and isinstance(it.get("name"), str) for it in found):
        found = {entry.get("name"): entry.get("template") for entry in found}
    templates = found if isinstance(found, dict) else {"default": found} if found else {}
    if not all(isinstance(text, str) for pair in templates.items() for text in pair):
        raise LoadError(f"`chat_template` in {where} must be a string, or a list of {{name, template}} objects.")
    return templates
