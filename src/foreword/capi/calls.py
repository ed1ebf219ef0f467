"""The operations behind the C functions. Each reads a `Call` of `shim/bridge.h`, and answers it or raises."""

import gc
import threading
from typing import Any

from foreword.capi import models
from foreword.capi.handles import Handles
from foreword.capi.wire import constraint_json, events_json
from foreword.protocol.histories import Histories
from foreword.protocol.requests import ChatRequest
from foreword.protocol.responses import to_json
from foreword.reply import Reply
from foreword.tokenizer import TokenIds

Call = Any


class Operations:
    """Every public method is an operation, which C knows as `python_<name>`."""

    def __init__(self, ffi: Any, lib: Any) -> None:
        self._ffi = ffi
        self._lib = lib
        self._histories = Histories()
        self._models: Handles[models.Model] = Handles("handle")
        self._replies: Handles[tuple[Reply, threading.Lock]] = Handles("reply")

    def create_tokenizer(self, call: Call) -> None:
        call.handle_out = self._models.add(models.load(self._ffi.string(call.path).decode(), self._text(call)))
        self._answer(call)

    def free_tokenizer(self, call: Call) -> None:
        self._models.remove(call.handle)
        gc.collect()  # a model has cycles, and the collector does not know how large its tokenizer is
        self._answer(call)

    def preprocess(self, call: Call) -> None:
        handle = call.handle
        model = self._models.get(handle) if handle else models.load_once(self._ffi.string(call.path))
        prompt = model.front.chat(self._request(call))
        constraint = None
        if prompt.constraint and call.flag:
            constraint = constraint_json(prompt.constraint, model.constraint_format)
        self._answer(call, prompt.text, prompt.token_ids, constraint)

    def render(self, call: Call) -> None:
        front = self._models.get(call.handle).front
        self._answer(call, to_json(front.generate_request(front.chat(self._request(call)))))

    def encode(self, call: Call) -> None:
        front = self._models.get(call.handle).front
        self._answer(call, ids=front.encode(self._text(call).decode(), add_special_tokens=bool(call.flag)))

    def decode(self, call: Call) -> None:
        front, ids = self._models.get(call.handle).front, self._ids(call)
        if call.flag:
            ids = [token_id for token_id in ids if token_id not in front.pieces.special]
        self._answer(call, front.decode(ids))

    def create_reply(self, call: Call) -> None:
        front = self._models.get(call.handle).front
        call.handle_out = self._replies.add((front.reply(front.chat(self._request(call))), threading.Lock()))
        self._answer(call)

    def feed_reply(self, call: Call) -> None:
        reply, lock = self._replies.get(call.handle)
        with lock:
            events = reply.feed(self._ids(call))
        self._answer(call, events_json(events))

    def finish_reply(self, call: Call) -> None:
        reply, lock = self._replies.get(call.handle)
        with lock:
            events = reply.finish(self._text(call).decode())
        self._answer(call, events_json(events))

    def free_reply(self, call: Call) -> None:
        self._replies.remove(call.handle)
        self._answer(call)

    def _text(self, call: Call) -> bytes:
        text: bytes = self._ffi.string(call.text)
        return text

    def _request(self, call: Call) -> ChatRequest:
        body = self._text(call)
        return self._histories.parse(body, ChatRequest, self._histories.find(body))

    def _ids(self, call: Call) -> list[int]:
        return self._ffi.unpack(call.ids, call.ids_len) if call.ids_len else []

    def _answer(
        self, call: Call, text: str | bytes | None = None, ids: TokenIds | None = None, constraint: bytes | None = None
    ) -> None:
        data = b"" if ids is None else ids.tobytes()
        text_id, constraint_id = 0 if text is None else id(text), 0 if constraint is None else id(constraint)
        self._lib.succeed(call, text_id, data, len(data) // 4, constraint_id)


NAMES = [name for name in vars(Operations) if not name.startswith("_")]
