"""Writes an event as one JSON line, through `logging`."""

import json
import logging
import re
import sys
import time
from typing import Any

import msgspec

logger = logging.getLogger("foreword.events")
logger.addHandler(logging.NullHandler())

# What JSON leaves as it is, but a terminal or a log reader acts on: controls, line separators and direction marks.
_UNSAFE = re.compile("[\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Scope(msgspec.Struct, gc=False):
    """Whose request an event belongs to."""

    request_id: str | None = None
    session_id: str | None = None
    model: str | None = None
    backend: str | None = None
    operation: str | None = None
    traceparent: str | None = None
    tracestate: str | None = None


def emit(level: int, event: str, scope: Scope, fields: dict[str, Any]) -> None:
    """Callers test `logger.isEnabledFor` before they gather the fields."""
    values = {
        "event": event,
        "time": round(time.time(), 6),
        "level": logging.getLevelName(level).lower(),
        "request_id": scope.request_id,
        "session_id": scope.session_id,
        "model": scope.model,
        "backend": scope.backend,
        "operation": scope.operation,
        **fields,
    }
    try:
        line = msgspec.json.encode(values).decode()
    except UnicodeEncodeError:  # half of a surrogate pair, from a Python caller
        line = json.dumps(values, ensure_ascii=False)
    if not line.isascii() or "\x7f" in line:
        line = _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", line)
    # Not `logger.log`, which walks the stack for a place that would always be this one.
    logger.handle(logger.makeRecord(logger.name, level, __file__, 0, line, (), None, extra={"event": event}))


def log_to_stderr(level: int | str = logging.INFO) -> None:
    log_to(sys.stderr, level)


def log_to(stream: Any, level: int | str) -> None:
    logger.handlers = [logging.StreamHandler(stream)]
    logger.propagate = False
    logger.setLevel(level)
