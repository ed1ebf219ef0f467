"""The one public class. The library, the CLI and the server all go through it."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, Self, overload

import msgspec

from foreword.answers import Answers, Derenderer
from foreword.chat.abilities import describe
from foreword.chat.renderer import ChatOptions
from foreword.chat.templates import ChatTemplates
from foreword.chat.traits import ContentFormat
from foreword.checkpoint import Checkpoint, locate, without_paths
from foreword.constraints.constraint import ConstraintFormat
from foreword.errors import RequestError
from foreword.formats.syntax import ReplyFormat
from foreword.inputs import length
from foreword.inputs.generate import generate_request, new_request_id
from foreword.inputs.given import Given, is_batch, read_given
from foreword.inputs.preparer import Preparer
from foreword.inputs.prompt import Prompt
from foreword.inputs.sampling import check_token_ids, sampling_params
from foreword.media import MediaLimits
from foreword.media.expander import Expander, Payload
from foreword.options import Options, media_options
from foreword.origins.explain import Explainer
from foreword.origins.extension import Extender
from foreword.origins.offsets import Ruler
from foreword.origins.stages import Stages
from foreword.origins.templates import TemplateTurns
from foreword.origins.tokens import ChatOrigins, Model, TextOrigins
from foreword.protocol.parsing import RawRequest, half_a_pair, invalid_text_error, parse_request, plain_values
from foreword.protocol.replies import DerenderChatRequest, DerenderCompletionRequest
from foreword.protocol.requests import (
    ChatFields,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    JsonObject,
    PromptRequest,
    TokenizeRequest,
    ids_below,
)
from foreword.protocol.responses import GenerateRequest, TokenizeResponse
from foreword.reply.replies import HOLD
from foreword.reply.reply import Reply
from foreword.tokenizer import TokenIds, Tokenizer


class Frontend:
    """Turns requests into what one model must be fed. Safe to share between threads."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, options: Options) -> None:
        self._checkpoint = checkpoint
        self._options = options
        self.tokenizer = tokenizer
        self.vocab_size = tokenizer.vocab_size
        self.config: Mapping[str, Any] = MappingProxyType(checkpoint.config)
        self.max_model_len = options.max_model_len or checkpoint.context_length
        self.sampling_defaults: Mapping[str, float] = MappingProxyType(checkpoint.sampling_defaults)
        self.chat_templates: Mapping[str, str] = MappingProxyType(checkpoint.templates)
        self.is_encoder_decoder = checkpoint.is_encoder_decoder

        named = checkpoint.special_tokens(tokenizer.added, lambda id: tokenizer.token_strings([id])[0])
        ids = {name: id for name, token in named.items() if (id := tokenizer.token_id(token)) is not None}
        eos = [ids["eos_token"]] if "eos_token" in ids else []
        start = ids.get("bos_token") if checkpoint.decoder_start_token_id is None else checkpoint.decoder_start_token_id
        self.special_tokens: Mapping[str, str] = MappingProxyType(named)
        self.special_token_ids: Mapping[str, int] = MappingProxyType(ids)
        self.eos_token_ids = tuple(dict.fromkeys([*eos, *checkpoint.eos_token_ids]))
        self.decoder_start_token_id = start if self.is_encoder_decoder else None
        self._valid_ids: Any = ids_below(self.vocab_size)

        # The stages, in the order in which a request meets them.
        self._templates = ChatTemplates(
            checkpoint.templates, tokenizer, named, options.chat, trust_requests=options.trust_request_chat_template
        )
        self._media = Expander(checkpoint.folder, checkpoint.config, tokenizer, options.media)
        self._preparer = Preparer(
            checkpoint, tokenizer, self._media, self.max_model_len, start, options.enable_prompt_embeds
        )
        self._answers = Answers(
            checkpoint, tokenizer, self._templates, self.eos_token_ids, options.reply_format, options.constraint_format
        )
        self._derenderer = Derenderer(self._answers, self._templates, self.completion)
        self.pieces = self._answers.pieces
        """The bytes of each token."""
        self._origins, self._explainer, self._extender = self._of_origins()

    def _of_origins(self) -> tuple[Model, Explainer, Extender]:
        """What spans, explanations and extension need: the stages themselves, without the limit on length."""
        vocab_size = self._preparer.vocab_size
        ends = {text for text, token in self.tokenizer.added.items() if token.id in self.eos_token_ids}
        model = Model(self.tokenizer, Ruler(self.tokenizer, self.pieces, vocab_size), TemplateTurns(ends))
        stages = Stages(
            partial(self._chat, counting=True),
            lambda request: self._prepare(Given("prompt", request.prompt), request, counting=True),
            self._finished,
            self.reply,
        )
        explainer = Explainer(stages, self.pieces, self._options.constraint_format)
        return model, explainer, Extender(stages, model, self._templates, vocab_size, self.max_model_len)

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        chat_template_content_format: ContentFormat = "auto",
        default_chat_template_kwargs: Mapping[str, Any] | None = None,
        max_model_len: int | None = None,
        call_format: str | ReplyFormat | None = None,
        constraint_format: ConstraintFormat = "auto",
        skip_tokenizer_init: bool = False,
        enable_prompt_embeds: bool = False,
        allowed_local_media_path: str | os.PathLike[str] | None = None,
        allowed_private_media_hosts: Sequence[str] = (),
        media_limits: MediaLimits | Mapping[str, float] | None = None,
        mm_processor_cache_gb: float = 1.0,
        mm_device_do_normalize: bool | None = None,
        trust_request_chat_template: bool = False,
        allow_control_tokens: bool = False,
        allow_dropped_content: bool = False,
        permissive: bool = False,
    ) -> Self:
        """Load a Hub id or a folder, without its weights. `docs/library.md` explains the options."""
        chat = ChatOptions(
            chat_template_content_format,
            plain_values(default_chat_template_kwargs or {}),
            allow_control_tokens or permissive,
            allow_dropped_content or permissive,
        )
        media = media_options(
            allowed_local_media_path,
            allowed_private_media_hosts,
            media_limits,
            mm_processor_cache_gb,
            mm_device_do_normalize,
        )
        options = Options(
            chat,
            max_model_len,
            trust_request_chat_template,
            call_format,
            constraint_format,
            enable_prompt_embeds,
            media,
        )
        checkpoint = Checkpoint.read(locate(model, revision))
        if chat_template is not None:
            checkpoint = checkpoint.with_template(chat_template)
        tokenizer = Tokenizer(None if skip_tokenizer_init else checkpoint.tokenizer_definition())
        front = cls(checkpoint, tokenizer, options)
        tokenizer.flag_special(front._templates.controls)
        return front

    def with_adapter(self, adapter: str | os.PathLike[str]) -> Self:
        """This model under a LoRA adapter, whose own tokenizer and template are used where it has them."""
        checkpoint = self._checkpoint.with_adapter(locate(adapter))
        if checkpoint == self._checkpoint:
            return self
        is_shared = checkpoint.tokenizer_file == self._checkpoint.tokenizer_file
        tokenizer = self.tokenizer if is_shared else Tokenizer(checkpoint.tokenizer_definition())
        front = type(self)(checkpoint, tokenizer, self._options)
        if not is_shared:
            tokenizer.flag_special(front._templates.controls)
        return front

    # From a request to a prompt.

    def chat(self, request: RawRequest | ChatRequest, *, tensors: bool = False) -> Prompt:
        """The prompt for an OpenAI chat request, as a dict or JSON. Media wait to be read, unless `tensors` is set."""
        parsed = parse_request(request, ChatRequest)
        prompt = self._chat(parsed, parsed.messages, counting=False)
        if self.is_encoder_decoder:
            length.check_encoder(prompt.length, self.max_model_len, "messages")
            return self._finished(self._preparer.with_encoder(None, prompt), tensors)
        length.check_context(len(prompt.token_ids), parsed, self.max_model_len, "messages")
        return self._finished(prompt, tensors)

    @overload
    def prepare(self, prompt: str | Sequence[int] | TokenIds | Mapping[str, Any], **options: Any) -> Prompt: ...
    @overload
    def prepare(self, prompt: Sequence[Any], **options: Any) -> list[Prompt]: ...
    def prepare(self, prompt: Any, **options: Any) -> Prompt | list[Prompt]:
        """A text, ids, embeddings, media or an encoder-decoder pair, or a list of such. See `docs/inputs.md`."""
        if unknown := options.keys() - CompletionRequest.__struct_fields__:
            raise RequestError("there is no such option.", min(unknown))
        request = parse_request(options, CompletionRequest)
        if not is_batch(prompt):
            return self._prepare(read_given(prompt, "prompt"), request)
        return [self._prepare(read_given(item, f"prompt[{index}]"), request) for index, item in enumerate(prompt)]

    def completion(self, request: RawRequest | CompletionRequest) -> list[Prompt]:
        """The prompts of an OpenAI completion request. Control tokens in the text keep their meaning."""
        parsed = parse_request(request, CompletionRequest)
        if parsed.suffix:
            raise RequestError("this field is not supported. Remove it.", "suffix")
        sent, embeds = parsed.prompt, parsed.prompt_embeds or []
        if not sent and not embeds:
            raise RequestError("send a text, a list of token ids, or a list of either.", "prompt")
        given = [Given("prompt_embeds", embeds=it) for it in ([embeds] if isinstance(embeds, str) else embeds)]
        if is_batch(sent):
            given += [read_given(item, f"prompt[{index}]") for index, item in enumerate(sent or ())]
        elif sent:
            given.append(read_given(sent, "prompt"))
        return [self._prepare(it, parsed) for it in given]

    def tokenize(self, request: RawRequest | TokenizeRequest) -> TokenizeResponse:
        """Count a `prompt` or `messages`: the ids of `completion` or `chat`, but also past the context length."""
        parsed = parse_request(request, TokenizeRequest)
        if parsed.messages is not None and parsed.prompt is None:
            prompt = self._chat(parsed, parsed.messages, counting=True)
        elif parsed.prompt is not None and parsed.messages is None:
            prompt = self._prepare(Given("prompt", parsed.prompt), parsed, counting=True)
        else:
            raise RequestError("send either prompt or messages.", "prompt")
        ids: Any = prompt.token_ids
        strings = self.tokenizer.token_strings(ids.tolist()) if parsed.return_token_strs else None
        return TokenizeResponse(len(ids), self.max_model_len, ids, strings)

    def _chat(self, request: ChatFields, messages: list[JsonObject], *, counting: bool) -> Prompt:
        self.tokenizer.require("messages")
        try:
            renderer = self._templates.choose(request)
            rendering = renderer.render(request, messages)
            if not counting:
                length.refuse_hopeless(rendering.text, self.tokenizer, request, self.max_model_len, "messages")
            encoded = renderer.encode(rendering)
        except UnicodeEncodeError:
            raise invalid_text_error(request) from None
        except (RecursionError, msgspec.EncodeError):
            raise RequestError("it is nested too deeply.", "messages") from None
        prompt = Prompt(rendering.text, encoded.ids, request, (partial(renderer.notes, rendering),), encoded)
        prompt.rendering, prompt.for_other_texts = rendering, partial(renderer.for_other_texts, rendering)
        prompt.find_origins = partial(ChatOrigins, self._origins, renderer, rendering, messages)
        if media := rendering.conversation.media:
            reencode = partial(renderer.encode_surrounded, rendering)
            self._preparer.expand(prompt, media, request.mm_processor_kwargs, request.media_io_kwargs, reencode)
        self._preparer.fit(prompt, bool(request.add_special_tokens))
        return prompt

    def _prepare(self, given: Given, request: CompletionRequest | TokenizeRequest, *, counting: bool = False) -> Prompt:
        try:
            prompt = self._preparer.prepare(given, request, counting=counting)
        except UnicodeEncodeError:
            raise half_a_pair(given.param) from None
        (prompt.encoder or prompt).find_origins = partial(TextOrigins, self._origins, given.param)
        return prompt if counting else self._finished(prompt, tensors=True)

    def _finished(self, prompt: Prompt, tensors: bool) -> Prompt:
        """The costly part comes last, once nothing else can refuse the request."""
        if prompt.encoder:
            prompt.find_origins = partial(TextOrigins, self._origins, "decoder_prompt")
        if constraint := self._answers.constraint(prompt):
            prompt.constraint = constraint
            prompt.note_sources += (constraint.notes,)
        for item in (prompt.encoder or prompt).media if tensors and _payload(prompt.request) != "none" else ():
            item.load(True)
        return prompt

    # To an engine, and back.

    def generate_request(self, prompt: Prompt, request_id: str | None = None) -> GenerateRequest:
        """The prompt with its sampling settings and media, as vLLM's render routes give it."""
        request_id = request_id or prompt.request.request_id or new_request_id()
        params = self.sampling_params(prompt.request, prompt.length)
        result = generate_request(prompt, request_id, params, self._options.constraint_format)
        if media := (prompt.encoder or prompt).media:
            result.features = self._media.features(media, _payload(prompt.request))
        return result

    def sampling_params(self, request: PromptRequest, prompt_length: int) -> JsonObject:
        """Those of `generate_request`, before tools and constraints have their say."""
        room = self.max_model_len and self.max_model_len - prompt_length
        return sampling_params(request, self.sampling_defaults, room, self._preparer.vocab_size)

    def reply(self, prompt: Prompt, *, state: str | None = None, hold: int = HOLD) -> Reply:
        """A parser for the model's reply to `prompt`. It resumes from `state`, if given one from `Reply.state`."""
        self.tokenizer.require("token_ids")
        return self._answers.reply(prompt.request, lambda: prompt.text, state, hold)

    def derender_chat(self, request: RawRequest | DerenderChatRequest) -> JsonObject:
        """An OpenAI chat response, or one chunk and the stream's state, from what an engine generated."""
        return self._derenderer.chat(parse_request(request, DerenderChatRequest))

    def derender_completion(self, request: RawRequest | DerenderCompletionRequest) -> JsonObject:
        return self._derenderer.completion(parse_request(request, DerenderCompletionRequest))

    def extend(
        self, prompt: Prompt, sampled_ids: Sequence[int] | TokenIds, new_messages: Sequence[JsonObject]
    ) -> Prompt:
        """The next turn's prompt, which begins with exactly the ids of `prompt` and then `sampled_ids`."""
        return self._extender.extend(prompt, sampled_ids, new_messages)

    # Looking at texts, prompts and the model.

    def encode(self, text: str, *, add_special_tokens: bool = True) -> TokenIds:
        """The ids of a plain text, in which control tokens keep their meaning."""
        if not isinstance(text, str):
            raise RequestError("it must be a string.", "text")
        request = TokenizeRequest(prompt=text, add_special_tokens=add_special_tokens)
        return self._prepare(Given("prompt", text), request, counting=True).token_ids

    def decode(self, token_ids: Sequence[int] | TokenIds) -> str:
        self.tokenizer.require("tokens")
        try:
            ids = msgspec.convert(token_ids, self._valid_ids)
        except msgspec.ValidationError:  # an array, or a fault to name
            ids = parse_request({"tokens": token_ids}, DetokenizeRequest).tokens
            check_token_ids(ids, self.vocab_size, "tokens")
        return self.tokenizer.decode(ids)

    def explain(self, request: RawRequest | ChatRequest | Prompt) -> JsonObject:
        """Each token of a request with its source, the mask, the notes, and the tokens spent on each message."""
        return self._explainer.explain(request)

    def diff(self, a: RawRequest | ChatRequest | Prompt, b: RawRequest | ChatRequest | Prompt) -> JsonObject:
        """The first token at which two requests differ, and the field behind it: why a prefix cache missed."""
        return self._explainer.diff(a, b)

    def info(self) -> JsonObject:
        """The model's limits and tokens, and what its template can and cannot do."""
        default = self._templates.named.get("default") or next(iter(self._templates.named.values()), None)
        return {
            "max_model_len": self.max_model_len,
            "vocab_size": self.vocab_size,
            "encoder": "fastokens" if self.tokenizer.is_fast else "tokenizers",
            "special_tokens": dict(self.special_tokens),
            "special_token_ids": dict(self.special_token_ids),
            "eos_token_ids": list(self.eos_token_ids),
            "sampling_defaults": dict(self.sampling_defaults),
            "templates": list(self.chat_templates),
            "template": describe(self._templates, default) if default else None,
            "replies": self._answers.describe(),
            "extension": self._extender.describe(),
        }

    def tokenizer_info(self) -> JsonObject:
        """The tokenizer's config with the template in use, and without local paths."""
        config = without_paths(self._checkpoint.tokenizer_config, self.tokenizer.added)
        templates = dict(self.chat_templates)
        return {
            **config,
            **self.special_tokens,
            "tokenizer_class": config.get("tokenizer_class") or "PreTrainedTokenizerFast",
            "added_tokens_decoder": {str(token.id): text for text, token in self.tokenizer.added.items()},
            "chat_template": templates if templates.keys() - {"default"} else templates.get("default"),
        }

    def media_cache_stats(self) -> JsonObject:
        """Requests, queries, hits and whether it was cleared: in total, and since this was last called."""
        return self._media.cache.stats()

    def clear_media_cache(self) -> None:
        self._media.cache.clear()

    def cache_stats(self) -> dict[str, tuple[int, int]]:
        """The hits and queries of each cache so far."""
        turns = self._templates.turns
        return {"turn": (turns.hits, turns.queries), "media": self._media.cache.hits_and_queries}


def _payload(request: PromptRequest) -> Payload:
    return request.mm_payload or ("none" if request.return_mm_kwargs is False else "tensors")
