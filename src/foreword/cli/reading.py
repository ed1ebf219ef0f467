"""Gets a command's input from an argument, a file or standard input."""

import io
import sys
from pathlib import Path

from foreword.errors import RequestError


def read_input(argument: str | None, file: Path | None, *, keep_newlines: bool = False) -> str:
    if argument not in (None, "-"):
        if file is not None:
            raise RequestError("Give the input as an argument or with --file, not both.")
        return str(argument)
    from_stdin = file is None or str(file) == "-"
    if file is None and argument is None and sys.stdin.isatty():
        raise RequestError("Give the input as an argument, with --file, or on standard input.")
    name = "Standard input" if from_stdin else str(file)
    try:
        data = sys.stdin.buffer.read() if from_stdin else Path(name).read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", newline="" if keep_newlines else None).read()
    except UnicodeError:
        raise RequestError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise RequestError(f"Cannot read {name}: {error.strerror}.") from None
