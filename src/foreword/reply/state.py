"""All that a reply remembers, and its form as a string. A client holds that string, so it is checked on return."""

import json
import re

import msgspec
from msgspec import Struct, field

from foreword.errors import RequestError
from foreword.protocol.replies import TokenLogprob
from foreword.reply.events import Finish
from foreword.reply.parser import ParserState
from foreword.reply.rules import Rules

_SURROGATE = re.compile("[\ud800-\udfff]")


class Waiting(Struct, array_like=True):
    """A token that is held back, as it may be part of a stop string or of a character."""

    id: int
    text: str
    mark: str
    logprob: TokenLogprob | None


class ReplyState(Struct, omit_defaults=True):
    parser: ParserState = field(default_factory=ParserState)
    starts_text: bool = False
    partial: list[int] = []
    """The bytes of a character that has only begun."""
    waiting: list[Waiting] = []
    count: int = 0
    offset: int = 0
    finish: Finish | None = None


def save_state(state: ReplyState) -> str:
    saved = msgspec.to_builtins(state)
    call = state.parser.call
    if call and call.is_started:
        saved["parser"]["call"]["written"] = []  # the client has that text, as arguments
    return json.dumps(saved, separators=(",", ":"))  # unlike msgspec, it takes the lone surrogates of marks


def load_state(text: str, rules: Rules) -> ReplyState:
    try:
        state = msgspec.convert(json.loads(text), ReplyState)
        if _is_possible(state, rules):
            return state
    except (ValueError, RecursionError):
        pass
    raise RequestError("it is not a state that this model and request gave. Send it back unchanged.", "stream_state")


def _is_possible(state: ReplyState, rules: Rules) -> bool:
    parser, call = state.parser, state.parser.call
    used = {parser.follows_call, call and call.syntax} - {None}
    if not used <= set(range(len(rules.syntaxes))) or (parser.mode == "call") != (call is not None):
        return False
    marked = [parser.buffer, *(token.mark for token in state.waiting)]
    plain = [token.text for token in state.waiting]
    if call:
        syntax = rules.syntaxes[call.syntax]
        quotes = [syntax.quote] if syntax.source.body == "quoted" else "'\""
        if not call.value.is_possible(quotes) or not call.tagged.value.is_possible("'\""):
            return False
        marked += call.written + call.tagged.held
        plain += [call.name, call.id, *call.held]
    is_text = not _SURROGATE.search("".join(plain) + rules.marks.spell("".join(marked)))
    return is_text and bool(state.waiting or not state.partial) and all(0 <= it < 256 for it in state.partial)
