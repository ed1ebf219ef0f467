"""Reads a checkpoint's configs the way transformers and vLLM do."""

import os
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from foreword.checkpoint.files import read_object, read_text
from foreword.errors import LoadError

_LENGTH_KEYS = (
    "max_position_embeddings n_positions max_seq_len seq_length max_target_positions max_sequence_length "
    "max_seq_length seq_len"
).split()
_NO_LENGTH = 1 << 40  # tokenizer configs write 1e30 for "unknown"
_TEXT_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")
_SAMPLING_KEYS = {
    **{key: key for key in "temperature top_p top_k min_p repetition_penalty presence_penalty".split()},
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
}
# Older configs leave these to the defaults of their tokenizer class.
_USUAL_SPELLINGS = {
    "bos_token": ("<s>",),
    "eos_token": ("</s>",),
    "unk_token": ("<unk>", "[UNK]"),
    "pad_token": ("<pad>", "[PAD]"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
    "mask_token": ("<mask>", "[MASK]"),
}
_CLASSES_WITHOUT_DEFAULTS = ("PreTrainedTokenizerFast", "PreTrainedTokenizer", "TokenizersBackend")


@dataclass(frozen=True, slots=True)
class Checkpoint:
    tokenizer_file: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]
    tokenizer_config: dict[str, Any]
    templates: dict[str, str]

    @classmethod
    def read(cls, folder: Path) -> Self:
        tokenizer_config = _tokenizer_config(folder)
        return cls(
            folder / "tokenizer.json",
            read_object(folder / "config.json"),
            read_object(folder / "generation_config.json"),
            tokenizer_config,
            _templates(folder, tokenizer_config),
        )

    def with_adapter(self, folder: Path) -> Self:
        """This checkpoint, with the adapter's tokenizer and templates where it has them."""
        adapter = self.read(folder)
        return replace(
            self,
            tokenizer_file=adapter.tokenizer_file if adapter.tokenizer_file.exists() else self.tokenizer_file,
            tokenizer_config=adapter.tokenizer_config or self.tokenizer_config,
            templates=adapter.templates or self.templates,
        )

    def tokenizer_definition(self) -> str:
        if not os.path.lexists(self.tokenizer_file):
            raise LoadError(
                "The checkpoint has no tokenizer.json. If it has another kind of vocabulary (SentencePiece, tiktoken, "
                "vocab.txt, GGUF), write one with transformers: "
                "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
            )
        return read_text(self.tokenizer_file)

    @property
    def text_config(self) -> dict[str, Any]:
        config = self.config
        for key in _TEXT_CONFIGS:
            if isinstance(config.get(key), dict):
                config = config | config[key]
        return config

    @property
    def context_length(self) -> int | None:
        config = self.text_config
        of_tokenizer = _length(self.tokenizer_config.get("model_max_length"))
        lengths = [length for key in _LENGTH_KEYS if (length := _length(config.get(key)))]
        length = _length(config.get("model_max_length")) or min(lengths, default=None)
        if length is None:
            return of_tokenizer
        rope = config.get("rope_scaling") or config.get("rope_parameters")
        scaling = rope.get("rope_type", rope.get("type")) if isinstance(rope, dict) else None
        # Other kinds of scaling are already counted in the length, as is any in a model with local layers.
        if rope and scaling in ("linear", "dynamic") and "rope_local_base_freq" not in config:
            return int(length * rope["factor"]) if _length(rope.get("factor")) else length
        # Encoders with learned positions keep a few for padding, and only the tokenizer's figure allows for that.
        return min(length, of_tokenizer) if of_tokenizer and "type_vocab_size" in config else length

    @property
    def vocab_size(self) -> int:
        """The model's, which may be padded past the tokenizer's; 0 if unknown."""
        return _length(self.text_config.get("vocab_size")) or 0

    @property
    def sampling_defaults(self) -> dict[str, float | int]:
        found: dict[str, Any] = {name: self.generation_config.get(key) for key, name in _SAMPLING_KEYS.items()}
        return {name: value for name, value in found.items() if type(value) in (int, float)}

    @property
    def eos_token_ids(self) -> list[int]:
        ids = self.generation_config.get("eos_token_id", self.text_config.get("eos_token_id"))
        return [id for id in (ids if isinstance(ids, list) else [ids]) if type(id) is int]

    def special_tokens(self, added: Container[str], spelling: Callable[[int], str | None]) -> dict[str, str]:
        """The named tokens, such as `bos_token`, which templates get as variables."""
        config = self.tokenizer_config
        extra = config.get("extra_special_tokens")
        named = {key: value for key, value in config.items() if key.endswith("_token")}
        named |= extra if isinstance(extra, dict) else {}
        if config.get("tokenizer_class") not in _CLASSES_WITHOUT_DEFAULTS:
            for name, usual in _USUAL_SPELLINGS.items():
                id = self.text_config.get(f"{name}_id")
                candidates = (spelling(id) if type(id) is int and 0 <= id < 1 << 32 else None, *usual)
                named.setdefault(name, next((token for token in candidates if token in added), None))
        contents = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
        return {name: token for name, token in contents.items() if isinstance(token, str)}


def _length(value: Any) -> int | None:
    return int(value) if type(value) in (int, float) and 1 <= value < _NO_LENGTH else None


def _tokenizer_config(folder: Path) -> dict[str, Any]:
    config = read_object(folder / "tokenizer_config.json")
    legacy = read_object(folder / "special_tokens_map.json")
    return config if "added_tokens_decoder" in config else config | legacy


def _templates(folder: Path, tokenizer_config: dict[str, Any]) -> dict[str, str]:
    """Template files come first, then the processor's JSON file, then the tokenizer's config."""
    files = {path.stem: path for path in sorted((folder / "additional_chat_templates").glob("*.jinja"))}
    if os.path.lexists(default := folder / "chat_template.jinja"):
        files["default"] = default
    if files:
        return {name: read_text(path) for name, path in files.items()}
    found = read_object(folder / "chat_template.json").get("chat_template") or tokenizer_config.get("chat_template")
    if isinstance(found, list) and all(isinstance(it, dict) and isinstance(it.get("name"), str) for it in found):
        found = {entry.get("name"): entry.get("template") for entry in found}
    templates = found if isinstance(found, dict) else {"default": found} if found else {}
    if not all(isinstance(text, str) for pair in templates.items() for text in pair):
        raise LoadError("`chat_template` in the checkpoint must be a string, or a list of {name, template} objects.")
    return templates
