"""Real completions: a gateway that renders, sends token ids to an engine, and builds the response."""

from foreword.engines.engine import Engine, EngineError, Job, Step
from foreword.engines.gateway import Gateway
from foreword.engines.kinds import open_engine

__all__ = ["Engine", "EngineError", "Gateway", "Job", "Step", "open_engine"]
