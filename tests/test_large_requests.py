"""Requests that go to threads, and texts that are too costly to encode."""

import asyncio
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from foreword import RequestError
from foreword.server import App
from foreword.tokenizer.limits import MAX_RUN_CHARACTERS, MAX_SLOW_CHARACTERS, MAX_SPELLED_TOKENS
from tests.models import oracle_ids, user
from tests.serving import serving
from tests.test_connection import in_process, request


@pytest.mark.parametrize("run", ["a", " ", "====_", "東京", "a" * 9999 + " "], ids=lambda it: it[:2])
def test_long_runs_are_refused(front, run):
    text = run * (3 * MAX_RUN_CHARACTERS // len(run))
    for body in ({"prompt": text}, {"messages": [user(f"<|end|>{text}.")]}):
        with pytest.raises(RequestError, match="long runs"):
            front.tokenize(body)


def test_a_long_text_with_one_long_run_is_encoded(front):
    line, run, count = "\nof the", "\n" + "x" * 20_000, MAX_RUN_CHARACTERS // 7
    assert front.encode(line * count + run).tolist()[1:] == oracle_ids(line) * count + oracle_ids(run)


def test_the_slow_encoder_takes_less(load):
    with pytest.raises(RequestError, match="too many to encode"):
        load(kind="unigram").encode("a " * (MAX_SLOW_CHARACTERS // 2 + 1))


@pytest.mark.wide
def test_too_many_tokens_are_not_spelled_out(front):
    with pytest.raises(RequestError, match="spell out"):
        front.decode([50] * (MAX_SPELLED_TOKENS + 1))
    body = {"messages": [user("\x7fa" * (MAX_SPELLED_TOKENS // 2))], "return_token_strs": True}
    for ask in (front.tokenize, front.explain):
        with pytest.raises(RequestError, match="spell out"):
            ask(body)


def test_the_largest_requests_queue_apart_and_are_skipped_once_their_clients_leave(front, monkeypatch):
    begun, may_end, tokenize = [], threading.Event(), type(front).tokenize

    def held_up(self, parsed):
        begun.append(parsed.prompt[0])
        if parsed.prompt[0] == "L":
            may_end.wait(30)
        return tokenize(self, {"prompt": "a"})

    async def send(port, text):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(request(text))
        return reader, writer

    async def scenario():
        async with in_process(app) as port:
            large = [await send(port, "L" * (5 << 20)) for _ in range(3)]
            while not begun:
                await asyncio.sleep(0.01)
            reader, writer = await send(port, "s" * 200_000)
            assert b"200 OK" in await reader.readline()
            writer.close()
            for reader, writer in large:
                writer.write_eof()
                assert await reader.read() == b""
                writer.close()
            await asyncio.sleep(0)
            assert vars(app.capacity) != free
            may_end.set()

    app = App({"m": front})
    free = dict(vars(app.capacity))
    monkeypatch.setattr(type(front), "tokenize", held_up)
    asyncio.run(scenario())
    assert (begun, vars(app.capacity)) == (["L", "s"], free)


def test_shutdown_answers_a_request_that_is_still_in_a_thread(front, monkeypatch):
    begun, may_end = threading.Event(), threading.Event()

    async def scenario():
        async with in_process(App({"m": front})) as port:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(request("a " * 100_000))
            await asyncio.to_thread(begun.wait, 30)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            answer = await reader.read()
            may_end.set()
            writer.close()
        return answer

    monkeypatch.setattr(type(front), "tokenize", lambda *_: (begun.set(), may_end.wait(30)))
    assert asyncio.run(scenario()).startswith(b"HTTP/1.1 503")


@pytest.mark.wide
def test_the_server_goes_on_under_a_cap_on_memory_and_time(folder):
    def status(text):
        return client.post("/tokenize", json={"prompt": text}).status_code

    with serving(folder) as client, ThreadPoolExecutor(8) as threads:
        for limit, most in ((resource.RLIMIT_DATA, 2 << 30), (resource.RLIMIT_CPU, 60)):
            resource.prlimit(client.process.pid, limit, (most, most))
        assert {*threads.map(status, ["a" * 60_000_000] * 4)} == {413}
        assert {*threads.map(status, ["a" * MAX_RUN_CHARACTERS] * 8)} == {200}
