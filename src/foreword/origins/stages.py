"""What extension and explanations need of a front end."""

from collections.abc import Callable
from dataclasses import dataclass

from foreword.inputs.prompt import Prompt
from foreword.protocol.requests import ChatFields, JsonObject, TokenizeRequest
from foreword.reply.reply import Reply


@dataclass(frozen=True, slots=True)
class Stages:
    chat: Callable[[ChatFields, list[JsonObject]], Prompt]
    """A prompt with no check of its length, no constraint and no tensors."""
    text: Callable[[TokenizeRequest], Prompt]
    """The same for a request's plain `prompt`."""
    finish: Callable[[Prompt, bool], Prompt]
    """Adds the constraint and, if asked, the tensors."""
    reply: Callable[[Prompt], Reply]
