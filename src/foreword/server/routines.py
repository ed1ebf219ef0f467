"""Renders a request by what was decided for earlier ones that differed only in their messages and their sampling.

Where little is new, checking the settings and writing them out again costs as much as the template and the tokens do.
A routine decides nothing itself: it is learned from a request that went the whole way, and whatever it does not fit,
or that fails, goes that way too.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw

from foreword.cache import BoundedCache
from foreword.chat.renderer import OtherTexts, Renderer
from foreword.errors import RequestError
from foreword.frontend import Frontend
from foreword.inputs.generate import new_request_id, wants_origins
from foreword.inputs.length import check_context
from foreword.inputs.prompt import Prompt
from foreword.inputs.sampling import ONLY_FOR_SAMPLING, output_limit
from foreword.protocol.histories import WORTH_SHARING, Shared
from foreword.protocol.requests import ChatRequest, CompletionRequest, JsonObject
from foreword.protocol.responses import GAP, to_json
from foreword.server.exchange import JSON, Exchange, Response
from foreword.server.routes import render_chat

CACHE_BYTES = 32 << 20
MAX_PLAIN_BYTES = 16 << 10  # beyond this, reusing the conversation's last turn saves more
_BYTES_PER_JSON_BYTE, _ENTRY_BYTES = 64, 4096  # parsed JSON is larger than its text
_MARKS = 4096
_Text = Annotated[str, Meta(min_length=1)]
_OnePart = Annotated[
    list[Annotated[dict[Literal["type", "text"], _Text], Meta(min_length=2)]], Meta(min_length=1, max_length=1)
]
_TextMessage = Annotated[dict[Literal["role", "content"], _Text | _OnePart], Meta(min_length=2)]
_top_fields = msgspec.json.Decoder(dict[str, Raw]).decode

Identify = Callable[[Any, Exchange], tuple[str, str, Frontend]]
_Key = tuple[bytes, bytes | memoryview]
"""The JSON of the settings, and of the tools. A plain request has its tools among the settings."""
_Encoding = tuple[str, int, bytes, bytes]
"""A prompt's text and length, and the JSON of its ids and, for a chat, of the number of its calls."""


class _PlainChat(ChatRequest, kw_only=True):
    messages: Annotated[list[_TextMessage], Meta(min_length=1, max_length=64)]  # type: ignore[assignment]
    chat_template: None = None


class _PlainChatWithoutTools(_PlainChat, kw_only=True):
    tools: None = None


class _PlainCompletion(CompletionRequest, kw_only=True):
    prompt: _Text
    prompt_embeds: None = None


class _Routine(msgspec.Struct, gc=False):
    model: str
    front: Frontend
    encode: Callable[[Any], _Encoding | None]
    fits: Callable[[str], bool] | None
    """Whether the constraint holds after another prompt."""
    imposed: JsonObject | None
    """What goes over a request's own sampling settings. None if they are fixed, but for `max_tokens`."""
    between: list[bytes]
    """The response around its id, the token ids, those settings and, for a chat, the number of calls."""


