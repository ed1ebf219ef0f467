"""The origins of one prompt's tokens, carried through media expansion and truncation. All is worked out when read."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from foreword.chat.guard import genuine_occurrences
from foreword.chat.renderer import Renderer, Rendering
from foreword.errors import RequestError
from foreword.inputs.prompt import Mask, Prompt, Span
from foreword.origins.joints import ends_with_token
from foreword.origins.markup import Opening, TurnMarkup
from foreword.origins.offsets import Offsets, Ruler, covering, with_media
from foreword.origins.sources import TEMPLATE, Stretch, stretches
from foreword.origins.templates import Learned, TemplateTurns
from foreword.origins.turns import TracedTurns, generated, no_mask
from foreword.protocol.requests import JsonObject
from foreword.tokenizer import ControlTokens, Occurrence, Tokenizer

Array = TypeVar("Array", bound=NDArray[Any])
_LONGEST_REST = 256  # characters that a message may add to a generation prompt


@dataclass(frozen=True, slots=True)
class Model:
    """What the origins of all of a model's prompts share."""

    tokenizer: Tokenizer
    ruler: Ruler
    turns: TemplateTurns


def spans_from(labels: NDArray[np.int64], names: Sequence[str], offsets: Offsets | None) -> tuple[Span, ...]:
    """One span for each run of tokens with the same label, which is an index of `names`."""
    if not len(labels):
        return ()
    cuts = np.flatnonzero(labels[1:] != labels[:-1]) + 1
    starts, ends = np.concatenate(([0], cuts)), np.concatenate((cuts, [len(labels)]))
    offsets = np.zeros((len(labels), 2), np.int64) if offsets is None else offsets
    columns = (column.tolist() for column in (starts, ends, offsets[starts, 0], offsets[ends - 1, 1]))
    return tuple(map(Span, *columns, [names[label] for label in labels[starts].tolist()]))


class TextOrigins:
    """Of a prompt that was given as one text, or as ids."""

    def __init__(self, model: Model, param: str, prompt: Prompt) -> None:
        self._model = model
        self._param = param
        self._final_text, self._final_ids = prompt.text if prompt.encoder is None else None, prompt.token_ids
        self._fit, self._expansion = (prompt.fit, prompt.expansion) if prompt.encoder is None else (None, None)
        self._text = self._fit.text if self._fit else self._final_text
        self._expanded = self._fit.ids if self._fit else self._final_ids
        self._ids = self._expansion.ids if self._expansion else self._expanded

    @cached_property
    def token_offsets(self) -> Offsets | None:
        if self._text is None or self._final_text is None:
            return None
        if self._fit and self._final_text is not self._text:
            offsets = self._model.ruler.of_decoded(self._final_text, self._final_ids)
        else:
            offsets = self._fitted(self._placed(self._encoded_offsets), 0, len(self._text))
        offsets.setflags(write=False)
        return offsets

    @property
    def source_offsets(self) -> Offsets | None:
        return None if self._text is None or self._expansion else self._fitted(self._encoded_offsets, 0, 0)

    @cached_property
    def spans(self) -> tuple[Span, ...]:
        labels, names = self.labels()
        return spans_from(self._fitted(labels, 0, 0), names, self.token_offsets)

    @property
    def assistant_mask(self) -> Mask:
        raise no_mask("only a chat request has turns. Send messages", self._param)

    def labels(self) -> tuple[NDArray[np.int64], list[str]]:
        """For each token before truncation, an index into a list of sources, of which the first is the template."""
        codes = {TEMPLATE: 0}
        labels = self._text_labels(codes)
        for item, param in zip(self._expansion.media, self._expansion.params, strict=True) if self._expansion else ():
            labels[item.offset : item.offset + item.length] = codes.setdefault(param, len(codes))
        return labels, list(codes)

    def _text_labels(self, codes: dict[str, int]) -> NDArray[np.int64]:
        return np.full(len(self._expanded), codes.setdefault(self._param, 1))

    @cached_property
    def _encoded_offsets(self) -> Offsets:
        return self._model.ruler.of_encoded(self._text or "", self._ids, self._guarding)

    def _guarding(self) -> tuple[ControlTokens, Sequence[Occurrence]]:
        return self._model.tokenizer.special, []

    def _placed(self, offsets: Offsets) -> Offsets:
        if (expansion := self._expansion) is None:
            return offsets
        media = [item for item in expansion.media if item.length]
        return with_media(offsets, self._ids, self._expanded, media, expansion.placeholders())

    def _fitted(self, values: Array, before: int, after: int) -> Array:
        """The values of the tokens that truncation keeps, between those for the tokenizer's special tokens."""
        if (fit := self._fit) is None:
            return values
        result: Any = np.full((len(self._final_ids), *values.shape[1:]), after, values.dtype)
        result[: fit.added] = before
        result[fit.added : fit.added + fit.stop - fit.start] = values[fit.start : fit.stop]
        return result  # type: ignore[no-any-return]


