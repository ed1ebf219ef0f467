"""Builds the library and C programs as a user would, and runs them with an empty environment."""

import json
import os
import shlex
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[3]


def build_library(python, out, **environment):
    subprocess.run([python, "-m", "foreword", "capi", "--out", out], check=True, cwd="/", env=os.environ | environment)
    return out


def compile_program(source, built):
    environment = os.environ | {"PKG_CONFIG_PATH": str(built)}
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "foreword"], env=environment, text=True)
    program = built / source.stem
    subprocess.run(["cc", "-Wall", "-Werror", "-pthread", source, *shlex.split(flags), "-o", program], check=True)
    return program


def run(*command, input=b"", environment=None):
    """Its lines of output. The library itself must print nothing."""
    result = subprocess.run(command, input=input, capture_output=True, cwd="/", env=environment or {}, timeout=300)
    assert (result.returncode, result.stderr.decode()) == (0, "")
    return result.stdout.decode().splitlines()


def lines(requests):
    return b"".join(
        (it if isinstance(it, bytes) else json.dumps(it, ensure_ascii=False).encode()) + b"\n" for it in requests
    )


def answer(line):
    """A line of host.c: the status, then the text and the ids, or the error."""
    status, text, *ids = line.split(" ")
    return int(status), bytes.fromhex(text).decode(), list(map(int, ids))
