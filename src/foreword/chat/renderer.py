"""One template, bound to a tokenizer: renders requests and accounts for what it leaves out."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from foreword.cache import BoundedCache
from foreword.chat import markup
from foreword.chat.audit import Verdict, Witness, way_out
from foreword.chat.carried import CarriedTools, CarriedTurn, over_messages
from foreword.chat.content import unwrapped
from foreword.chat.continuation import end_of_prefill, tag_final_message
from foreword.chat.disguise import Disguise
from foreword.chat.guard import genuine_occurrences, has_more_controls, trace_variables
from foreword.chat.messages import Conversation, Shape
from foreword.chat.precedents import Precedents, Surroundings
from foreword.chat.probes import Prober
from foreword.chat.tools import fit_tools
from foreword.chat.traits import ABSENT, ContentFormat, Traits
from foreword.chat.turns import Turns
from foreword.errors import LoadError, RequestError, TemplateError
from foreword.protocol.histories import Shared
from foreword.protocol.requests import ChatFields, ChatRequest, JsonObject
from foreword.template import LoopMemory, Template, TemplateSource, tallied
from foreword.tokenizer import ControlTokens, Encoded, TokenIds, Tokenizer, surround

VERDICT_CACHE_BYTES = 16 << 20
_BYTES_PER_ENTRY = 150  # of a message's shape, or of a note
_FEW_MESSAGES = 6  # so few have few shapes, each of which is quicker to look up than its precedents
_encode_json = msgspec.json.Encoder().encode
_OWN_VARIABLES = frozenset(
    ["messages", "tools", "documents", "add_generation_prompt", "continue_final_message", "chat_template"]
)
OtherTexts = Callable[[Any], tuple[str, list[int] | TokenIds] | None]
"""A short way from a request to the text and the ids of its prompt."""


@dataclass(frozen=True, slots=True)
class ChatOptions:
    content_format: ContentFormat
    default_kwargs: JsonObject
    allow_control_tokens: bool
    allow_dropped_content: bool


class Rendering(msgspec.Struct, gc=False):
    """A rendered chat, not yet encoded."""

    renderer: "Renderer"
    text: str
    tally: int
    request: ChatFields
    conversation: Conversation
    settings: JsonObject
    variables: JsonObject
    setting_notes: Sequence[str] = ()
    carried: CarriedTurn | None = None
    carried_tools: CarriedTools | None = None


class Renderer:
    def __init__(
        self, text: str, tokenizer: Tokenizer, special_tokens: dict[str, str], candidates: ControlTokens,
        options: ChatOptions, *, is_watched: bool = False,
    ) -> None:  # fmt: skip
        self.template = Template(TemplateSource(text), candidates.weigh_text, is_watched=is_watched)
        self._tokenizer = tokenizer
        self._candidates = candidates
        self._special_tokens = special_tokens
        self._options = options
        self.reserved = _OWN_VARIABLES | special_tokens.keys() | self.template.globals | {"bos_token", "eos_token"}
        self._reads = self.template.source.variables
        named = {name: tallied(token, candidates.weigh_text(token)) for name, token in special_tokens.items()}
        self._base = {**options.default_kwargs, **named}
        self._verdicts: BoundedCache[Any, Verdict] = BoundedCache(VERDICT_CACHE_BYTES)
        self._precedents = Precedents()
        try:
            self._check_kwargs(options.default_kwargs, "default_chat_template_kwargs")
            self.prober = Prober(self.template, self._base, options.content_format)
            texts = [*self.template.source.literals, *markup.sample_texts(self.prober)]
        except RequestError as error:
            raise LoadError(f"The chat template cannot be used: {error.message.removeprefix('messages: ')}") from None
        self.markup = {token for text in texts for _, _, token in candidates.find(text)}
        """The added tokens that this template writes."""

    def use_controls(self, controls: ControlTokens, turns: Turns) -> None:
        """The owner calls this once it knows the markup of all the model's templates."""
        self.controls = controls
        self._turns = turns

    @cached_property
    def markers(self) -> frozenset[str]:
        return markup.content_markers(self.prober, self.controls, self._special_tokens.values())

    def render(self, request: ChatFields, messages: list[JsonObject]) -> Rendering:
        conversation, carried = self._conversation(messages, self.prober.traits)
        if conversation.is_converted and (hopeful := self.prober.hopeful_traits):
            with suppress(TemplateError):
                rendering = self._render(request, *self._conversation(messages, hopeful))
                verdict = self._verdict(rendering)
                if not (verdict.lost or verdict.prints_parts or conversation.unplaced):
                    return rendering
        try:
            rendering = self._render(request, conversation, carried)
        except TemplateError as error:
            raise self._blamed(error, conversation, request) from None
        if not self._options.allow_dropped_content:
            self._refuse_losses(rendering)
        return rendering

    def text_only(self, request: ChatFields, messages: list[JsonObject]) -> str:
        """Without the audit, for a request that has already been sent to an engine."""
        return self._render(request, *self._conversation(messages, self.prober.traits)).text

    def notes(self, rendering: Rendering) -> list[str]:
        conversation, verdict = rendering.conversation, self._verdict(rendering)
        lost = [*conversation.unplaced, *verdict.lost]
        return [
            *conversation.notes,
            *rendering.setting_notes,
            *verdict.notes,
            *(f"{it}: lost, as the template has no place for it." for it in lost),
        ]

    def _conversation(self, messages: list[JsonObject], traits: Traits) -> tuple[Conversation, CarriedTurn | None]:
        if type(messages) is Shared:
            carried = CarriedTurn(messages, traits, self.prober.place)
            return carried.conversation, carried
        return Conversation(messages, traits, self.prober.place), None

    def _render(self, request: ChatFields, conversation: Conversation, carried: CarriedTurn | None) -> Rendering:
        traits, tools = self.prober.traits, request.tools
        settings, notes = self._settings(request)
        variables = {**self._base, **settings, "messages": conversation.messages, "documents": request.documents}
        memories = over_messages(conversation.messages, carried.loops) if carried else {}
        known_tools = None
        if type(tools) is Shared and tools:
            known_tools = CarriedTools(tools, traits)
            variables["tools"], memories[id(known_tools.fitted[0])] = known_tools.fitted, known_tools.loops
        elif tools is not None:
            variables["tools"] = fit_tools(tools or [], traits)
        elif traits.no_tools is not ABSENT:
            variables["tools"] = traits.no_tools
        if request.continue_final_message:
            variables["messages"] = tag_final_message(conversation.messages)
        text, tally = self._text(variables, request, memories)
        if known_tools and type(tools) is Shared:
            tools.made = known_tools  # only now, as other threads read it
        return Rendering(self, text, tally, request, conversation, settings, variables, notes, carried, known_tools)

    def encode(self, rendering: Rendering) -> Encoded:
        """Its text may be disguised. The prompt's is that of `rendering`."""
        messages, salt = rendering.variables["messages"], rendering.request.cache_salt
        was_disguised = rendering.carried and rendering.carried.disguised
        if was_disguised and (disguised := self._encode_disguised(rendering)):
            return disguised
        repeated = rendering.carried_tools.loops.repeated if rendering.carried_tools else ""
        encoded = self._turns.encode(rendering.text, messages, salt, repeated)
        if encoded.weight == rendering.tally or self._options.allow_control_tokens:
            return encoded
        if not was_disguised and (disguised := self._encode_disguised(rendering)):
            return disguised
        traced = self.traced(rendering)
        if traced != rendering.text:  # the template prints the time, which has moved on
            rendering.text = str.__str__(traced)
            encoded = self._turns.encode(rendering.text, messages, salt)
        genuine, is_forged = genuine_occurrences(traced, messages, self.controls, lambda: self.markers)
        if not is_forged and not has_more_controls(encoded.ids, genuine, self._tokenizer, self.controls):
            return encoded
        ids = self._tokenizer.encode_guarded(encoded.text, self.controls, genuine)
        return Encoded(encoded.text, ids, self.controls.weigh_ids(ids))

    @cached_property
    def _disguise(self) -> Disguise:
        return Disguise(self._tokenizer, self.controls, self.markers, self.template.source.literals)

    def _encode_disguised(self, rendering: Rendering) -> Encoded | None:
        request, carried, tools = rendering.request, rendering.carried, rendering.carried_tools
        known, memories = carried.disguised if carried else [], {}
        messages = [*known, *map(self._disguise.message, rendering.conversation.messages[len(known) :])]
        if not known and messages == rendering.conversation.messages:
            return None
        if carried:
            carried.disguised, carried.disguised_loops = messages, LoopMemory(carried.disguised_loops, carried.size)
            memories = over_messages(messages, carried.disguised_loops)
        if tools:
            memories[id(tools.fitted[0])] = LoopMemory(tools.loops, 0)
        try:
            sent = tag_final_message(messages) if request.continue_final_message else messages
            disguised, tally = self._text({**rendering.variables, "messages": sent}, request, memories)
        except RequestError:
            return None
        return self._disguise.encode(rendering.text, disguised, tally, messages, request.cache_salt)

    def for_other_texts(self, rendering: Rendering) -> OtherTexts | None:
        """For the same request with other texts, where a message holds a role and a text or one text part, alone.

        None if those could change what is converted or lost. It gives None itself where the guard has work to do.
        """
        request: Any = rendering.request
        conversation = rendering.conversation
        if request.continue_final_message or request.add_special_tokens or request.truncate_prompt_tokens is not None:
            return None
        unwraps = conversation.messages != request.messages
        if unwraps and (self.prober.hopeful_traits or conversation.messages != unwrapped(request.messages)):
            return None
        if conversation.has_other_parts or not self._verdict(rendering).holds_for_shape:
            return None
        variables, is_unguarded = {**rendering.variables, "messages": None}, self._options.allow_control_tokens

        def encode(other: ChatRequest) -> tuple[str, list[int] | TokenIds] | None:
            messages = unwrapped(other.messages) if unwraps else other.messages
            text, tally = self.template.run({**variables, "messages": messages}, None)
            ids = self._tokenizer.encode_cheaply(text)
            weight = self.controls.weigh_list(ids) if isinstance(ids, list) else self.controls.weigh_ids(ids)
            return (text, ids) if weight == tally or is_unguarded else None

        return encode

    def encode_surrounded(self, rendering: Rendering, around: dict[str, list[tuple[str, str]]]) -> TokenIds:
        """The ids with the text that a processor puts around each media placeholder."""
        text, genuine = rendering.text, list(self.controls.find(rendering.text))
        if not self._options.allow_control_tokens and self.controls.weigh_text(text) != rendering.tally:
            traced, messages = self.traced(rendering), rendering.variables["messages"]
            text, genuine = (
                str.__str__(traced),
                genuine_occurrences(traced, messages, self.controls, lambda: self.markers)[0],
            )
        text, genuine = surround(text, genuine, around)
        return self._tokenizer.encode_guarded(text, self.controls, genuine)

    def traced(self, rendering: Rendering) -> str:
        """The same text, with the origin of every character that came from the request."""
        from_request = {"messages", "tools", "documents", *(rendering.request.chat_template_kwargs or ())}
        return self._text(trace_variables(rendering.variables, from_request), rendering.request, traced=True)[0]

    def _text(
        self,
        variables: JsonObject,
        request: ChatFields,
        memories: dict[int, LoopMemory] | None = None,
        traced: bool = False,
    ) -> tuple[str, int]:
        """The text and its tally."""
        text, tally = self.template.run(variables, memories, traced)
        if not request.continue_final_message:
            return text, tally
        end = end_of_prefill(text)
        return text[:end], max(tally - self._candidates.weigh_text(text[end:]), 0)

    def _check_kwargs(self, kwargs: JsonObject, param: str) -> None:
        if clashes := self.reserved & kwargs.keys():
            raise RequestError("Foreword sets this variable itself. Remove it.", f"{param}.{min(clashes)}")

    def _settings(self, request: ChatFields) -> tuple[JsonObject, list[str]]:
        """The template's variables, apart from the conversation itself, and notes on them."""
        if request.continue_final_message and request.add_generation_prompt:
            raise RequestError("it cannot be true together with add_generation_prompt.", "continue_final_message")
        if request.functions:
            raise RequestError("this older field is not supported. Send the definitions in tools.", "functions")
        settings, notes = {}, []
        if kwargs := request.chat_template_kwargs:
            self._check_kwargs(kwargs, "chat_template_kwargs")
            settings = {name: value for name, value in kwargs.items() if name in self._reads}
            if len(settings) < len(kwargs):
                notes.append("chat_template_kwargs: the chat template does not read all of these.")
        if effort := request.reasoning_effort:
            turns_off = effort == "none" and "enable_thinking" in self._reads
            if turns_off:
                settings.setdefault("enable_thinking", False)
            if "reasoning_effort" in self._reads:
                settings["reasoning_effort"] = effort
            elif not turns_off:
                notes.append("reasoning_effort: the chat template does not read it.")
        settings["add_generation_prompt"] = not request.continue_final_message and (
            request.add_generation_prompt is not False
        )
        return settings, notes

    def _refuse_losses(self, rendering: Rendering) -> None:
        conversation = rendering.conversation
        lost: Sequence[str] = conversation.unplaced
        if not lost and (len(conversation.shapes) <= _FEW_MESSAGES or conversation.has_other_parts):
            lost = self._verdict(rendering).lost
        elif not lost:
            setting, carried = _setting(rendering), rendering.carried
            surroundings = carried.surroundings if carried else Surroundings(conversation.shapes)
            if self._precedents.cover(setting, surroundings):
                return
            verdict = self._verdict(rendering)
            lost = verdict.lost
            if not lost and verdict.holds_for_shape:
                self._precedents.add(setting, surroundings)
        if lost:
            raise RequestError(
                f"this model's chat template has no place for {way_out(lost[0], conversation.messages)}, or use "
                "another template. To drop it instead, load the model with permissive (--permissive).",
                lost[0].removesuffix("[0]") if lost[0] in ("tools[0]", "documents[0]") else lost[0],
                "content_dropped",
            )

    def _verdict(self, rendering: Rendering) -> Verdict:
        request, shapes = rendering.request, rendering.conversation.shapes
        key = (_setting(rendering), *shapes)
        if verdict := self._verdicts.get(key):
            return verdict
        witness = Witness(self.prober.traits)
        for shape in shapes:
            witness.add(Shape(*shape))
        variables = rendering.variables.copy()
        if request.tools:
            variables["tools"] = witness.tools(len(request.tools))
        if request.documents:
            variables["documents"] = witness.documents(request.documents)
        tagged: Callable[[Any], Any] = tag_final_message if request.continue_final_message else list
        try:
            verdict = witness.verdict(
                lambda messages: self._text({**variables, "messages": tagged(messages)}, request)[0]
            )
        except RequestError:
            return witness.verdict_from_trace(self.traced(rendering))
        entries = len(key) + len(verdict.notes) + len(verdict.lost)
        self._verdicts.put(key, verdict, _BYTES_PER_ENTRY * entries + len(repr(key)))
        return verdict

    def _blamed(self, error: TemplateError, conversation: Conversation, request: ChatFields) -> RequestError:
        """A template's own error names no field. These are the common causes."""
        if request.reasoning_effort and "effort" in error.message.lower():
            return TemplateError(error.message.removeprefix("messages: "), "reasoning_effort", error.code)
        for index, message in enumerate(conversation.messages):
            for position, call in enumerate(message.get("tool_calls", ())):
                if self.prober.traits.arguments == "object" and type(call["function"]["arguments"]) is not dict:
                    path = f"messages[{index}].tool_calls[{position}].function.arguments"
                    return RequestError("this model's chat template needs them to be a whole JSON object.", path)
        return error


def _setting(rendering: Rendering) -> tuple[Any, ...]:
    """All but the messages that decides what the template leaves out."""
    request = rendering.request
    return (
        _encode_json(rendering.settings),
        request.continue_final_message,
        None if request.tools is None else len(request.tools),
        tuple(map(tuple, request.documents)) if request.documents else None,
    )
