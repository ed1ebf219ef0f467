"""vLLM's `/inference/v1/generate`, which takes what the render routes give."""

from functools import partial

import msgspec
import numpy as np

from foreword.engines.engine import OPTIONAL_FIELDS, EngineError, Job, Step, Steps, rendered
from foreword.engines.remote import RemoteEngine
from foreword.inputs.prompt import Prompt
from foreword.protocol.replies import Generated
from foreword.protocol.requests import JsonObject
from foreword.reply.derender import prompt_logprobs
from foreword.tokenizer import TokenIds

_HONOURED = frozenset([*OPTIONAL_FIELDS, "media", "adapter", "prompt_logprobs", "all_logprobs"])
_decode = msgspec.json.Decoder(Generated).decode


class Vllm(RemoteEngine):
    name = "vllm"
    path = "/inference/v1/generate"

    def plan(self, job: Job) -> list[Steps]:
        job.refuse_all_but(_HONOURED, self.name)
        request = job.request
        is_stream = "prompt_logprobs" not in request.sampling_params  # its stream has no place for them
        shared = {
            **(_with_media(job) if job.prompt.media else {"token_ids": job.prompt.ids_for_json()}),
            "model": job.adapter,  # without a name it takes its base model, whatever that is called there
            "reasoning_ended": request.reasoning_ended,
            "cache_salt": request.cache_salt,
            "priority": request.priority,
            "stream": is_stream,
            "stream_options": {"include_usage": True} if is_stream else None,
        }
        if request.parse_context:
            shared["reasoning_parser_kwargs"] = {"chat_template_kwargs": request.parse_context.chat_template_kwargs}
        sampling = {**request.sampling_params, "n": 1, "stop": ()}
        choices = [
            {"request_id": f"{request.request_id}-{index}", "sampling_params": {**sampling, "seed": seed}}
            for index, seed in enumerate(job.seeds())
        ]
        return self._streams(job, shared, [(choice, partial(_read, job)) for choice in choices])


def _with_media(job: Job) -> JsonObject:
    """Files, where that can be: vLLM wants other tensors for each model, and would misread ours without an error.

    A video stays tensors, since vLLM would pick other frames from its file.
    """
    prompt = job.prompt
    ids, files = _unexpanded(prompt), [item.file for item in prompt.media if item.file]
    if ids is None or len(files) < len(prompt.media):
        features = rendered(job.front, prompt, job.request.request_id, "tensors").features
        return {"token_ids": prompt.ids_for_json(), "features": features}
    parts = [{"type": f"{item.modality}_url", "url": file()} for item, file in zip(prompt.media, files, strict=True)]
    return {"token_ids": ids, "content_parts": parts, "mm_processor_kwargs": prompt.media[0].options or None}


def _unexpanded(prompt: Prompt) -> TokenIds | None:
    """The ids with one placeholder for each item. None if they came expanded, or from `extend`."""
    if prompt.expansion is None:
        return None
    ids, fit, final = prompt.expansion.ids, prompt.fit, prompt.token_ids
    grown = len(fit.ids if fit else final) - len(ids)
    if not grown:
        return None
    if not fit:
        return ids
    after = fit.added + fit.stop - fit.start
    return np.concatenate([final[: fit.added], ids[fit.start : fit.stop - grown], final[after:]])


def _read(job: Job, event: bytes, step: Step) -> None:
    chunk = _decode(event)
    for choice in chunk.choices:
        if choice.finish_reason in ("abort", "error"):
            raise EngineError("The engine aborted the request. Try again.")
        step.ids += choice.token_ids or ()
        step.finish_reason = choice.finish_reason
        if choice.logprobs:
            step.logprobs += choice.logprobs.content or ()
    if chunk.prompt_logprobs:
        step.prompt_logprobs = prompt_logprobs(chunk, job.prompt.token_ids.tolist())
    match chunk.usage:
        case {"prompt_tokens_details": {"cached_tokens": int(cached)}}:
            step.cached_tokens = cached
