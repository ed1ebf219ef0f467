"""What a mask adds to a render, and what extending a prompt costs: python -m benchmarks.masks CORPUS [MODEL...]"""

import json
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path

from benchmarks.corpus import Json
from foreword import Frontend, RequestError

MODELS = ("qwen3", "qwen3.8", "llama-3.1", "gpt-oss", "deepseek-v4", "gemma-3", "phi-3-mini", "llava-1.5")
RUNS = 20


def _microseconds(work: Callable[[], object], count: int) -> float:
    return min(timeit.repeat(work, timer=time.process_time, number=1, repeat=9)) / count * 1e6


def _without_tools(run: Json) -> Json:
    """The same talk, for a template that has no place for calls."""
    said = [it for it in run["messages"] if it["role"] in ("user", "assistant") and it["content"]]
    turns = [it for it, after in zip(said, [*said[1:], {"role": None}], strict=True) if it["role"] != after["role"]]
    return {"messages": [{"role": it["role"], "content": it["content"]} for it in turns]}


def _masks(front: Frontend, runs: list[Json]) -> str:
    bodies = [json.dumps(run | {"add_generation_prompt": False}).encode() for run in runs]
    plain = _microseconds(lambda: [front.chat(it).token_ids for it in bodies], len(bodies))
    masked = _microseconds(lambda: [front.chat(it).assistant_mask for it in bodies], len(bodies))
    return f"{plain:.0f} | {masked:.0f} | {masked / plain:.1f}x"


def _extension(front: Frontend, runs: list[Json]) -> str:
    """A reply and a question, after each run's first question and after its last."""
    sampled, new = front.encode("Is that all?", add_special_tokens=False), [{"role": "user", "content": "Yes."}]
    costs = []
    for pick in (min, max):
        ends = [pick(at for at, it in enumerate(run["messages"]) if it["role"] == "user") for run in runs]
        prompts = [front.chat(it | {"messages": it["messages"][: at + 1]}) for it, at in zip(runs, ends, strict=True)]
        costs.append(_microseconds(lambda all=prompts: [front.extend(it, sampled, new) for it in all], len(runs)))
    return " | ".join(f"{cost:.0f}" for cost in costs)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    rows = map(json.loads, (root / "conversations/tau-bench-airline.jsonl").read_bytes().splitlines()[:RUNS])
    agent = [{"messages": it["messages"], "tools": it["tools"]} for it in rows]
    print("| Model | Runs | Plain (µs) | Masked (µs) | Ratio | Extend first (µs) | Extend last (µs) |")
    for model in sys.argv[2:] or MODELS:
        loaded = Frontend.load(root / "models" / model, max_model_len=1_000_000)
        for name, runs in (("agent", agent), ("chat", [_without_tools(it) for it in agent])):
            try:
                masks = _masks(loaded, runs)
            except RequestError:
                continue
            try:
                extension = _extension(loaded, runs)
            except RequestError:
                extension = "refused | refused"
            print(f"| {model} | {name} | {masks} | {extension} |", flush=True)
