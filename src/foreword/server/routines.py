"""Renders a short chat by what was decided for an earlier one that differed only in its texts.

For a chat of a few hundred bytes, checking its settings and writing them out again costs more than its template and
tokens do. A routine decides nothing itself: it is learned from a request that went the whole way, and whatever it does
not fit goes that way too.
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
from foreword.inputs.prompt import Prompt
from foreword.inputs.sampling import output_limit
from foreword.protocol.requests import ChatRequest, JsonObject
from foreword.protocol.responses import GAP, GenerateRequest, to_json
from foreword.server.exchange import Exchange

CACHE_BYTES = 16 << 20
MAX_BODY_BYTES = 16 << 10  # beyond this, reusing the conversation's last turn saves more
_MAX_MESSAGES = 64
_BYTES_PER_KEY_BYTE, _ENTRY_BYTES = 64, 4096  # parsed JSON is larger than its text
_MARK_BYTES = 200
_TextMessage = Annotated[dict[Literal["role", "content"], Annotated[str, Meta(min_length=1)]], Meta(min_length=2)]
_role = itemgetter("role")


class PlainChat(ChatRequest, kw_only=True, omit_defaults=True):
    messages: Annotated[list[_TextMessage], Meta(min_length=1, max_length=_MAX_MESSAGES)]  # type: ignore[assignment]
    tools: None = None
    chat_template: None = None


class _Routine(msgspec.Struct, gc=False):
    model: str
    front: Frontend
    encode: Callable[[list[JsonObject]], list[int] | None]
    form: bytes
    """The response, to be filled with the request's id, the token ids and `max_tokens`."""


class Routines:
    def __init__(self) -> None:
        self._known: BoundedCache[bytes, _Routine] = BoundedCache(CACHE_BYTES)
        self._seen_once: BoundedCache[int, bool] = BoundedCache(CACHE_BYTES // 16)
        self._decode = msgspec.json.Decoder(PlainChat, strict=False).decode

    def read(self, body: bytes) -> tuple[PlainChat, bytes] | None:
        """The request, and a key that is all of it but its texts and id."""
        try:
            request: Any = self._decode(body)
            messages, request_id = request.messages, request.request_id
            request.messages, request.request_id = [*map(_role, messages)], None
            key = to_json(request)
        except (ValueError, RecursionError):
            return None
        request.messages, request.request_id = messages, request_id
        return request, key

    def render(self, request: PlainChat, key: bytes, exchange: Exchange) -> bytes | None:
        if (routine := self._known.get(key)) is None:
            return None
        context = routine.front.max_model_len
        try:
            if (ids := routine.encode(request.messages)) is None:  # type: ignore[arg-type]
                return None
            check_context(len(ids), request, context, "messages")
            limit = output_limit(request, routine.front.sampling_defaults, context and context - len(ids))
        except RequestError:
            return None
        exchange.id = exchange.id or request.request_id or new_request_id()
        exchange.model, exchange.tokens = routine.model, len(ids)
        return routine.form % (to_json(f"chatcmpl-{exchange.id}"), to_json(ids), to_json(limit))

    def learn(self, key: bytes, front: Frontend, prompt: Prompt, response: GenerateRequest) -> None:
        if not self._seen_once.get(hash(key)):  # a client may change a field, such as `seed`, with each request
            return self._seen_once.put(hash(key), True, _MARK_BYTES)
        request, rendering = prompt.request, prompt.rendering
        has_origins = request.return_token_offsets or request.return_spans or request.return_assistant_tokens_mask
        if rendering is None or prompt.fit or prompt.constraint or has_origins or not response.model:
            return
        if encode := rendering.renderer.for_other_texts(rendering):
            params = {**response.sampling_params, "max_tokens": GAP}
            gapped = msgspec.structs.replace(response, request_id=GAP, token_ids=GAP, sampling_params=params)
            form = to_json(gapped).replace(b"%", b"%%").replace(bytes(GAP), b"%b")
            routine = _Routine(response.model, front, encode, form)
            self._known.put(key, routine, _ENTRY_BYTES + _BYTES_PER_KEY_BYTE * len(key))
