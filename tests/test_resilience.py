"""Engines that are down or slow, readers that are slow or leave, and shutdown."""

import asyncio
import errno
import gc
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress

import httpx
import psutil
import pytest

from foreword import LoadError
from foreword.engines import EngineError, Gateway, open_engine
from tests.models import oracle, oracle_ids, user
from tests.scripted import ScriptedEngine, wait_until
from tests.serving import logged_events, metric, serving
from tests.wide.corpus import CORPUS, IS_SET

CHAT = "/v1/chat/completions"
HI = {"messages": [user("hi")]}
_BODY = json.dumps(HI | {"stream": True}).encode()
_RAW_STREAM = b"POST %b HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%b" % (CHAT.encode(), len(_BODY), _BODY)


@pytest.fixture
def engine():
    with ScriptedEngine() as engine:
        yield engine


@pytest.mark.parametrize(
    "spec", ["vllm", "tgi=http://127.0.0.1", "vllm=127.0.0.1:80", "vllm=http://a:pw@127.0.0.1", "local"]
)
def test_a_wrong_engine_is_explained(spec):
    with pytest.raises(LoadError, match=r"llama\.cpp=URL|look like|local=MODEL") as raised:
        open_engine(spec)
    assert "pw" not in str(raised.value)


def test_an_engine_that_is_slow_or_down_needs_no_restart_of_ours(front, engine):
    async def code():
        with pytest.raises(EngineError) as raised:
            await gateway.chat(HI)
        return raised.value.code

    async def scenario():
        engine.play([], "hang")
        assert await code() == "engine_timeout"
        engine.stop()
        assert await code() == "engine_unavailable"
        engine.start()
        engine.play(oracle_ids("back up"), "length", delay=0.01)
        assert (await gateway.completion({"prompt": "a"}))["choices"][0]["text"] == "back up"
        engine.stop()  # now with a kept connection
        engine.start()
        assert (await gateway.chat(front.chat(HI)))["choices"][0]["message"]["content"] == "back up"
        engine.play(oracle_ids("a"), "hang")
        async with aclosing(gateway.chat_stream(HI | {"n": 2})) as chunks:
            assert (await anext(chunks))["choices"][0]["delta"]["content"] == "a"
        assert asyncio.all_tasks() == {asyncio.current_task()}

    gateway = Gateway(front, open_engine(f"vllm={engine.url}", timeout=1))
    asyncio.run(scenario())
    wait_until(lambda: engine.running == 0)


def test_a_slow_reader_holds_back_the_engine(front, engine):
    async def scenario():
        async with aclosing(Gateway(front, open_engine(f"vllm={engine.url}")).chat_stream(HI)) as chunks:
            await anext(chunks)
            sent = 0
            while sent != engine.sent:
                sent = engine.sent
                assert sent < 300_000, "more than the kernel's buffers can hold"
                await asyncio.sleep(0.3)
            while engine.sent == sent:
                assert set((await anext(chunks))["choices"][0]["delta"]["content"]) == {"a"}

    engine.play(itertools.repeat(oracle_ids("a")[0]))
    asyncio.run(scenario())
    wait_until(lambda: engine.aborted == 1)


def test_shutdown_drains_and_then_cuts_off(folder, engine, tmp_path):
    def ids(body):
        short = oracle_ids("a") * 20
        return short if body["sampling_params"]["max_tokens"] == 20 else itertools.cycle(short)

    engine.play(ids, "length", delay=0.01)
    log = tmp_path / "log"
    options = ["--engine", f"vllm={engine.url}", "--shutdown-timeout", 2]
    with log.open("w") as file, serving(folder, *options, stderr=file) as client, ThreadPoolExecutor() as threads:
        endless = threads.submit(client.post, CHAT, content=_BODY)
        wait_until(lambda: engine.requests)
        short = threads.submit(client.post, CHAT, json=HI | {"max_tokens": 20})
        wait_until(lambda: len(engine.requests) == 2)
        client.process.terminate()
        assert short.result().json()["choices"][0]["message"]["content"] == "a" * 20
        assert "shutting down" in endless.result().text.split("\n\n")[-3]
    assert [it["event"] for it in logged_events(log)] == ["chat.start", "chat.start", "chat.complete", "chat.cancelled"]
    assert "Traceback" not in log.read_text()


def test_streams_leave_nothing_for_the_collector(front, engine):
    """The server seldom collects, so a cycle that held a prompt would look like a leak."""

    async def scenario():
        gateway = Gateway(front, open_engine(f"vllm={engine.url}"))
        for ending, count in itertools.product(("length", "die"), (1, 2, 5)):
            engine.play(oracle_ids("so far"), ending)
            with suppress(EngineError):
                await gateway.chat(HI | {"n": count, "cache_salt": "watched"})
        engine.play(oracle_ids("so far"), "hang")
        await gateway.chat(HI | {"stop": "far", "n": 2, "cache_salt": "watched"})
        await asyncio.sleep(0.05)

    gc.disable()
    try:
        asyncio.run(scenario())
        assert not [it for it in gc.get_objects() if type(it).__name__ == "Prompt" and it.cache_salt == "watched"]
    finally:
        gc.enable()


