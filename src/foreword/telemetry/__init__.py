"""Events, metrics and spans. None holds a prompt's or a reply's text unless the operator asks for it."""

from foreword.telemetry.content import ContentLevel
from foreword.telemetry.lines import Scope, log_to_stderr
from foreword.telemetry.metrics import Metrics
from foreword.telemetry.record import Record, Telemetry

__all__ = ["ContentLevel", "Metrics", "Record", "Scope", "Telemetry", "log_to_stderr"]
