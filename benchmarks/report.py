"""Markdown tables. Every ratio is the peer's cost over Foreword's, so above 1 means that Foreword is cheaper."""

from statistics import fmean, geometric_mean, median

from benchmarks.sample import Sample


def cost_table(title: str, workloads: dict[str, dict[str, list[Sample]]]) -> str:
    """Each workload maps the peer's name, then Foreword's, to one sample for each run."""
    rows, ratios = [], []
    for workload, contenders in workloads.items():
        peer, ours = contenders.values()
        tokens = fmean(request.tokens for sample in ours for request in sample.fingerprints)
        costs = microseconds(peer), microseconds(ours)
        ratios.append(costs[0] / costs[1])
        rows.append([workload, f"{tokens:,.0f}", *(f"{cost:,.0f}" for cost in costs), f"{ratios[-1]:.2f}x"])
    rows.append(["geometric mean", "", "", "", f"{geometric_mean(ratios):.2f}x"])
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
