"""llama.cpp's `/completion`.

Its stream has no event for a token that ends inside a character. The next event holds the whole text, its own id and
the running count, from which the missing ids are spelled again.
"""

import json
import math
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from foreword.engines.engine import Job, Step, Steps, unsupported
from foreword.engines.remote import RemoteEngine
from foreword.formats.tools import tool_choice
from foreword.protocol.replies import Candidate, TokenLogprob
from foreword.protocol.requests import ChatRequest, Count, JsonObject
from foreword.reply.pieces import whole_characters
from foreword.tokenizer.byte_level import BYTE_OF

_RANDOM_SEED = 2**32 - 1
_SAMPLERS = ("penalties", "temperature", "min_p", "top_k", "top_p")  # the other engines' order, and no others
_FIELDS = ("tokens", "stop", "stop_type", "tokens_predicted", "timings", "completion_probabilities")
_CHARACTER_OF = {byte: character for character, byte in BYTE_OF.items()}
# Its penalties count the prompt too. Over a long one, OpenAI's two would forbid every common word.
_COUNTED = 64  # the last tokens, as by its own default
_SEARCH_LIMIT = 12  # tokens; the search for a spelling is exponential at worst


class _Scored(Struct, gc=False):
    id: Count
    logprob: float | None
    top_logprobs: list["_Scored"] = []


class _Cache(Struct, gc=False):
    cache: int | None = None
    cache_n: int | None = None


class _Event(Struct, gc=False):
    tokens: list[Count]
    stop: bool
    tokens_predicted: int
    content: str = ""
    stop_type: str = ""
    prompt_progress: _Cache | None = None
    timings: _Cache | None = None
    completion_probabilities: list[_Scored] = []


_decode = msgspec.json.Decoder(_Event).decode


class LlamaCpp(RemoteEngine):
    name = "llama.cpp"
    path = "/completion"

    def plan(self, job: Job) -> list[Steps]:
        job.refuse_all_but((), self.name)
        wanted = job.request.sampling_params
        shared = {
            "prompt": job.prompt.ids_for_json(),
            "stream": not job.request.return_token_ids,  # only a whole answer has every id as it was sampled
            "return_tokens": True,
            "return_progress": True,  # tells the cache hits first, so that they are known if we abort
            "response_fields": _FIELDS,
            "n_predict": wanted["max_tokens"] or -1,
            "n_probs": max(wanted["logprobs"], 1) if "logprobs" in wanted else 0,
            "samplers": _SAMPLERS,
            **{name: wanted[name] for name in ("temperature", "top_p", "min_p", "presence_penalty")},
            "frequency_penalty": wanted["frequency_penalty"],
            "top_k": min(max(wanted.get("top_k", 0), 0), job.front.vocab_size),
            "repeat_penalty": wanted["repetition_penalty"],
            "repeat_last_n": _COUNTED if wanted["presence_penalty"] or wanted["frequency_penalty"] else -1,
            "ignore_eos": wanted.get("ignore_eos", False),
            "logit_bias": list(wanted.get("logit_bias", {}).items()),
            **_constraint(job),
        }
        seeds = [_RANDOM_SEED if seed is None else seed % _RANDOM_SEED for seed in job.seeds()]
        return self._streams(job, shared, [({"seed": it}, _Reader(job).read) for it in seeds])


def _constraint(job: Job) -> JsonObject:
    constraint, request = job.prompt.constraint, job.prompt.request
    if constraint is None:
        return {}
    if isinstance(request, ChatRequest) and request.tools and tool_choice(request).mode == "auto":
        fix = "Set tool_choice to 'required' or 'none', or remove strict, parallel_tool_calls and response_format"
        raise unsupported("llama.cpp", "constrain a reply that may be either text or a call", fix, "tool_choice")
    outputs = constraint.for_engine("json_schema")[0] or {}
    if outputs.keys() in ({"json"}, {"json_object"}):
        return {"json_schema": constraint.json_schema}
    if outputs.keys() == {"choice"}:
        return {"grammar": "root ::= " + " | ".join(map(_literal, outputs["choice"]))}
    # That goes for a caller's own GBNF too: it generates freely from one that it cannot parse.
    param = "structured_outputs" if request.structured_outputs else "response_format"
    raise unsupported("llama.cpp", "be relied on for this constraint", "Send a JSON schema or a choice alone", param)


