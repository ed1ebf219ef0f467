"""Renders a request by what was decided for an earlier one that differed only in its texts or messages.

Where little is new, checking the settings and writing them out again costs as much as the template and the tokens do.
A routine decides nothing itself: it is learned from a request that went the whole way, and whatever it does not fit
goes that way too.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from foreword.cache import BoundedCache
from foreword.chat.renderer import Renderer
from foreword.errors import RequestError
from foreword.frontend import Frontend
from foreword.inputs.generate import new_request_id, wants_origins
from foreword.inputs.length import check_context
from foreword.inputs.prompt import Prompt
from foreword.inputs.sampling import output_limit
from foreword.protocol.histories import Frame, Shared
from foreword.protocol.requests import ChatRequest, CompletionRequest
from foreword.protocol.responses import GAP, to_json
from foreword.server.exchange import JSON, Exchange, Response
from foreword.server.routes import render_chat

CACHE_BYTES = 16 << 20
MAX_ROUTINE_BYTES = 16 << 10  # beyond this, reusing the conversation's last turn saves more
_BYTES_PER_KEY_BYTE, _ENTRY_BYTES = 64, 4096  # parsed JSON is larger than its text
_MARK_BYTES = 200
_Text = Annotated[str, Meta(min_length=1)]
_TextMessage = Annotated[dict[Literal["role", "content"], _Text], Meta(min_length=2)]
_role = itemgetter("role")
Identify = Callable[[Any, Exchange], tuple[str, str, Frontend]]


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


class _FrameRoutine(msgspec.Struct, gc=False):
    model: str
    front: Frontend
    renderer: Renderer
    between: list[bytes]
    """The response around the request's id, the token ids, `max_tokens`, the tools and the count of calls."""


def _has_ids_alone(prompt: Prompt) -> bool:
    """Whether nothing else in the response, but for its length, depends on the prompt."""
    return not (prompt.encoder or prompt.constraint or prompt.media or wants_origins(prompt.request))


def _settle(routine: _Routine | _FrameRoutine, request: Any, length: int, exchange: Exchange) -> tuple[str, bytes]:
    """Applies the length rules, and gives the request's id and its `max_tokens`."""
    context = routine.front.max_model_len
    check_context(length, request, context, "prompt")
    limit = output_limit(request, routine.front.sampling_defaults, context and context - length)
    exchange.id = request_id = exchange.id or request.request_id or new_request_id()
    exchange.model, exchange.tokens = routine.model, length
    return request_id, to_json(limit)


def render_in_frame(frame: Frame, request: ChatRequest, exchange: Exchange, identify: Identify) -> Response | None:
    """For a chat without media, of which all but the messages has been seen. None if it must go the whole way."""
    if (routine := frame.made) is None:
        return _learn_frame(frame, request, exchange, identify)
    if not routine:
        return None
    try:
        rendering = routine.renderer.render(request, request.messages)
        encoded = routine.renderer.encode(rendering)
        request_id, limit = _settle(routine, request, len(encoded.ids), exchange)
    except (RequestError, RecursionError, msgspec.EncodeError):
        return None
    first, before_ids, before_limit, before_tools, before_calls, last = routine.between
    tools = request.tools.json if type(request.tools) is Shared else b"null"
    calls = b"%b%d%b" % (before_calls, rendering.conversation.call_count, last)
    more = encoded.json(), before_limit + limit + before_tools, tools, calls
    return Response(200, first + to_json("chatcmpl-" + request_id) + before_ids, JSON, more)


def _learn_frame(frame: Frame, request: ChatRequest, exchange: Exchange, identify: Identify) -> Response:
    response: Any
    request_id, model, front = identify(request, exchange)
    prompt, response = render_chat(front, request, request_id)
    exchange.tokens, answer, frame.made = len(prompt.token_ids), to_json(response), False
    if prompt.rendering and not prompt.fit and _has_ids_alone(prompt):
        response.request_id = response.token_ids = response.sampling_params["max_tokens"] = GAP
        response.parse_context.tools = response.parse_context.history_tool_call_cnt = GAP
        frame.made = _FrameRoutine(model, front, prompt.rendering.renderer, to_json(response).split(bytes(GAP)))
    return Response(200, answer)


class Routines:
    """For the short requests of one route: chats, or completions."""

    def __init__(self, identify: Identify, *, of_chats: bool) -> None:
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
        try:
            if (ids := routine.encode(texts)) is None:
                return None
            request_id, limit = _settle(routine, request, len(ids), exchange)
        except RequestError:
            return None
        return routine.form % (to_json(self._prefix + request_id), to_json(ids), limit)

    def _learn(self, key: bytes, request: Any, exchange: Exchange) -> bytes:
        request_id, model, front = self._identify(request, exchange)
        prompt = front.chat(request) if self._of_chats else front.completion(request)[0]
        response: Any = front.generate_request(prompt, self._prefix + request_id)
        exchange.tokens, answer = len(prompt.token_ids), self._json(response)
        if prompt.for_other_texts is None or not _has_ids_alone(prompt):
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
