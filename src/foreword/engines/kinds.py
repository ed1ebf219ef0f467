"""Makes an engine from what `--engine` takes."""

import os

from foreword.engines.engine import Engine
from foreword.engines.llamacpp import LlamaCpp
from foreword.engines.remote import TIMEOUT_SECONDS
from foreword.engines.sglang import Sglang
from foreword.engines.vllm import Vllm
from foreword.errors import LoadError

USAGE = "llama.cpp=URL, vllm=URL, sglang=URL or local"
_REMOTE: dict[str, type[LlamaCpp | Vllm | Sglang]] = {"llama.cpp": LlamaCpp, "vllm": Vllm, "sglang": Sglang}


def open_engine(
    spec: str,
    *,
    model: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    api_key: str | None = None,
    timeout: float = TIMEOUT_SECONDS,
) -> Engine:
    """`local` loads the weights of `model`, or those named by `local=MODEL`. The others connect when first used."""
    kind, _, target = spec.partition("=")
    if kind in _REMOTE and target:
        return _REMOTE[kind](target, api_key=api_key, timeout=timeout)
    if kind != "local":
        raise LoadError(f"An engine is one of {USAGE}.")
    if not (weights := target or model):
        raise LoadError("Name the weights to load: local=MODEL.")
    try:
        from foreword.engines.local import Local
    except ImportError as error:
        raise LoadError(f"The local engine needs {error.name}: pip install 'foreword[local]'.") from None
    return Local(weights, revision=None if target else revision)
