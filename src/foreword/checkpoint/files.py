"""Reads a checkpoint's files, and says what is wrong with a broken one."""

import json
import os
from pathlib import Path
from typing import Any

from foreword.errors import LoadError, not_utf8


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise LoadError(not_utf8(path.name)) from None
    except OSError as error:
        if isinstance(error, FileNotFoundError) and os.path.islink(path):
            raise LoadError(
                f"{path.name} is a link to a file that is missing. Download it again, "
                "or if it was copied from a Hub cache, copy it with `cp -L`."
            ) from None
        raise LoadError(f"Cannot read {path.name}: {error.strerror}.") from None
    if not text or text.isspace():
        raise LoadError(f"{path.name} is empty. Repair it or download it again.")
    if text.startswith("version https://git-lfs"):
        raise LoadError(f"{path.name} is only a Git LFS pointer. Run `git lfs pull` in its folder.")
    return text


def read_object(path: Path) -> dict[str, Any]:
    """A JSON object, or an empty one if there is no such file."""
    if not os.path.lexists(path):
        return {}
    try:
        text = read_text(path)
        value = json.loads(text)  # configs hold `Infinity`, which stricter parsers refuse
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()  # half of a surrogate pair would fail far from here
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path.name} is not valid JSON ({error}). Repair it or download it again.") from None
    if not isinstance(value, dict):
        raise LoadError(f"{path.name} must hold a JSON object.")
    return value
