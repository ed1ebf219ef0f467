"""Times the reading of replies: by their length, beside transformers, and over HTTP beside vLLM's Python server."""

import argparse
import http.client
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import servers
from benchmarks.client import HOST
from benchmarks.corpus import Corpus, Json, assemble_model, load_corpus
from foreword import Frontend
from foreword.reply import collect

Parsed = tuple[str, list[Json]]
"""A reply's content, and the arguments of its calls."""

LENGTHS = (100, 1_000, 10_000, 100_000)
TOKENS_IN_A_RUN = 20_000  # short replies are repeated up to this
STREAMED_TOKENS = 1_000
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
REQUEST: Json = {
    "model": "m",
    "messages": [{"role": "user", "content": "Write it down."}],
    "tools": [{"type": "function", "function": {"name": "write", "parameters": _PARAMETERS}}],
    "tool_choice": "auto",
    "chat_template_kwargs": {"enable_thinking": False},
}
# Each model's calls, as transformers is told of them.
CALL_FIELDS: dict[str, Json] = {
    "qwen3": {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
    "qwen3.8": {
        "open_pattern": r"<tool_call>\n<function=(?P<name>\w+)>",
        "close": "</function>\n</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>\n(?P<value>.*?)\n</parameter>"},
        "transform": {"name": "{name}", "arguments": "{content}"},
    },
}
HEADER = "<|im_start|>assistant\n"


def as_json(text: str) -> str:
    return json.dumps({"name": "write", "arguments": {"text": text}})


def as_tags(text: str) -> str:
    return f"<function=write>\n<parameter=text>\n{text}\n</parameter>\n</function>"


def _ids(front: Frontend, text: str) -> list[int]:
    ids: list[int] = front.encode(text, add_special_tokens=False).tolist()
    return ids


def prose_reply(front: Frontend, corpus: Corpus, tokens: int) -> list[int]:
    return _ids(front, corpus.prose[: tokens * 8])[:tokens]


def call_reply(front: Frontend, corpus: Corpus, tokens: int, call: Callable[[str], str] = as_json) -> list[int]:
    """One call that writes source code, cut to the longest that fits."""

    def written(characters: int) -> list[int]:
        return _ids(front, f"<tool_call>\n{call(corpus.code[:characters].strip())}\n</tool_call>")

    fits, too_long = 0, tokens * 8
    while too_long - fits > 1:
        middle = (fits + too_long) // 2
        fits, too_long = (middle, too_long) if len(written(middle)) <= tokens else (fits, middle)
    return written(fits)


def _read_with_foreword(front: Frontend, prompt: Any, ids: list[int]) -> Parsed:
    reply = front.reply(prompt)
    whole = collect([event for token_id in ids for event in reply.feed([token_id])] + reply.finish())
    return (whole.content or "").strip(), [json.loads(call.arguments) for call in whole.tool_calls]


def _read_with_transformers(start: Callable[[], Any], ids: list[int]) -> Parsed:
    parser = start()
    for token_id in ids:
        parser.feed([token_id])
    message = parser.finalize()[0]
    return (message.get("content") or "").strip(), [call["arguments"] for call in message.get("tool_calls") or ()]


