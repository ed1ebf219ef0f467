"""Chat templates: Jinja's parser and semantics, compiled to plain Python by our own generator."""

from foreword.template.resuming import LoopMemory
from foreword.template.source import TemplateSource
from foreword.template.tally import Tallied, tallied, tally_of
from foreword.template.template import Template
from foreword.template.traced import Path, Traced, spans_of, trace

__all__ = [
    "LoopMemory",
    "Path",
    "Tallied",
    "Template",
    "TemplateSource",
    "Traced",
    "spans_of",
    "tallied",
    "tally_of",
    "trace",
]
