"""Tells a model's control tokens from its other added tokens, and its turn tokens from its markers."""

import re
from collections.abc import Iterable

from foreword.chat import probes
from foreword.chat.probes import LATER, REPLY, SYSTEM, TOOL, USER, Prober, message
from foreword.tokenizer import ControlTokens, Tokenizer

# Covers the markers that a template writes only with options that no probe can guess, or only strips.
_MARKER_NAME = re.compile(r"think|thought|reasoning|(tool|function)s?[\W_]?call|python_tag", re.IGNORECASE)


def possible_controls(tokenizer: Tokenizer, named: Iterable[str]) -> ControlTokens:
    """The special tokens, and the added tokens that would be markup if a template wrote them."""
    named = set(named)
    ids = {
        text: token.id
        for text, token in tokenizer.added.items()
        if token.special or text in named or _looks_like_markup(text.strip())
    }
    return ControlTokens(ids, tokenizer.vocab_size, tokenizer.conditional)


def _looks_like_markup(token: str) -> bool:
    """Vocabularies also add words, digits, and runs of white space or punctuation."""
    return len(set(token)) > 2 and not token[0].isalnum() and not token[-1].isalnum()


def sample_texts(prober: Prober) -> list[str]:
    """Renders that show the markup which a template puts together at run time."""
    chat = [message("user", USER), message("assistant", REPLY), message("user", LATER)]
    texts = [
        *(prober.render([message(role, SYSTEM), *chat]) for role in ("system", "developer")),
        *(prober.render(chat, enable_thinking=on, thinking=on) for on in (True, False)),
        prober.render(prober.reasoned(), add_generation_prompt=False),
        prober.render(probes.tool_exchange(), [TOOL]),
    ]
    return [text for text in texts if text]


def content_markers(prober: Prober, controls: ControlTokens, named: Iterable[str]) -> frozenset[str]:
    """The reasoning and tool-call markers that neither open nor close a turn."""

    def tokens(text: str) -> list[str]:
        return [token for _, _, token in controls.find(text)]

    def rendered(messages: list[dict[str, object]], *, tools: bool = False) -> str:
        return prober.render(messages, [TOOL] if tools else None, add_generation_prompt=False) or ""

    question = [message("user", USER)]
    chat = [*question, message("assistant", REPLY), message("user", LATER)]
    exchange = probes.tool_exchange()
    calling = rendered(exchange[:2], tools=True).rpartition(USER)[2]
    answered = rendered(exchange, tools=True).rpartition(USER)[2]
    reasoned = rendered(prober.reasoned()).partition(USER)[2]
    by_name = set(filter(_MARKER_NAME.search, controls.tokens))

    turns = {*named, *tokens(rendered(chat).partition(REPLY)[2])}
    chat_tokens = tokens(rendered(chat) + rendered([message("system", SYSTEM), *question]))
    # A default system prompt may mention markers, and some templates write an empty reasoning block in every reply.
    turns.update({*chat_tokens, *(set(tokens(answered)) - set(tokens(calling)))} - by_name)
    for text in (calling, reasoned):
        for _, end, token in controls.find(text):
            if token not in by_name and (not (rest := text[end:].lstrip()) or rest.startswith(tuple(turns))):
                turns.add(token)  # it ends the turn, or a message within it
    written = {*tokens(calling), *tokens(reasoned)}
    return frozenset((written | by_name) - turns)
