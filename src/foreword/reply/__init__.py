"""From token ids back to a response: detokenize, stop, parse, and write in OpenAI's shapes. No I/O."""

from foreword.protocol.replies import Candidate, TokenLogprob
from foreword.reply.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Event,
    Finish,
    MalformedCall,
    Reasoning,
    Text,
    Tokens,
    WholeReply,
    collect,
)
from foreword.reply.reply import Reply

__all__ = [
    "CallArguments",
    "CallEnd",
    "CallStart",
    "Candidate",
    "Event",
    "Finish",
    "MalformedCall",
    "Reasoning",
    "Reply",
    "Text",
    "TokenLogprob",
    "Tokens",
    "WholeReply",
    "collect",
]
