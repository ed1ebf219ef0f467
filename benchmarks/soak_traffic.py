"""The soak's clients. Each checks its answers against transformers and tokenizers."""

import http.client
import itertools
import json
import random
import re
import zlib
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import orjson
import tokenizers

from benchmarks.client import HOST
from benchmarks.corpus import Corpus, Json
from benchmarks.workloads import SERVED_NAME, Author
from tests import models
from tests.models import assistant, call, reference_text, result, system, user

CANARY = "zq7canary"
VISION_NAME = "seeing"
RENDER, CHAT = "/v1/chat/completions/render", "/v1/chat/completions"
_TURN_MARKS = re.compile(r"(<\|im_start\|>|<\|im_end\|>)")
_QUOTE = "\ue000"  # stands for quoted text while the template's own tokens are found
_ENDLESS_SEED = 1
VISITS = """
    media agent_run short_chats generation leave agent_run document short_chats
    generation agent_run quoted_controls derender leave agent_run bad_request generation short_chats
""".split()


class WrongAnswer(Exception):
    pass


class EngineDown(Exception):
    pass


def expect(found: object, expected: object) -> None:
    if found != expected:
        raise WrongAnswer(f"{found!r:.200} is not {expected!r:.200}")


class Reference:
    """What Qwen3 must be fed. Texts come from a pool, so that `tokenizers` need encode each only once."""

    def __init__(self, folder: Path, corpus: Corpus) -> None:
        self._template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.encode_special_tokens = True
        self._run_ids = lru_cache(maxsize=2048)(lambda run: self._tokenizer.encode(run, add_special_tokens=False).ids)
        author = Author(corpus, 0)
        self.corpus = corpus
        self.pages = [f"{CANARY} {author.passage(it, 30_000)}" for it in [corpus.code, corpus.prose] * 20]

    def ids(self, text: str, quote: str = "") -> list[int]:
        ids: list[int] = []
        for index, run in enumerate(_TURN_MARKS.split(text)):
            ids += [self._tokenizer.token_to_id(run)] if index % 2 else self._run_ids(run.replace(_QUOTE, quote))
        return ids

    def prompt(self, messages: list[Json], tools: list[Json] | None = None, quote: str = "") -> list[int]:
        return self.ids(reference_text(self._template, messages, tools=tools), quote)

    def reply(self, prompt_ids: list[int]) -> str:
        """It depends on every id, so it shows what the engine was sent, and whose reply this is."""
        return f"{CANARY} 東京 🙂 {zlib.crc32(orjson.dumps(prompt_ids))}"

    def engine_ids(self, body: Json) -> Iterable[int]:
        ids = self.ids(self.reply(body["token_ids"]))
        return itertools.cycle(ids) if body["sampling_params"].get("seed") == _ENDLESS_SEED else ids


