"""Every kind of prompt goes through here: media are expanded, then the length rules apply."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from foreword.checkpoint import Checkpoint
from foreword.errors import RequestError
from foreword.inputs import length
from foreword.inputs.embeds import read_embeds
from foreword.inputs.given import Given
from foreword.inputs.prompt import Expansion, Fit, Prompt
from foreword.inputs.sampling import check_token_ids
from foreword.media import SentMedia
from foreword.media.expander import Expander, Reencode
from foreword.protocol.parsing import parse_request
from foreword.protocol.requests import CompletionRequest, JsonObject, PromptRequest, TokenizeRequest
from foreword.tokenizer import ControlTokens, TokenIds, Tokenizer, surround

TextRequest = CompletionRequest | TokenizeRequest
_NO_IDS = np.zeros(0, np.uint32)
_NO_IDS.setflags(write=False)


class Preparer:
    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        media: Expander,
        context: int | None,
        decoder_start: int | None,
        takes_embeds: bool,
    ) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = tokenizer
        self._media = media
        self._context = context
        self._decoder_start = decoder_start
        self._takes_embeds = takes_embeds
        self._side = checkpoint.truncation_side
        self.vocab_size = max(tokenizer.vocab_size, checkpoint.vocab_size)
        self.is_encoder_decoder = checkpoint.is_encoder_decoder

    def prepare(self, given: Given, request: TextRequest, *, counting: bool = False) -> Prompt:
        if given.cache_salt is not None:
            salt = parse_request({"cache_salt": given.cache_salt}, CompletionRequest).cache_salt
            request = msgspec.structs.replace(request, cache_salt=salt)
        if self.is_encoder_decoder and not counting:
            return self._pair(given, request)
        if given.is_pair:
            raise RequestError("this model has no encoder. Send one prompt.", given.param)
        prompt = self._single(given, request, request.add_special_tokens is not False, counting)
        if self._checkpoint.only_encodes and not counting:
            length.check_encoder(prompt.length, self._context, given.param)
        elif not counting:
            length.check_context(prompt.length, request, self._context, given.param)
        return prompt

    def _single(self, given: Given, request: TextRequest, add_special_tokens: bool, counting: bool) -> Prompt:
        reencode = None
        if given.embeds is not None:
            return self._embeds(given, request)
        if given.text is None:
            prompt, add_special_tokens = Prompt(None, self._checked_ids(given), request), False
        else:
            self._tokenizer.require(given.param)
            is_lower = self._checkpoint.lower_cases if request.do_lower_case is None else request.do_lower_case
            text = given.text.lower() if is_lower else given.text
            if not counting:
                length.refuse_hopeless(text, self._tokenizer, request, self._context, given.param)
            prompt, reencode = Prompt(text, self._encode(text, request), request), partial(self._surrounded, text)
            is_changed = is_lower or given.media or request.split_special_tokens
            if not is_changed and request.truncate_prompt_tokens is None:
                prompt.for_other_texts = lambda: partial(self._short_text_ids, add_special_tokens)
        if given.media:
            self.expand(prompt, given.media, given.processor_options, given.io_options, reencode)
        self.fit(prompt, add_special_tokens)
        return prompt

    def _short_text_ids(self, add_special_tokens: bool, request: Any) -> tuple[str, list[int] | TokenIds] | None:
        ids = self._tokenizer.encode_cheaply(request.prompt)
        before, after = self._tokenizer.affixes if add_special_tokens else ([], [])
        if before and list(ids[: len(before)]) == before:
            return None
        if before or after:
            ids = before + ids + after if isinstance(ids, list) else _between(before, ids, after)
        return request.prompt, ids

    def _encode(self, text: str, request: TextRequest) -> TokenIds:
        if request.split_special_tokens:
            return self._tokenizer.encode_guarded(text, self._tokenizer.special, [])
        return self._tokenizer.encode(text)

    def _surrounded(self, text: str, around: dict[str, list[tuple[str, str]]]) -> TokenIds:
        tokens = ControlTokens(dict.fromkeys(around, 0), 1)
        return self._tokenizer.encode(surround(text, tokens.find(text), around)[0])

    def _checked_ids(self, given: Given) -> TokenIds:
        try:
            ids = np.array(given.ids)
        except (ValueError, TypeError, RuntimeError):
            ids = np.array(None)
        if ids.ndim != 1 or (ids.size and (ids.dtype.kind not in "iu" or ids.min() < 0)):
            raise RequestError("it must be a text, or a list of token ids that are not negative.", given.param)
        if self.vocab_size > 1 or ids.max(initial=0) >= 1 << 32:  # without a tokenizer or a config, it is unknown
            check_token_ids([int(ids.max(initial=0))], self.vocab_size, given.param)
        return ids.astype(np.uint32)

    def _embeds(self, given: Given, request: PromptRequest) -> Prompt:
        param = given.param if "embeds" in given.param else f"{given.param}.prompt_embeds"
        if not self._takes_embeds:
            raise RequestError("it needs enable_prompt_embeds (--enable-prompt-embeds).", param)
        if self.is_encoder_decoder or given.media:
            raise RequestError("it cannot be used with media, or with an encoder-decoder model.", param)
        embeds = read_embeds(given.embeds, self._checkpoint.hidden_size, param)
        kept = length.kept(len(embeds), 0, request, self._context, self._side)
        prompt = Prompt(None, _NO_IDS, request, embeds=embeds[kept])
        _note_cut(prompt, len(embeds) - prompt.length)
        return prompt

    def _pair(self, given: Given, request: TextRequest) -> Prompt:
        own = given.decoder
        if own and own.media:
            raise RequestError("media go in the encoder's prompt.", own.param)
        if self._checkpoint.encodes_audio:
            if len(given.media) != 1 or (given.is_pair and (given.text or given.ids is not None)):
                raise RequestError("this model's encoder takes one audio item, and its decoder the text.", given.param)
            own = own if given.is_pair else replace(given, media=[])
            given = replace(given, text=None, ids=[])
        encoder = self._single(given, request, request.add_special_tokens is not False, False)
        if not encoder.media or encoder.length:
            length.check_encoder(encoder.length, self._context, given.param)
        whole = msgspec.structs.replace(request, truncate_prompt_tokens=None)
        decoder = self._single(own, whole, False, False) if own else Prompt(None, _NO_IDS, request)
        return self.with_encoder(decoder, encoder)

    def with_encoder(self, decoder: Prompt | None, encoder: Prompt) -> Prompt:
        decoder, start = decoder or Prompt(None, _NO_IDS, encoder.request), self._decoder_start
        if start is None:
            raise RequestError("this model's config names no token to start its decoder.", "decoder_prompt")
        ids = decoder.token_ids.tolist() or [start, *self._checkpoint.forced_decoder_ids]
        # An audio model's start token comes after any text that is given as context.
        if start not in (ids if self._checkpoint.encodes_audio else ids[:1]):
            ids.insert(0, start)
        decoder.token_ids = np.array(ids, np.uint32)
        decoder.token_ids.setflags(write=False)
        decoder.encoder, decoder.request = encoder, encoder.request
        decoder.note_sources += encoder.note_sources
        length.check_context(len(ids), decoder.request, self._context, "decoder_prompt")
        return decoder

    def expand(
        self,
        prompt: Prompt,
        sent: Sequence[SentMedia],
        options: JsonObject | None,
        io_options: JsonObject | None,
        reencode: Reencode | None,
    ) -> None:
        media, ids = self._media, prompt.token_ids
        prompt.token_ids, prompt.media = media.expand(ids, sent, options, io_options, prompt.cache_salt, reencode)
        kinds = {it.modality for it in sent}
        params = {kind: iter([it.param for it in sent if it.modality == kind]) for kind in kinds}
        in_order = [next(params[item.modality]) for item in prompt.media]
        prompt.expansion = Expansion(ids, prompt.media, in_order, partial(self._placeholders, kinds))
        if not self.is_encoder_decoder and not all(item.length for item in prompt.media):
            raise RequestError("this model's processor has no placeholder for it.", sent[0].param)
        prompt.batch_axes = lambda: media.pipeline().processor.batch_axes

    def _placeholders(self, kinds: Iterable[str]) -> list[int]:
        tokens = map(self._media.pipeline().processor.placeholder, kinds)
        return [id for token in tokens if token and (id := self._tokenizer.token_id(token)) is not None]

    def fit(self, prompt: Prompt, add_special_tokens: bool) -> None:
        """Add the tokenizer's special tokens, and truncate as asked, sparing those and the media."""
        ids = prompt.token_ids
        if add_special_tokens or prompt.request.truncate_prompt_tokens is not None:
            before, after = self._tokenizer.affixes if add_special_tokens else ([], [])
            first = len(before) if ids[: len(before)].tolist() == before else 0  # BOS is never doubled
            kept = length.kept(len(ids) - first, len(before) + len(after), prompt.request, self._context, self._side)
            start, stop = first + kept.start, first + kept.stop
            if any(item.length and (item.offset < start or item.offset + item.length > stop) for item in prompt.media):
                raise RequestError("it would cut an image, audio or video. Raise it.", "truncate_prompt_tokens")
            prompt.fit = Fit(prompt.text, ids, start, stop, len(before))
            if prompt.media:
                prompt.media = tuple(replace(item, offset=item.offset - start + len(before)) for item in prompt.media)
            if before or after or stop - start < len(ids):
                prompt.token_ids = _between(before, ids[start:stop], after)
            if cut := len(ids) - first - (stop - start):
                prompt.text = prompt.text and self._tokenizer.decode(prompt.token_ids.tolist())
                _note_cut(prompt, cut)
        prompt.token_ids.setflags(write=False)


def _between(before: list[int], ids: TokenIds, after: list[int]) -> TokenIds:
    return np.concatenate([before, ids, after], dtype=np.uint32, casting="unsafe")


def _note_cut(prompt: Prompt, count: int) -> None:
    if count:
        prompt.note_sources += (lambda: [f"truncate_prompt_tokens: {count} tokens were cut."],)
