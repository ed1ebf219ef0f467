"""The result of preparing a request."""

from dataclasses import dataclass, field

from foreword.protocol.requests import JsonObject, PromptRequest
from foreword.tokenizer import TokenIds


@dataclass(slots=True, eq=False)
class Prompt:
    """What a model must be fed. Its repr shows no content, so it is safe in a log."""

    text: str | None = field(repr=False)
    """None for a prompt given as ids. After truncation, the text of the ids that remain."""
    token_ids: TokenIds = field(repr=False)
    """Read-only."""
    request: PromptRequest = field(repr=False)
    notes: tuple[str, ...] = ()
    """What was rewritten or left out, each as "field: what happened"."""
    media_parts: tuple[JsonObject, ...] = field(default=(), repr=False)
    """The chat's images, audio and video, in order. Each has one placeholder in the ids, which the engine expands."""

    @property
    def cache_salt(self) -> str | None:
        return self.request.cache_salt
