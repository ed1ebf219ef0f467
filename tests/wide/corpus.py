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
def rows(name):
    return [json.loads(line) for line in (CORPUS / name).read_text().split("\n") if line]


TEMPLATE_NAMES = [row["file"] for row in rows("templates/INDEX.jsonl")] if IS_SET else []
MODEL_NAMES = sorted(path.name for path in (CORPUS / "models").iterdir() if path.is_dir()) if IS_SET else []


def template(name):
    return (CORPUS / "templates" / name).read_text()


def conversations():
    """Real requests, in the form that clients send."""
    files = [
        "conversations/tau-bench-airline",
        "conversations/swe-agent",
        "conversations/openhands",
        "schemas/bfcl-calls",
    ]
    return [{"messages": row["messages"], "tools": row.get("tools")} for name in files for row in rows(f"{name}.jsonl")]


def texts():
    return [path.read_text() for path in sorted((CORPUS / "conversations/text").iterdir())]
