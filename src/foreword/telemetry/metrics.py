"""Counts in plain Python objects, which become Prometheus' text only when scraped.

Each of several workers publishes its counts as a file in one folder. A scrape publishes its own first and then adds up
the files, so a total never falls, whichever worker answers.
"""

import os
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, zip_longest
from pathlib import Path
from typing import Any

import msgspec

from foreword.telemetry.output import STDERR

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
PUBLISH_SECONDS = 0.5
_GONE_SECONDS = 30  # after this long a worker is taken for dead: its totals stay, and its gauges go
_BOUNDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)
_FAMILIES = {
    "requests": ("counter", "HTTP requests answered.", ("route", "model", "status")),
    "request_seconds": ("histogram", "From a request's head to its last byte.", ("route", "model", "status")),
    "stage_seconds": ("histogram", "Time in each stage of a generation.", ("model", "stage")),
    "generations": ("counter", "Generations that ended.", ("model", "backend", "operation", "outcome")),
    "generations_running": ("gauge", "Generations that have started and not ended.", ("model",)),
    "tokens": ("counter", "Tokens, by what was done with them.", ("model", "kind")),
    "cache_hits": ("counter", "Look-ups that a cache answered.", ("model", "cache")),
    "cache_queries": ("counter", "Look-ups in a cache.", ("model", "cache")),
    "log_lines_dropped": ("counter", "Lines that standard error did not take.", ()),
}

Labels = tuple[Any, ...]
Series = tuple[str, Labels, list[float]]
CacheStats = Callable[[], Mapping[str, tuple[int, int]]]


class Timings(dict[Labels, list[float]]):
    """For each set of labels, a count for each bucket, and last the sum."""

    def __missing__(self, labels: Labels) -> list[float]:
        return self.setdefault(labels, [0] * (len(_BOUNDS) + 2))

    def observe(self, labels: Labels, seconds: float) -> None:
        row = self[labels]
        row[bisect_left(_BOUNDS, seconds)] += 1
        row[-1] += seconds


class Metrics:
    """Labels must come from small sets of our own, never from a request."""

    def __init__(self, shared_folder: str | None = None) -> None:
        self.requests = Timings()
        self.stages = Timings()
        self.generations: dict[Labels, int] = defaultdict(int)
        self.running: dict[Labels, int] = defaultdict(int)
        self.tokens: dict[Labels, int] = defaultdict(int)
        self.caches: dict[str, CacheStats] = {}
        """For each model, what gives the hits and queries of its caches."""
        self.file = Path(shared_folder, f"{os.getpid()}-{time.time_ns()}.json") if shared_folder else None

    def _series(self) -> Iterator[Series]:
        for labels, row in list(self.requests.items()):
            yield "requests", labels, [sum(row[:-1])]
            yield "request_seconds", labels, row
        yield from (("stage_seconds", labels, row) for labels, row in list(self.stages.items()))
        counts = {"generations": self.generations, "generations_running": self.running, "tokens": self.tokens}
        for name, counted in counts.items():
            yield from ((name, labels, [float(count)]) for labels, count in list(counted.items()))
        yield "log_lines_dropped", (), [STDERR.dropped]
        for model, stats in self.caches.items():
            kv = self.tokens.get((model, "cached"), 0), self.tokens.get((model, "prompt"), 0)
            for cache, (hits, queries) in {**stats(), "kv": kv}.items():
                yield "cache_hits", (model, cache), [hits]
                yield "cache_queries", (model, cache), [queries]

    def publish(self) -> None:
        if self.file:
            draft = self.file.with_suffix(".draft")
            draft.parent.mkdir(mode=0o700, exist_ok=True)  # a cleaner of temporary files may have been by
            draft.write_bytes(msgspec.json.encode(list(self._series())))
            draft.replace(self.file)

    def _of_all_workers(self, folder: Path) -> Iterator[Series]:
        with suppress(OSError):  # on a full disk, the counts are those last published
            self.publish()
        for file in folder.glob("*.json"):
            is_alive = time.time() - file.stat().st_mtime < _GONE_SECONDS
            published = msgspec.json.decode(file.read_bytes(), type=list[Series])
            yield from (series for series in published if is_alive or _FAMILIES[series[0]][0] != "gauge")

    def collect(self) -> Iterator[Any]:
        """Makes this a collector, for a prometheus-client registry of your own."""
        from prometheus_client import core

        totals: dict[str, dict[Labels, list[float]]] = {name: {} for name in _FAMILIES}
        for name, labels, row in self._of_all_workers(self.file.parent) if self.file else self._series():
            labels = tuple("" if label is None else str(label) for label in labels)
            totals[name][labels] = [a + b for a, b in zip_longest(totals[name].get(labels, ()), row, fillvalue=0)]
        for name, (kind, meaning, label_names) in _FAMILIES.items():
            family = getattr(core, f"{kind.title()}MetricFamily")(f"foreword_{name}", meaning, labels=label_names)
            for labels, row in totals[name].items():
                if kind == "histogram":
                    bounds = [*(str(float(bound)) for bound in _BOUNDS), "+Inf"]
                    family.add_metric(labels, list(zip(bounds, accumulate(row[:-1]), strict=True)), row[-1])
                else:
                    family.add_metric(labels, row[0])
            yield family

    def text(self) -> bytes:
        from prometheus_client import generate_latest

        return generate_latest(self)
