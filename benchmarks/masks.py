"""What a mask adds to a render: python -m benchmarks.masks CORPUS"""

import json
import sys
import timeit
from pathlib import Path

from foreword import Frontend


def ratio(front: Frontend, requests: list[bytes]) -> str:
    plain = min(timeit.repeat(lambda: [front.chat(it).token_ids for it in requests], number=1, repeat=7))
    masked = min(timeit.repeat(lambda: [front.chat(it).assistant_mask for it in requests], number=1, repeat=7))
    return f"plain {plain / len(requests) * 1e6:.0f} µs, masked {masked / plain:.1f} times that"


if __name__ == "__main__":
    root = Path(sys.argv[1])
    runs = map(json.loads, (root / "conversations/tau-bench-airline.jsonl").read_bytes().splitlines())
    bodies = [{"messages": it["messages"], "tools": it.get("tools"), "add_generation_prompt": False} for it in runs]
    for model in ("qwen3", "llama-3.1", "gpt-oss"):
        loaded = Frontend.load(root / "models" / model, max_model_len=1_000_000)
        print(f"{model}: {ratio(loaded, [json.dumps(body).encode() for body in bodies[:20]])}", flush=True)
