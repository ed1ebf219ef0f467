"""Markdown tables. Every ratio is the peer's cost over Foreword's, so above 1 means that Foreword is cheaper."""

from operator import truediv
from statistics import fmean, geometric_mean, median

from benchmarks.sample import Sample

Workloads = dict[str, dict[str, list[Sample]]]
"""Each maps the peer's name, then Foreword's, to one sample for each run."""


def ratios(workloads: Workloads) -> dict[str, float]:
    found = {name: truediv(*map(microseconds, contenders.values())) for name, contenders in workloads.items()}
    return found | {"geometric mean": geometric_mean(found.values())}


def cost_table(title: str, workloads: Workloads) -> str:
    rows = []
    for workload, ratio in ratios(workloads).items():
        figures = ["", "", ""]
        if runs := list(workloads.get(workload, {}).values()):
            tokens = fmean(request.tokens for sample in runs[1] for request in sample.fingerprints)
            figures = [f"{figure:,.0f}" for figure in (tokens, *map(microseconds, runs))]
        rows.append([workload, *figures, f"{ratio:.2f}x"])
    names = next(iter(workloads.values()))
    return _table(title, ["Workload", "Tokens", *(f"{name} (µs)" for name in names), "Ratio"], rows)


def start_table(title: str, starts: dict[str, list[tuple[float, int]]]) -> str:
    """Each server has its seconds to ready and its resident bytes for each run."""
    rows = []
    for name, runs in starts.items():
        seconds, resident = map(median, zip(*runs, strict=True))
        rows.append([name, f"{seconds:.2f}", f"{resident / 2**20:,.0f}"])
    return _table(title, ["Server", "Ready (s)", "Resident (MiB)"], rows)


def microseconds(samples: list[Sample]) -> float:
    return 1e6 * median(sample.cpu_seconds / len(sample.fingerprints) for sample in samples)


def _table(title: str, header: list[str], rows: list[list[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join([f"### {title}", "", *(f"| {' | '.join(row)} |" for row in [header, rule, *rows]), ""])