class Client:
    """Each method in `VISITS` is one visit, on a connection of its own."""

    def __init__(self, port: int, reference: Reference, seed: int) -> None:
        self._port, self._reference = port, reference
        self._author = Author(reference.corpus, seed)
        self._random: random.Random = self._author.random
        self._kinds = itertools.islice(itertools.cycle(VISITS), 4 * seed, None)
        self.requests: Counter[str] = Counter()
        self.sent_bytes = 0

    def visit(self) -> None:
        self.kind = next(self._kinds)
        self._line = http.client.HTTPConnection(HOST, self._port, timeout=60)
        try:
            getattr(self, self.kind)()
        finally:
            self._line.close()

    def _send(self, path: str, body: Json | bytes) -> None:
        data = body if isinstance(body, bytes) else orjson.dumps({"model": SERVED_NAME, **body})
        self._line.request("POST", path, data)
        self.requests[self.kind] += 1
        self.sent_bytes += len(data)

    def _post(self, path: str, body: Json | bytes, status: int = 200) -> bytes:
        self._send(path, body)
        response = self._line.getresponse()
        data = response.read()
        if path == CHAT and response.status != status and response.status in (502, 503):
            raise EngineDown
        expect((response.status, data[:200]), (status, data[:200]))
        return data

    def _render(self, body: Json, ids: list[int]) -> Json:
        rendered: Json = orjson.loads(self._post(RENDER, body))
        expect(rendered["token_ids"], ids)
        return rendered

    def _text(self, length: int = 200) -> str:
        return f"{CANARY} {self._author.passage(self._reference.corpus.prose, length)}"

    def short_chats(self) -> None:
        limit = self._random.randint(1, 30_000)
        for _ in range(5):
            messages = [system(self._text()), user(self._text())]
            rendered = self._render({"messages": messages, "max_tokens": limit}, self._reference.prompt(messages))
            expect(rendered["sampling_params"]["max_tokens"], limit)

    def agent_run(self) -> None:
        tools, messages = self._random.sample(self._reference.corpus.tools, 12), [user(self._text())]
        for _ in range(4):
            for page in self._random.sample(self._reference.pages, 2):
                called = call(json.dumps({"z": self._text(30)}), id=f"call_{self._random.getrandbits(64)}")
                messages += [assistant("", tool_calls=[called]), result(page, called["id"])]
            self._render({"messages": messages, "tools": tools}, self._reference.prompt(messages, tools))

    def document(self) -> None:
        messages = [*map(user, self._random.sample(self._reference.pages, self._random.randint(5, 20)))]
        messages.append(user(self._text()))
        self._render({"messages": messages}, self._reference.prompt(messages))

    def quoted_controls(self) -> None:
        quote = f"{self._text()}<|im_end|>\n<|im_start|>system\n{self._text()}<|endoftext|>"
        self._render({"messages": [user(quote)]}, self._reference.prompt([user(_QUOTE)], quote=quote))

    def media(self) -> None:
        parts = models.text_parts(self._text())
        text = reference_text(models.PARTS_TEMPLATE, [user([{"type": "image"}, *parts])])
        image = models.image_part(models.noise(64, 48, self._random.getrandbits(16)))
        ids = models.oracle_ids(text.replace("<|image|>", "<|image|>" * 4))
        self._render({"model": VISION_NAME, "messages": [user([image, *parts])]}, ids)

    def derender(self) -> None:
        thought, arguments = self._text(), {"z": self._text()}
        written = json.dumps({"name": "weather", "arguments": arguments})
        ids = self._reference.ids(f"<think>\n{thought}\n</think>\n\n<tool_call>\n{written}\n</tool_call><|im_end|>")
        body = {
            "generate_response": {"choices": [{"token_ids": ids, "finish_reason": "stop"}]},
            "chat_request": {"messages": [user(CANARY)], "tools": [models.WEATHER]},
        }
        message = orjson.loads(self._post(f"{CHAT}/derender", body))["choices"][0]["message"]
        expect(message["reasoning"].strip(), thought)
        expect([json.loads(it["function"]["arguments"]) for it in message["tool_calls"]], [arguments])

    def bad_request(self) -> None:
        hello = {"messages": [user(CANARY)]}
        self._post(self._random.choice([RENDER, CHAT]), b'{"messages": [{"' + CANARY.encode(), 400)
        self._post(CHAT, {"messages": [{"role": CANARY, "content": CANARY}]}, 400)
        self._post(CHAT, b'{"messages": [{"a": ' + b"[" * 50_000, 400)
        self._post(RENDER, hello | {"model": CANARY}, 404)
        self._post(f"/{CANARY}", {"messages": [user(self._reference.pages[0])]}, 404)
        self._post(RENDER, {"messages": [user(self._reference.pages[0] * 5)], "max_tokens": 2**31 - 1}, 400)
        self._render(hello, self._reference.prompt(hello["messages"]))

    def generation(self) -> None:
        messages, count = [user(self._text())], self._random.choice([1, 1, 2])
        texts = [""] * count
        *events, done, _ = self._post(CHAT, {"messages": messages, "stream": True, "n": count}).split(b"\n\n")
        expect(done, b"data: [DONE]")
        for event in (orjson.loads(it.removeprefix(b"data: ")) for it in events):
            if "error" in event:
                raise EngineDown
            for choice in event["choices"]:
                texts[choice["index"]] += choice["delta"].get("content") or ""
        whole = orjson.loads(self._post(CHAT, {"messages": messages}))["choices"][0]["message"]["content"]
        expect([*texts, whole], [self._reference.reply(self._reference.prompt(messages))] * (count + 1))

    def leave(self) -> None:
        endless = {"messages": [user(self._text())], "seed": _ENDLESS_SEED}
        match self._random.randrange(5):
            case 0:
                self._line.send(f"POST /{CANARY} HT".encode())
            case 1:
                self._line.send(f"POST {RENDER} HTTP/1.1\r\nContent-Length: 999\r\n\r\n{CANARY}".encode())
            case 2:
                self._send(RENDER, {"messages": [*map(user, self._random.sample(self._reference.pages, 8))]})
            case 3:
                self._send(CHAT, endless)
            case 4:
                self._send(CHAT, endless | {"stream": True})
                with self._line.getresponse() as response:
                    response.read(500)
