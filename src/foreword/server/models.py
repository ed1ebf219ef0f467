"""The models that a server answers for."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from foreword.engines import Engine, Gateway
from foreword.engines.kinds import USAGE
from foreword.errors import RequestError
from foreword.frontend import Frontend
from foreword.protocol.responses import ModelCard, ModelList
from foreword.telemetry import Telemetry


@dataclass(frozen=True, slots=True)
class ServedModel:
    front: Frontend
    parent: str | None = None
    """For an adapter, the name of its base model."""
    engine: Engine | None = None


class Models:
    def __init__(self, models: Mapping[str, Frontend | ServedModel], telemetry: Telemetry) -> None:
        self._served = {name: ServedModel(it) if isinstance(it, Frontend) else it for name, it in models.items()}
        self._created = int(time.time())
        bases = {id(model.front) for model in self._served.values() if model.parent is None}
        self._default = next(name for name, it in self._served.items() if not it.parent) if len(bases) == 1 else None
        self.are_fast = all(model.front.tokenizer.is_fast for model in self._served.values())
        self._gateways = {
            name: Gateway(it.front, it.engine, model=name, is_adapter=it.parent is not None, telemetry=telemetry)
            for name, it in self._served.items()
            if it.engine
        }
        # Names that share a model share its caches, which count once, under the first.
        first_names = {id(it.front): name for name, it in reversed(self._served.items())}
        telemetry.metrics.caches |= {name: self._served[name].front.cache_stats for name in first_names.values()}

    def gateway(self, name: str) -> Gateway:
        if name not in self._gateways:
            raise RequestError(
                f"This server only renders. To generate, start it with --engine, which takes {USAGE}.", code="no_engine"
            )
        return self._gateways[name]

    def engines(self) -> dict[str, str | None]:
        return {name: it.engine.name if it.engine else None for name, it in self._served.items()}

    def close(self) -> None:
        for engine in {it.engine for it in self._served.values() if it.engine}:
            engine.close()

    def find(self, name: str | None) -> tuple[str, Frontend]:
        name = name or self._default
        if name in self._served:
            return name, self._served[name].front
        names = ", ".join(self._served)
        if name is None:
            raise RequestError(f"this server has several models. Name one of: {names}.", "model")
        raise RequestError(f"there is no model {name[:200]!r}. Use one of: {names}.", "model", "model_not_found")

    def listing(self) -> ModelList:
        return ModelList(
            data=[
                ModelCard(
                    id=name, created=self._created, root=name, parent=it.parent, max_model_len=it.front.max_model_len
                )
                for name, it in self._served.items()
            ]
        )
