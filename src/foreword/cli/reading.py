"""Gets a command's input from an argument, a file or standard input, and reads the forms it may take."""

import io
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from foreword.errors import RequestError, not_utf8

# JSON in a code fence, after a comment, or in the single quotes that cmd.exe passes on.
_WRAPPED_JSON = re.compile(r"""\s*(?:(?:```|//|#).*\n|')\s*(?:\[\s*)?\{\s*(?:"|\w+:)""")


def read_input(argument: str | None, file: Path | None, *, keep_newlines: bool = False) -> str:
    if argument not in (None, "-"):
        if file is not None:
            raise RequestError("Give the input as an argument or with --file, not both.")
        if _names_a_file(str(argument)):
            raise RequestError(f"To read that file, write --file {argument}. To use its name as the text, pipe it in.")
        return str(argument)
    from_stdin = file is None or str(file) == "-"
    if from_stdin and (sys.stdin is None or (file is None and argument is None and sys.stdin.isatty())):
        raise RequestError("Give the input as an argument, with --file, or on standard input.")
    name = "Standard input" if from_stdin else str(file)
    try:
        data = sys.stdin.buffer.read() if from_stdin else Path(name).read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", newline="" if keep_newlines else None).read()
    except UnicodeError:
        raise RequestError(not_utf8(name)) from None
    except OSError as error:
        raise RequestError(f"Cannot read {name}: {error.strerror}.") from None


def _names_a_file(argument: str) -> bool:
    return bool(re.fullmatch(r"[^\s{\[]+\.jsonl?", argument, re.I)) or ("." in argument and os.path.isfile(argument))


def chat_request(text: str, system: str | None, file: Path | None, *, is_argument: bool) -> str | dict[str, Any]:
    if re.match(r"\s*(\{|\[\s*[{\]])", text):
        if system is not None:
            raise RequestError("it goes with plain text. In JSON, add a system message.", "--system")
        _check_syntax(text)
        return text if text.lstrip().startswith("{") else f'{{"messages":{text}}}'
    if not text.strip():
        raise RequestError("The input is empty. Give a chat request or a message.")
    if (file and file.suffix.lower() in (".json", ".jsonl")) or _WRAPPED_JSON.match(text):
        raise RequestError("The request must start with { or [. Remove what stands before the JSON.")
    first = [] if system is None else [{"role": "system", "content": system}]
    return {"messages": [*first, {"role": "user", "content": text if is_argument else text.strip("\n")}]}


def _check_syntax(text: str) -> None:
    """The library would name a byte, and a person looks for a line."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        problem = f"The request is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}."
        hint = " Give one request; `foreword batch` takes a file of many." if error.msg == "Extra data" else ""
        raise RequestError(problem + hint) from None
    except (ValueError, RecursionError):
        pass  # past a limit, which the library names


def token_ids(text: str) -> list[int]:
    if not text.strip():
        raise RequestError("The input is empty. Give token ids.")
    if text.lstrip().startswith("{"):
        from foreword.protocol.parsing import parse_request
        from foreword.protocol.requests import TokenIdsFile

        found = parse_request(text, TokenIdsFile)
        if found.tokens is None and found.token_ids is None:
            raise RequestError("the JSON has neither tokens nor token_ids.", "tokens")
        return found.tokens or found.token_ids or []
    words = re.findall(r"[^\s,\[\]]+", text)
    if wrong := next((word for word in words if not re.fullmatch(r"[0-9]{1,10}", word)), None):
        raise RequestError(f"{wrong[:40]!r} is not a token id. Separate whole numbers by spaces or commas.", "tokens")
    return list(map(int, words))
