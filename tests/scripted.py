"""A stand-in engine on loopback, which plays given token ids in vLLM's or SGLang's wire format.

The shapes follow `serve_tokens_stream_generator` in vLLM 0.36 and the tokenizer manager of SGLang 1.0.1.
"""

import asyncio
import json
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

_STREAM = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\ntransfer-encoding: chunked\r\n\r\n"
OTHER_ID = 70  # the runner-up of every token


@dataclass
class Script:
    ids: Iterable[int] | Callable[[dict], Iterable[int]] = ()
    ending: str = "stop"
    """A finish reason, or how to fail after the ids: hang, die, error or silence."""
    delay: float = 0
    """Seconds before each event."""
    cached: int | None = None
    is_incremental: bool = False
    raw: bytes | None = None
    """The whole answer, instead."""


def plain_response(status, body):
    data = json.dumps(body).encode()
    return b"HTTP/1.1 %d X\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (
        status,
        len(data),
        data,
    )


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


class ScriptedEngine:
    def __init__(self, keeps_requests=True, tls=None):
        self.tls = tls
        self.port = 0
        self.keeps_requests = keeps_requests
        self.play()

    def play(self, *arguments, **options):
        self.script = Script(*arguments, **options)
        self.requests, self.headers = [], []
        self.running = self.aborted = self.sent = self.connections = 0

    @property
    def url(self):
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"

    def start(self):
        listener = socket.create_server(("127.0.0.1", self.port), backlog=1024)
        self.port = listener.getsockname()[1]
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._run(listener)], daemon=True)
        self._thread.start()
        return self

    def stop(self):
        """Drops every connection, as a crash does."""
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()
        self._loop.close()

    __enter__ = start

    def __exit__(self, *_):
        self.stop()

    async def _run(self, listener):
        server = await asyncio.start_server(self._serve, sock=listener, backlog=1024, ssl=self.tls)
        await self._stopping.wait()
        server.close()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await asyncio.sleep(0.01)

    async def _serve(self, reader, writer):
        self.connections += 1
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while True:
                start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
                data = await reader.readexactly(int(headers["content-length"]))
                body = json.loads(data) if self.keeps_requests else {"stream": True, "sampling_params": {}}
                if self.keeps_requests:
                    self.requests.append(body)
                    self.headers.append(headers)
                script = self.script  # an answer that outlives its script must not count for the next
                self.running += 1
                try:
                    await self._answer(start.split()[1], body, reader, writer)
                except OSError:
                    self.aborted += script is self.script
                    raise
                finally:
                    self.running -= script is self.script
        writer.transport.abort()

    async def _answer(self, path, body, reader, writer):
        script = self.script
        if script.raw is not None:
            return writer.write(script.raw)
        ids = script.ids(body) if callable(script.ids) else script.ids
        if not body["stream"]:
            return writer.write(plain_response(200, _vllm_whole(body, list(ids), script)))
        writer.write(_STREAM)
        events = {"/inference/v1/generate": _vllm_events, "/generate": _sglang_events}[path](body, ids, script)
        for event in events:
            await asyncio.sleep(script.delay)
            if reader.at_eof() and script.delay:
                raise ConnectionResetError
            writer.write(_chunk(json.dumps(event)))
            self.sent += 1
            await writer.drain()
        if script.ending == "hang":
            await reader.read()
        if script.ending in ("hang", "die"):
            writer.close()
            raise ConnectionResetError
        if script.ending == "error":
            writer.write(
                _chunk('{"error": {"message": "canary broke it", "type": "InternalServerError", "code": 500}}')
            )
        writer.write(_chunk("[DONE]") + b"0\r\n\r\n")


def _chunk(data):
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def _with_reasons(ids, script):
    ids = iter(ids)
    current = next(ids, None)
    while current is not None:
        following = next(ids, None)
        yield current, script.ending if following is None and script.ending in ("stop", "length") else None
        current = following


def _vllm_choice(body, ids, reason):
    logprobs = None
    if body["sampling_params"].get("logprobs") is not None:
        other = {"token_id": OTHER_ID, "logprob": -2.0, "rank": 2}
        owns = [{"token_id": id, "logprob": -0.5, "rank": 1} for id in ids]
        logprobs = {"content": [{**own, "top_logprobs": [own, other]} for own in owns]}
    return {"index": 0, "logprobs": logprobs, "finish_reason": reason, "stop_reason": None, "token_ids": ids}


def _vllm_events(body, ids, script):
    count = 0
    for id, reason in _with_reasons(ids, script):
        count += 1
        yield {"request_id": "generate-tokens-0", "choices": [_vllm_choice(body, [id], reason)], "usage": None}
    if script.ending in ("stop", "length"):
        size = len(body.get("token_ids", ()))
        usage = {"prompt_tokens": size, "completion_tokens": count, "total_tokens": size + count}
        usage |= {} if script.cached is None else {"prompt_tokens_details": {"cached_tokens": script.cached}}
        yield {"request_id": "generate-tokens-0", "choices": [], "usage": usage}


def _vllm_whole(body, ids, script):
    scores = [None, *({str(id): {"logprob": -1.5, "rank": 1}} for id in body["token_ids"][1:])]
    return {"request_id": "0", "choices": [_vllm_choice(body, ids, script.ending)], "prompt_logprobs": scores}


def _sglang_events(body, ids, script):
    seen = []
    for id, reason in _with_reasons(ids, script):
        seen.append(id)
        shown = [id] if script.is_incremental else seen
        meta = {
            "id": body["rid"],
            "finish_reason": reason and {"type": reason},
            "prompt_tokens": len(body["input_ids"]),
            "completion_tokens": len(seen),
            "cached_tokens": script.cached or 0,
        }
        if body.get("return_logprob"):
            scored = body["input_ids"] if body["logprob_start_len"] == 0 else body["input_ids"][-1:]
            meta["input_token_logprobs"] = [[-1.5 if at else None, id, None] for at, id in enumerate(scored)]
            meta["output_token_logprobs"] = [[-0.5, id, None] for id in shown]
            if body["top_logprobs_num"]:
                meta["output_top_logprobs"] = [[[-0.5, id, None], [-2.0, OTHER_ID, None]] for id in shown]
        yield {"text": "", "output_ids": shown, "meta_info": meta}
