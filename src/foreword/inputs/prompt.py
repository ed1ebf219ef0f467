"""The result of preparing a request."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec import Raw

from foreword.constraints.constraint import Constraint
from foreword.protocol.requests import JsonObject, PromptRequest
from foreword.tokenizer import Encoded, TokenIds


@dataclass(slots=True, eq=False)
class Prompt:
    """What a model must be fed. Its repr shows no content, so it is safe in a log."""

    text: str | None = field(repr=False)
    """None for a prompt given as ids. After truncation, the text of the ids that remain."""
    token_ids: TokenIds = field(repr=False)
    """Read-only."""
    request: PromptRequest = field(repr=False)
    note_sources: tuple[Callable[[], Iterable[str]], ...] = field(default=(), repr=False)
    media_parts: tuple[JsonObject, ...] = field(default=(), repr=False)
    """The chat's images, audio and video, in order. Each has one placeholder in the ids, which the engine expands."""
    constraint: Constraint | None = field(default=None, repr=False)
    """What the reply must look like, or None if it is free."""
    encoded: Encoded | None = field(default=None, repr=False)

    @property
    def notes(self) -> tuple[str, ...]:
        """What was rewritten or left out, each as "field: what happened". Worked out when read."""
        return tuple(note for source in self.note_sources for note in source())

    def ids_for_json(self) -> TokenIds | Raw:
        """The ids, already written as JSON if earlier turns have done most of that work."""
        encoded = self.encoded
        return Raw(encoded.json()) if encoded is not None and encoded.ids is self.token_ids else self.token_ids

    @property
    def cache_salt(self) -> str | None:
        return self.request.cache_salt
