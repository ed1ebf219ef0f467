"""What `foreword serve` was asked for, in a form that can be handed to worker processes."""

from typing import Any

import msgspec

from foreword.errors import LoadError
from foreword.telemetry import ContentLevel


class Settings(msgspec.Struct, kw_only=True):
    models: list[str]
    served_names: list[str] = []
    adapters: list[str] = []
    """Each is `name=path`, or vLLM's JSON with `name`, `path` and `base_model_name`."""
    load_options: dict[str, Any] = {}
    api_keys: list[str] = []
    allowed_origins: list[str] = []
    allowed_hosts: list[str] = []
    max_body_bytes: int
    max_requests: int
    client_timeout: float
    host: str
    port: int
    workers: int
    engines: list[str] = []
    engine_api_key: str | None = None
    engine_timeout: float
    shutdown_timeout: int
    log_level: str
    log_content: ContentLevel = "none"
    log_requests: bool = False
    otlp_traces_endpoint: str | None = None
    metrics_folder: str | None = None
    """Where several workers publish their counts."""

    def engine_specs(self) -> list[str | None]:
        """The engine of each model."""
        if len(self.engines) not in (0, len(self.models)):
            raise LoadError("Give --engine once for each model, in the same order.")
        return [*self.engines] or [None] * len(self.models)

    def names(self) -> list[list[str]]:
        """The names of each model. One model may have several."""
        if not self.served_names:
            return [[model] for model in self.models]
        if len(self.models) == 1:
            return [self.served_names]
        if len(self.served_names) != len(self.models):
            raise LoadError("With several models, give --served-model-name once for each, in the same order.")
        return [[name] for name in self.served_names]


class Adapter(msgspec.Struct):
    name: str
    path: str
    base_model_name: str | None = None


def parse_adapter(text: str) -> Adapter:
    if text.lstrip().startswith("{"):
        try:
            return msgspec.json.decode(text, type=Adapter)
        except msgspec.DecodeError as error:
            raise LoadError(f"--lora-modules: {error}.") from None
    name, _, path = text.partition("=")
    if not name or not path:
        raise LoadError(f"--lora-modules takes name=path, not {text!r}.")
    return Adapter(name, path)
