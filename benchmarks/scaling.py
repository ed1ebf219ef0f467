"""Measure growth with the input, a small request's wait beside huge ones, two workers, and the CLI. Linux only."""

import argparse
import ctypes
import http.client
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import orjson

from benchmarks.client import HOST, post_batch
from benchmarks.corpus import Corpus, Json, assemble_model, load_corpus
from benchmarks.servers import serve
from benchmarks.workloads import SERVED_NAME, Author, Batch, build_batch
from foreword import Frontend

Work = Callable[[], object]
_CONTEXT = 10_000_000
_WITH_TRANSFORMERS = """
import json, sys
sys.modules["torch"] = None  # as if it were not installed
from transformers import AutoTokenizer
messages = json.load(open(sys.argv[2], "rb"))["messages"]
print(AutoTokenizer.from_pretrained(sys.argv[1]).apply_chat_template(messages, add_generation_prompt=True))
"""


def _document(author: Author, pages: int) -> Json:
    sources = author.random.choices([author.corpus.code, author.corpus.prose], k=pages)
    return {"messages": [{"role": "user", "content": "\n\n".join(author.passage(it, 4_000) for it in sources)}]}


def _run(author: Author, turns: int, quoted: str = "") -> Json:
    tools, messages = author.tools(), author.opening()
    for _ in range(turns):
        messages += author.call_and_result(tools, 1_000)
        messages[-1]["content"] += quoted
    return {"messages": messages, "tools": tools}