async def _storm(port, engine, choose):
    """200 streams at once. Half leave at some point, and the engine crashes under the rest."""

    all_are_under_way = asyncio.Barrier(200)

    async def stream(patience):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(_RAW_STREAM)
        data = await reader.readuntil(b"data: ")
        await all_are_under_way.wait()
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while not data.endswith(b"0\r\n\r\n"):
                    data = data[-500:] + await reader.readexactly(1) + await reader.read(65536)
        writer.close()
        return "error" if b'"error"' in data else "left"

    async with asyncio.timeout(120):
        staying = asyncio.gather(*(stream(None) for _ in range(100)))
        endings = await asyncio.gather(*(stream(choose.random()) for _ in range(100)))
        await asyncio.to_thread(wait_until, lambda: engine.running <= 100, 60)
        await asyncio.to_thread(engine.stop)
        endings += await staying
    engine.start()
    return Counter(endings)


@pytest.mark.wide
def test_200_streams_with_disconnects_and_restarts(folder, engine, tmp_path):
    log, choose, sizes = tmp_path / "log", random.Random(0), []
    with log.open("w") as file, serving(folder, "--engine", f"vllm={engine.url}", stderr=file) as client:
        process = psutil.Process(client.process.pid)
        files = process.num_fds()
        for _ in range(12):
            engine.play(itertools.repeat(oracle_ids("a")[0]), delay=0.02)
            endings = asyncio.run(_storm(client.base_url.port, engine, choose))
            assert endings == {"error": 100, "left": 100}
            wait_until(lambda: metric(client, "generations_running") == 0 and process.num_fds() <= files + 1)
            sizes.append(process.memory_info().rss)
        print("resident MB:", [round(size / 1e6, 1) for size in sizes])
        assert sizes[-1] - sizes[3] < 2 << 20
        engine.play(oracle_ids("fine"))
        assert client.post(CHAT, json=HI).json()["choices"][0]["message"]["content"] == "fine"
    events = {}
    for event in logged_events(log):
        events.setdefault(event["request_id"], []).append(event["event"].removeprefix("chat."))
    assert set(map(tuple, events.values())) == {("start", "cancelled"), ("start", "failed"), ("start", "complete")}
    assert "Traceback" not in log.read_text()
    assert "Cancel " not in log.read_text()  # no task was left for the shutdown to cut off


@pytest.mark.wide
def test_a_client_that_never_reads_does_not_grow_the_server(folder, engine):
    def has_stalled():
        sent = engine.sent
        assert sent < 2_000_000
        time.sleep(1)
        return sent == engine.sent > 0

    engine.play(itertools.repeat(max(range(50, 600), key=lambda id: len(oracle().decode([id])))))
    with serving(folder, "--engine", f"vllm={engine.url}") as client:
        process = psutil.Process(client.process.pid)
        before = process.memory_info().rss
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as reader:
            reader.sendall(_RAW_STREAM)
            wait_until(has_stalled, 90)
            assert process.memory_info().rss - before < 8 << 20
        wait_until(lambda: engine.aborted == 1)


def is_refused(port):
    with socket.socket() as probe:
        probe.settimeout(5)
        return probe.connect_ex(("127.0.0.1", port)) == errno.ECONNREFUSED


@pytest.mark.wide
@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_workers_drain_and_free_the_port_however_their_parent_ends(folder, engine, tmp_path, ending):
    engine.play(itertools.repeat(oracle_ids("a")[0]), delay=0.05)
    options = ["--engine", f"vllm={engine.url}", "--workers", 2, "--shutdown-timeout", 600]
    with serving(folder, *options, env=os.environ | {"TMPDIR": str(tmp_path)}) as client:
        children = psutil.Process(client.process.pid).children()
        with client.stream("POST", CHAT, content=_BODY):
            getattr(client.process, ending)()
            wait_until(lambda: is_refused(client.base_url.port))
            assert engine.running == 1
        for child in children:
            with suppress(psutil.NoSuchProcess):
                wait_until(lambda child=child: child.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.wide
def test_a_worker_is_replaced_after_the_log_pipe_has_closed(folder):
    with serving(folder, "--workers", 2, stderr=subprocess.PIPE) as client:
        client.process.stderr.close()
        for child in psutil.Process(client.process.pid).children():
            if "spawn_main" in " ".join(child.cmdline()):
                child.kill()
                child.wait(60)

        def is_back():
            with suppress(httpx.TransportError):  # while no worker listens
                return client.get("/health").status_code == 200

        wait_until(is_back, 120)


@pytest.mark.wide
def test_workers_that_cannot_start_fail_the_command(folder):
    command = [sys.executable, "-m", "foreword", "serve", folder, "--workers", "2", "--port", "0", "--engine", "no"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, "llama.cpp=URL" in ended.stderr) == (3, True)


@pytest.mark.wide
@pytest.mark.skipif(not IS_SET, reason="FOREWORD_TEST_DATA is not set")
def test_a_short_soak():
    from benchmarks.soak import soak

    assert soak(CORPUS, seconds=15, rate=8)["faults"] == []
