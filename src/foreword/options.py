"""The options of `Frontend.load`, checked."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import msgspec

from foreword.chat.renderer import ChatOptions
from foreword.chat.traits import ContentFormat
from foreword.constraints.constraint import ConstraintFormat
from foreword.errors import LoadError
from foreword.formats.syntax import ReplyFormat
from foreword.formats.table import FORMATS
from foreword.media import MediaLimits
from foreword.media.expander import MediaOptions
from foreword.media.fetch import Fetcher


@dataclass(frozen=True, slots=True)
class Options:
    chat: ChatOptions
    max_model_len: int | None
    trust_request_chat_template: bool
    call_format: str | ReplyFormat | None
    constraint_format: ConstraintFormat
    enable_prompt_embeds: bool
    media: MediaOptions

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


def media_options(
    folder: str | os.PathLike[str] | None,
    private_hosts: Sequence[str],
    limits: MediaLimits | Mapping[str, float] | None,
    cache_gb: float,
    engine_normalizes: bool | None,
) -> MediaOptions:
    if folder is not None and not os.path.isdir(folder):
        raise LoadError("allowed_local_media_path must be a folder.")
    try:
        checked = msgspec.convert(limits or {}, MediaLimits, from_attributes=True)
        hosts = [host.lower() for host in msgspec.convert(private_hosts, list[str])]
        cache_bytes = int(max(cache_gb, 0) * 2**30)
    except (TypeError, ValueError, OverflowError) as error:
        raise LoadError(
            f"media_limits, allowed_private_media_hosts or mm_processor_cache_gb is wrong: {error}."
        ) from None
    if isinstance(limits, Mapping) and (unknown := limits.keys() - MediaLimits.__slots__):
        raise LoadError(f"media_limits has no {min(unknown)!r}. It has {', '.join(MediaLimits.__slots__)}.")
    return MediaOptions(
        Fetcher(None if folder is None else Path(folder), hosts), checked, cache_bytes, engine_normalizes
    )
