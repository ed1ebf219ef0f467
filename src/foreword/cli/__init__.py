"""The command line. Commands import the library only when they run, so that help is quick."""

import os
import sys

from foreword.errors import ForewordError


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a pool that nothing here uses
    from foreword.cli.commands import app, spread_lists

    try:
        app(spread_lists(sys.argv[1:]), prog_name="foreword")
    except ForewordError as error:
        from foreword.cli.display import print_error

        print_error(str(error))
        sys.exit(1)
