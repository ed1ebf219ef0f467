"""Renders a short request by what was decided for an earlier one that differed only in its texts.

For a few hundred bytes, checking the settings and writing them out again costs more than the template and the tokens
do. A routine decides nothing itself: it is learned from a request that went the whole way, and whatever it does not fit
goes that way too.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from foreword.cache import BoundedCache
from foreword.errors import RequestError
from foreword.frontend import Frontend
from foreword.inputs.generate import new_request_id
from foreword.inputs.length import check_context
from foreword.inputs.sampling import output_limit
from foreword.protocol.requests import ChatRequest, CompletionRequest
from foreword.protocol.responses import GAP, to_json
from foreword.server.exchange import Exchange

CACHE_BYTES = 16 << 20
MAX_ROUTINE_BYTES = 16 << 10  # beyond this, reusing the conversation's last turn saves more
_BYTES_PER_KEY_BYTE, _ENTRY_BYTES = 64, 4096  # parsed JSON is larger than its text
_MARK_BYTES = 200
_Text = Annotated[str, Meta(min_length=1)]
_TextMessage = Annotated[dict[Literal["role", "content"], _Text], Meta(min_length=2)]
_role = itemgetter("role")


class _PlainChat(ChatRequest, kw_only=True, omit_defaults=True):
    messages: Annotated[list[_TextMessage], Meta(min_length=1, max_length=64)]  # type: ignore[assignment]
    tools: None = None
    chat_template: None = None


class _PlainCompletion(CompletionRequest, kw_only=True, omit_defaults=True):
    prompt: _Text
    prompt_embeds: None = None


class _Routine(msgspec.Struct, gc=False):
    model: str
    front: Frontend
    encode: Callable[[Any], list[int] | None]
    form: bytes
    """The response, to be filled with the request's id, the token ids and `max_tokens`."""


class Routines:
    """Those of one route: for chats, or for completions."""

    def __init__(self, identify: Callable[[Any, Exchange], tuple[str, str, Frontend]], *, of_chats: bool) -> None:
        self._identify = identify
        self._of_chats = of_chats
        self._field, self._prefix = ("messages", "chatcmpl-") if of_chats else ("prompt", "cmpl-")
        self._decode = msgspec.json.Decoder(_PlainChat if of_chats else _PlainCompletion, strict=False).decode
        self._known: BoundedCache[bytes, _Routine] = BoundedCache(CACHE_BYTES)
        self._seen_once: BoundedCache[int, bool] = BoundedCache(CACHE_BYTES // 16)

    def render(self, body: bytes, exchange: Exchange) -> bytes | None:
        """None for a request that holds more than settings and plain texts."""
        try:
            request: Any = self._decode(body)
            texts, request_id = getattr(request, self._field), request.request_id
            setattr(request, self._field, [*map(_role, texts)] if self._of_chats else None)
            request.request_id = None
            key = to_json(request)
        except (ValueError, RecursionError):
            return None
        exchange.id = exchange.id or request_id
        routine = self._known.get(key)
        if routine and (answer := self._follow(routine, request, texts, exchange)):
            return answer
        setattr(request, self._field, texts)
        return self._learn(key, request, exchange)

    def _follow(self, routine: _Routine, request: Any, texts: Any, exchange: Exchange) -> bytes | None:
        context = routine.front.max_model_len
        try:
            if (ids := routine.encode(texts)) is None:
                return None
            check_context(len(ids), request, context, self._field)
            limit = output_limit(request, routine.front.sampling_defaults, context and context - len(ids))
        except RequestError:
            return None
        exchange.id = request_id = exchange.id or new_request_id()
        exchange.model, exchange.tokens = routine.model, len(ids)
        return routine.form % (to_json(self._prefix + request_id), to_json(ids), to_json(limit))

    def _learn(self, key: bytes, request: Any, exchange: Exchange) -> bytes:
        request_id, model, front = self._identify(request, exchange)
        prompt = front.chat(request) if self._of_chats else front.completion(request)[0]
        response: Any = front.generate_request(prompt, self._prefix + request_id)
        exchange.tokens, answer = len(prompt.token_ids), self._json(response)
        has_origins = request.return_token_offsets or request.return_spans or request.return_assistant_tokens_mask
        if prompt.for_other_texts is None or prompt.encoder or prompt.constraint or has_origins:
            return answer
        if not self._seen_once.get(hash(key)):  # a client may change a field, such as `seed`, with each request
            self._seen_once.put(hash(key), True, _MARK_BYTES)
        elif encode := prompt.for_other_texts():
            response.request_id = response.token_ids = response.sampling_params["max_tokens"] = GAP
            form = self._json(response).replace(b"%", b"%%").replace(bytes(GAP), b"%b")
            self._known.put(key, _Routine(model, front, encode, form), _ENTRY_BYTES + _BYTES_PER_KEY_BYTE * len(key))
        return answer

    def _json(self, response: Any) -> bytes:
        return to_json(response if self._of_chats else [response])