class ChatOrigins(TextOrigins):
    def __init__(
        self, model: Model, renderer: Renderer, rendering: Rendering, sent: list[JsonObject], prompt: Prompt
    ) -> None:
        super().__init__(model, "messages", prompt)
        self._renderer = renderer
        self._rendering = rendering
        self._sent = sent
        self._is_all_markup = prompt.encoded is not None and prompt.encoded.weight == rendering.tally

    @cached_property
    def traced(self) -> str:
        traced = self._renderer.traced(self._rendering)
        if len(traced) != len(self._text or ""):  # a template may print the time, so only the length must hold
            raise RequestError("they have changed since the prompt was made. Make it again.", "messages", "no_origins")
        return traced

    @cached_property
    def stretches(self) -> list[Stretch]:
        return stretches(self.traced, self._rendering, self._sent, self._renderer.controls)

    @cached_property
    def tight_offsets(self) -> Offsets:
        """Before truncation, and without the white space that some added tokens swallow."""
        return self._placed(self._model.ruler.without_stripped(self._text or "", self._ids, self._encoded_offsets))

    @cached_property
    def assistant_mask(self) -> Mask:
        return self.mask_without(())

    def mask_without(self, replies: Container[int]) -> Mask:
        """The mask of all but the messages at these positions."""
        mask = np.zeros(len(self._expanded), np.bool_)
        for reply, first, last in self._generated():
            if reply not in replies:
                mask[first:last] = True
        for item in self._expansion.media if self._expansion else ():
            mask[item.offset : item.offset + item.length] = False
        mask = self._fitted(mask, False, False)
        mask.setflags(write=False)
        return mask

    def end_of_turn(self, index: int) -> tuple[int, int] | None:
        """Where a reply's own text ends, and its closing token. None unless all later messages come after that."""
        turns = TracedTurns(self.traced, self._rendering.conversation.messages, self.learned().markup)
        own = [run for run in turns.runs if run.index == index]
        later = [run.start for run in turns.runs if run.index > index]
        found = turns.ending(own[-1], min(later, default=len(self.traced))) if own else None
        if found is None or not ends_with_token((self._text or "")[found[0] : found[1]], self._renderer.controls):
            return None
        return own[-1].end, found[1]

    def learned(self) -> Learned:
        return self._model.turns.of(self._renderer, self._rendering, self._model.ruler)

    def _generated(self) -> list[tuple[int, int, int]]:
        """Each turn's message and its range of tokens, before truncation."""
        rendering = self._rendering
        messages = rendering.conversation.messages
        if not any(message["role"] == "assistant" for message in messages):
            return []
        learned = self.learned()
        changed = {} if learned.switches is None else self._changed_openings(learned.markup, learned.switches)
        plan = None if rendering.request.continue_final_message else learned.steps.plan(rendering)
        if plan and learned.counter and self._is_all_markup and not changed:
            counted = learned.counter.generated(self._expanded, plan)
            if counted is not None:
                return counted
        text = self._text or ""
        turns = (plan and learned.steps.turns(text, plan)) or TracedTurns(self.traced, messages, learned.markup).turns()
        for at, turn in enumerate(turns if changed else ()):
            if turn.opening and (opening := changed.get(turn.message)) and opening.stem == turn.opening.stem:
                turns[at] = turn._replace(opening=opening)
        return covering(self.tight_offsets, generated(text, turns))

    def _changed_openings(self, markup: TurnMarkup, switches: frozenset[str]) -> dict[int, Opening]:
        """By reply, the generation prompts that earlier messages changed. Each costs a render, so most are spared."""
        messages = self._rendering.conversation.messages
        replies = [at for at, message in enumerate(messages) if at and message["role"] == "assistant"]
        asked = (str(it.get("content")) for it in messages if it["role"] in ("system", "developer", "user"))
        has_switch = any(switch in text for text in asked for switch in switches)
        if not replies or not (has_switch or self._changed_opening(markup, replies[-1])):
            return {}
        return {at: opening for at in replies if (opening := self._changed_opening(markup, at))}

    def _changed_opening(self, markup: TurnMarkup, index: int) -> Opening | None:
        variables = self._rendering.variables
        history = variables["messages"][:index]
        usual = markup.opening(history[-1]["role"])
        if usual is None or not usual.stem:
            return None
        try:
            lead = self._renderer.template.render({**variables, "messages": history, "add_generation_prompt": True})
        except RequestError:
            return None
        at = lead.rfind(usual.stem, -len(usual.stem + usual.rest) - _LONGEST_REST)
        rest = lead[at + len(usual.stem) :]
        is_changed = at >= 0 and rest != usual.rest and not markup.end_of_text.search(rest)
        return Opening(usual.stem, rest) if is_changed else None

    def _text_labels(self, codes: dict[str, int]) -> NDArray[np.int64]:
        """A token that holds any of the request's characters is the request's."""
        offsets, found = self.tight_offsets, self.stretches
        starts = np.array([*(start for start, _, _ in found), len(self._text or "") + 1])
        labels = np.array([*(codes.setdefault(source, len(codes)) for _, _, source in found), 0])
        nearest = np.searchsorted([end for _, end, _ in found], offsets[:, 0], "right")
        return np.where(starts[nearest] < offsets[:, 1], labels[nearest], 0)

    def _guarding(self) -> tuple[ControlTokens, Sequence[Occurrence]]:
        renderer, messages = self._renderer, self._rendering.variables["messages"]
        genuine, _ = genuine_occurrences(self.traced, messages, renderer.controls, lambda: renderer.markers)
        return renderer.controls, genuine
