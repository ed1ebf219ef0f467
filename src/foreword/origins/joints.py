"""What a template writes between a reply and the next message. Found at load, from a few renders of text."""

import re
from collections.abc import Set
from functools import partial
from typing import NamedTuple

from foreword.chat.probes import LATER, REPLY, RESULT, TOOL, USER, VALUE, message, tool_exchange
from foreword.chat.renderer import Renderer
from foreword.origins.markup import after, end_patterns, learn_closing
from foreword.origins.templates import probe
from foreword.protocol.requests import ChatFields
from foreword.tokenizer import ControlTokens


class Joints(NamedTuple):
    """Each begins with the token that ends the reply. None where there is no such token to join at."""

    after_reply: str | None
    after_call: str | None


def derive(renderer: Renderer, eos: Set[str]) -> Joints:
    chat = [message("user", USER), message("assistant", REPLY), message("user", LATER)]
    plain, with_tools = (partial(probe, renderer, ChatFields(tools=tools)) for tools in (None, [TOOL]))
    closings = (learn_closing(render, renderer.controls, eos) for render in (plain, with_tools))
    of_text, of_calls = (end_patterns(closing.enders, closing.call_enders) for closing in closings)
    return Joints(
        _joint(after(plain(chat, True), REPLY, LATER), of_text[0], renderer.controls),
        _joint(after(with_tools(tool_exchange(), True), VALUE, RESULT), of_calls[1], renderer.controls),
    )


def _joint(between: str | None, ender: re.Pattern[str], controls: ControlTokens) -> str | None:
    found = ender.search(between or "")
    return found.string[found.start() :] if found and ends_with_token(found[0], controls) else None


def ends_with_token(text: str, controls: ControlTokens) -> bool:
    """Only after a control token do the ids that follow not depend on those before."""
    return any(found.end == len(text) for found in controls.find(text))
