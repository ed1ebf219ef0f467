"""Prints results: coloured on a terminal, and plain and exact in a pipe."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from foreword.frontend import Frontend
from foreword.protocol.responses import to_json

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MAX_TABLE_ROWS = 2000


def _visible(text: str, style: str = "") -> Text:
    """Text never acts on the terminal: no markup, and no escape sequences."""
    return Text(_UNPRINTABLE.sub(lambda match: f"\\x{ord(match[0]):02x}", text), style)


def _write(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def print_json(value: Any) -> None:
    _write(to_json(value) + b"\n")


def print_error(message: str) -> None:
    Console(stderr=True, soft_wrap=True).print(Text("Error: ", "bold red") + _visible(message))


def print_notes(notes: Iterable[str]) -> None:
    console = Console(stderr=True, soft_wrap=True)
    for note in notes:
        console.print(_visible(note, "dim"))


def print_text(front: Frontend, text: str, ids: Sequence[int]) -> None:
    """On a terminal, the added tokens among `ids` stand out. A mere spelling of one does not."""
    if not sys.stdout.isatty():
        _write(text.encode())
        return
    added = {token.id: spelling for spelling, token in front.tokenizer.added.items() if spelling.strip()}
    shown, position, run_start = Text(), 0, 0
    for index, token_id in enumerate(ids):
        if spelling := added.get(token_id):
            quoted = front.tokenizer.decode(list(ids[run_start:index])).count(spelling)
            start = position - len(spelling)
            for _ in range(quoted + 1):
                start = text.find(spelling, start + len(spelling))
            if start >= 0:
                shown.append_text(_visible(text[position:start])).append_text(_visible(spelling, "bold cyan"))
                position, run_start = start + len(spelling), index + 1
    Console(soft_wrap=True).print(shown.append_text(_visible(text[position:])))


def print_tokens(front: Frontend, ids: Sequence[int]) -> None:
    if not sys.stdout.isatty() or len(ids) > _MAX_TABLE_ROWS:
        _write(" ".join(map(str, ids)).encode() + b"\n")
        return
    table = Table("id", "token", "text", box=None, header_style="dim")
    table.columns[0].justify = "right"
    for token_id, spelling in zip(ids, front.tokenizer.token_strings(ids), strict=True):
        style = "bold cyan" if spelling in front.tokenizer.added else ""
        text = repr(front.tokenizer.decode([token_id]))
        table.add_row(Text(str(token_id), "yellow"), _visible(repr(spelling)[1:-1], style), _visible(text, "green"))
    Console().print(table)


def print_info(info: Mapping[str, Any]) -> None:
    table = Table(box=None, show_header=False)
    table.add_column(style="bold")
    table.add_column(overflow="fold")

    def add(values: Mapping[str, Any], indent: str) -> None:
        for name, value in values.items():
            label = _visible(indent + name.replace("_", " "))
            if isinstance(value, dict) and value:
                table.add_row(label, "")
                add(value, indent + "  ")
            elif isinstance(value, bool):
                table.add_row(label, Text("yes", "green") if value else Text("no", "red"))
            else:
                text = ", ".join(map(str, value)) if isinstance(value, (list, dict)) else str(value)
                table.add_row(label, Text("none", "dim") if value is None or not text else _visible(text))

    ids = info["special_token_ids"]
    tokens = {name: f"{token} ({ids.get(name, 'no id')})" for name, token in info["special_tokens"].items()}
    add({name: value for name, value in {**info, "special_tokens": tokens}.items() if name != "special_token_ids"}, "")
    Console().print(table)
