"""Joins a model's templates to its replies: the format that each implies, and constraints and parsers for it."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache

from foreword.cache import BoundedCache
from foreword.chat.renderer import Renderer
from foreword.chat.templates import ChatTemplates
from foreword.checkpoint import Checkpoint
from foreword.constraints.constraint import Constraint, ConstraintFormat
from foreword.constraints.demands import read_demands
from foreword.errors import RequestError
from foreword.formats.response_template import from_response_template
from foreword.formats.start import ReplyStart, reply_start
from foreword.formats.syntax import ReplyFormat
from foreword.inputs.prompt import Prompt
from foreword.protocol.histories import Shared
from foreword.protocol.requests import ChatFields, JsonObject, PromptRequest
from foreword.protocol.responses import to_json
from foreword.reply.choose import Evidence, choose_format
from foreword.reply.pieces import Pieces
from foreword.reply.replies import Replies
from foreword.reply.reply import Reply
from foreword.tokenizer import ControlTokens, Tokenizer

CONSTRAINTS_CACHE_BYTES = 64 << 20
_BYTES_PER_CHARACTER = 24  # as parsed JSON, and as a grammar
_PLAIN, _FRESH = ReplyFormat(), ReplyStart()


class Answers:
    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        templates: ChatTemplates,
        eos_ids: Sequence[int],
        wanted: ReplyFormat | None,
        form: ConstraintFormat,
    ) -> None:
        self._form: ConstraintFormat = form
        self._constraints: BoundedCache[Hashable, tuple[Constraint | None]] = BoundedCache(CONSTRAINTS_CACHE_BYTES)
        self._tokenizer = tokenizer
        self._templates = templates
        self._wanted = wanted
        self._shipped = from_response_template(checkpoint.tokenizer_config.get("response_template"))
        self._eos_ids = frozenset(eos_ids)
        self.pieces = Pieces(tokenizer, max(tokenizer.vocab_size, checkpoint.vocab_size))
        self._replies = Replies(self.pieces, self._eos_ids, templates.candidates.ids)
        self._format_of = lru_cache(maxsize=16)(self._choose)

    def _choose(self, renderer: Renderer) -> ReplyFormat:
        ends = {token for token in self._tokenizer.token_strings(list(self._eos_ids)) if token}
        source = renderer.template.source.text
        evidence = Evidence(renderer.prober.render, source, self._tokenizer.added.keys(), ends, self._shipped)
        return choose_format(evidence, self._wanted)

    def format(self, request: PromptRequest) -> ReplyFormat:
        if not isinstance(request, ChatFields):
            return _PLAIN
        return self._format_of(self._templates.choose(request)) if self._templates.named else self._wanted or _PLAIN

    def describe(self) -> JsonObject:
        named = self._templates.named
        format = self.format(
            ChatFields(
                tools=[], chat_template=None if named.keys() & {"default", "tool_use"} else next(iter(named), None)
            )
        )
        syntax, thinking = format.calls[0] if format.calls else None, format.thinking
        return {
            "call_format": format.name if syntax else None,
            "call": syntax and f"{syntax.opener}{syntax.head}{syntax.parameter or '...'}{syntax.tail}{syntax.closer}",
            "reasoning_markers": [thinking.opener, thinking.closer] if thinking else None,
        }

    def _start(self, request: PromptRequest, prompt: str | None) -> ReplyStart:
        if not isinstance(request, ChatFields):
            return _FRESH
        return reply_start(self.format(request), prompt or "", bool(request.continue_final_message))

    @cached_property
    def _unspellable(self) -> ControlTokens:
        """The tokens that llguidance takes only by id: the special ones, and added ones in angle brackets."""
        added = self._tokenizer.added.items()
        ids = {text: token.id for text, token in added if token.special or (text[0], text[-1]) == ("<", ">")}
        return ControlTokens(ids, self._tokenizer.vocab_size)

    def constraint(self, prompt: Prompt) -> Constraint | None:
        request = prompt.request
        if not isinstance(request, ChatFields) or type(tools := request.tools) is not Shared:
            return self._constraint(request, prompt.text)
        # Shared tools come again, and no caller of the library holds what is made of them.
        wishes = to_json(
            [
                request.tool_choice,
                request.parallel_tool_calls,
                request.response_format,
                request.structured_outputs,
                request.cache_salt,
            ]
        )
        start = self._start(request, prompt.text)
        key = tools.json, wishes, self._templates.choose(request).template.source.text, start
        if (known := self._constraints.get(key)) is None:
            known = (self._constraint(request, prompt.text),)
            with suppress(RequestError):  # another form may still be possible
                built = len(to_json(known[0].for_engine(self._form))) if known[0] else 0
                size = _BYTES_PER_CHARACTER * (len(tools.json) + len(wishes) + len(start.prefill) + built)
                self._constraints.put(key, known, size + (len(key[2]) if request.chat_template else 0))
        return known[0]

    def _constraint(self, request: PromptRequest, prompt: str | None) -> Constraint | None:
        demands = read_demands(request)
        if demands is None:
            return None
        format = self.format(request)
        if demands.mode == "auto" and not format.calls:
            if demands.native is None:
                return None  # no call can be told from text, so there is nothing to hold to a schema
            demands = demands.without_tools()
        return Constraint(demands, format, self._start(request, prompt), self._unspellable)

    def reply(self, request: PromptRequest, prompt: Callable[[], str | None], state: str | None, hold: int) -> Reply:
        """`prompt` gives the prompt's text, which is not needed to resume from a state."""
        start = self._start(request, prompt()) if state is None else _FRESH
        return self._replies.open(request, self.format(request), start, state, hold)
