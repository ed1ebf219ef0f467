"""Times `foreword batch` beside `datasets.map` with `apply_chat_template`, from JSONL to Parquet on the same cores.

Each side is a whole process. The peer makes ids only, since stock templates give it no mask.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.corpus import MODEL_CONFIGS, assemble_model, load_corpus
from benchmarks.workloads import Author, Json


def _chat(author: Author) -> Json:
    turns = [("user", 300), ("assistant", 900)] * author.random.randint(1, 4)
    return {"messages": [author.say(role, length) for role, length in turns]}


def _agent(author: Author) -> Json:
    tools, messages = author.tools(), author.opening()
    for _ in range(author.random.randint(5, 25)):
        messages += author.call_and_result(tools, 1_000)
    for message in messages:  # transformers takes neither arguments as text nor null content
        message["content"] = message["content"] or ""
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return {"messages": [*messages, author.say("assistant", 900)], "tools": tools}


DATASETS = {"chat": (_chat, 50_000), "agent": (_agent, 5_000)}


def peer(model: str, source: str, target: str, workers: str) -> None:
    from datasets import Dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)

    def tokenize(line: Json) -> Json:
        row = json.loads(line["text"])
        return {"input_ids": tokenizer.apply_chat_template(row["messages"], row.get("tools"))["input_ids"]}

    with tempfile.TemporaryDirectory() as cache:
        # As text, since the JSON loader reorders and pads the keys of tools, which changes the prompts.
        Dataset.from_text(source, cache_dir=cache).map(tokenize, num_proc=int(workers)).to_parquet(target)


def _timed(command: list[object]) -> tuple[float, float]:
    """Wall seconds, and CPU seconds of the process and all that it started."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    wall, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(done.stderr)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def _compare(model: Path, source: Path, options: argparse.Namespace) -> list[str]:
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    theirs, masked, plain = outputs = [source.with_name(f"{name}.parquet") for name in ("peer", "masked", "plain")]
    ours = ["-m", "foreword", "batch", "--overwrite", "--workers", options.workers, model, source]
    commands = {
        "datasets.map": ["-m", "benchmarks.batch", "peer", model, source, theirs, options.workers],
        "foreword batch": [*ours, masked],
        "foreword batch --no-mask": [*ours, plain, "--no-mask"],
    }
    runs = [[_timed(command) for command in commands.values()] for _ in range(options.runs)]
    times = [[median(seconds) for seconds in zip(*side, strict=True)] for side in zip(*runs, strict=True)]
    reference, *others = (pq.read_table(path, columns=["input_ids"])["input_ids"] for path in outputs)
    if not all(ids.cast(reference.type).equals(reference) for ids in others):
        sys.exit(f"The ids differ on {source.stem}.")
    size = f"{source.stem}: {len(reference):,} rows, {pc.sum(pc.list_value_length(reference)).as_py():,} tokens"
    return [
        f"| {size} | {name} | {wall:.1f} | {cpu:.1f} | {times[0][0] / wall:.1f}x | {times[0][1] / cpu:.1f}x |"
        for name, (wall, cpu) in zip(commands, times, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.batch", description=__doc__)
    parser.add_argument("--model", choices=MODEL_CONFIGS, default="qwen3")
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="processes on each side (default: all)")
    parser.add_argument("--runs", type=int, default=3, help="runs to take the median of (default: 3)")
    parser.add_argument("--scale", type=float, default=1.0, help="factor on the number of rows (default: 1)")
    options = parser.parse_args()
    if not os.environ.get("FOREWORD_TEST_DATA"):
        parser.error("set FOREWORD_TEST_DATA to the folder that holds corpus/")
    root = Path(os.environ["FOREWORD_TEST_DATA"]) / "corpus"
    author = Author(load_corpus(root), seed=0)
    print("| Dataset | Program | Wall (s) | CPU (s) | Wall ratio | CPU ratio |\n|---|---|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as scratch:
        model = assemble_model(root, options.model, Path(scratch))
        for name in options.datasets:
            write_row, count = DATASETS[name]
            with (source := Path(scratch, f"{name}.jsonl")).open("w") as file:
                file.writelines(json.dumps(write_row(author)) + "\n" for _ in range(round(count * options.scale)))
            print("\n".join(_compare(model, source, options)), flush=True)


if __name__ == "__main__":
    peer(*sys.argv[2:]) if sys.argv[1:2] == ["peer"] else main()