def _literal(text: str) -> str:
    """GBNF's strings are JSON's, without the escapes for backspace and form feed."""
    escaped = (f"\\x{ord(it):02x}" if it < " " else json.dumps(it, ensure_ascii=False)[1:-1] for it in text)
    return f'"{"".join(escaped)}"'


class _Reader:
    def __init__(self, job: Job) -> None:
        self._tokenizer = job.front.tokenizer
        self._pieces = job.pieces
        self._has_logprobs = "logprobs" in job.request.sampling_params
        self._count = 0

    def read(self, data: bytes, step: Step) -> None:
        event = _decode(data)
        if event.prompt_progress:  # its count of tokens is left over from the slot's last request
            step.cached_tokens = event.prompt_progress.cache
            return
        ids, new = event.tokens, event.tokens_predicted - self._count
        self._count = event.tokens_predicted
        if new != len(ids):
            if not event.stop and len(ids) == 1:
                ids = self._respelled(event.content.encode(), ids[0], new)
            step.unseen_tokens += new - len(ids)
        step.ids += ids
        if self._has_logprobs:
            step.logprobs += self._logprobs(ids, event.completion_probabilities)
        if event.stop:
            step.finish_reason = "length" if event.stop_type == "limit" else "stop"
            step.cached_tokens = event.timings.cache_n if event.timings else None

    def _logprobs(self, ids: list[int], given: list[_Scored]) -> Iterator[TokenLogprob]:
        """It gives none for a token that ends inside a character."""
        pending, partial = given[::-1], b""
        for token_id in ids:
            partial = whole_characters(partial + self._pieces.bytes_of(token_id))[1]
            if partial or not pending or pending[-1].id != token_id:
                yield TokenLogprob(token_id, -math.inf)
            else:
                own = pending.pop()
                others = [Candidate(it.id, _finite(it.logprob)) for it in own.top_logprobs]
                yield TokenLogprob(token_id, _finite(own.logprob), None, others)

    def _respelled(self, text: bytes, last: int, count: int) -> list[int]:
        ending = self._pieces.bytes_of(last)
        # Bytes that are not UTF-8 have become U+FFFD on the way, and then only the text can be kept.
        data, tail = (text.removesuffix(ending), [last]) if text.endswith(ending) else (text, [])
        exact = self._spelling(data, 0, count - 1) if tail and 0 < count <= _SEARCH_LIMIT else None
        if exact is None:
            exact = [id for byte in data if (id := self._token_of(bytes([byte]))) is not None]
        return exact + tail

    def _spelling(self, data: bytes, start: int, count: int) -> list[int] | None:
        """`count` tokens for `data[start:]`, each of which ends inside a character. Longer ones are likelier."""
        if not count:
            return [] if start == len(data) else None
        for end in range(len(data) - count + 1, start, -1):
            token_id = self._token_of(data[start:end]) if whole_characters(data[:end])[1] else None
            if token_id is not None and (rest := self._spelling(data, end, count - 1)) is not None:
                return [token_id, *rest]
        return None

    def _token_of(self, data: bytes) -> int | None:
        for spelling in ("".join(_CHARACTER_OF[byte] for byte in data), f"<0x{data.hex().upper()}>"):
            token_id = self._tokenizer.token_id(spelling)
            if token_id is not None and self._pieces.bytes_of(token_id) == data:
                return token_id
        return None


def _finite(logprob: float | None) -> float:
    return -math.inf if logprob is None else logprob
