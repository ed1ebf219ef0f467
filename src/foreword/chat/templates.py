"""A model's chat templates, and the choice among them."""

from collections.abc import Mapping
from functools import lru_cache

from foreword.chat.markup import possible_controls
from foreword.chat.renderer import ChatOptions, Renderer
from foreword.chat.turns import Turns
from foreword.errors import LoadError, RequestError
from foreword.protocol.requests import ChatFields
from foreword.tokenizer import ControlTokens, ResumingEncoder, Tokenizer

_REQUEST_TEMPLATES_KEPT = 8


class ChatTemplates:
    def __init__(
        self,
        texts: Mapping[str, str],
        tokenizer: Tokenizer,
        special_tokens: dict[str, str],
        options: ChatOptions,
        *,
        trust_requests: bool,
    ) -> None:
        self._tokenizer = tokenizer
        self._special_tokens = special_tokens
        self._options = options
        self._trust_requests = trust_requests
        self.candidates = possible_controls(tokenizer, special_tokens.values())
        self.named = {name: self._renderer(text) for name, text in texts.items()}
        special = {text for text, token in tokenizer.added.items() if token.special or text in special_tokens.values()}
        self.controls = self._controls(special.union(*(renderer.markup for renderer in self.named.values())))
        self.turns = Turns(ResumingEncoder(tokenizer, self.controls))
        for renderer in self.named.values():
            renderer.use_controls(self.controls, self.turns)
        self._from_request = lru_cache(maxsize=_REQUEST_TEMPLATES_KEPT)(self._compile_from_request)

    def _renderer(self, text: str, *, is_watched: bool = False) -> Renderer:
        return Renderer(
            text, self._tokenizer, self._special_tokens, self.candidates, self._options, is_watched=is_watched
        )

    def _controls(self, tokens: set[str]) -> ControlTokens:
        return ControlTokens({token: self.candidates.ids[token] for token in tokens}, self._tokenizer.vocab_size)

    def _compile_from_request(self, text: str) -> Renderer:
        try:
            renderer = self._renderer(text, is_watched=True)
        except LoadError as error:
            raise RequestError(str(error), "chat_template", "template_error") from None
        if renderer.markup <= self.controls.tokens:
            renderer.use_controls(self.controls, self.turns)
        else:
            controls = self._controls(renderer.markup | self.controls.tokens)
            renderer.use_controls(controls, Turns(ResumingEncoder(self._tokenizer, controls), max_bytes=0))
        return renderer

    def choose(self, request: ChatFields) -> Renderer:
        if (wanted := request.chat_template) is not None:
            if wanted in self.named:
                return self.named[wanted]
            if not self._trust_requests:
                raise RequestError(
                    "a template inside a request is refused unless the model is loaded with "
                    "trust_request_chat_template (--trust-request-chat-template).",
                    "chat_template",
                )
            return self._from_request(wanted)
        if request.tools is not None and "tool_use" in self.named:
            return self.named["tool_use"]
        if "default" in self.named:
            return self.named["default"]
        if self.named:
            raise RequestError(f"this model has no default; name one of {', '.join(self.named)}.", "chat_template")
        raise RequestError(
            "this model has no chat template. Load it with one (--chat-template), or send a plain prompt.", "messages"
        )
