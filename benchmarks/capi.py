"""Measure the CPU time of a call from C beside that of `Frontend.chat` on the same JSON. Linux only."""

import argparse
import multiprocessing
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from statistics import median, quantiles

from benchmarks.compare import compare
from benchmarks.corpus import MODEL_CONFIGS, assemble_model, load_corpus
from benchmarks.sample import Contender, Fingerprint, Sample, fingerprint
from benchmarks.workloads import Author, Batch
from foreword import Frontend
from foreword.capi.build import build
from foreword.protocol.histories import Histories
from foreword.protocol.requests import ChatRequest

_load = cache(Frontend.load)
_histories = Histories()  # as the C library parses, so that the difference is the call's own cost


def _measure_python(folder: Path, batch: Batch) -> Sample:
    front, spent, fingerprints = _load(folder), 0.0, []
    for body in batch.bodies:
        before = time.process_time()
        token_ids = front.chat(_histories.parse(body, ChatRequest, _histories.find(body))).token_ids
        spent += time.process_time() - before
        fingerprints.append(fingerprint(token_ids))
    return Sample(spent, fingerprints)


@contextmanager
def from_python(folder: Path) -> Iterator[Contender]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        yield lambda batch: worker.submit(_measure_python, folder, batch).result()


@contextmanager
def from_c(folder: Path, work: Path) -> Iterator[Contender]:
    build(work)
    program = work / "caller"
    flags = [f"-I{work}", f"-L{work}", f"-Wl,-rpath,{work}", "-lforeword", "-l:libz.so.1"]
    subprocess.run(["cc", "-O2", Path(__file__).with_suffix(".c"), *flags, "-o", program], check=True)
    with subprocess.Popen([program, folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:

        def measure(batch: Batch) -> Sample:
            assert caller.stdin and caller.stdout
            caller.stdin.write(b"\n".join([*batch.bodies, b"\n"]))
            caller.stdin.flush()
            if not (answer := caller.stdout.readline().split()):
                raise SystemExit("The C program failed.")
            return Sample(float(answer[0]), list(map(Fingerprint, map(int, answer[1::2]), map(int, answer[2::2]))))

        yield measure


def _row(workload: str, history: dict[str, list[Sample]]) -> str:
    python, c = ([1e6 * run.cpu_seconds / len(run.fingerprints) for run in history[name]] for name in ("Python", "C"))
    low, extra, high = quantiles([ours - theirs for ours, theirs in zip(c, python, strict=True)])
    difference = f"{extra:+.1f} µs ({low:+.1f} to {high:+.1f}), {extra / median(python):+.1%}"
    return f"| `{workload}` | {median(python):.1f} µs | {median(c):.1f} µs | {difference} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.capi", description=__doc__)
    parser.add_argument("--model", choices=MODEL_CONFIGS, default="qwen3")
    parser.add_argument("--runs", type=int, default=41, help="many short runs, so that drift falls on both sides")
    parser.add_argument("--scale", type=float, default=0.1, help="the share of a workload's conversations in a run")
    options = parser.parse_args()
    if "FOREWORD_TEST_DATA" not in os.environ:
        parser.error("set FOREWORD_TEST_DATA to the folder that holds corpus/")
    root = Path(os.environ["FOREWORD_TEST_DATA"], "corpus")
    author = Author(load_corpus(root), seed=0)
    print("| Workload | Python | C | Difference: median (quartiles) |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as work:
        folder = assemble_model(root, options.model, Path(work))
        with from_python(folder) as python, from_c(folder, Path(work)) as c:
            for workload in ("chat", "agent"):
                history = compare({"Python": python, "C": c}, author, workload, runs=options.runs, scale=options.scale)
                print(_row(workload, history))


if __name__ == "__main__":
    main()