def _forced(author: Author, count: int) -> Json:
    functions = [
        {**it["function"], "name": f"f{author.random.getrandbits(40)}"}
        for it in author.corpus.tools[:10] * (count // 10)
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    return {"messages": [author.say("user", 100)], "tools": tools, "tool_choice": "required"}


def _rendering(front: Frontend, request: Json) -> Work:
    body = orjson.dumps(request)
    return lambda: front.generate_request(front.chat(body))


def _masking(front: Frontend, request: Json) -> Work:
    return lambda: (front.chat(request).assistant_mask, front.chat(request).spans)


def _replying(front: Frontend, author: Author, pages: int) -> Work:
    ids = front.encode(_document(author, pages)["messages"][0]["content"]).tolist()
    reply = front.reply(front.chat(_run(author, 0)))
    return lambda: [reply.feed([token_id]) for token_id in ids]


# Each takes a factor on its size.
GROWING: dict[str, Callable[[Frontend, Author, int], Work]] = {
    "One message of 400 KB": lambda front, author, size: _rendering(front, _document(author, 100 * size)),
    "400 messages": lambda front, author, size: _rendering(front, _run(author, 200 * size)),
    "The same, quoting control tokens": lambda front, author, size: _rendering(
        front, _run(author, 200 * size, "<|im_end|>")
    ),
    "The same, with masks and spans": lambda front, author, size: _masking(front, _run(author, 200 * size)),
    "100 tools, one of them required": lambda front, author, size: _rendering(front, _forced(author, 100 * size)),
    "A reply of 10,000 tokens": lambda front, author, size: _replying(front, author, 10 * size),
}


def _status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def _cost(folder: Path, corpus: Corpus, case: str, size: int) -> tuple[float, float]:
    """The median CPU time of five new inputs, and the most memory that one of them took."""
    front, author, costs = Frontend.load(folder, max_model_len=_CONTEXT), Author(corpus, size), []
    for _ in range(6):
        work = GROWING[case](front, author, size)
        ctypes.CDLL(None).malloc_trim(0)  # or it would take memory that is resident already
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        resident, before = _status_bytes("VmRSS"), time.process_time()
        work()
        costs.append((time.process_time() - before, _status_bytes("VmHWM") - resident))
    return median(seconds for seconds, _ in costs[1:]), max(memory for _, memory in costs[1:])


def growth(folder: Path, corpus: Corpus) -> None:
    print("| Input | Time (ms) | At ten times | Ratio | Memory (MiB) | At ten times |\n|---|" + "---:|" * 5)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as worker:
        for case in GROWING:
            (short, little), (long, much) = (
                worker.submit(_cost, folder, corpus, case, size).result() for size in (1, 10)
            )
            times = f"{short * 1e3:.1f} | {long * 1e3:.0f} | {long / short:.1f}"
            print(f"| {case} | {times} | {little / 2**20:.1f} | {much / 2**20:.0f} |", flush=True)


def _command(folder: Path, workers: int = 1) -> list[str]:
    flags = ["--served-model-name", SERVED_NAME, "--max-model-len", str(_CONTEXT), "--workers", str(workers)]
    return [sys.executable, "-m", "foreword", "serve", str(folder), *flags]


def _waits(port: int, bodies: list[bytes]) -> list[float]:
    connection, waits = http.client.HTTPConnection(HOST, port), []
    for body in bodies:
        before = time.perf_counter()
        connection.request("POST", "/v1/chat/completions/render", body)
        response = connection.getresponse()
        assert response.read() and response.status == 200
        waits.append(time.perf_counter() - before)
        time.sleep(0.002)
    return waits


def latency(folder: Path, corpus: Corpus) -> None:
    author = Author(corpus, 0)
    small = build_batch(author, "chat", 0.4).bodies
    for name, make in (
        ("one message", lambda: _document(author, 1_100)),
        ("7,000 messages", lambda: _run(author, 3_500)),
    ):
        huge, done, tokens = Batch([orjson.dumps(make()) for _ in range(4)], 2), threading.Event(), []

        def press(port: int, huge: Batch = huge, done: threading.Event = done, tokens: list[int] = tokens) -> None:
            while not done.is_set():
                tokens += [answer.count(b",", 0, answer.find(b"]")) for answer in post_batch(port, huge, 2)]

        with serve(_command(folder)) as server, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
            client.submit(_waits, server.port, small[:20]).result()
            presser = threading.Thread(target=press, args=[server.port])
            presser.start()
            waits = client.submit(_waits, server.port, small).result()
            done.set()
            presser.join()
        figures = f"median {median(waits) * 1e3:.1f} ms, 99th percentile {quantiles(waits, n=100)[-1] * 1e3:.1f} ms"
        print(
            f"Beside {len(tokens)} requests of {name} and {min(tokens):,} tokens, two at a time: {figures}", flush=True
        )


def workers(folder: Path, corpus: Corpus) -> None:
    for workload in ("unseen", "cjk-medium"):  # the second leaves the client little to do
        _rates(folder, corpus, workload)


def _rates(folder: Path, corpus: Corpus, workload: str) -> None:
    """Two servers that share nothing show what the machine can give, with the client on the same cores."""
    rates: dict[str, list[float]] = {}
    with ExitStack() as stack, ThreadPoolExecutor(2) as clients:
        one, two, other = (stack.enter_context(serve(_command(folder, count))).port for count in (1, 2, 1))
        for seed in range(6):
            author = Author(corpus, seed)  # one author would run out of new passages
            for name, ports in {"one worker": [one], "two workers": [two], "two servers": [one, other]}.items():
                batches = [build_batch(author, workload, 2 / len(ports)) for _ in ports]
                started = time.perf_counter()
                answers = clients.map(post_batch, ports, batches, [64 // len(ports)] * len(ports))
                rates.setdefault(name, []).append(sum(map(len, answers)) / (time.perf_counter() - started))
    figures = (f"{name} {median(runs[1:]):,.0f}" for name, runs in rates.items())
    print(f"`{workload}` requests a second:", ", ".join(figures), flush=True)


def _milliseconds(command: list[Any], runs: int) -> float:
    seconds = []
    for _ in range(runs):
        before = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        seconds.append(time.perf_counter() - before)
    return 1e3 * median(seconds)


def commands(folder: Path, corpus: Corpus) -> None:
    program, author, file = (
        Path(sys.executable).with_name("foreword"),
        Author(corpus, 0),
        folder.parent / "request.json",
    )
    print(f"`foreword --help`: {_milliseconds([program, '--help'], 21):.0f} ms")
    for name, request in (
        ("a short chat", {"messages": [author.say("user", 250)]}),
        ("400 KB", _document(author, 100)),
    ):
        file.write_bytes(orjson.dumps(request))
        ours = _milliseconds([program, "render", folder, "--file", file, "--json"], 3)
        theirs = _milliseconds([sys.executable, "-c", _WITH_TRANSFORMERS, folder, file], 3)
        print(f"`foreword render` of {name}: {ours:,.0f} ms; a script with transformers: {theirs:,.0f} ms")


def main() -> None:
    parts = {part.__name__: part for part in (growth, latency, workers, commands)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    chosen = parser.parse_args().parts
    root = Path(os.environ["FOREWORD_TEST_DATA"], "corpus")
    with tempfile.TemporaryDirectory() as scratch:
        folder, corpus = assemble_model(root, "qwen3", Path(scratch)), load_corpus(root)
        for name in chosen:
            parts[name](folder, corpus)


if __name__ == "__main__":
    main()
