"""The facts in a checkpoint's configs, as transformers and vLLM understand them."""

import os
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from foreword.checkpoint.configs import (
    LENGTH_KEYS,
    SAMPLING_KEYS,
    TEXT_CONFIGS,
    named_templates,
    read_config,
    read_templates,
    read_tokenizer_config,
)
from foreword.checkpoint.files import read_object, read_text
from foreword.errors import LoadError

_NO_LENGTH = 1 << 40  # tokenizer configs write 1e30 for "unknown"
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
        tokenizer_config = read_tokenizer_config(folder)
        return cls(
            folder,
            folder / "tokenizer.json",
            read_config(folder / "config.json"),
            read_config(folder / "generation_config.json"),
            tokenizer_config,
            read_templates(folder, tokenizer_config),
            read_config(folder / "sentence_bert_config.json"),
        )

    def with_adapter(self, folder: Path) -> Self:
        """This checkpoint, with the adapter's tokenizer and templates where it has them."""
        adapter = self.read(folder)
        return replace(
            self,
            tokenizer_file=adapter.tokenizer_file if os.path.lexists(adapter.tokenizer_file) else self.tokenizer_file,
            tokenizer_config=adapter.tokenizer_config or self.tokenizer_config,
            templates=adapter.templates or self.templates,
        )

    def with_template(self, template: str | os.PathLike[str]) -> Self:
        """This checkpoint with another template, given as the name of one of its own, as Jinja text, or as a file."""
        if isinstance(template, str) and template in self.templates:
            text = self.templates[template]
        elif isinstance(template, str) and ("{{" in template or "{%" in template) and not os.path.isfile(template):
            text = template
        elif template and os.path.exists(path := Path(template).expanduser()):
            if path.suffix.lower() == ".json":
                if templates := named_templates(read_object(path).get("chat_template"), path.name):
                    return replace(self, templates=templates)
                raise LoadError(f"{path.name} has no `chat_template`. Add it, or give a file of Jinja text.")
            text = read_text(path)
        else:
            raise LoadError(f"chat_template {str(template)[:200]!r} is not a file, a template's name or Jinja text.")
        return replace(self, templates={"default": text})

    def tokenizer_definition(self) -> str:
        if not os.path.lexists(self.tokenizer_file):
            raise LoadError(f"The checkpoint has no tokenizer.json. {_way_to_a_tokenizer(self.folder)}")
        return read_text(self.tokenizer_file)

    @property
    def text_config(self) -> dict[str, Any]:
        config = self.config
        for key in TEXT_CONFIGS:
            if isinstance(config.get(key), dict):
                config = config | config[key]
        return config

    @property
    def context_length(self) -> int | None:
        if of_sentences := _length(self.sentence_config.get("max_seq_length")):
            return of_sentences
        config = self.text_config
        of_tokenizer = _length(self.tokenizer_config.get("model_max_length"))
        lengths = [length for key in LENGTH_KEYS if (length := _length(config.get(key)))]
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
            if entry[:1] != [len(ids) + 1] or entry[-1] is None or entry[-1] < 0:
                break
            ids.append(entry[-1])
        return ids

    @property
    def sampling_defaults(self) -> dict[str, float | int]:
        found: dict[str, Any] = {name: self.generation_config.get(key) for key, name in SAMPLING_KEYS.items()}
        return {name: value for name, value in found.items() if value is not None}

    @property
    def eos_token_ids(self) -> list[int]:
        ids = self.generation_config.get("eos_token_id", self.text_config.get("eos_token_id"))
        return [id for id in (ids if isinstance(ids, list) else [ids]) if id is not None and id >= 0]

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


def _way_to_a_tokenizer(folder: Path) -> str:
    if nested := sorted([*folder.glob("*/tokenizer.json"), *folder.glob("snapshots/*/tokenizer.json")]):
        return f"Its subfolder {nested[0].parent.relative_to(folder)} has one: give that folder."
    if (folder / "adapter_config.json").exists():
        return "It is an adapter: load its base model, and add it with with_adapter or --lora-modules."
    return (
        "If the download was cut short, repeat it. For another kind of vocabulary (SentencePiece, tiktoken, vocab.txt, "
        "GGUF), write one with transformers: AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER). "
        "For ids and embeddings only, load it with skip_tokenizer_init."
    )
