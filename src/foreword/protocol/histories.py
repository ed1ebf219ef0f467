"""Parses chat requests at the cost of what is new in them.

A conversation's request repeats the bytes of its last one's messages, and its tools. Those are compared instead of
parsed, and the two requests then share the same objects. Only an edge that hands no request to its caller may use this.
"""

import re
import secrets
from collections.abc import Callable, Hashable
from copy import copy
from functools import cache
from sys import getsizeof
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from foreword.cache import BoundedCache
from foreword.protocol.parsing import check_size, parse_request
from foreword.protocol.requests import ROLES, ChatRequest, JsonObject, TokenizeRequest

R = TypeVar("R", bound=Struct)

MESSAGES_CACHE_BYTES = 192 << 20
TOOLS_CACHE_BYTES = 128 << 20
WORTH_SHARING = 4096  # bytes of a body
_SEARCHED_BYTES = 128 << 10  # at each end of a body
_REPLIES_TRIED = 3  # a load balancer may have sent the turns in between to others
_KEY_BYTES = 256
_LONG_HEAD = 1024
_MARK_BYTES, _FRAME_BYTES = 300, 2000
_COPIES = 4  # parsed messages are also kept as the template needs them, and rendered
_BYTES_PER_JSON_BYTE = 32  # the most that parsed JSON takes
_BYTES_PER_ARGUMENT = 48  # times `_COPIES`: a call's arguments are kept parsed too, each value at up to this
_ROLES = {role: role for role in ROLES}
_MESSAGES = re.compile(rb'"messages"\s{0,9}:\s{0,9}\[')
_REPLY, _BEFORE_REPLY = b'"assistant"', (b'"role":', b'"role": ')
# It stands for the known bytes. No client can spell it, so where it turns up proves where those were.
_STAND_IN = b'{"%b":0}' % secrets.token_hex(8).encode()


class Shared(list[JsonObject]):
    """Messages or tools whose items other requests hold too, and which therefore nothing changes."""

    __slots__ = ("has_parts", "json", "made", "size")

    json: bytes | memoryview
    """Of messages, without the brackets."""
    size: int
    has_parts: bool
    """Whether any message's content is a list."""
    made: Any
    """What a later stage made of these items, or of the first of them in an earlier request."""


def _shared(items: list[JsonObject], json: bytes | memoryview, size: int, made: Any = None) -> Shared:
    shared = Shared(items)
    shared.json, shared.size, shared.made = json, size, made
    shared.has_parts = False
    return shared


class Frame(Struct, gc=False):
    """A body but for the inside of its list of messages."""

    before: bytes
    after: bytes
    request: Any
    """Only copies of it are handed out."""
    size: int


class _Entry(Struct, gc=False):
    messages: Shared
    frame: Frame | None = None


# Finding where the messages end takes a pass of its own, which is made only for what has come back.
_NO_MESSAGES = _shared([], b"", 0)
_SEEN_ONCE, _FRAME_SEEN_ONCE = _Entry(_NO_MESSAGES), Frame(b"", b"", None, 0)


class Lead(Struct, gc=False):
    """What a glance at a body finds. It is checked in full before anything is shared."""

    start: int
    """Where its messages begin."""
    frame_key: Hashable
    frame: Frame | None
    key: Hashable | None = None
    """By which its next turn will look for it."""
    earlier_key: Hashable | None = None
    earlier: _Entry | None = None
    known: int = 0
    """How many of its bytes are likely to be known."""


class _Decoders(NamedTuple):
    with_raw_tools: Callable[[bytes], Any]
    with_both_raw: Callable[[bytes], Any]
    messages: Callable[[Any], Any]
    tools: Callable[[Any], Any]
    max_messages: float


@cache
def _decoders(kind: type[Struct]) -> _Decoders:
    def leaving_raw(*names: str) -> Callable[[bytes], Any]:
        fields = [(name, msgspec.Raw, None) for name in names]
        variant = msgspec.defstruct(kind.__name__, fields, bases=(kind,), kw_only=True)
        return msgspec.json.Decoder(variant, strict=False).decode

    types = {field.name: field.type for field in msgspec.structs.fields(ChatRequest)}
    messages, tools = (msgspec.json.Decoder(types[name]).decode for name in ("messages", "tools"))
    most = getattr(msgspec.inspect.type_info(types["messages"]), "max_length", None) or float("inf")
    return _Decoders(leaving_raw("tools"), leaving_raw("tools", "messages"), messages, tools, most)