class Routines:
    """For one route: that of chats, or of completions."""

    def __init__(self, identify: Identify, *, of_chats: bool) -> None:
        self._identify = identify
        self._of_chats = of_chats
        self._prefix = "chatcmpl-" if of_chats else "cmpl-"
        # In a larger body, tools gain more by being shared.
        kinds = (_PlainChat, _PlainChatWithoutTools) if of_chats else (_PlainCompletion, _PlainCompletion)
        self._decode_small, self._decode_larger = (msgspec.json.Decoder(it, strict=False).decode for it in kinds)
        self._known: BoundedCache[_Key, _Routine] = BoundedCache(CACHE_BYTES)
        self._marks = [0] * _MARKS

    def render_plain(self, body: bytes, exchange: Exchange) -> Response | None:
        """None for a request that holds more than settings and plain texts."""
        try:
            request: Any = self._decode_small(body) if len(body) < WORTH_SHARING else self._decode_larger(body)
            if self._of_chats:
                sent = request.messages
                outline = [(it["role"], type(it["content"]) is str or it["content"][0]["type"]) for it in sent]
                settings = _settings(request, "messages", outline)
            else:
                settings = _settings(request, "prompt", None)
        except (ValueError, RecursionError):
            return None
        return self._render(request, (settings, b""), exchange)

    def render(self, request: ChatRequest, exchange: Exchange) -> Response | None:
        """For any chat without media."""
        tools, request.tools = request.tools, None
        try:
            key = _settings(request, "messages", ()), tools.json if type(tools) is Shared else to_json(tools)
        except RecursionError:
            return None
        finally:
            request.tools = tools
        return self._render(request, key, exchange)

    def _render(self, request: Any, key: _Key, exchange: Exchange) -> Response | None:
        """A routine for just this way of sampling is the quicker. Until that comes back, one for any way serves."""
        try:
            routine = self._known.get(key)
            if not (is_fixed := routine is not None or self._repeats(key)):
                routine = self._known.get(key := (_without_sampling(key[0]), key[1]))
        except RecursionError:
            return None
        if routine and (answer := self._follow(routine, request, exchange)):
            return answer
        request_id, model, front = self._identify(request, exchange)
        if self._of_chats:
            prompt, response = render_chat(front, request, request_id)
        else:
            prompt = front.completion(request)[0]
            response = front.generate_request(prompt, self._prefix + request_id)
        exchange.tokens, answer = len(prompt.token_ids), Response(200, self._json(response))
        if routine is None and (is_fixed or self._repeats(key)):
            with suppress(RecursionError):
                self._learn(key, is_fixed, model, front, prompt, response)
        return answer

    def _follow(self, routine: _Routine, request: Any, exchange: Exchange) -> Response | None:
        front, context = routine.front, routine.front.max_model_len
        try:
            if (encoding := routine.encode(request)) is None:
                return None
            text, length, ids, calls = encoding
            if routine.fits and not routine.fits(text):
                return None
            check_context(length, request, context, "prompt")
            if routine.imposed is None:
                sampling = to_json(output_limit(request, front.sampling_defaults, context and context - length))
            else:
                sampling = to_json(front.sampling_params(request, length) | routine.imposed)
        except (RequestError, RecursionError, msgspec.EncodeError):
            return None
        exchange.id = request_id = exchange.id or request.request_id or new_request_id()
        exchange.model, exchange.tokens = routine.model, length
        first, before_ids, before_sampling, before_calls, last = routine.between
        head = first + to_json(self._prefix + request_id) + before_ids
        return Response(200, head, JSON, (ids, before_sampling, sampling, before_calls, calls + last))

    def _learn(self, key: _Key, is_fixed: bool, model: str, front: Frontend, prompt: Prompt, response: Any) -> None:
        if (encode := _encoder(prompt)) is None:
            return
        imposed = None
        if is_fixed:
            response.sampling_params["max_tokens"] = GAP
        else:
            own = front.sampling_params(prompt.request, prompt.length)
            imposed = {name: Raw(to_json(it)) for name, it in response.sampling_params.items() if own.get(name) != it}
            response.sampling_params = GAP
        response.request_id = response.token_ids = GAP
        if self._of_chats:
            response.parse_context.history_tool_call_cnt = GAP
        between = self._json(response).split(bytes(GAP)) + ([] if self._of_chats else [b""])
        fits = prompt.constraint.test_of_other_prompts() if prompt.constraint else None
        written = sum(map(len, [key[1], *between, *(imposed or {}).values()]))
        size = _ENTRY_BYTES + _BYTES_PER_JSON_BYTE * len(key[0]) + written
        self._known.put(key, _Routine(model, front, encode, fits, imposed, between), size)

    def _repeats(self, key: _Key) -> bool:
        """Learning is wasted on what never comes back, and a client may change a field with each request."""
        mark = hash(key)
        earlier, self._marks[mark % _MARKS] = self._marks[mark % _MARKS], mark
        return earlier == mark

    def _json(self, response: Any) -> bytes:
        return to_json(response if self._of_chats else [response])


def _settings(request: Any, field: str, outline: Any) -> bytes:
    """Its JSON, without what names it, and with `outline` in the field that has its texts."""
    texts, names = getattr(request, field), (request.request_id, request.session_id)
    setattr(request, field, outline)
    request.request_id = request.session_id = None
    try:
        return to_json(request)
    finally:
        setattr(request, field, texts)
        request.request_id, request.session_id = names


def _without_sampling(settings: bytes) -> bytes:
    return to_json([field for field in _top_fields(settings).items() if field[0] not in ONLY_FOR_SAMPLING])


def _encoder(prompt: Prompt) -> Callable[[Any], _Encoding | None] | None:
    """None if more of the response than an encoding gives depends on the prompt."""
    if prompt.encoder or prompt.media or wants_origins(prompt.request):
        return None
    if prompt.constraint and getattr(prompt.request, "continue_final_message", None):
        return None
    is_plain = isinstance(prompt.request, (_PlainChat, _PlainCompletion))
    if is_plain and prompt.for_other_texts and (encode := prompt.for_other_texts()):
        return partial(_encode_texts, encode, b"0" if prompt.rendering else b"")
    return partial(_encode_messages, prompt.rendering.renderer) if prompt.rendering and not prompt.fit else None


def _encode_texts(encode: OtherTexts, calls: bytes, request: Any) -> _Encoding | None:
    if (found := encode(request)) is None:
        return None
    text, ids = found
    return text, len(ids), to_json(ids), calls


def _encode_messages(renderer: Renderer, request: ChatRequest) -> _Encoding:
    rendering = renderer.render(request, request.messages)
    encoded = renderer.encode(rendering)
    return rendering.text, len(encoded.ids), encoded.json(), b"%d" % rendering.conversation.call_count
