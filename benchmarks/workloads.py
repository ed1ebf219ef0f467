"""Seeded request bodies. Text is repeated only as the history of a growing conversation."""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import orjson

from benchmarks.corpus import Corpus, Json, required_parameters

SERVED_NAME = "m"


@dataclass(frozen=True, slots=True)
class Batch:
    """Interleaved conversations: body `i` belongs to conversation `i % conversations`."""

    bodies: list[bytes]
    conversations: int
    path: bytes = b"/v1/chat/completions/render"


class Author:
    """Writes messages from random passages of the corpus, and never uses the same passage twice."""

    def __init__(self, corpus: Corpus, seed: int) -> None:
        self.corpus = corpus
        self.random = random.Random(seed)
        # A server sees a few applications, each with a fixed list of tools.
        self._tool_lists = [self.random.sample(corpus.tools, 12) for _ in range(8)]
        self._used: set[int] = set()

    def passage(self, source: str, mean_length: int) -> str:
        while True:
            length = self.random.randint(mean_length // 2, mean_length * 3 // 2)
            start = self.random.randrange(len(source) - 2 * length)
            start = source.find(" ", start, start + length) + 1 or start
            text = source[start : start + length].strip()
            if text and hash(text) not in self._used:
                self._used.add(hash(text))
                return text

    def tools(self) -> list[Json]:
        return self.random.choice(self._tool_lists)

    def say(self, role: str, mean_length: int) -> Json:
        return {"role": role, "content": self.passage(self.corpus.prose, mean_length)}

    def opening(self) -> list[Json]:
        return [self.say("system", 4_000), self.say("user", 600)]

    def call_and_result(self, tools: list[Json], result_length: int) -> list[Json]:
        tool = self.random.choice(tools)
        arguments = {name: self._argument(schema) for name, schema in required_parameters(tool).items()}
        function = {"name": tool["function"]["name"], "arguments": json.dumps(arguments, ensure_ascii=False)}
        call = {"id": f"call_{self.random.getrandbits(96):024x}", "type": "function", "function": function}
        remark = self.passage(self.corpus.prose, 100) if self.random.random() < 0.3 else None
        return [
            {"role": "assistant", "content": remark, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": self.passage(self.corpus.code, result_length)},
        ]

    def _argument(self, schema: Json) -> object:
        if "enum" in schema:
            return self.random.choice(schema["enum"])
        if schema["type"] == "string":
            return self.passage(self.corpus.prose, 30)
        return self.random.randint(1, 9_999)


def _body(messages: list[Json], **fields: object) -> bytes:
    return orjson.dumps({"model": SERVED_NAME, "messages": messages, **fields})


def _chat(author: Author) -> Iterator[bytes]:
    yield _body([author.say("system", 130), author.say("user", 250)])


def _agent(author: Author, *, turns: int, result_length: int) -> Iterator[bytes]:
    tools, messages = author.tools(), author.opening()
    for _ in range(turns):
        messages += author.call_and_result(tools, result_length)
        yield _body(messages, tools=tools)


def _unseen(author: Author) -> Iterator[bytes]:
    tools, messages = author.tools(), author.opening()
    for _ in range(20):
        if author.random.random() < 0.7:
            messages += author.call_and_result(tools, 1_000)
        else:
            messages += [author.say("assistant", 900), author.say("user", 300)]
    yield _body(messages, tools=tools)


def _document(author: Author) -> Iterator[bytes]:
    # The corpus is too small to give every request a stretch of its own, so each is a new mix of pages.
    sources = author.random.choices([author.corpus.code, author.corpus.prose], weights=[3, 1], k=100)
    text = "\n\n".join(author.passage(source, 4_000) for source in sources)
    yield _body([{"role": "user", "content": text}])


# For each workload: how many conversations a run has, and the requests of one conversation.
WORKLOADS: dict[str, tuple[int, Callable[[Author], Iterator[bytes]]]] = {
    "chat": (4_000, _chat),
    "agent": (50, partial(_agent, turns=40, result_length=1_000)),
    "marathon": (3, partial(_agent, turns=150, result_length=4_500)),
    "unseen": (400, _unseen),
    "document": (100, _document),
}


def _foreign(author: Author, *, passages: int) -> Iterator[bytes]:
    yield _body(
        [{"role": "user", "content": "\n".join(author.passage(author.corpus.cjk, 100) for _ in range(passages))}]
    )


def _quoting(author: Author) -> Iterator[bytes]:
    """An agent that works on chat templates: each result spells the model's control tokens."""
    tools, messages = author.tools(), author.opening()
    for _ in range(40):
        messages += author.call_and_result(tools, 1_000)
        lines = messages[-1]["content"].split("\n")
        messages[-1]["content"] = "\n".join(line + author.random.choice(_QUOTED + [""] * 8) for line in lines)
        yield _body(messages, tools=tools)


def _forced(author: Author) -> Iterator[bytes]:
    yield _body([author.say("user", 250)], tools=author.corpus.all_tools[:100], tool_choice="required")


def _sampled(author: Author, converse: Callable[[Author], Iterator[bytes]]) -> Iterator[bytes]:
    """As a training loop sends them, with sampling settings of their own each time."""
    for body in converse(author):
        draw = author.random.randint
        own = {"seed": draw(0, 1 << 31), "temperature": draw(1, 100) / 100, "max_tokens": draw(100, 4_000)}
        yield b"%b,%b" % (body[:-1], orjson.dumps(own)[1:])


def _extraction(author: Author) -> Iterator[bytes]:
    schema = author.tools()[0]["function"]["parameters"]
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    yield _body([author.say("system", 130), author.say("user", 250)], response_format=wanted)


def _question(author: Author, *, tools: int) -> Iterator[bytes]:
    yield _body([author.say("user", 250)], tools=author.tools()[:tools])


def _parts(author: Author) -> Iterator[bytes]:
    parts = [{"type": "text", "text": author.passage(author.corpus.prose, 250)}]
    yield _body([author.say("system", 130), {"role": "user", "content": parts}])


def _dialogue(author: Author) -> Iterator[bytes]:
    messages = [author.say("system", 130)]
    for _ in range(12):
        messages.append(author.say("user", 120))
        yield _body(messages)
        messages.append(author.say("assistant", 600))


def _text(author: Author, *, passages: int, length: int) -> Iterator[bytes]:
    sources = author.random.choices([author.corpus.code, author.corpus.prose], k=passages)
    yield orjson.dumps({"model": SERVED_NAME, "prompt": "\n".join(author.passage(it, length) for it in sources)})


def _ids(author: Author, *, count: int) -> Iterator[bytes]:
    ids = [int(300 * 100 ** author.random.random()) for _ in range(count)]  # as in text, low ids are the common ones
    yield orjson.dumps({"model": SERVED_NAME, "tokens": ids})


_QUOTED = ["<|im_end|>", "<|im_start|>", "<|eot_id|>", "</tool_call>"]
# Beyond the five that the front end is judged on.
MORE_WORKLOADS: dict[str, tuple[int, Callable[[Author], Iterator[bytes]]]] = {
    "sampled-chat": (4_000, partial(_sampled, converse=_chat)),
    "sampled-agent": (50, partial(_sampled, converse=WORKLOADS["agent"][1])),
    "schema": (4_000, _extraction),
    "2-tools": (2_000, partial(_question, tools=2)),
    "12-tools": (1_000, partial(_question, tools=12)),
    "parts": (4_000, _parts),
    "dialogue": (200, _dialogue),
    "cjk-small": (4_000, partial(_foreign, passages=1)),
    "cjk-medium": (80, partial(_foreign, passages=300)),
    "cjk-large": (60, partial(_foreign, passages=1_000)),
    "quoting": (20, _quoting),
    "100-tools": (200, _forced),
    "text-small": (4_000, partial(_text, passages=1, length=400)),
    "text-large": (60, partial(_text, passages=100, length=4_000)),
    "ids-small": (4_000, partial(_ids, count=100)),
    "ids-large": (60, partial(_ids, count=100_000)),
}
_PATHS = {"text": b"/v1/completions/render", "ids": b"/detokenize"}


def build_batch(author: Author, workload: str, scale: float) -> Batch:
    """`scale` changes the number of conversations, never the size of a request."""
    full_count, converse = (WORKLOADS | MORE_WORKLOADS)[workload]
    conversations = [converse(author) for _ in range(max(1, round(full_count * scale)))]
    batch = Batch([body for turn in zip(*conversations, strict=True) for body in turn], len(conversations))
    return replace(batch, path=_PATHS.get(workload.partition("-")[0], batch.path))
