"""Finds a checkpoint's folder, on disk or on the Hub, and reads its files."""

import json
import os
import re
from pathlib import Path
from typing import Any

from foreword.errors import LoadError

SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "adapter_config.json",
    "sentence_bert_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
]
_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(.+))?")


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Path:
    """A folder, or a Hub id with an optional `@revision`. Weights are never downloaded."""
    path = Path(model).expanduser()
    if os.path.isdir(path) and str(model):
        return path
    if os.path.isfile(path):
        raise LoadError(f"{model} is a file. Give the folder that holds tokenizer.json, or a Hub id.")
    hub_id = _HUB_ID.fullmatch(model) if isinstance(model, str) else None
    if hub_id is None:
        raise LoadError(f"There is no folder {str(model)!r}, and it is not a Hub id such as 'Qwen/Qwen3-8B'.")
    return _download(hub_id[1], hub_id[2] or revision)


def _download(repository: str, revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download  # slow to import, and a folder does not need it
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            # Without a connection, this answers from the cache.
            return Path(snapshot_download(repository, revision=revision, allow_patterns=SMALL_FILES))
    except errors.GatedRepoError:
        reason = "it is gated. Accept its licence on the Hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        reason = "there is no such folder or Hub repository. If it is private, set HF_TOKEN"
    except Exception as error:  # the client lets its HTTP library's errors through
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        reason = f"it is not a folder or in the Hub cache, and the download failed ({cause})"
    raise LoadError(f"Cannot load {repository}: {reason}.")


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise LoadError(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise LoadError(f"Cannot read {path.name}: {error.strerror}.") from None
    if text.startswith("version https://git-lfs"):
        raise LoadError(f"{path.name} is only a Git LFS pointer. Run `git lfs pull` in its folder.")
    return text


def read_object(path: Path) -> dict[str, Any]:
    """A JSON object, or an empty one if there is no such file."""
    if not os.path.lexists(path):
        return {}
    try:
        value = json.loads(read_text(path))  # configs hold `Infinity`, which stricter parsers refuse
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path.name} is not valid JSON ({error}). Repair it or download it again.") from None
    if not isinstance(value, dict):
        raise LoadError(f"{path.name} must hold a JSON object.")
    return value
