"""Gives contenders the same requests, and refuses their times unless they give the same token ids."""

import tempfile

from benchmarks.sample import Contender, Sample
from benchmarks.workloads import Author, Batch, build_batch

WARM_UP_SHARE = 0.1


def compare(
    contenders: dict[str, Contender],
    author: Author,
    workload: str,
    *,
    runs: int,
    scale: float,
    ids_may_differ: bool = False,
) -> dict[str, list[Sample]]:
    warm_up = build_batch(author, workload, scale * WARM_UP_SHARE)
    for contender in contenders.values():
        contender(warm_up)
    history: dict[str, list[Sample]] = {name: [] for name in contenders}
    for run in range(runs):
        batch = build_batch(author, workload, scale)
        # Taking turns at going first spreads a machine's drift over both contenders.
        order = reversed(contenders) if run % 2 else iter(contenders)
        samples = {name: contenders[name](batch) for name in order}
        if not ids_may_differ:
            _require_equal_ids(workload, batch, samples)
        for name, sample in samples.items():
            history[name].append(sample)
    return history


def _require_equal_ids(workload: str, batch: Batch, samples: dict[str, Sample]) -> None:
    for index, body in enumerate(batch.bodies):
        answers = {name: sample.fingerprints[index] for name, sample in samples.items()}
        if len(set(answers.values())) > 1:
            with tempfile.NamedTemporaryFile(prefix="mismatch-", suffix=".json", delete=False) as file:
                file.write(body)
            counts = ", ".join(f"{answer.tokens} from {name}" for name, answer in answers.items())
            raise SystemExit(f"Token ids differ on request {index} of {workload} ({counts}). Its body: {file.name}")
