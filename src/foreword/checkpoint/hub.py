"""Finds a checkpoint's folder, on disk or on the Hub."""

import os
import re
from pathlib import Path

from foreword.errors import LoadError

_SMALL_FILES = [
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
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        return Path(path)
    if os.path.isfile(path):
        raise LoadError(f"{model} is a file. Give the folder that holds tokenizer.json, or a Hub id.")
    hub_id = _HUB_ID.fullmatch(model) if isinstance(model, str) else None
    if hub_id is None:
        raise LoadError(f"There is no folder {str(model)!r}, and it is not a Hub id such as 'Qwen/Qwen3-8B'.")
    repository, revision = hub_id[1], hub_id[2] or revision
    try:
        return _download(repository, revision)
    except Exception as error:  # the client lets its HTTP library's errors through
        raise LoadError(f"Cannot load {repository}: {_reason(error, revision)}.") from None


def _download(repository: str, revision: str | None) -> Path:
    # The client is slow to import, and a folder does not need it.
    from huggingface_hub import constants, errors, model_info, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    failure = None
    try:
        # snapshot_download asks this too, but would wait for ever where a firewall swallows the request.
        model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except errors.RevisionNotFoundError:
        raise
    except Exception as error:  # the cache may still have the model
        failure = error
    try:
        with disable_progress_bars():
            folder = snapshot_download(
                repository, revision=revision, allow_patterns=_SMALL_FILES, local_files_only=failure is not None
            )
    except errors.LocalEntryNotFoundError as error:
        raise failure or error.__cause__ or error from None
    return Path(folder)


def _reason(error: Exception, revision: str | None) -> str:
    from huggingface_hub import errors

    match error:
        case errors.GatedRepoError():
            return "it is gated. Accept its licence on the Hub and set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return f"it has no revision {revision or 'main'!r}"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return "there is no such folder or Hub repository. If it is private, set HF_TOKEN"
        case errors.HfHubHTTPError() if error.response.status_code == 401:
            return "the Hub refuses access. Check the name, and that HF_TOKEN is valid"
        case errors.HfHubHTTPError():
            cause = f"the Hub answered {error.response.status_code} {error.server_message or ''}".strip()
        case errors.OfflineModeIsEnabled():
            cause = "HF_HUB_OFFLINE is set"
        case OSError(filename=str()):
            return f"the Hub cache cannot be written ({error}). Set HF_HUB_CACHE to another folder"
        case _:
            first_line = str(error).strip().partition("\n")[0]
            cause = f"the download failed ({type(error).__name__}: {first_line})"
    return f"it is not a folder, the Hub cache has no whole copy, and {cause}"
