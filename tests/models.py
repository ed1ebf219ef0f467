"""Small real tokenizers of each kind, trained on the spot, and transformers as the reference."""

import base64
import io
import json
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import tokenizers
from PIL import Image
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

TEMPLATES = Path(__file__).parent / "templates"
TOOLS_TEMPLATE = (TEMPLATES / "tools.jinja").read_text()
PARTS_TEMPLATE = (TEMPLATES / "parts.jinja").read_text()
PLAIN_TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role + '\n' + m.content }}<|end|>{% endfor %}"
KINDS = ("byte_level", "sentencepiece", "metaspace", "wordpiece", "unigram")
SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>", "<|end|>", "<|see|>", "<|image|>", "<|seen|>"]
UNFLAGGED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<result>", "</result>", "<unused>", "\n\n\n"]
NAMED = {"bos_token": "<s>", "eos_token": "<|end|>"}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "It's < 3 & more",
        "parameters": {"type": "object", "properties": {"z": {"type": "string"}, "a": {"type": "number"}}},
    },
}
_ALPHABET = [chr(code) for code in range(33, 127)] + ["\n"]


@cache
def definition(kind):
    common = {"vocab_size": 600, "special_tokens": SPECIAL, "show_progress": False, "initial_alphabet": _ALPHABET}
    if kind == "wordpiece":
        tokenizer = tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
        trainer = trainers.WordPieceTrainer(**common)
    elif kind == "unigram":
        tokenizer = tokenizers.Tokenizer(models.Unigram())
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **common)
    elif kind == "byte_level":
        tokenizer = tokenizers.Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(**common | {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()})
    else:
        tokenizer = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        trainer = trainers.BpeTrainer(**common)
    tokenizer.train_from_iterator([topics[name] for name in sorted(topics)[:8]], trainer)
    if kind == "sentencepiece":
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in UNFLAGGED])
    single = "<s> $A </s>" if kind in ("wordpiece", "unigram") else "<s> $A"
    tokenizer.post_processor = processors.TemplateProcessing(single=single, special_tokens=[("<s>", 1), ("</s>", 2)])
    return tokenizer.to_str()


def write_model(folder, kind="byte_level", template=TOOLS_TEMPLATE, **files):
    """`files` are JSON files by name, without the extension."""
    folder.mkdir(parents=True, exist_ok=True)
    defaults = {
        "tokenizer": json.loads(definition(kind)),
        "tokenizer_config": {**NAMED, "tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template},
        "config": {"max_position_embeddings": 4096},
    }
    for name, value in (defaults | files).items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    return folder


def write_vision_model(folder, template=PARTS_TEMPLATE):
    """LLaVA's processor, at 28x28 pixels and four tokens an image."""
    sizes = {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}}
    return write_model(
        folder,
        template=template,
        config={"max_position_embeddings": 4096, "hidden_size": 8, "image_token_index": SPECIAL.index("<|image|>")},
        preprocessor_config={"image_processor_type": "CLIPImageProcessor", **sizes},
        processor_config={"processor_class": "LlavaProcessor", "image_token": "<|image|>", "patch_size": 14},
    )


def image_bytes(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def noise(width=40, height=30, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def data_url(data):
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def image_part(source, **more):
    """`source` is a URL, a file's bytes or an image."""
    data = image_bytes(source) if isinstance(source, Image.Image) else source
    return {"type": "image_url", "image_url": {"url": data if isinstance(data, str) else data_url(data)}, **more}


@cache
def oracle(kind="byte_level"):
    return tokenizers.Tokenizer.from_str(definition(kind))


def oracle_ids(text, kind="byte_level"):
    return oracle(kind).encode(text, add_special_tokens=False).ids


@cache
def _transformers():
    return PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer.from_str(definition("byte_level")), **NAMED)


def reference_text(template, messages, **options):
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    return _transformers().apply_chat_template(messages, chat_template=template, tokenize=False, **options)


def user(content, **more):
    return {"role": "user", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def result(content, id="call_1"):
    return {"role": "tool", "content": content, "tool_call_id": id}


def call(arguments, name="weather", id="call_1"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def text_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]