def _best_cost(read: Callable[[list[int]], Parsed], ids: list[int], runs: int) -> float:
    """CPU microseconds for a token."""
    repeats, times = max(1, TOKENS_IN_A_RUN // len(ids)), []
    for _ in range(runs):
        started = time.thread_time()
        for _ in range(repeats):
            read(ids)
        times.append(time.thread_time() - started)
    return 1e6 * min(times) / repeats / len(ids)


def in_process(models: Path, corpus: Corpus, runs: int) -> None:
    from transformers import PreTrainedTokenizerFast
    from transformers.utils.chat_parsing.response_parser import ResponseParser, load_response_template

    cases: list[tuple[str, str, Callable[[Frontend, Corpus, int], list[int]]]] = [
        ("prose", "qwen3", prose_reply),
        ("a JSON argument", "qwen3", call_reply),
        ("an XML argument", "qwen3.8", partial(call_reply, call=as_tags)),
    ]
    print("| Reply | Tokens | Foreword (µs a token) | ResponseParser | Ratio |\n|---|---:|---:|---:|---:|")
    for name, model, write in cases:
        front, tokenizer = Frontend.load(models / model), PreTrainedTokenizerFast.from_pretrained(models / model)
        fields = {
            "reasoning_content": {"open": "<think>", "close": "</think>"},
            "tool_calls": CALL_FIELDS[model] | {"repeats": True},
            "content": {},
        }
        template = load_response_template({"start_anchor": HEADER, "fields": fields})
        start = partial(ResponseParser, template, _ids(front, HEADER), tools=REQUEST["tools"], tokenizer=tokenizer)
        ours, theirs = partial(_read_with_foreword, front, front.chat(REQUEST)), partial(_read_with_transformers, start)
        for length in LENGTHS:
            ids = write(front, corpus, length)
            if ours(ids) != theirs(ids):
                raise SystemExit(f"The parsers disagree on {name} of {length} tokens.")
            cost, peer_cost = _best_cost(ours, ids, runs), _best_cost(theirs, ids, runs)
            print(f"| {name} | {length:,} | {cost:.1f} | {peer_cost:.1f} | {peer_cost / cost:.1f}x |", flush=True)


def _stream(server: servers.Server, prompt_ids: list[int], ids: list[int]) -> tuple[float, Any]:
    """The server's CPU seconds for one request a token, and the arguments that a client gathers."""
    state, arguments, before = None, "", server.cpu_seconds()
    fields = {"model": "m", "stream": True, "chat_request": REQUEST, "prompt_token_ids": prompt_ids}
    with closing(http.client.HTTPConnection(HOST, server.port)) as connection:
        for number, token_id in enumerate(ids, 1):
            choice = {"index": 0, "token_ids": [token_id], "finish_reason": "stop" if number == len(ids) else None}
            body = fields | {"generate_chunk": {"request_id": "r", "choices": [choice]}, "stream_state": state}
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/chat/completions/derender", json.dumps(body).encode(), headers)
            answer = json.load(connection.getresponse())
            if "chunk" not in answer:
                raise SystemExit(f"A chunk was refused: {answer}")
            state = answer["stream_state"]
            for call in (call for it in answer["chunk"]["choices"] for call in it["delta"].get("tool_calls") or ()):
                arguments += call["function"].get("arguments") or ""
    return server.cpu_seconds() - before, json.loads(arguments)


def over_http(folder: Path, corpus: Corpus, runs: int, vllm: Path | None) -> None:
    front = Frontend.load(folder)
    shared = [str(folder), "--host", HOST, "--served-model-name", "m", "--max-model-len", "32768"]
    commands = {"Foreword": [sys.executable, "-m", "foreword", "serve", *shared]}
    if vllm:
        parsers = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]
        commands["vLLM"] = [str(vllm), "launch", "render", *shared, *parsers]
        config = json.loads((folder / "config.json").read_text()) | {"architectures": ["Qwen3ForCausalLM"]}
        (folder / "config.json").write_text(json.dumps(config))
        servers.expect_python_vllm()
    prompt = front.chat(REQUEST)
    prompt_ids, ids = prompt.token_ids.tolist(), call_reply(front, corpus, STREAMED_TOKENS)
    costs = {}
    for name, command in commands.items():
        with servers.serve(command) as server:
            _stream(server, prompt_ids, call_reply(front, corpus, LENGTHS[0]))  # to warm up
            costs[name], arguments = min((_stream(server, prompt_ids, ids) for _ in range(runs)), key=lambda it: it[0])
        if [arguments] != _read_with_foreword(front, prompt, ids)[1]:
            raise SystemExit(f"{name} streamed other arguments than the reply holds.")
        print(f"{name}: {costs[name]:.3f} CPU seconds to derender {len(ids):,} tokens, one a request", flush=True)
    if vllm:
        print(f"Ratio: {costs['vLLM'] / costs['Foreword']:.0f}x")


def main() -> None:
    data = os.environ.get("FOREWORD_TEST_DATA")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replies", description=__doc__)
    parser.add_argument("--corpus", type=Path, default=data and Path(data, "corpus"), required=not data)
    parser.add_argument("--vllm", type=Path, metavar="PATH", help="vLLM's executable")
    parser.add_argument("--only", choices=["library", "http"])
    parser.add_argument("--runs", type=int, default=3, help="the best one counts")
    options = parser.parse_args()
    corpus = load_corpus(options.corpus)
    if options.only != "http":
        in_process(options.corpus / "models", corpus, options.runs)
    if options.only != "library":
        with tempfile.TemporaryDirectory() as scratch:
            over_http(assemble_model(options.corpus, "qwen3", Path(scratch)), corpus, options.runs, options.vllm)


if __name__ == "__main__":
    main()
