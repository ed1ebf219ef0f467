"""One template, bound to a tokenizer: renders requests and accounts for what it leaves out."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from foreword.cache import BoundedCache
from foreword.chat import markup
from foreword.chat.audit import Verdict, Witness, way_out
from foreword.chat.continuation import end_of_prefill, tag_final_message
from foreword.chat.guard import guarded_ids, trace_variables
from foreword.chat.messages import Conversation, Shape
from foreword.chat.probes import Prober
from foreword.chat.tools import fit_tools
from foreword.chat.traits import ABSENT, ContentFormat
from foreword.errors import LoadError, RequestError, TemplateError
from foreword.protocol.requests import ChatFields, JsonObject
from foreword.template import Template, TemplateSource, tallied, tally_of
from foreword.tokenizer import ControlTokens, TokenIds, Tokenizer

VERDICT_CACHE_BYTES = 16 << 20
_BYTES_PER_ENTRY = 150  # of a message's shape, or of a note
_OWN_VARIABLES = frozenset(
    ["messages", "tools", "documents", "add_generation_prompt", "continue_final_message", "chat_template"]
)


@dataclass(frozen=True, slots=True)
class ChatOptions:
    content_format: ContentFormat
    default_kwargs: JsonObject
    allow_control_tokens: bool
    allow_dropped_content: bool


@dataclass(slots=True)
class Rendering:
    """A rendered chat, not yet encoded."""

    text: str
    tally: int
    notes: tuple[str, ...]
    media: tuple[JsonObject, ...]
    variables: JsonObject
    request: ChatFields


class Renderer:
    def __init__(
        self, text: str, tokenizer: Tokenizer, special_tokens: dict[str, str], candidates: ControlTokens,
        options: ChatOptions,
    ) -> None:  # fmt: skip
        self.template = Template(TemplateSource(text), candidates.weigh_text)
        self._tokenizer = tokenizer
        self._candidates = candidates
        self._special_tokens = special_tokens
        self._options = options
        self.reserved = _OWN_VARIABLES | special_tokens.keys() | self.template.globals | {"bos_token", "eos_token"}
        self._reads = self.template.source.variables
        named = {name: tallied(token, candidates.weigh_text(token)) for name, token in special_tokens.items()}
        self._base = {**options.default_kwargs, **named}
        self._verdicts: BoundedCache[Any, Verdict] = BoundedCache(VERDICT_CACHE_BYTES)
        try:
            self._check_kwargs(options.default_kwargs, "default_chat_template_kwargs")
            self.prober = Prober(self.template, self._base, options.content_format)
            texts = [*self.template.source.literals, *markup.sample_texts(self.prober)]
        except RequestError as error:
            raise LoadError(f"The chat template cannot be used: {error.message.removeprefix('messages: ')}") from None
        self.markup = {token for text in texts for _, _, token in candidates.find(text)}
        """The added tokens that this template writes."""
        self.controls = candidates
        """Narrowed by the owner, once it knows the markup of all the model's templates."""

    @cached_property
    def markers(self) -> frozenset[str]:
        return markup.content_markers(self.prober, self.controls, self._special_tokens.values())

    def render(self, request: ChatFields, messages: list[JsonObject]) -> Rendering:
        conversation = Conversation(messages, self.prober.traits, self.prober.place)
        if (hopeful := self.prober.hopeful_traits) and conversation.is_converted:
            with suppress(TemplateError):
                rendering, verdict = self._render(request, Conversation(messages, hopeful, self.prober.place))
                if not verdict.lost and not verdict.prints_parts and not conversation.unplaced:
                    return rendering
        try:
            rendering, verdict = self._render(request, conversation)
        except TemplateError as error:
            raise self._blamed(error, conversation) from None
        if verdict.lost or conversation.unplaced:
            rendering.notes += self._lose([*conversation.unplaced, *verdict.lost], conversation)
        return rendering

    def _render(self, request: ChatFields, conversation: Conversation) -> tuple[Rendering, Verdict]:
        traits = self.prober.traits
        settings = self._settings(request, conversation.notes)
        variables = {**self._base, **settings, "messages": conversation.messages, "documents": request.documents}
        if request.tools is not None:
            variables["tools"] = fit_tools(request.tools, traits)
        elif traits.no_tools is not ABSENT:
            variables["tools"] = traits.no_tools
        if request.continue_final_message:
            variables["messages"] = tag_final_message(conversation.messages)
        text = self._text(variables, request)
        rendering = Rendering(str.__str__(text), tally_of(text), (), tuple(conversation.media), variables, request)
        verdict = self._verdict(conversation, settings, rendering)
        rendering.notes = (*conversation.notes, *verdict.notes) if conversation.notes else verdict.notes
        return rendering, verdict

    def encode(self, rendering: Rendering) -> TokenIds:
        ids = self._tokenizer.encode(rendering.text)
        if self._options.allow_control_tokens or self.controls.weigh_ids(ids) == rendering.tally:
            return ids
        messages = rendering.variables["messages"]
        return guarded_ids(self.traced(rendering), ids, messages, self._tokenizer, self.controls, lambda: self.markers)

    def traced(self, rendering: Rendering) -> str:
        """The same text, with the origin of every character that came from the request."""
        from_request = {"messages", "tools", "documents", *(rendering.request.chat_template_kwargs or ())}
        traced = self._text(trace_variables(rendering.variables, from_request), rendering.request, traced=True)
        rendering.text = str.__str__(traced)  # a template that prints the time may have moved on
        return traced

    def _text(self, variables: JsonObject, request: ChatFields, *, traced: bool = False) -> str:
        text = self.template.render(variables, traced=traced)
        if not request.continue_final_message:
            return text
        end = end_of_prefill(text)
        if traced:
            return text[:end]
        return tallied(text[:end], max(tally_of(text) - self._candidates.weigh_text(text[end:]), 0))

    def _check_kwargs(self, kwargs: JsonObject, param: str) -> None:
        if clashes := self.reserved & kwargs.keys():
            raise RequestError("Foreword sets this variable itself. Remove it.", f"{param}.{min(clashes)}")

    def _settings(self, request: ChatFields, notes: list[str]) -> JsonObject:
        """The template's variables, apart from the conversation itself."""
        if request.continue_final_message and request.add_generation_prompt:
            raise RequestError("it cannot be true together with add_generation_prompt.", "continue_final_message")
        if request.functions:
            raise RequestError("this older field is not supported. Send the definitions in tools.", "functions")
        settings = {}
        if kwargs := request.chat_template_kwargs:
            self._check_kwargs(kwargs, "chat_template_kwargs")
            settings = {name: value for name, value in kwargs.items() if name in self._reads}
            if len(settings) < len(kwargs):
                notes.append("chat_template_kwargs: the chat template does not read all of these.")
        if effort := request.reasoning_effort:
            if "reasoning_effort" in self._reads:
                settings["reasoning_effort"] = effort
            elif effort == "none" and "enable_thinking" in self._reads:
                settings.setdefault("enable_thinking", False)
            else:
                notes.append("reasoning_effort: the chat template does not read it.")
        settings["add_generation_prompt"] = not request.continue_final_message and (
            request.add_generation_prompt is not False
        )
        return settings

    def _verdict(self, conversation: Conversation, settings: JsonObject, rendering: Rendering) -> Verdict:
        request = rendering.request
        tool_count = len(request.tools or ())
        document_keys = tuple(map(tuple, request.documents or ()))
        settings_json = msgspec.json.encode(settings)
        setting = (settings_json, request.continue_final_message, request.tools is None, tool_count, document_keys)
        key = (setting, *conversation.shapes)
        if verdict := self._verdicts.get(key):
            return verdict

        witness = Witness(self.prober.traits)
        for shape in conversation.shapes:
            witness.add(Shape(*shape))
        variables = rendering.variables.copy()
        if tool_count:
            variables["tools"] = witness.tools(tool_count)
        if document_keys:
            variables["documents"] = witness.documents(document_keys)
        tagged: Callable[[Any], Any] = tag_final_message if request.continue_final_message else list
        try:
            verdict = witness.verdict(lambda messages: self._text({**variables, "messages": tagged(messages)}, request))
        except RequestError:
            return witness.verdict_from_trace(self.traced(rendering))
        entries = len(key) + len(verdict.notes) + len(verdict.lost)
        self._verdicts.put(key, verdict, _BYTES_PER_ENTRY * entries + len(repr(key)))
        return verdict

    def _lose(self, paths: list[str], conversation: Conversation) -> tuple[str, ...]:
        if self._options.allow_dropped_content:
            return tuple(f"{path}: lost, as the chat template has no place for it." for path in paths)
        raise RequestError(
            f"this model's chat template has no place for {way_out(paths[0], conversation.messages)}, "
            "or use another template. To drop it instead, load the model with permissive (--permissive).",
            "tools" if paths[0] == "tools[0]" else "documents" if paths[0] == "documents[0]" else paths[0],
            "content_dropped",
        )

    def _blamed(self, error: TemplateError, conversation: Conversation) -> RequestError:
        """A template's own error names no field. Arguments that are not an object are a common cause."""
        for index, message in enumerate(conversation.messages):
            for position, call in enumerate(message.get("tool_calls", ())):
                if self.prober.traits.arguments == "object" and type(call["function"]["arguments"]) is not dict:
                    path = f"messages[{index}].tool_calls[{position}].function.arguments"
                    return RequestError("this model's chat template needs them to be a whole JSON object.", path)
        return error
