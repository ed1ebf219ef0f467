"""Runs the real server on loopback."""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
from openai import DefaultHttpxClient, OpenAI
from prometheus_client.parser import text_string_to_metric_families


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


def openai_client(client):
    return OpenAI(
        base_url=str(client.base_url.join("/v1")),
        api_key="none",
        max_retries=0,
        http_client=DefaultHttpxClient(trust_env=False),
    )


def logged_events(file):
    return [json.loads(line) for line in file.read_text().split("\n")[:-1] if line.startswith("{")]


def metric(client, name, **labels):
    """The sum of the samples that have these labels, as Prometheus' own parser reads them."""
    samples = [it for family in text_string_to_metric_families(client.get("/metrics").text) for it in family.samples]
    return sum(it.value for it in samples if it.name == f"foreword_{name}" and labels.items() <= it.labels.items())
