"""Starts the replies of one model, in the state that each prompt leaves."""

from collections.abc import Set

from foreword.errors import RequestError
from foreword.formats.start import ReplyStart
from foreword.formats.syntax import ReplyFormat
from foreword.formats.tools import ToolChoice, tool_choice
from foreword.protocol.requests import ChatFields, PromptRequest
from foreword.reply.parser import Parser
from foreword.reply.patterns import USUAL_NAME
from foreword.reply.pieces import Pieces
from foreword.reply.reply import EmptyReply, Reply, ReplySettings
from foreword.reply.rules import Calls, rules_for
from foreword.reply.state import ReplyState, load_state

HOLD = 128
"""Characters of arguments up to which a call is given out whole, so that a cut-off one is never seen."""
_MAX_ODD_NAMES = 1 << 16  # characters; they are compiled into patterns, which are cached
_PLAIN = ReplyFormat()
_NO_TOKENS: frozenset[tuple[str, int]] = frozenset()
_NO_CHOICE = ToolChoice("none", {})


class Replies:
    def __init__(self, pieces: Pieces, eos_ids: Set[int], markup: dict[str, int]) -> None:
        self._pieces = pieces
        self._eos_ids = frozenset(eos_ids)
        self._markup = markup
        self._markup_of: dict[ReplyFormat, frozenset[tuple[str, int]]] = {}

    def _tokens_in(self, format: ReplyFormat) -> frozenset[tuple[str, int]]:
        found = self._markup_of.get(format)
        if found is None:
            text = "\0".join(format.texts)
            found = frozenset(item for item in self._markup.items() if item[0] in text)
            self._markup_of = {format: found}  # a model nearly always has one format
        return found

    def open(
        self, request: PromptRequest, format: ReplyFormat, start: ReplyStart, state: str | None, hold: int
    ) -> Reply:
        is_chat = isinstance(request, ChatFields)
        choice = tool_choice(request) if isinstance(request, ChatFields) else _NO_CHOICE
        calls: Calls = choice.mode
        is_forced = calls in ("required", "named")
        # A grammar may make the model spell its markup with ordinary tokens.
        tokens = _NO_TOKENS if is_forced or not is_chat else self._tokens_in(format)
        odd_names = tuple(name for name in choice.schemas if not USUAL_NAME.fullmatch(name))
        if odd_names and sum(map(len, odd_names)) > _MAX_ODD_NAMES:
            raise RequestError("their names are too long together. Use letters, digits, '_' and '-' in them.", "tools")
        rules = rules_for(format if is_chat else _PLAIN, calls, tokens, odd_names)
        stop_ids = request.stop_token_ids or ()
        skips_special = calls == "none" if request.skip_special_tokens is None else request.skip_special_tokens
        settings = ReplySettings(
            self._pieces,
            rules,
            choice.schemas,
            next(iter(choice.schemas)) if calls == "named" else "",
            hold,
            [request.stop] if isinstance(request.stop, str) else request.stop or (),
            frozenset(stop_ids) if request.ignore_eos else self._eos_ids.union(stop_ids),
            stop_ids,
            request.min_tokens or 0,
            bool(request.include_stop_str_in_output),
            skips_special and not is_forced,
            bool(request.include_stop_str_in_output) and request.skip_special_tokens is False,
            bool(request.return_token_ids),
            format.thinking is not None and getattr(request, "include_reasoning", None) is False,
        )
        kind = EmptyReply if request.max_tokens == 0 else Reply
        if state is not None:
            return kind(settings, load_state(state, rules))
        has_schema = bool(request.structured_outputs) or (request.response_format or {}).get("type", "text") != "text"
        return kind(settings, _first_state(settings, start, is_chat, is_constrained=is_forced or has_schema))


def _first_state(settings: ReplySettings, start: ReplyStart, is_chat: bool, *, is_constrained: bool) -> ReplyState:
    fresh = ReplyState(starts_text=is_chat and not start.prefill)
    parser = fresh.parser
    if not is_chat:
        parser.mode = "text"
    elif start.prefill:
        # The prefill sets the state. It is not given out again, except as part of a call that it has begun.
        prefill = settings.rules.marks.mark(start.prefill.lstrip())
        Parser(parser, settings.rules, settings.schemas, settings.named_tool, len(prefill) * 6).feed(prefill, [])
        parser.buffer = parser.buffer if parser.call else parser.buffer.lstrip()
        parser.prefilled = len("".join(parser.call.written if parser.call else ()) + parser.buffer)
        parser.calls_started = parser.calls_ended = 0
        if parser.call:
            parser.call.index = 0
    elif start.in_reasoning:
        parser.mode, parser.follows_markup = "reasoning", True
        parser.may_skip_reasoning = is_constrained
    return fresh
