"""Runs the real server on loopback."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(*arguments, program=(sys.executable, "-m", "foreword"), **options):
    port = free_port()
    process = subprocess.Popen([*program, "serve", *map(str, arguments), "--port", str(port)], **options)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client:
            for _ in range(1200):
                assert process.poll() is None, "the server stopped"
                try:
                    client.get("/health")
                    break
                except httpx.TransportError:
                    time.sleep(0.05)
            client.process = process
            yield client
    finally:
        process.terminate()
        process.wait(30)
