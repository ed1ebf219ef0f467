"""Times new images over HTTP beside vLLM's render server, and reads our tensors with vLLM's own decoder."""

import argparse
import base64
import http.client
import io
import os
import subprocess
import sys
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from statistics import median

import numpy as np
import orjson
from PIL import Image

from benchmarks import servers
from benchmarks.client import HOST

RENDER = "/v1/chat/completions/render"
CASES = {
    "tensors": (RENDER, {}),
    "mm_payload none": (RENDER, {"mm_payload": "none"}),
    "count": ("/tokenize", {}),
}
# Run by vLLM's Python, with our item and its own on standard input.
COMPARE = """
import sys
from vllm.entrypoints.scale_out.token_in_token_out.mm_serde import decode_mm_kwargs_item
ours, theirs = map(decode_mm_kwargs_item, sys.stdin.read().split())
assert ours.keys() == theirs.keys()
for name, it in theirs.items():
    assert (ours[name].field, ours[name].data.shape) == (it.field, it.data.shape), name
    gap = (ours[name].data.double() - it.data.double()).abs()
    print(f"  {name}: at most {gap.max():g} apart, {gap.mean():.2g} on average")
"""
_seeds = count()


def new_body(size: tuple[int, int], fields: dict[str, str]) -> bytes:
    """A JPEG that no cache has seen, as smooth as a photograph."""
    random = np.random.default_rng(next(_seeds))
    image = Image.fromarray(random.integers(0, 256, (size[1] // 12, size[0] // 12, 3), np.uint8)).resize(size)
    image.save(file := io.BytesIO(), "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Describe."}]
    return orjson.dumps({"model": "m", "messages": [{"role": "user", "content": content}], **fields})


def post(server: servers.Server, path: str, bodies: list[bytes]) -> tuple[float, dict]:
    """CPU milliseconds a request, and the last response."""
    with closing(http.client.HTTPConnection(HOST, server.port)) as connection:
        before = server.cpu_seconds()
        for body in bodies:
            connection.request("POST", path, body, {"Content-Type": "application/json"})
            response = connection.getresponse().read()
        return 1e3 * (server.cpu_seconds() - before) / len(bodies), orjson.loads(response)


def measure(folder: Path, vllm: Path, size: tuple[int, int], runs: int, images: int) -> None:
    shared = [str(folder), "--host", HOST, "--served-model-name", "m", "--max-model-len", "8192"]
    commands = [[str(vllm), "launch", "render", *shared], [sys.executable, "-m", "foreword", "serve", *shared]]
    with ExitStack() as stack:
        both = [stack.enter_context(servers.serve(command)) for command in commands]
        for case, (path, fields) in CASES.items():
            costs = []
            for _ in range(runs + 1):  # the first warms up
                bodies = [new_body(size, fields) for _ in range(images)]
                (peer, theirs), (own, ours) = (post(server, path, bodies) for server in both)
                if any(ours.get(key) != theirs.get(key) for key in ("token_ids", "tokens")):
                    raise SystemExit(f"The ids differ on {folder.name}, {case}.")
                costs.append((peer, own))
            peer, own = map(median, zip(*costs[1:], strict=True))
            print(f"{folder.name}, {case}: vLLM {peer:.1f} ms, Foreword {own:.2f} ms, {peer / own:.1f}x", flush=True)
            if case == "tensors":
                items = " ".join(it["features"]["kwargs_data"]["image"][0] for it in (ours, theirs))
                subprocess.run([vllm.with_name("python"), "-c", COMPARE], input=items.encode(), check=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.media", description=__doc__)
    parser.add_argument("--vllm", type=Path, required=True, metavar="PATH", help="vLLM's executable")
    parser.add_argument("--models", nargs="+", default=["smolvlm", "qwen2.5-vl"])
    parser.add_argument("--size", type=int, nargs=2, default=[640, 480], metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--images", type=int, default=10, help="in each run")
    options = parser.parse_args()
    servers.expect_python_vllm()
    for model in options.models:
        folder = Path(os.environ["FOREWORD_TEST_DATA"]) / "corpus/models" / model
        measure(folder, options.vllm, tuple(options.size), options.runs, options.images)


if __name__ == "__main__":
    main()
