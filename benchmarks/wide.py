"""Measure other models and inputs than the five workloads have, beside the best peer of each interface. Linux only."""

import argparse
import os
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.compare import compare
from benchmarks.corpus import Corpus, assemble_model, load_corpus
from benchmarks.libraries import LIBRARIES, host_library
from benchmarks.report import microseconds
from benchmarks.sample import Contender
from benchmarks.servers import serve, server_commands
from benchmarks.vllm_rs import CACHE, fetch_vllm_rs
from benchmarks.workloads import Author

_TEXTS, _IDS = ["text-small", "text-large"], ["ids-small", "ids-large"]
_EVERYDAY = ["sampled-chat", "sampled-agent", "schema", "2-tools", "12-tools", "parts", "dialogue"]
CASES = {
    "qwen3": [*_EVERYDAY, "cjk-small", "cjk-large", "quoting", "100-tools", *_TEXTS, *_IDS],
    "gemma-4": ["chat", "agent", "unseen", "cjk-large", "100-tools"],
    "gpt-oss": ["chat", "agent", "unseen", "100-tools"],
    "smollm2": ["chat", "document"],
    "phi-3-mini": ["chat", "document", "ids-large"],
    "bert": [*_TEXTS, "ids-small"],
}


def _cell(contenders: dict[str, Contender], corpus: Corpus, workload: str, options: argparse.Namespace) -> str:
    """The peer's cost, ours and their ratio. An asterisk says that the ids differ."""
    run = partial(
        compare, author=Author(corpus, options.seed), workload=workload, runs=options.runs, scale=options.scale
    )
    try:
        peer, ours = run(contenders, ids_may_differ=True).values()
    except RuntimeError as refusal:
        print(f"{workload}: {str(refusal)[:400]}", file=sys.stderr)
        (ours,) = run({"Foreword": contenders["Foreword"]}).values()
        return f"refuses | {microseconds(ours):,.0f} | "
    mark = "" if [it.fingerprints for it in peer] == [it.fingerprints for it in ours] else "*"
    ratio = median(a.cpu_seconds / b.cpu_seconds for a, b in zip(peer, ours, strict=True))
    return f"{microseconds(peer):,.0f} | {microseconds(ours):,.0f} | {ratio:.2f}{mark}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wide", description=__doc__)
    parser.add_argument("only", nargs="*", metavar="MODEL[:WORKLOAD]", help="the rows to measure (default: all)")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=0.2, help="factor on the number of requests (default: 0.2)")
    parser.add_argument("--vllm-rs", type=Path, metavar="PATH", help="the binary (default: download it with pip)")
    options = parser.parse_args()
    root = Path(os.environ["FOREWORD_TEST_DATA"], "corpus")
    corpus, vllm_rs = load_corpus(root), (options.vllm_rs or fetch_vllm_rs(CACHE)).absolute()
    print(
        "| µs | Input | HTTP: vllm-rs | Foreword | Ratio | Python: libraries | Foreword | Ratio |\n|---|---|"
        + "---:|" * 6
    )
    for model, workloads in CASES.items():
        if not (chosen := [it for it in workloads if not options.only or {model, f"{model}:{it}"} & {*options.only}]):
            continue
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
            folder = assemble_model(root, model, Path(scratch))
            servers: dict[str, Contender] = {
                name: partial(stack.enter_context(serve(command)).measure, concurrency=4)
                for name, command in server_commands(vllm_rs, folder).items()
            }
            libraries = {name: stack.enter_context(host_library(name, folder)) for name in LIBRARIES}
            for workload in chosen:
                cells = " | ".join(_cell(it, corpus, workload, options) for it in (servers, libraries))
                print(f"| {model} | `{workload}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
