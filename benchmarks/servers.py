"""Starts servers, and reads the CPU time and memory of their process trees."""

import ctypes
import http.client
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
import psutil

from benchmarks.client import HOST, post_batch
from benchmarks.corpus import MAX_MODEL_LEN
from benchmarks.sample import Sample, fingerprint
from benchmarks.workloads import SERVED_NAME, Batch

QUIET = {"VLLM_LOGGING_LEVEL": "WARNING", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
START_TIMEOUT_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Server:
    process: psutil.Process
    port: int
    seconds_to_ready: float

    def measure(self, batch: Batch, *, concurrency: int) -> Sample:
        before = self.cpu_seconds()
        responses = post_batch(self.port, batch, concurrency)
        spent = self.cpu_seconds() - before
        return Sample(spent, [fingerprint(_ids_in(orjson.loads(response))) for response in responses])

    def cpu_seconds(self) -> float:
        return sum(time.clock_gettime(_cpu_clock(process.pid)) for process in _tree(self.process))

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in _tree(self.process))


def server_commands(vllm_rs: Path, folder: Path) -> dict[str, list[str]]:
    shared = [str(folder), "--served-model-name", SERVED_NAME, "--max-model-len", str(MAX_MODEL_LEN)]
    return {
        "vllm-rs": [str(vllm_rs), "render", *shared],
        "Foreword": [sys.executable, "-m", "foreword", "serve", *shared],
    }


def expect_python_vllm() -> None:
    """It must be told that there is no GPU, and it is slow to start."""
    global START_TIMEOUT_SECONDS
    START_TIMEOUT_SECONDS = 600
    os.environ.update(VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="")


@contextmanager
def serve(command: list[str]) -> Iterator[Server]:
    """Run a server on a free port; both of ours bind to loopback by default."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    started = time.perf_counter()
    process = psutil.Popen([*command, "--port", str(port)], env=os.environ | QUIET, stdout=subprocess.DEVNULL)
    try:
        while not _is_healthy(port):
            if process.poll() is not None or time.perf_counter() - started > START_TIMEOUT_SECONDS:
                raise SystemExit(f"This server did not become ready: {' '.join(command)}")
            time.sleep(0.005)
        yield Server(process, port, time.perf_counter() - started)
    finally:
        for member in _tree(process) if process.poll() is None else []:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def _ids_in(answer: Any) -> list[int] | str:
    answer = answer[0] if isinstance(answer, list) else answer
    return answer.get("token_ids") or answer.get("tokens") or answer["prompt"]


def _is_healthy(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection(HOST, port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


def _tree(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def _cpu_clock(pid: int) -> int:
    # This clock covers every thread and counts nanoseconds; psutil's CPU times count 10 ms ticks.
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, os.strerror(error))
    return clock.value
