"""Mixed traffic on two workers, through a full log pipe, a killed worker, a restarted engine and a closed log pipe.

python -m benchmarks.soak --seconds 1200
"""

import argparse
import fcntl
import http.client
import json
import os
import select
import signal
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.corpus import Json, assemble_model, load_corpus
from benchmarks.soak_probe import FOLDER_VARIABLE
from benchmarks.soak_traffic import CANARY, VISION_NAME, VISITS, Client, EngineDown, Reference
from benchmarks.workloads import SERVED_NAME
from foreword.chat import turns
from foreword.protocol.histories import MESSAGES_CACHE_BYTES, TOOLS_CACHE_BYTES
from tests.models import write_vision_model
from tests.scripted import ScriptedEngine, wait_until
from tests.serving import metric, serving

CLIENTS = 4
MAX_REQUESTS = 100
FILLING_SECONDS = 900  # a shorter run cannot fill the caches, so its memory says nothing
FULL = 0.85  # of a bound: a cache drops its older half as soon as it reaches it
LARGE_CACHES = [
    *(f"histories {size >> 20} MiB" for size in (MESSAGES_CACHE_BYTES, TOOLS_CACHE_BYTES // 2)),
    *(f"turns {turns.CACHE_BYTES // share >> 20} MiB" for share in (1, 6, 12)),
]
MAX_GROWTH, MAX_REAL_OVER_COUNTED = 1.05, 1.25
LATER_THREADS = 13  # those that work on requests, and a few of libraries
MIB = 1 << 20


class Log:
    """Reads the server's log pipe, as a collector that may stall or die."""

    def __init__(self) -> None:
        self._reading_end, self.writing_end = os.pipe()
        fcntl.fcntl(self.writing_end, fcntl.F_SETPIPE_SZ, 4096)  # so that a short run fills it too
        self.state = "read"
        self.data = bytearray()
        self.was_full = False
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        while self.state != "closed":
            if self.state == "stalled":
                self.was_full |= not select.select([], [self.writing_end], [], 0)[1]
                time.sleep(0.05)
            elif select.select([self._reading_end], [], [], 0.05)[0]:
                self.data += os.read(self._reading_end, MIB)
        os.close(self._reading_end)
        os.close(self.writing_end)


class Soak:
    def __init__(self, server: Any, engine: ScriptedEngine, log: Log, folder: Path, seconds: float) -> None:
        self._server, self._engine, self._log, self._folder, self._seconds = server, engine, log, folder, seconds
        self._outages: dict[str, tuple[float, float]] = {}
        self._is_over = False
        self._visits_by_log_state: Counter[str] = Counter()
        self._interrupted: Counter[str] = Counter()
        self._sizes: dict[int, list[int]] = defaultdict(list)
        """Of each worker, from when its caches were full."""
        self._full_at: dict[int, int] = {}
        self.faults: list[str] = []

    def _check(self, holds: object, fault: str) -> None:
        if not holds:
            self.faults.append(fault)

    def _workers(self) -> list[psutil.Process]:
        """Those that take connections."""
        found = []
        for child in psutil.Process(self._server.process.pid).children():
            with suppress(psutil.Error, OSError):
                if (self._folder / f"{child.pid}.caches").exists() and self._is_serving(child):
                    found.append(child)
        return found

    def _is_serving(self, worker: psutil.Process) -> bool:
        is_alive = worker.status() != psutil.STATUS_ZOMBIE
        return is_alive and any(self._folder.glob(f"foreword-metrics-*/{worker.pid}-*.json"))

    def _told(self, worker: psutil.Process, kind: str) -> Json:
        file = self._folder / f"{worker.pid}.{kind}"
        wait_until(lambda: file.exists() or not worker.is_running(), 120)
        assert file.exists(), f"a worker died before it told its {kind}"
        return json.loads(file.read_text())

    def _drive(self, client: Client, pause: float) -> None:
        while not self._is_over:
            started = time.monotonic()
            try:
                client.visit()
                self._visits_by_log_state[self._log.state] += 1
            except Exception as error:
                is_cut = isinstance(error, ConnectionError | http.client.HTTPException)
                cause = "engine" if isinstance(error, EngineDown) else "worker" if is_cut else ""
                start, end = self._outages.get(cause, (0, 0))
                self._check(started <= end and start <= time.monotonic(), f"{client.kind}: {error!r:.500}")
                self._interrupted[cause] += 1
            time.sleep(max(started + pause - time.monotonic(), 0))

    def _kill_worker(self) -> None:
        self._outages["worker"] = time.monotonic(), time.monotonic() + 1
        self._workers()[0].kill()

    def _restart_engine(self) -> None:
        self._outages["engine"] = time.monotonic(), float("inf")
        self._engine.stop()
        time.sleep(self._seconds / 200)
        wait_until(lambda: self._interrupted["engine"], 60)
        self._engine.start()
        self._outages["engine"] = self._outages["engine"][0], time.monotonic()

    def _break_things(self) -> None:
        plan = [
            (0.05, lambda: setattr(self._log, "state", "stalled")),
            (0.10, self._kill_worker),
            (0.35, lambda: setattr(self._log, "state", "read")),
            (0.55, self._restart_engine),
            (0.75, lambda: setattr(self._log, "state", "closed")),
        ]
        started = time.monotonic()
        while (elapsed := time.monotonic() - started) < self._seconds or plan:
            if plan and elapsed >= plan[0][0] * self._seconds:
                plan.pop(0)[1]()
            for worker in self._workers():
                if all(self._told(worker, "caches").get(name, 0) >= FULL for name in LARGE_CACHES):
                    self._full_at.setdefault(worker.pid, round(elapsed))
                    self._sizes[worker.pid].append(worker.memory_info().rss)
            self._engine.requests.clear()
            self._engine.headers.clear()
            time.sleep(min(self._seconds / 50, 2))

    def run(self, reference: Reference, rate: float) -> Json:
        wait_until(lambda: len(self._workers()) == 2, 120)
        first = self._workers()[0]
        fresh = {"resident_mib": first.memory_info().rss // MIB, "threads": first.num_threads()}
        clients = [Client(self._server.base_url.port, reference, seed) for seed in range(1, CLIENTS + 1)]
        with ThreadPoolExecutor(CLIENTS) as threads:
            drivers = [threads.submit(self._drive, client, CLIENTS / rate) for client in clients]
            try:
                self._break_things()
            finally:
                self._is_over = True
        for driver in drivers:
            driver.result()
        requests = sum((client.requests for client in clients), Counter())
        self._check(requests.keys() == set(VISITS), "some kind of traffic was never sent")
        wait_until(lambda: len(self._workers()) == 2, 120)
        return {
            "requests": dict(requests),
            "sent_mib": sum(client.sent_bytes for client in clients) // MIB,
            "visits_cut_by_outage": dict(self._interrupted),
            "visits_by_log_state": dict(self._visits_by_log_state),
            **self._judge_telemetry(),
            "fresh_worker": fresh,
            "workers": [self._judge_worker(worker, fresh["threads"]) for worker in self._workers()],
            "faults": self.faults,
        }

    def _judge_telemetry(self) -> Json:
        log, server = self._log.data.decode(errors="replace"), self._server
        self._check(self._log.was_full, "the log pipe never filled")
        self._check(len(self._visits_by_log_state) == 3, "nothing was answered in some state of the log")
        self._check("chat.complete" in log, "the log has no events")
        for word in (CANARY, "Traceback", "request.failed"):
            self._check(word not in log, f"the log has {word}: {log[log.find(word) :][:500]}")
        self._check(CANARY not in server.get("/metrics").text, "the metrics have the canary")
        self._check(not metric(server, "requests_total", status="500"), "some request got a 500")
        dropped = metric(server, "log_lines_dropped_total")
        self._check(dropped, "lines for the closed pipe were not counted")
        return {"log_lines": log.count("\n"), "log_lines_dropped": dropped}

    def _judge_worker(self, worker: psutil.Process, fresh_threads: int) -> Json:
        def clients() -> list[Any]:
            return [it for it in worker.net_connections() if it.raddr and it.laddr.port == self._server.base_url.port]

        self._server.get("/health", headers={"connection": "close"})
        with suppress(AssertionError):
            wait_until(lambda: not clients() and not self._engine.running, 10)
        self._check(not clients(), "sockets of clients are left")
        self._check(not self._engine.running, "the engine still generates")
        kept = sum(1 for it in worker.net_connections() if it.raddr)
        self._check(kept <= 4 * CLIENTS, f"{kept} sockets to the engine are left")
        threads, filled = worker.num_threads(), self._told(worker, "caches")
        self._check(threads <= fresh_threads + LATER_THREADS, f"{threads} threads are left")
        worker.send_signal(signal.SIGUSR1)
        stock = self._told(worker, "stock")
        self._check(stock["tasks"] == 3, f"tasks beside the server, its lifespan and the metrics are left: {stock}")
        self._check(stock["free_requests"] == MAX_REQUESTS, f"capacity is lost or gained: {stock}")
        self._check(not any(stock["objects"].values()), f"objects of requests are left: {stock}")
        self._check(filled.keys() >= set(LARGE_CACHES), f"some cache to be filled is not among {list(filled)}")
        sizes = self._sizes[worker.pid]
        peaks = [max(half, default=0) // MIB for half in (sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :])]
        if self._seconds >= FILLING_SECONDS:
            self._check(len(sizes) >= 100, f"the caches filled late or never: {filled}")
            self._check(peaks[1] <= peaks[0] * MAX_GROWTH, f"memory grew with full caches: {peaks} MiB")
            self._check(stock["real_bytes"] <= stock["counted_bytes"] * MAX_REAL_OVER_COUNTED, f"miscounted: {stock}")
        return {
            "caches_filled": {name: round(share, 2) for name, share in filled.items()},
            "full_after_seconds": self._full_at.get(worker.pid),
            "peak_mib_in_each_half_since": peaks,
            "threads": threads,
            "engine_sockets": kept,
            **stock,
        }


def soak(corpus: Path, seconds: float, rate: float) -> Json:
    with tempfile.TemporaryDirectory() as name, ScriptedEngine() as engine:
        folder, log = Path(name), Log()
        models = assemble_model(corpus, "qwen3", folder), write_vision_model(folder / VISION_NAME)
        options = [
            *("--served-model-name", SERVED_NAME, VISION_NAME, "--engine", *[f"vllm={engine.url}"] * 2),
            *("--workers", 2, "--max-requests", MAX_REQUESTS, "--mm-processor-cache-gb", 0.001, "--log-requests"),
        ]
        program = sys.executable, "-m", "benchmarks.soak_probe"
        environment = os.environ | {FOLDER_VARIABLE: name, "TMPDIR": name}
        with serving(*models, *options, program=program, env=environment, stderr=log.writing_end) as server:
            reference = Reference(models[0], load_corpus(corpus))
            engine.play(reference.engine_ids, delay=0.003)
            return Soak(server, engine, log, folder, seconds).run(reference, rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--rate", type=float, default=8, help="visits a second; a visit has up to seven requests")
    arguments = parser.parse_args()
    report = soak(Path(os.environ["FOREWORD_TEST_DATA"], "corpus"), arguments.seconds, arguments.rate)
    print(json.dumps(report, indent=2))
    sys.exit(bool(report["faults"]))


if __name__ == "__main__":
    main()
