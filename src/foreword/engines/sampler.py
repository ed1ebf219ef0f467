"""Chooses the local engine's tokens, from inside transformers' `generate`."""

import math
from collections.abc import Callable
from typing import Any

import torch
import transformers

from foreword.engines.engine import EngineError, Job, Step
from foreword.protocol.replies import Candidate, TokenLogprob

_GREEDY_BELOW = 1e-5


def scored(logits: torch.Tensor, token_id: int, top: int) -> TokenLogprob:
    logprobs = logits.log_softmax(-1)
    values, ids = logprobs.topk(top)
    return TokenLogprob(token_id, float(logprobs[token_id]), None, list(map(Candidate, ids.tolist(), values.tolist())))


class Sampler:
    """It does the sampling itself, so that each request has its own seed and the model's own logprobs."""

    def __init__(self, job: Job, matcher: Any, seed: int | None, limit: int, emit: Callable[[Step], bool]) -> None:
        """`emit` takes each step, and says whether more are wanted."""
        self._settings = settings = job.request.sampling_params
        self._matcher = matcher
        self._limit = limit
        self._emit = emit
        self._ends = [*settings["stop_token_ids"], *(() if settings.get("ignore_eos") else job.front.eos_token_ids)]
        self._chosen: list[int] = []
        self._goes_on = True
        self._random = torch.Generator()
        self._random.manual_seed(self._random.seed() if seed is None else seed)
        library: Any = transformers
        self._penalty = library.RepetitionPenaltyLogitsProcessor(float(settings["repetition_penalty"]))
        self._filters = [library.MinPLogitsWarper(float(settings["min_p"]))]
        if settings.get("top_k", 0) > 0:
            self._filters.append(library.TopKLogitsWarper(settings["top_k"]))
        if settings["top_p"] < 1:
            self._filters.append(library.TopPLogitsWarper(settings["top_p"]))

    def should_stop(self, ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        return torch.tensor([not self._goes_on])

    def choose(self, ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """Gives logits that leave `generate` no other choice."""
        token_id = self._draw(ids, self._allowed(self._adjusted(ids, logits.clone())))
        self._chosen.append(token_id)
        step = Step([token_id])
        if "logprobs" in self._settings:
            step.logprobs = [scored(logits[0], token_id, self._settings["logprobs"])]
        if token_id in self._ends:
            step.finish_reason = "stop"
        elif self._matcher and not self._matcher.consume_token(token_id):
            raise EngineError(f"The constraint could not be followed: {self._matcher.get_error()[:500]}")
        elif len(self._chosen) >= self._limit:
            step.finish_reason = "length"
        self._goes_on = self._emit(step) and not step.finish_reason
        forced = torch.full_like(logits, -math.inf)
        forced[0, token_id] = 0
        return forced

    def _adjusted(self, ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        settings = self._settings
        row: torch.Tensor = self._penalty(ids, logits)[0]
        counts = torch.tensor(self._chosen, dtype=torch.long).bincount(minlength=len(row))
        row -= counts * settings["frequency_penalty"] + (counts > 0) * settings["presence_penalty"]
        for token_id, bias in settings.get("logit_bias", {}).items():
            row[token_id] += bias
        return row

    def _allowed(self, row: torch.Tensor) -> torch.Tensor:
        if len(self._chosen) < self._settings.get("min_tokens", 0):
            row[self._ends] = -math.inf
        if allowed := self._settings.get("allowed_token_ids"):
            row[~torch.isin(torch.arange(len(row)), torch.tensor(allowed))] = -math.inf
        if self._matcher:
            mask = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
            row[mask[: len(row)] == 0] = -math.inf
        if row.max() == -math.inf:
            raise EngineError("The request's constraints leave no token to choose. Loosen one.", "engine_refused")
        return row

    def _draw(self, ids: torch.Tensor, row: torch.Tensor) -> int:
        temperature = self._settings["temperature"]
        if temperature < _GREEDY_BELOW:
            return int(row.argmax())
        logits = row[None] / temperature
        for narrow in self._filters:
            logits = narrow(ids, logits)
        return int(torch.multinomial(logits[0].softmax(-1), 1, generator=self._random))
