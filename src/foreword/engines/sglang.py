"""SGLang's `/generate`."""

import re
from itertools import zip_longest

import msgspec
from msgspec import Struct

from foreword.engines.engine import EngineError, Job, Step, Steps, unsupported
from foreword.engines.remote import RemoteEngine, engine_error
from foreword.protocol.replies import Candidate, TokenLogprob
from foreword.protocol.requests import Count, JsonObject

_HONOURED = frozenset(["min_tokens", "stream_interval", "cache_salt", "priority", "adapter", "prompt_logprobs"])
_SAME_NAME = (
    "temperature top_p min_p frequency_penalty presence_penalty repetition_penalty stop_token_ids ignore_eos "
    "logit_bias stream_interval"
).split()

_Scored = tuple[float | None, Count, str | None]


class _Finish(Struct):
    type: str
    message: str | None = None
    status_code: int | None = None


class _Meta(Struct):
    completion_tokens: int = 0
    cached_tokens: int | None = None
    finish_reason: _Finish | None = None
    output_token_logprobs: list[_Scored] = []
    output_top_logprobs: list[list[_Scored] | None] = []
    input_token_logprobs: list[_Scored] = []
    input_top_logprobs: list[list[_Scored] | None] = []


class _Chunk(Struct):
    meta_info: _Meta
    output_ids: list[Count] = []


_decode = msgspec.json.Decoder(_Chunk).decode


class Sglang(RemoteEngine):
    name = "sglang"
    path = "/generate"

    def plan(self, job: Job) -> list[Steps]:
        job.refuse_all_but(_HONOURED, self.name)
        request, wanted = job.request, job.request.sampling_params
        # It refuses a limit past its own room, which is a little less than the context.
        fills_context = wanted["max_tokens"] == (job.front.max_model_len or 0) - job.prompt.length
        sampling = {
            **{name: wanted[name] for name in _SAME_NAME if name in wanted},
            "max_new_tokens": None if fills_context else wanted["max_tokens"],
            "min_new_tokens": wanted.get("min_tokens", 0),
            "top_k": min(wanted.get("top_k") or -1, job.front.vocab_size),
            **_constraint(wanted.get("structured_outputs") or {}),
        }
        priority = -request.priority  # the field is vLLM's, where lower goes first; by default here higher does
        optional = {"lora_path": job.adapter, "cache_salt": request.cache_salt, "priority": priority}
        shared = {"input_ids": job.prompt.ids_for_json(), "stream": True, **{k: v for k, v in optional.items() if v}}
        if "logprobs" in wanted:
            shared |= {"return_logprob": True, "top_logprobs_num": wanted["logprobs"]}
            shared["logprob_start_len"] = 0 if "prompt_logprobs" in wanted else -1
        choices = [
            {"rid": f"foreword-{request.request_id}-{index}-", "sampling_params": {**sampling, "sampling_seed": seed}}
            for index, seed in enumerate(job.seeds())  # it aborts by prefix, so no id may start another
        ]
        return self._streams(job, shared, [(choice, _Reader().read) for choice in choices])


def _constraint(outputs: JsonObject) -> JsonObject:
    if len(outputs) > 1:
        raise unsupported("sglang", "take a constraint's options", "Send the constraint alone", "structured_outputs")
    match outputs:
        case {"json": schema}:
            return {"json_schema": msgspec.json.encode(schema).decode()}
        case {"json_object": _}:
            return {"json_schema": '{"type":"object"}'}
        case {"choice": options}:
            return {"regex": "|".join(re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", option) for option in options)}
        case {"grammar": grammar}:
            return {"ebnf": grammar}
    return outputs  # regex and structural_tag have the same names there


class _Reader:
    """Chunks are cumulative or not, as the server was started. The running count tells what is new in both."""

    def __init__(self) -> None:
        self._count = 0

    def read(self, event: bytes, step: Step) -> None:
        chunk = _decode(event)
        meta, finish = chunk.meta_info, chunk.meta_info.finish_reason
        if finish and finish.type == "abort":
            raise engine_error(finish.message or "the request was aborted.", finish.status_code or 500)
        new = meta.completion_tokens - self._count
        if not 0 <= new <= len(chunk.output_ids):
            raise EngineError("The engine's stream skipped some tokens.")
        if not self._count and meta.input_token_logprobs:
            step.prompt_logprobs = _entries(meta.input_token_logprobs, meta.input_top_logprobs)
        if new:
            self._count += new
            step.ids += chunk.output_ids[-new:]
            if meta.output_token_logprobs:
                step.logprobs += filter(
                    None, _entries(meta.output_token_logprobs[-new:], meta.output_top_logprobs[-new:])
                )
        step.cached_tokens = meta.cached_tokens
        step.finish_reason = finish.type if finish else None


def _entries(chosen: list[_Scored], tops: list[list[_Scored] | None]) -> list[TokenLogprob | None]:
    entries: list[TokenLogprob | None] = []
    for own, top in zip_longest(chosen, tops[: len(chosen)]):
        others = [Candidate(id, logprob) for logprob, id, _ in top or () if logprob is not None]
        entries.append(own and (None if own[0] is None else TokenLogprob(own[1], own[0], None, others)))
    return entries