class Histories:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self._messages: BoundedCache[Hashable, _Entry] = BoundedCache(MESSAGES_CACHE_BYTES)
        self._frames: BoundedCache[Hashable, Frame] = BoundedCache(TOOLS_CACHE_BYTES // 2)
        self._tools: BoundedCache[Hashable, Shared] = BoundedCache(TOOLS_CACHE_BYTES // 2)

    def find(self, body: bytes) -> Lead | None:
        """A conversation is known by what stands before its latest reply, which is its next turn's last but one."""
        if len(body) < WORTH_SHARING or (opening := _MESSAGES.search(body, 0, _SEARCHED_BYTES)) is None:
            return None
        start = opening.end()
        # A frame is known by the end of its longer side, where the tools are.
        frame_key = start, hash(body[start - _KEY_BYTES : start] if start > _LONG_HEAD else body[-_KEY_BYTES:])
        frame = self._frames.get(frame_key)
        lead = Lead(start, frame_key, frame)
        end = len(body) - len(frame.after) if frame and body.endswith(frame.after) else len(body)
        first = max(start, end - _SEARCHED_BYTES)
        for _ in range(_REPLIES_TRIED):
            if (end := body.rfind(_REPLY, first, end)) < 0:
                break
            if body.endswith(_BEFORE_REPLY, 0, end):
                key = end - start, hash(body[max(start, end - _KEY_BYTES) : end])
                lead.key = lead.key or key
                if earlier := self._messages.get(key):
                    lead.earlier_key, lead.earlier, lead.known = key, earlier, len(earlier.messages.json)
                    break
        return lead

    def parse(self, body: bytes, kind: type[R], lead: Lead | None) -> R:
        """What `parse_request` gives. `lead` is from `find`."""
        if lead is None or (kind is not ChatRequest and kind is not TokenizeRequest):
            return parse_request(body, kind)
        check_size(body)
        request: Any = None
        try:
            if lead.earlier:
                request = self._continued(body, kind, lead, lead.earlier)
            if request is None:
                request = self._begun(body, kind, lead)
        except (ValueError, RecursionError):
            return parse_request(body, kind)  # which names the fault, or takes off a byte order mark
        parsed: R = request
        return parsed

    def _begun(self, body: bytes, kind: type[Struct], lead: Lead) -> Any:
        decoders = _decoders(kind)
        if lead.frame and (frame := self._frame(body, kind, lead, None, lead.start)):
            request = copy(frame.request)
            request.messages = decoders.messages(memoryview(body)[lead.start - 1 : len(body) - len(frame.after) + 1])
        else:
            request = decoders.with_raw_tools(body)
            request.tools = self._shared_tools(request, decoders)
            if request.tools:
                self._frames.put(lead.frame_key, _FRAME_SEEN_ONCE, _MARK_BYTES)
        if lead.key:
            self._messages.put(lead.key, _SEEN_ONCE, _MARK_BYTES)
        return request

    def _continued(self, body: bytes, kind: type[Struct], lead: Lead, entry: _Entry) -> Any:
        earlier, start, decoders = entry.messages, lead.start, _decoders(kind)
        known_end = start + len(earlier.json)
        if (frame := self._frame(body, kind, lead, entry.frame, known_end)) is None:
            return None
        # The salt first, so that the time taken tells nothing of another's messages.
        if entry.frame and frame.request.cache_salt != entry.frame.request.cache_salt:
            return None
        if not body.startswith(earlier.json, start):
            return None
        added = body[known_end : len(body) - len(frame.after)].rstrip(b" \t\r\n")
        new = decoders.messages(b"[{}%b]" % added)[1:] if earlier else decoders.messages(b"[%b]" % added)
        if len(earlier) + len(new) > decoders.max_messages:
            return None
        request, json = copy(frame.request), memoryview(body)[start : known_end + len(added)]
        request.messages = messages = _shared(earlier, json, earlier.size + _deep_size(new), earlier.made)
        messages += new
        messages.has_parts = earlier.has_parts
        for message in new:
            messages.has_parts |= type(message.get("content")) is list
            if type(role := message.get("role")) is str:  # templates read every role in every turn
                message["role"] = _ROLES.get(role, role)
        self._messages.take(lead.earlier_key)
        self._messages.put(lead.key, _Entry(messages, frame), len(body) + _COPIES * messages.size + frame.size)
        return request

    def _frame(self, body: bytes, kind: type[Struct], lead: Lead, own: Frame | None, known_end: int) -> Frame | None:
        """The body's frame, if its bytes from `lead.start` to `known_end` are whole messages."""
        before = body[: lead.start]
        for frame in (own, lead.frame):
            is_alike = frame and frame.before == before and body.endswith(frame.after, known_end)
            if frame and is_alike and kind in type(frame.request).__bases__:
                return frame
        decoders, stand_in = _decoders(kind), _STAND_IN if known_end > lead.start else _STAND_IN + b","
        try:
            request = decoders.with_both_raw(b"".join((before, stand_in, memoryview(body)[known_end:])))
        except msgspec.DecodeError:
            return None
        sent, request.messages = bytes(request.messages or b""), None
        if not sent.startswith(stand_in, 1):
            return None
        after = body[known_end + len(sent) - len(stand_in) - 2 :]
        request.tools = tools = self._shared_tools(request, decoders)
        tools_bytes, tools_size = (len(tools.json), tools.size) if tools else (0, 0)
        size = _FRAME_BYTES + _COPIES * tools_size + _BYTES_PER_JSON_BYTE * (len(before) + len(after) - tools_bytes)
        frame = Frame(before, after, request, size)
        if tools:
            self._frames.put(lead.frame_key, frame, size)
        return frame

    def _shared_tools(self, request: Any, decoders: _Decoders) -> Shared | None:
        json = bytes(request.tools or b"null")
        if json == b"null":
            return None
        key = request.cache_salt, request.model, json
        if (tools := self._tools.get(key)) is None:
            parsed = decoders.tools(json)
            tools = _shared(parsed, json, _deep_size(parsed))
            self._tools.put(key, tools, sum(map(getsizeof, key)) + _COPIES * tools.size)
        return tools


def _deep_size(values: list[Any]) -> int:
    """Without the keys, which are mostly shared, and else no larger than the JSON that is counted too."""
    size = 0
    while values:
        size += sum(map(getsizeof, values))
        inner: list[Any] = []
        for value in values:
            if type(value) is dict:
                inner += value.values()
                if "arguments" in value and type(arguments := value["arguments"]) is str:
                    size += _BYTES_PER_ARGUMENT * sum(map(arguments.count, ",[{"))
            elif type(value) is list:
                inner += value
        values = inner
    return size
