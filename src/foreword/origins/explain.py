"""Explains one prompt, and why two prompts part."""

from bisect import bisect_right
from collections import Counter

from foreword.constraints.constraint import ConstraintFormat
from foreword.errors import RequestError
from foreword.inputs.prompt import Prompt
from foreword.media import MediaItem
from foreword.origins.offsets import common_length
from foreword.origins.sources import TEMPLATE, owner
from foreword.origins.stages import Stages
from foreword.protocol.parsing import RawRequest, parse_request
from foreword.protocol.requests import ChatRequest, JsonObject, TokenizeRequest
from foreword.reply.pieces import Pieces

Explained = RawRequest | ChatRequest | Prompt

# The fields that change what a template writes, or which of it is kept.
_SETTINGS = (
    "chat_template",
    "chat_template_kwargs",
    "reasoning_effort",
    "add_special_tokens",
    "truncate_prompt_tokens",
    "truncation_side",
    "add_generation_prompt",
    "continue_final_message",
)


class Explainer:
    def __init__(self, stages: Stages, pieces: Pieces, form: ConstraintFormat) -> None:
        self._stages = stages
        self._pieces = pieces
        self._form = form

    def explain(self, request: Explained) -> JsonObject:
        return _explain(self._prompt(request), self._pieces, self._form)

    def diff(self, a: Explained, b: Explained) -> JsonObject:
        return _diff(self._side(a, "a"), self._side(b, "b"), self._pieces)

    def _side(self, request: Explained, name: str) -> Prompt:
        try:
            return self._prompt(request)
        except RequestError as error:
            raise error.at(f"{name}.{error.param}" if error.param else name) from None

    def _prompt(self, request: Explained) -> Prompt:
        """Also past the context length, where it matters most to see what takes the room."""
        if isinstance(request, Prompt):
            return request
        parsed = request if isinstance(request, ChatRequest) else parse_request(request, TokenizeRequest)
        if parsed.messages is not None:
            return self._stages.finish(self._stages.chat(parsed, parsed.messages), False)
        if isinstance(parsed, TokenizeRequest) and parsed.prompt is not None:
            return self._stages.finish(self._stages.text(parsed), False)
        raise RequestError("this field is required.", "messages")


def _explain(prompt: Prompt, pieces: Pieces, form: ConstraintFormat) -> JsonObject:
    fed = prompt.encoder or prompt
    ids = fed.token_ids.tolist()
    texts = {token_id: _display(token_id, pieces) for token_id in set(ids)}
    usage: Counter[str] = Counter()
    for span in fed.spans:
        usage[owner(span.source)] += span.end - span.start
    try:
        mask, mask_error = fed.assistant_mask.astype(int).tolist(), None
    except RequestError as error:
        mask, mask_error = None, error.message
    return {
        "text": fed.text,
        "token_ids": ids,
        "token_texts": [texts[token_id] for token_id in ids],
        "spans": [span._asdict() for span in fed.spans],
        "assistant_mask": mask,
        "mask_error": mask_error,
        "notes": list(prompt.notes),
        "usage": [{"source": source, "tokens": count} for source, count in usage.items()],
        "constraint": prompt.constraint.for_engine(form)[0] if prompt.constraint else None,
    }


def _display(token_id: int, pieces: Pieces) -> str:
    """The bytes of a part of a character are written as \\xNN."""
    return pieces.bytes_of(token_id).decode(errors="backslashreplace")


def _diff(first: Prompt, second: Prompt, pieces: Pieces) -> JsonObject:
    a, b = first.encoder or first, second.encoder or second
    common = common_length(a.token_ids, b.token_ids)
    media = zip(a.media, b.media, strict=False)
    changed = next((x for x, y in media if x.offset <= common and _identity(x) != _identity(y)), None)
    if changed is not None and changed.offset < min(len(a.token_ids), len(b.token_ids)):
        common = changed.offset
    else:
        changed = None
    is_salted = a.cache_salt != b.cache_salt
    common = 0 if is_salted else common
    left, right = _side(a, common, pieces), _side(b, common, pieces)
    is_equal = not is_salted and left["token_id"] is None and right["token_id"] is None
    if is_salted:
        reason = "cache_salt differs, so an engine shares no token between the two."
    elif is_equal:
        reason = f"The prompts are the same, all {common} tokens."
    elif changed is not None:
        reason = f"The {changed.modality} of {left['source']} differs, from token {common} on."
    else:
        reason = _reason(a, b, common, left["source"], right["source"])
    return {"equal": is_equal, "common_tokens": common, "reason": reason, "a": left, "b": right}


def _identity(item: MediaItem) -> tuple[str, str]:
    return item.modality, item.hash


def _side(prompt: Prompt, position: int, pieces: Pieces) -> JsonObject:
    side: JsonObject = {"length": len(prompt.token_ids), "token_id": None, "text": None, "source": None}
    if position < len(prompt.token_ids):
        token_id = int(prompt.token_ids[position])
        source = prompt.spans[_span_at(prompt, position)].source
        side.update(token_id=token_id, text=_display(token_id, pieces), source=source)
    return side


def _span_at(prompt: Prompt, position: int) -> int:
    return bisect_right(prompt.spans, position, key=lambda span: span.end)


def _reason(a: Prompt, b: Prompt, common: int, left: str | None, right: str | None) -> str:
    if left is None or right is None:
        shorter, longer = "ab" if left is None else "ba"
        more = _place(b if left is None else a, common)
        return f"All {common} tokens of {shorter} are a prefix of {longer}, which goes on with {more}."
    start = f"The prompts part at token {common}"
    cut = [name for name, it in (("a", a), ("b", b)) if it.fit and it.fit.start > it.fit.added]
    if cut:
        return f"{start}, as truncate_prompt_tokens cut the start of {' and '.join(cut)}."
    if left == right != TEMPLATE:
        return f"{start}, where {left} differs."
    left, right = _next_source(a, common), _next_source(b, common)
    for name, prompt, shown in (("a", a, right), ("b", b, left)):
        field = shown and shown.removesuffix("_content")
        if field and any(note.startswith(field) and "left out" in note for note in prompt.notes):
            return f"{start}, as the chat template leaves {shown} out of {name}."
    is_markup = all(it.spans[_span_at(it, common)].source == TEMPLATE for it in (a, b))
    settings = [name for name in _SETTINGS if getattr(a.request, name, None) != getattr(b.request, name, None)]
    if bool(getattr(a.request, "tools", None)) != bool(getattr(b.request, "tools", None)):
        settings.insert(0, "tools")
    where = f"a has {_place(a, common)} and b has {_place(b, common)}"
    if settings and (is_markup or settings[0] == "tools"):
        return f"{start}, where {where}; the requests differ in {', '.join(settings)}."
    return f"{start}, where {where}."


def _next_source(prompt: Prompt, position: int) -> str | None:
    return next((it.source for it in prompt.spans[_span_at(prompt, position) :] if it.source != TEMPLATE), None)


def _place(prompt: Prompt, position: int) -> str:
    source = prompt.spans[_span_at(prompt, position)].source
    if source != TEMPLATE:
        return source
    following = _next_source(prompt, position)
    return f"the template's text before {following}" if following else "the template's closing text"
