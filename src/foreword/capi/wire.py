"""Constraints and events in the JSON forms that C callers get."""

import re
from typing import get_args

from msgspec.structs import asdict

from foreword.constraints.constraint import Constraint, ConstraintFormat
from foreword.protocol.responses import to_json
from foreword.reply import Event

_EVENT_TYPES = {kind: re.sub(r"\B(?=[A-Z])", "_", kind.__name__).lower() for kind in get_args(Event)}


def constraint_json(constraint: Constraint, form: ConstraintFormat) -> bytes | None:
    """A kind and a string, as SGLang's bindings give it. They know two kinds, so the others become structural tags."""
    outputs, _ = constraint.for_engine("auto" if form == "llguidance" else form)
    if not outputs:
        return None
    if "json" in outputs or "json_object" in outputs:
        return to_json(["json_schema", to_json(outputs.get("json", {"type": "object"})).decode()])
    return to_json(["structural_tag", constraint.structural_tag])


def events_json(events: list[Event]) -> bytes:
    return to_json([{"type": _EVENT_TYPES[type(event)], **asdict(event)} for event in events])
