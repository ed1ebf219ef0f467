"""The gateway's own cost, against a scripted engine. Linux only; needs FOREWORD_TEST_DATA."""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import uvloop

from benchmarks.client import HOST, post_batch
from benchmarks.corpus import MAX_MODEL_LEN, MODEL_CONFIGS, assemble_model, load_corpus
from benchmarks.servers import Server, serve
from benchmarks.workloads import SERVED_NAME, Author, build_batch
from foreword import Frontend
from foreword.protocol.responses import to_json
from tests.scripted import ScriptedEngine

CHAT, GENERATE = b"/v1/chat/completions", b"/inference/v1/generate"
HEAD = b"POST %b HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
STEP_SECONDS = 0.001
STREAMS, STREAM_TOKENS = 16, 500
TOKEN_SECONDS = 0.01  # long enough that each token comes alone, which costs the most


def _run_engine(pipe: Connection) -> None:
    with ScriptedEngine(keeps_requests=False) as engine, suppress(EOFError):
        pipe.send(engine.port)
        while script := pipe.recv():
            engine.play(**script)
            pipe.send(None)


class Engine:
    """In a process of its own, so that it does not wait for the client's GIL."""

    def __init__(self) -> None:
        self._pipe, other = multiprocessing.Pipe()
        multiprocessing.get_context("spawn").Process(target=_run_engine, args=[other], daemon=True).start()
        self.port = self._pipe.recv()

    def play(self, ids: list[int], delay: float = 0) -> None:
        self._pipe.send({"ids": ids, "ending": "length", "delay": delay})
        self._pipe.recv()


def stream_all(port: int, path: bytes, lanes: Sequence[Sequence[bytes]]) -> list[float]:
    """Each lane is a connection. Gives each request's seconds to its first event."""
    waits = []

    async def lane(bodies: Sequence[bytes]) -> None:
        reader, writer = await asyncio.open_connection(HOST, port, limit=1 << 24)
        for body in bodies:
            started = time.perf_counter()
            writer.writelines([HEAD % (path, len(body)), body])
            head = await reader.readuntil(b"\r\n\r\n")
            if not head.startswith(b"HTTP/1.1 200"):
                raise SystemExit(f"The request failed: {head + await reader.read(500)!r}")
            await reader.readuntil(b"data: ")
            waits.append(time.perf_counter() - started)
            if b'"finish_reason":"length"' not in (await reader.readuntil(b"\r\n0\r\n\r\n")).replace(b" ", b""):
                raise SystemExit("A stream did not reach its end.")
        writer.close()

    async def run() -> None:
        await asyncio.gather(*map(lane, lanes))

    uvloop.run(run())
    return waits


def streaming(author: Author, workload: str, scale: float) -> list[bytes]:
    return [b'{"stream":true,' + body[1:] for body in build_batch(author, workload, scale).bodies]


def measure(server: Server, engine: Engine, front: Frontend, author: Author, scale: float) -> dict[str, float]:
    figures = {}
    reply = front.encode(author.say("assistant", 5000)["content"], add_special_tokens=False).tolist()[:STREAM_TOKENS]
    for workload in ("chat", "agent"):
        batch, before = build_batch(author, workload, scale), server.cpu_seconds()
        post_batch(server.port, batch, 1)
        figures[f"CPU per `{workload}` request, render route"] = (server.cpu_seconds() - before) / len(batch.bodies)

        engine.play(reply[:1])
        bodies, before = streaming(author, workload, scale), server.cpu_seconds()
        stream_all(server.port, CHAT, [bodies])
        figures[f"CPU per `{workload}` request, one-token reply"] = (server.cpu_seconds() - before) / len(bodies)

        # With an engine that took no time, the work that follows a first token would count as waiting for it.
        engine.play(reply[:2], STEP_SECONDS)
        bodies = streaming(author, workload, scale)
        through = stream_all(server.port, CHAT, [bodies])
        rendered = [to_json(front.generate_request(front.chat(body))) for body in bodies]
        added = [ours - bare for ours, bare in zip(through, stream_all(engine.port, GENERATE, [rendered]), strict=True)]
        figures[f"Added to the first token of `{workload}`, median"] = statistics.median(added)
        figures[f"Added to the first token of `{workload}`, 90th percentile"] = statistics.quantiles(added, n=10)[-1]
    engine.play(reply, TOKEN_SECONDS)
    before = server.cpu_seconds()
    stream_all(server.port, CHAT, [[body] for body in streaming(author, "chat", 0.01)[:STREAMS]])
    figures["CPU per streamed token"] = (server.cpu_seconds() - before) / (STREAMS * len(reply))
    return figures


@contextmanager
def stderr_to(file: Path) -> Iterator[None]:
    """A server that starts meanwhile keeps writing its events there."""
    saved = os.dup(2)
    with file.open("wb") as log:
        os.dup2(log.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODEL_CONFIGS, default="qwen3")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scale", type=float, default=0.3, help="the share of each workload's conversations")
    parser.add_argument("--log-level", choices=["info", "off"], default="info")
    options = parser.parse_args()
    if "FOREWORD_TEST_DATA" not in os.environ:
        parser.error("set FOREWORD_TEST_DATA to the folder that holds corpus/.")
    root = Path(os.environ["FOREWORD_TEST_DATA"], "corpus")
    author, engine = Author(load_corpus(root), 0), Engine()
    with tempfile.TemporaryDirectory() as temporary:
        folder = assemble_model(root, options.model, Path(temporary))
        front = Frontend.load(folder, max_model_len=MAX_MODEL_LEN)
        flags = f"--served-model-name {SERVED_NAME} --max-model-len {MAX_MODEL_LEN} --log-level {options.log_level}"
        command = [sys.executable, "-m", "foreword", "serve", str(folder), *flags.split()]
        with stderr_to(folder / "events"), serve([*command, "--engine", f"vllm=http://{HOST}:{engine.port}"]) as server:
            runs = [measure(server, engine, front, author, options.scale) for _ in range(options.runs)]
    print("| Figure | Median of runs, µs | Range |\n|---|---|---|")
    for name in runs[0]:
        values = [run[name] * 1e6 for run in runs]
        print(f"| {name} | {statistics.median(values):,.0f} | {min(values):,.0f} to {max(values):,.0f} |")


if __name__ == "__main__":
    main()
