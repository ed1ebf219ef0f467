"""One row to its ids, mask and counts. Files and Ray both come through here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from foreword.batch.conversations import Place, read_request
from foreword.batch.settings import Settings, refuse_clash
from foreword.errors import ForewordError, RequestError
from foreword.protocol.requests import ChatRequest, JsonObject

if TYPE_CHECKING:
    from foreword.inputs.prompt import Prompt
    from foreword.origins.tokens import ChatOrigins

A = TypeVar("A")
B = TypeVar("B")
# Rows take each step together, while its code is in the processor's cache. Few, as a prompt may hold media.
_ROWS_AT_ONCE = 32


@dataclass(slots=True)
class Tokenized:
    input_ids: NDArray[np.uint32]
    num_tokens: int
    assistant_masks: NDArray[np.int8] | None = None
    num_assistant_tokens: int = 0
    notes: str = ""


class Transform:
    def __init__(self, settings: Settings) -> None:
        from foreword.frontend import Frontend  # a process that only reads and writes does without it

        self._settings = settings
        self._added = list(settings.added.values())
        self._front = Frontend.load(settings.model, **settings.load_options)

    def __call__(self, rows: Sequence[JsonObject | str], *, is_json: bool = False) -> list[Tokenized | str]:
        """For each row the result, or the reason why there is none. A reader's reason is passed on.

        `is_json` says that the rows hold JSON values only, which spares a copy.
        """
        results: list[Tokenized | str] = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            read = _each(partial(self._read, is_json=is_json), rows[start : start + _ROWS_AT_ONCE])
            results += _each(self._tokenized, _each(self._rendered, read))
        return results

    def _read(self, row: JsonObject, is_json: bool) -> tuple[Place, ChatRequest | JsonObject]:
        refuse_clash(row, self._added)
        request, place = read_request(row, self._settings.column)
        if self._settings.truncate is not None:
            request |= {"truncate_prompt_tokens": self._settings.truncate, "truncation_side": "right"}
        return place, _typed(request) if is_json else request

    def _rendered(self, read: tuple[Place, ChatRequest | JsonObject]) -> tuple[Place, "Prompt"]:
        return read[0], self._front.chat(read[1])

    def _tokenized(self, rendered: tuple[Place, "Prompt"]) -> Tokenized:
        place, prompt = rendered
        result = Tokenized(prompt.token_ids, len(prompt.token_ids))
        if self._settings.mask:
            result.assistant_masks = mask = _weighted_mask(prompt, cast(ChatRequest, prompt.request).messages)
            result.num_assistant_tokens = int(np.count_nonzero(mask))
        if self._settings.notes:
            result.notes = "\n".join(map(place.in_row, prompt.notes))
        return result


def _each(step: Callable[[A], B], items: Sequence[A | str]) -> list[B | str]:
    """An item that fails becomes its reason. Once a row is read, its item begins with its place."""
    results: list[B | str] = []
    for item in items:
        try:
            results.append(item if isinstance(item, str) else step(item))
        except ForewordError as error:
            results.append(item[0].in_row(str(error)) if isinstance(item, tuple) else str(error))
        except RecursionError:
            results.append("The row is nested too deeply.")
    return results


def _typed(request: JsonObject) -> ChatRequest | JsonObject:
    try:
        return msgspec.convert(request, ChatRequest)
    except msgspec.ValidationError:
        return request  # the front end is laxer, and names the field


def _weighted_mask(prompt: "Prompt", messages: list[JsonObject]) -> NDArray[np.int8]:
    """In OpenAI's fine-tuning files, `"weight": 0` on a reply means that it is not to be learnt."""
    unweighted = set()
    for index, message in enumerate(messages):
        if message.get("weight") not in (None, 1) and message["role"] == "assistant":
            if message["weight"] != 0:
                raise RequestError("it must be 0 or 1.", f"messages[{index}].weight")
            unweighted.add(index)
    mask = cast("ChatOrigins", prompt.origins).mask_without(unweighted) if unweighted else prompt.assistant_mask
    return mask.astype(np.int8)
