"""Takes the vllm-rs binary out of vLLM's wheel. Installing vLLM would cost gigabytes, and the binary stands alone."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

VERSION = "0.36.0"


CACHE = Path(__file__).resolve().parent.parent / ".cache"


def fetch_vllm_rs(cache: Path) -> Path:
    binary = cache / f"vllm-rs-{VERSION}"
    if not binary.exists():
        cache.mkdir(exist_ok=True)
        # Unpacked aside and then renamed, so that an interrupted run leaves no half-written binary.
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            download = ["download", "--no-deps", "--only-binary=:all:", "--dest", scratch, f"vllm=={VERSION}"]
            if subprocess.run([sys.executable, "-m", "pip", *download], stdout=sys.stderr, check=False).returncode:
                raise SystemExit(f"pip could not download vLLM {VERSION}. Pass its vllm-rs binary with --vllm-rs.")
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                unpacked = Path(wheel.extract("vllm/vllm-rs", scratch))
            unpacked.chmod(0o755)
            unpacked.replace(binary)
    return binary
