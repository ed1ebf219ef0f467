"""Gets a command's input from an argument, a file or standard input, and reads the forms it may take."""

import io
import re
import sys
from pathlib import Path
from typing import Any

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


def chat_request(text: str, system: str | None, file: Path | None, *, is_argument: bool) -> str | dict[str, Any]:
    if re.match(r"\s*(\{|\[\s*[{\]])", text):
        if system is not None:
            raise RequestError("it goes with plain text. In JSON, add a system message.", "--system")
        return text if text.lstrip().startswith("{") else f'{{"messages":{text}}}'
    if not text.strip():
        raise RequestError("The input is empty. Give a chat request or a message.")
    if (file and file.suffix.lower() == ".json") or re.match(r'\s*(```|//|#).*\n\s*\{\s*"', text):
        raise RequestError("The request must start with { or [. Remove what stands before the JSON.")
    if is_argument and re.fullmatch(r"\S+\.json", text):
        raise RequestError(f"To read the request from {text}, write --file {text}.")
    first = [] if system is None else [{"role": "system", "content": system}]
    return {"messages": [*first, {"role": "user", "content": text if is_argument else text.strip("\n")}]}


def token_ids(text: str) -> list[int]:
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
