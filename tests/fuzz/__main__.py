"""Runs each target for a time, in a process of its own: `python -m tests.fuzz SECONDS [TARGET...]`.

atheris steers the parsers' inputs by coverage, from random bytes. It leaves an input that fails in `.cache/fuzz`, and
`python -m tests.fuzz --replay FILE` runs that again.
"""

import os
import random
import subprocess
import sys
import time
from collections import Counter
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from tests.fuzz.drawing import Steered

_FAILURES = Path(".cache/fuzz")


def _targets():
    return import_module("tests.fuzz.targets").TARGETS  # late, as atheris instruments at import


def _by_seeds(name, seconds):
    """For the compiler, whose branches are in the code that it writes, where atheris cannot see."""
    seed, end, outcomes = random.randrange(1 << 32), time.monotonic() + seconds, Counter()
    while time.monotonic() < end:
        outcomes[_targets()[name](random.Random(seed := seed + 1))] += 1
    print(dict(outcomes))


def _by_coverage(name, seconds, corpus):
    import atheris

    with atheris.instrument_imports(include=["foreword"], enable_loader_override=False):
        target = _targets()[name]
    for seed in range(64):
        Path(corpus, str(seed)).write_bytes(random.Random(seed).randbytes(400))
    _FAILURES.mkdir(parents=True, exist_ok=True)
    limits = [f"-max_total_time={seconds}", "-timeout=30", "-max_len=1024", "-verbosity=0", "-print_final_stats=1"]
    atheris.Setup([name, corpus, f"-artifact_prefix={_FAILURES}/{name}-", *limits], lambda data: target(Steered(data)))
    atheris.Fuzz()


def _run(name, seconds):
    print(f"== {name}, {seconds} s", flush=True)
    with TemporaryDirectory() as folder:  # made here, since atheris ends its process without cleaning up
        command = [sys.executable, "-m", "tests.fuzz", "--one", name, seconds, folder]
        return subprocess.run(command, env={**os.environ, "TMPDIR": folder}).returncode


match sys.argv[1:]:
    case ["--replay", file]:
        print(_targets()[Path(file).name.partition("-")[0]](Steered(Path(file).read_bytes())))
    case ["--one", "server", seconds, _]:
        print(dict(import_module("tests.fuzz.server").check_server(random.randrange(1 << 32), int(seconds))))
    case ["--one", "compiler", seconds, _]:
        _by_seeds("compiler", int(seconds))
    case ["--one", name, seconds, folder]:
        _by_coverage(name, int(seconds), mkdtemp(dir=folder))
    case [seconds, *names]:
        failed = [name for name in names or [*_targets(), "server"] if _run(name, seconds)]
        sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
    case _:
        sys.exit(__doc__)
