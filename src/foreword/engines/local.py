"""transformers on this machine's CPU, one request at a time. It is for trying and testing."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import llguidance.hf
import torch
import transformers

from foreword.engines.engine import EngineError, Job, Step, Steps, unsupported
from foreword.engines.sampler import Sampler, scored
from foreword.errors import LoadError, RequestError

_HONOURED = frozenset("min_tokens allowed_token_ids cache_salt media embeds encoder prompt_logprobs".split())
_MAX_WAITING = 256
_DEFAULT_MAX_TOKENS = 4096  # for a model that states no context length
_MAX_LOGPROBS = 100


class Local:
    name = "local"

    def __init__(self, model: str | os.PathLike[str], *, revision: str | None = None) -> None:
        model = os.path.expanduser(model)
        name, _, pinned = (model, "", "") if os.path.isdir(model) else model.partition("@")
        self._source = {"pretrained_model_name_or_path": name, "revision": pinned or revision or "main"}
        self._source |= {"trust_remote_code": False}  # type: ignore[dict-item]
        library: Any = transformers
        library.logging.disable_progress_bar()
        try:
            config = library.AutoConfig.from_pretrained(**self._source)
            kind = getattr(library, (config.architectures or [""])[0], library.AutoModelForCausalLM)
            # A config may name kernels on the Hub, which transformers would fetch and run.
            built_in = {"attn_implementation": None, "experts_implementation": None}
            self._model = kind.from_pretrained(**self._source, **built_in, dtype=torch.float32).eval()
            self._vocab_size = self._model.get_output_embeddings().weight.shape[0]
        except Exception as error:  # transformers, safetensors and torch fail in many ways
            raise LoadError(f"The local engine cannot load the weights of {name}: {error}") from None
        # The sampler does the rest, from the request's settings.
        kept = ("decoder_start_token_id", "bos_token_id", "suppress_tokens", "begin_suppress_tokens")
        own = self._model.generation_config
        self._model.generation_config = library.GenerationConfig(**{key: getattr(own, key, None) for key in kept})
        self._worker = ThreadPoolExecutor(1, "foreword-local")
        self._waiting = 0
        self._grammar_tokenizers: dict[tuple[int, ...], Any] = {}

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)

    def plan(self, job: Job) -> list[Steps]:
        job.refuse_all_but(_HONOURED, self.name)
        prompt, sampling = job.prompt, job.request.sampling_params
        if sampling.get("logprobs", 0) > _MAX_LOGPROBS:
            raise unsupported(self.name, "give so many logprobs", f"Ask for at most {_MAX_LOGPROBS}", "logprobs")
        if "prompt_logprobs" in sampling and (prompt.embeds is not None or prompt.encoder):
            raise unsupported(self.name, "score this kind of prompt", "Remove echo or logprobs", "echo")
        if prompt.constraint and len(prompt.constraint.for_engine("json_schema")[0] or ()) > 1:
            raise unsupported(self.name, "take a constraint's options", "Send it alone", "structured_outputs")
        grammar = prompt.constraint.llguidance if prompt.constraint else None
        return [self._steps(job, grammar, seed) for seed in job.seeds()]

    async def _steps(self, job: Job, grammar: str | None, seed: int | None) -> Steps:
        if self._waiting >= _MAX_WAITING:
            raise EngineError("The local engine has too many requests waiting. Try again later.", "engine_busy")
        loop, is_aborted = asyncio.get_running_loop(), threading.Event()
        queue: asyncio.Queue[Step | None] = asyncio.Queue()  # at most max_tokens, so that no reader holds up the rest

        def emit(step: Step) -> bool:
            if not is_aborted.is_set():
                loop.call_soon_threadsafe(queue.put_nowait, step)
            return not is_aborted.is_set()

        work = loop.run_in_executor(self._worker, self._generate, job, grammar, seed, emit)
        work.add_done_callback(lambda _: queue.put_nowait(None))
        self._waiting += 1
        try:
            while step := await queue.get():
                yield step
            if error := work.result():
                raise error
        finally:
            self._waiting -= 1
            is_aborted.set()
            work.cancel()

    def _generate(
        self, job: Job, grammar: str | None, seed: int | None, emit: Callable[[Step], bool]
    ) -> Exception | None:
        """Gives its error, as asyncio would log one that nobody waits for, message and all."""
        sampling = job.request.sampling_params
        limit = sampling["max_tokens"] or _DEFAULT_MAX_TOKENS
        try:
            sampler = Sampler(job, self._matcher(grammar, job) if grammar else None, seed, limit, emit)
            inputs = {name: _tensor(array) for name, array in job.prompt.model_inputs().items()}
            with torch.inference_mode():
                first = Step(cached_tokens=0)
                if "prompt_logprobs" in sampling:
                    rows, ids = self._model(**inputs).logits[0], job.prompt.token_ids.tolist()
                    pairs = zip(rows, ids[1:], strict=False)
                    first.prompt_logprobs = [None, *(scored(*pair, sampling["prompt_logprobs"]) for pair in pairs)]
                emit(first)
                # Not the model's own method: some, like Whisper's, cut the output up after the fact.
                transformers.GenerationMixin.generate(
                    self._model,
                    **inputs,
                    max_new_tokens=limit,
                    logits_processor=transformers.LogitsProcessorList([sampler.choose]),
                    stopping_criteria=transformers.StoppingCriteriaList([sampler.should_stop]),
                )
        except (RequestError, EngineError) as error:
            return error
        except Exception as error:  # torch and the models raise nothing narrower
            return EngineError(f"The local engine failed: {type(error).__name__}: {str(error)[:500]}")
        return None

    @cached_property
    def _tokenizer(self) -> Any:
        try:
            return transformers.AutoTokenizer.from_pretrained(**self._source)
        except Exception as error:  # its message would show a client the folder
            problem = f"transformers cannot load this model's tokenizer ({type(error).__name__})"
            raise unsupported(
                self.name, f"take a constraint, as {problem}", "Remove it", "structured_outputs"
            ) from None

    def _matcher(self, grammar: str, job: Job) -> Any:
        ends = job.front.eos_token_ids
        if ends not in self._grammar_tokenizers:
            size = max(self._vocab_size, len(self._tokenizer))
            self._grammar_tokenizers = {ends: llguidance.hf.from_tokenizer(self._tokenizer, size, list(ends) or None)}
        matcher = llguidance.LLMatcher(self._grammar_tokenizers[ends], grammar, log_level=0)  # it would log the text
        if matcher.is_error():
            raise EngineError(f"llguidance refuses the constraint: {matcher.get_error()[:500]}", "engine_refused")
        return matcher


def _tensor(array: Any) -> torch.Tensor:
    tensor = torch.tensor(array)
    return tensor.float() if tensor.is_floating_point() else tensor
