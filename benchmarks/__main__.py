"""Measure Foreword's CPU time per request, time to ready and memory beside its peers'. Linux only."""

import argparse
import os
import sys
import tempfile
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.chart import bar_chart
from benchmarks.compare import compare
from benchmarks.corpus import MODEL_CONFIGS, Corpus, assemble_model, load_corpus
from benchmarks.libraries import LIBRARIES, host_library
from benchmarks.report import Workloads, cost_table, ratios, start_table
from benchmarks.sample import Contender
from benchmarks.servers import serve, server_commands
from benchmarks.vllm_rs import CACHE, fetch_vllm_rs
from benchmarks.workloads import WORKLOADS, Author, build_batch


def over_http(model: str, folder: Path, corpus: Corpus, options: argparse.Namespace) -> str:
    with ExitStack() as stack:
        contenders: dict[str, Contender] = {
            name: partial(stack.enter_context(serve(command)).measure, concurrency=options.concurrency)
            for name, command in server_commands(options.vllm_rs, folder).items()
        }
        results = _run_workloads(contenders, corpus, options)
    options.ratios[model] = ratios(results)
    if options.chart:
        options.chart.write_text(bar_chart("CPU time a request: vllm-rs over Foreword", options.ratios), "utf-8")
    return cost_table(f"{model}: server CPU per request, over HTTP", results)


def in_process(model: str, folder: Path, corpus: Corpus, options: argparse.Namespace) -> str:
    with ExitStack() as stack:
        contenders = {name: stack.enter_context(host_library(name, folder)) for name in LIBRARIES}
        return cost_table(f"{model}: CPU per request, in process", _run_workloads(contenders, corpus, options))


def at_start(model: str, folder: Path, corpus: Corpus, options: argparse.Namespace) -> str:
    one_request = build_batch(Author(corpus, options.seed), "chat", scale=0)
    starts: dict[str, list[tuple[float, int]]] = {}
    for _ in range(options.runs):
        for name, command in server_commands(options.vllm_rs, folder).items():
            with serve(command) as server:
                server.measure(one_request, concurrency=1)
                starts.setdefault(name, []).append((server.seconds_to_ready, server.resident_bytes()))
    return start_table(f"{model}: time to ready, and memory after one request", starts)


PARTS = {"http": over_http, "process": in_process, "start": at_start}


def _run_workloads(contenders: dict[str, Contender], corpus: Corpus, options: argparse.Namespace) -> Workloads:
    # Starting again from the seed gives every part and model the same bodies.
    author = Author(corpus, options.seed)
    results = {}
    for workload in options.workloads:
        print(workload, file=sys.stderr)
        results[workload] = compare(contenders, author, workload, runs=options.runs, scale=options.scale)
    return results


def _subset(known: Collection[str], text: str) -> list[str]:
    names = text.split(",")
    if not set(names) <= set(known):
        raise argparse.ArgumentTypeError(f"choose from {','.join(known)}")
    return names


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    for flag, known in [("--models", [*MODEL_CONFIGS]), ("--workloads", [*WORKLOADS]), ("--parts", [*PARTS])]:
        parser.add_argument(flag, type=partial(_subset, known), default=known, help=f"any of {','.join(known)}")
    parser.add_argument("--runs", type=int, default=3, help="runs to take the median of (default: 3)")
    parser.add_argument("--seed", type=int, default=0, help="seed of the request bodies (default: 0)")
    parser.add_argument("--scale", type=float, default=1.0, help="factor on the number of requests (default: 1)")
    parser.add_argument("--concurrency", type=int, default=4, help="HTTP connections (default: 4)")
    parser.add_argument("--vllm-rs", type=Path, metavar="PATH", help="the binary (default: download it with pip)")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="write the ratios over HTTP as an SVG chart")
    parser.set_defaults(ratios={})
    options = parser.parse_args()
    if min(options.runs, options.scale, options.concurrency) <= 0:
        parser.error("--runs, --scale and --concurrency must be positive")
    if options.vllm_rs and not options.vllm_rs.is_file():
        parser.error(f"--vllm-rs: {options.vllm_rs} is not a file")
    if not os.environ.get("FOREWORD_TEST_DATA"):
        parser.error("set FOREWORD_TEST_DATA to the folder that holds corpus/")
    return options


def main() -> None:
    options = _parse_options()
    root = Path(os.environ["FOREWORD_TEST_DATA"]) / "corpus"
    corpus = load_corpus(root)
    if {"http", "start"} & set(options.parts):
        options.vllm_rs = (options.vllm_rs or fetch_vllm_rs(CACHE)).absolute()
    for model in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = assemble_model(root, model, Path(scratch))
            for part in options.parts:
                print(PARTS[part](model, folder, corpus, options), flush=True)


if __name__ == "__main__":
    main()
