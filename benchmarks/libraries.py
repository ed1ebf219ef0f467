"""Times library calls. Each library gets a process of its own, so no cache or thread pool is shared."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from benchmarks.corpus import MAX_MODEL_LEN, Json
from benchmarks.sample import Contender, Fingerprint, Sample, fingerprint
from benchmarks.workloads import Batch

# An untimed step from a body to the library's input, and the timed step from there to token ids, or text.
Library = tuple[Callable[[bytes], Json], Callable[[Json], Any]]

# Requests are parsed a few at a time: a whole batch of dicts and ids would bill page faults to the library.
CHUNK = 16


@cache
def _load_foreword(folder: Path) -> Library:
    from foreword import Frontend

    front = Frontend.load(str(folder), max_model_len=MAX_MODEL_LEN)

    def run(request: Json) -> Any:
        if "tokens" in request:
            return front.decode(request["tokens"])
        if "prompt" in request:
            return front.encode(request["prompt"], add_special_tokens=False)
        return front.chat(request).token_ids

    return orjson.loads, run


@cache
def _load_transformers(folder: Path) -> Library:
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    import fastokens
    import tokenizers
    from transformers import AutoTokenizer

    template = AutoTokenizer.from_pretrained(folder)
    try:
        encoder = fastokens.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except ValueError:
        encoder = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))

    def run(request: Json) -> Any:
        if "tokens" in request:
            return encoder.decode(request["tokens"], skip_special_tokens=False)
        text = request.get("prompt") or template.apply_chat_template(
            request["messages"], tools=request.get("tools"), tokenize=False, add_generation_prompt=True
        )
        if isinstance(encoder, tokenizers.Tokenizer):
            return encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids
        # The flat buffer spares a Python int for each token.
        return np.frombuffer(encoder.encode_batch_flat([text])[0], np.uint32)

    return _parse_for_transformers, run


def _parse_for_transformers(body: bytes) -> Json:
    request: Json = orjson.loads(body)
    for message in request.get("messages", ()):
        content = message["content"] or ""
        message["content"] = content if isinstance(content, str) else content[0]["text"]
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = orjson.loads(call["function"]["arguments"])
    return request


LIBRARIES = {"transformers + fastokens": _load_transformers, "Foreword": _load_foreword}


@contextmanager
def host_library(name: str, folder: Path) -> Iterator[Contender]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        yield lambda batch: worker.submit(_measure, name, folder, batch).result()


def _measure(name: str, folder: Path, batch: Batch) -> Sample:
    parse, encode = LIBRARIES[name](folder)
    spent = 0.0
    fingerprints: list[Fingerprint] = []
    for start in range(0, len(batch.bodies), CHUNK):
        requests = [parse(body) for body in batch.bodies[start : start + CHUNK]]
        before = time.process_time()
        token_ids = [encode(request) for request in requests]
        spent += time.process_time() - before
        fingerprints.extend(map(fingerprint, token_ids))
    return Sample(spent, fingerprints)
