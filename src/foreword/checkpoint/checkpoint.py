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
    folder: Path
    tokenizer_file: Path
    config: dict[str, Any]
    generation_config: dict[str, Any]
    tokenizer_config: dict[str, Any]
    templates: dict[str, str]
    sentence_config: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self:
        tokenizer_config = _tokenizer_config(folder)
        return cls(
            folder,
            folder / "tokenizer.json",
            read_object(folder / "config.json"),
            read_object(folder / "generation_config.json"),
            tokenizer_config,
            _templates(folder, tokenizer_config),
            read_object(folder / "sentence_bert_config.json"),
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
                "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER). For ids and embeddings only, load it "
                "with skip_tokenizer_init."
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
        if of_sentences := _length(self.sentence_config.get("max_seq_length")):
            return of_sentences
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
    def hidden_size(self) -> int | None:
        """Of the input embeddings, which some models project to a larger one."""
        keys = ("word_embed_proj_dim", "hidden_size", "d_model", "n_embd")
        return next(filter(None, (_length(self.text_config.get(key)) for key in keys)), None)

    @property
    def is_encoder_decoder(self) -> bool:
        return self.config.get("is_encoder_decoder") is True

    @property
    def encodes_audio(self) -> bool:
        return "num_mel_bins" in self.config or "input_feat_per_channel" in self.config

    @property
    def only_encodes(self) -> bool:
        return bool(self.sentence_config) or ("type_vocab_size" in self.config and not self.config.get("is_decoder"))

    @property
    def lower_cases(self) -> bool:
        return self.sentence_config.get("do_lower_case") is True

    @property
    def truncation_side(self) -> str:
        """A model that generates needs the end of its prompt, unless its tokenizer says otherwise."""
        side = self.tokenizer_config.get("truncation_side")
        return side if side in ("left", "right") else "right" if self.only_encodes else "left"

    def _generation_setting(self, key: str) -> Any:
        value = self.generation_config.get(key)
        return self.config.get(key) if value is None else value

    @property
    def decoder_start_token_id(self) -> int | None:
        ids = map(self._generation_setting, ("decoder_start_token_id", "bos_token_id"))
        return next((id for id in ids if type(id) is int and id >= 0), None)

    @property
    def forced_decoder_ids(self) -> list[int]:
        """What follows the start token, up to the first position that the model must choose, such as a language."""
        ids: list[int] = []
        for entry in self._generation_setting("forced_decoder_ids") or ():
            if not isinstance(entry, list) or entry[:1] != [len(ids) + 1] or type(entry[-1]) is not int:
                break
            ids.append(entry[-1])
        return ids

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
