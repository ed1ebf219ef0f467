"""The options of `Frontend.load`, checked."""

from dataclasses import dataclass
from typing import get_args

from foreword.chat.renderer import ChatOptions
from foreword.chat.traits import ContentFormat
from foreword.constraints.constraint import ConstraintFormat
from foreword.errors import LoadError
from foreword.formats.syntax import ReplyFormat
from foreword.formats.table import FORMATS


@dataclass(frozen=True, slots=True)
class Options:
    chat: ChatOptions
    max_model_len: int | None
    trust_request_chat_template: bool
    call_format: str | ReplyFormat | None
    constraint_format: ConstraintFormat

    def __post_init__(self) -> None:
        _check_choice("chat_template_content_format", self.chat.content_format, get_args(ContentFormat))
        _check_choice("constraint_format", self.constraint_format, get_args(ConstraintFormat))
        if not isinstance(self.call_format, ReplyFormat | None):
            _check_choice("call_format", self.call_format, tuple(FORMATS))
        if self.max_model_len is not None and (type(self.max_model_len) is not int or self.max_model_len < 1):
            raise LoadError("max_model_len must be a positive integer.")

    @property
    def reply_format(self) -> ReplyFormat | None:
        return FORMATS[self.call_format] if isinstance(self.call_format, str) else self.call_format


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise LoadError(f"{name} must be one of {', '.join(map(repr, choices))}.")
