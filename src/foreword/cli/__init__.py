"""The command line. Commands import the library only when they run, so that help is quick."""

import io
import os
import sys

from foreword.cli.commands import foreword
from foreword.cli.display import print_error
from foreword.errors import ForewordError


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a pool that nothing here uses
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows gives a pipe a code page that lacks most tokens
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    try:
        foreword(prog_name="foreword")
    except ForewordError as error:
        print_error(str(error))
        sys.exit(1)
