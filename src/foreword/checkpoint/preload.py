"""Builds a fastokens tokenizer, if asked ahead of time in a thread, so that a program's imports can overlap with it."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import fastokens

from foreword.checkpoint.files import read_text
from foreword.errors import LoadError

_started: dict[str, Future[fastokens.Tokenizer]] = {}


def preload(model: str) -> None:
    with suppress(LoadError, ValueError):  # not a folder, or one that loading proper will complain about
        definition = read_text(Path(model) / "tokenizer.json")
        _started[definition] = ThreadPoolExecutor(1).submit(fastokens.Tokenizer.from_json_str, definition)


def build_fast(definition: str) -> fastokens.Tokenizer:
    started = _started.pop(definition, None) if _started else None
    return started.result() if started else fastokens.Tokenizer.from_json_str(definition)
