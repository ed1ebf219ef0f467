"""The test corpus. Without FOREWORD_TEST_DATA there are no cases; with it, a missing file fails."""

import json
import os
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(os.environ.get("FOREWORD_TEST_DATA", "missing"))
CORPUS = ROOT / "corpus"
IS_SET = "FOREWORD_TEST_DATA" in os.environ
needs_corpus = [pytest.mark.wide, pytest.mark.skipif(not IS_SET, reason="FOREWORD_TEST_DATA is not set")]


@cache
def _lines(name):
    return tuple(filter(None, (CORPUS / name).read_text().split("\n")))


def rows(name):
    """Parsed anew for each caller, so that what one test changes never reaches the next."""
    return [*map(json.loads, _lines(name))]


TEMPLATE_NAMES = [row["file"] for row in rows("templates/INDEX.jsonl")] if IS_SET else []
MODEL_NAMES = sorted(path.name for path in (CORPUS / "models").iterdir() if path.is_dir()) if IS_SET else []


def template(name):
    return (CORPUS / "templates" / name).read_text()


def conversations(start=0, stop=None, step=1):
    """Real requests, in the form that clients send."""
    files = [
        "conversations/tau-bench-airline",
        "conversations/swe-agent",
        "conversations/openhands",
        "schemas/bfcl-calls",
    ]
    lines = [line for name in files for line in _lines(f"{name}.jsonl")][start:stop:step]
    return [{"messages": row["messages"], "tools": row.get("tools")} for row in map(json.loads, lines)]


def texts():
    return [path.read_text() for path in sorted((CORPUS / "conversations/text").iterdir())]
