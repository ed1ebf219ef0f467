"""Builds OpenAI responses and chunks from what an engine generated, as vLLM's derender routes do."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from foreword.errors import RequestError
from foreword.protocol.replies import Generated, GeneratedChoice, StreamState, TokenLogprob
from foreword.protocol.requests import JsonObject
from foreword.reply.events import Event
from foreword.reply.reply import EmptyReply, Reply

_MAX_CHOICES = 4096
_MAX_TOKENS = 1 << 22


@dataclass(frozen=True, slots=True)
class Source:
    """One prompt's generation, and how to read it."""

    generated: Generated
    prompt_tokens: int
    open: Callable[[str | None], Reply]
    """Starts a reply, or resumes one from its state."""
    write: Callable[[int, list[Event], bool], JsonObject]
    """Takes a choice's index, its events, and whether they are its first."""


def envelope(kind: str, request_id: str, model: str | None, choices: list[JsonObject]) -> JsonObject:
    return {"id": request_id, "object": kind, "created": int(time.time()), "model": model, "choices": choices}


def usage(prompt_tokens: int, completion_tokens: int, replies: Iterable[Reply]) -> JsonObject:
    total = prompt_tokens + completion_tokens
    counts: JsonObject = {"prompt_tokens": prompt_tokens, "total_tokens": total, "completion_tokens": completion_tokens}
    if reasoning := [count for reply in replies if (count := reply.reasoning_token_count) is not None]:
        counts["completion_tokens_details"] = {"reasoning_tokens": sum(reasoning)}
    return counts


def check_size(responses: Sequence[Generated], echoed: Sequence[int], param: str) -> None:
    """`echoed` has the tokens that each choice of a response repeats from its prompt."""
    if sum(len(it.choices) for it in responses) > _MAX_CHOICES:
        raise RequestError(f"a request may have {_MAX_CHOICES} choices in all. Send several.", param)
    pairs = zip(responses, echoed, strict=True)
    if sum(echo + len(choice.token_ids or ()) for it, echo in pairs for choice in it.choices) > _MAX_TOKENS:
        raise RequestError(f"a request may have {_MAX_TOKENS:,} tokens in all, with echoes. Send several.", param)


def _read(reply: Reply, choice: GeneratedChoice, finish_reason: str | None) -> list[Event]:
    events = reply.feed(choice.token_ids or [], choice.logprobs.content if choice.logprobs else None)
    return events + reply.finish(finish_reason, choice.stop_reason) if finish_reason else events


def whole_response(kind: str, model: str | None, sources: Sequence[Source]) -> JsonObject:
    choices: list[JsonObject] = []
    replies: list[Reply] = []
    generated = 0
    for source in sources:
        first = len(choices)
        for choice in source.generated.choices:
            replies.append(reply := source.open(None))
            events = _read(reply, choice, choice.finish_reason or "stop")
            choices.append(source.write(first + choice.index, events, True))
            generated += 0 if isinstance(reply, EmptyReply) else len(choice.token_ids or ())
    head = sources[0].generated
    return {
        **envelope(kind, head.request_id, model, choices),
        "usage": _usage(head, sum(source.prompt_tokens for source in sources), generated, replies),
        "kv_transfer_params": head.kv_transfer_params,
        "ec_transfer_params": head.ec_transfer_params,
    }


def stream_chunk(kind: str, model: str | None, source: Source, state: StreamState | None, n: int = 1) -> JsonObject:
    """`n` is the number of choices that the request asked for."""
    states = dict(state.choices) if state else {}
    generated, choices = source.generated, []
    replies: dict[int, Reply] = {}  # a chunk may name a choice many times, and a state may be large
    for choice in generated.choices:
        index = choice.index
        is_first = index not in states and index not in replies
        reply = replies[index] = replies.get(index) or source.open(states.get(index))
        if not reply.is_finished:  # the engine may run on past a stop that only we saw
            choices.append(source.write(index, _read(reply, choice, choice.finish_reason), is_first))
    states |= {index: reply.state() for index, reply in replies.items()}
    chunk = envelope(kind, generated.request_id, model, choices)
    chunk["usage"] = None
    if generated.usage:
        counts = (generated.usage.get("prompt_tokens") or 0, generated.usage.get("completion_tokens") or 0)
        if not all(type(count) is int for count in counts):
            raise RequestError("its counts must be integers.", "generate_chunk.usage")
        # A client that keeps a state for each choice sends only one, which cannot give the reasoning of all.
        every = (replies.get(index) or source.open(it) for index, it in states.items()) if len(states) >= n else ()
        chunk["usage"] = _usage(generated, source.prompt_tokens or counts[0], counts[1], every)
    return {"chunk": chunk, "stream_state": StreamState(states)}


def _usage(generated: Generated, prompt_tokens: int, completion_tokens: int, replies: Iterable[Reply]) -> JsonObject:
    details = (generated.usage or {}).get("prompt_tokens_details")
    return usage(prompt_tokens, completion_tokens, replies) | ({"prompt_tokens_details": details} if details else {})


def prompt_logprobs(generated: Generated, ids: Sequence[int]) -> list[TokenLogprob | None]:
    entries: list[TokenLogprob | None] = []
    for token_id, position in zip(ids, generated.prompt_logprobs or (), strict=False):
        found = [TokenLogprob(id, it.logprob, it.rank) for id, it in (position or {}).items()]
        own = next((it for it in found if it.token_id == token_id), None)
        entries.append(own and TokenLogprob(token_id, own.logprob, own.rank, list(found)))
    return entries
