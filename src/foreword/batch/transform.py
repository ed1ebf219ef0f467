"""One row to its ids, mask and counts. Files and Ray both come through here."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from numpy.typing import NDArray

from foreword.batch.conversations import Place, read_request
from foreword.batch.settings import Settings, refuse_clash
from foreword.errors import ForewordError, RequestError
from foreword.protocol.requests import ChatRequest, JsonObject

if TYPE_CHECKING:
    from foreword.inputs.prompt import Prompt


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

    def __call__(self, row: JsonObject | str, *, is_json: bool = False) -> Tokenized | str:
        """The result, or the reason why there is none. A reader's reason is passed on.

        `is_json` says that the row holds JSON values only, which spares a copy.
        """
        if isinstance(row, str):
            return row
        place = Place("messages")
        try:
            refuse_clash(row, self._added)
            request, place = read_request(row, self._settings.column)
            return self._tokenized(request, place, is_json)
        except ForewordError as error:
            return place.in_row(str(error))
        except RecursionError:
            return "The row is nested too deeply."

    def _tokenized(self, request: JsonObject, place: Place, is_json: bool) -> Tokenized:
        if self._settings.truncate:
            request |= {"truncate_prompt_tokens": self._settings.truncate, "truncation_side": "right"}
        prompt = self._front.chat(_typed(request) if is_json else request, tensors=False)
        result = Tokenized(prompt.token_ids, len(prompt.token_ids))
        if self._settings.mask:
            result.assistant_masks = mask = _weighted_mask(prompt, request["messages"])
            result.num_assistant_tokens = int(np.count_nonzero(mask))
        if self._settings.notes:
            result.notes = "\n".join(map(place.in_row, prompt.notes))
        return result


def _typed(request: JsonObject) -> ChatRequest | JsonObject:
    try:
        return msgspec.convert(request, ChatRequest)
    except msgspec.ValidationError:
        return request  # the front end is laxer, and names the field


def _weighted_mask(prompt: "Prompt", messages: list[JsonObject]) -> NDArray[np.int8]:
    """In OpenAI's fine-tuning files, `"weight": 0` on a reply means that it is not to be learnt."""
    mask = prompt.assistant_mask.astype(np.int8)
    unweighted = set()
    for index, message in enumerate(messages):
        if message.get("weight") not in (None, 1) and message["role"] == "assistant":
            if message["weight"] != 0:
                raise RequestError("it must be 0 or 1.", f"messages[{index}].weight")
            unweighted.add(f"messages[{index}]")
    if not unweighted:
        return mask
    owned = [(span, span.source.partition(".")[0]) for span in prompt.spans if span.source.startswith("messages[")]
    for start, end in np.flatnonzero(np.diff(mask, prepend=0, append=0)).reshape(-1, 2):
        owners = {owner for span, owner in owned if span.start < end and start < span.end}
        if owners and owners <= unweighted:
            mask[start:end] = 0
        elif not owners or owners & unweighted:
            reason = "the reply cannot be told from another that is empty or shares its turn. Remove the weight."
            raise RequestError(reason, f"{min(owners & unweighted or unweighted)}.weight")
    return mask
