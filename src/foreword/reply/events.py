"""What a reply yields as it is read. A whole reply is these, collected."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec import Struct

from foreword.protocol.replies import TokenLogprob


class Text(Struct, frozen=True, gc=False):
    text: str


class Reasoning(Struct, frozen=True, gc=False):
    text: str


class CallStart(Struct, frozen=True, gc=False):
    index: int
    id: str
    name: str


class CallArguments(Struct, frozen=True, gc=False):
    """A piece of JSON. The pieces become a valid object only with the last, just before `CallEnd`."""

    index: int
    text: str


class CallEnd(Struct, frozen=True, gc=False):
    index: int


class MalformedCall(Struct, frozen=True, gc=False):
    """A call that was cut off or broken, as the model wrote it. `index` is set if its start has been given out."""

    text: str
    index: int | None = None


class Tokens(Struct, frozen=True):
    """The ids behind the events before it. Given only if logprobs were fed, or the request asks for token ids."""

    ids: list[int]
    logprobs: list[TokenLogprob] | None
    offsets: list[int]
    """Where each token's text starts in the generated text."""


class Finish(Struct, frozen=True, gc=False):
    reason: str
    stop_reason: str | int | None = None
    """The request's stop string or stop token that ended the reply."""


Event = Text | Reasoning | CallStart | CallArguments | CallEnd | MalformedCall | Tokens | Finish


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass(slots=True)
class WholeReply:
    content: str | None = None
    """The text of a malformed call is part of it."""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish: Finish | None = None


def collect(events: Iterable[Event]) -> WholeReply:
    whole = WholeReply()
    content: list[str] = []
    reasoning: list[str] = []
    start, arguments = CallStart(0, "", ""), [""]
    for event in events:
        if isinstance(event, (Text, MalformedCall)):
            content.append(event.text)
        elif isinstance(event, Reasoning):
            reasoning.append(event.text)
        elif isinstance(event, CallStart):
            start, arguments = event, []
        elif isinstance(event, CallArguments):
            arguments.append(event.text)
        elif isinstance(event, CallEnd):
            whole.tool_calls.append(ToolCall(start.id, start.name, "".join(arguments)))
        elif isinstance(event, Finish):
            whole.finish = event
    whole.content, whole.reasoning = "".join(content) or None, "".join(reasoning) or None
    return whole
