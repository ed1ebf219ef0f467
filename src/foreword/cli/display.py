"""Prints results: coloured on a terminal, and plain and exact in a pipe."""

import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import environ
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from foreword.frontend import Frontend

_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CONTROL: dict[str, Any] = {"fg": "cyan", "bold": True}


def visible(text: str, **style: Any) -> str:
    """Text never acts on the terminal: its escape sequences are spelled out."""
    text = _UNPRINTABLE.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    return click.style(text, **style) if style and not environ.get("NO_COLOR") else text


def print_json(value: Any) -> None:
    from foreword.protocol.responses import to_json

    click.echo(to_json(value))


def print_error(message: str) -> None:
    click.echo(visible("Error: ", fg="red", bold=True) + visible(message), err=True)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        click.echo(visible(note, dim=True), err=True)


def print_text(front: "Frontend", text: str, ids: Sequence[int]) -> None:
    """On a terminal, the added tokens among `ids` stand out. A mere spelling of one does not."""
    if not sys.stdout.isatty():
        click.echo(text.encode(), nl=False)
        return
    added = {token.id: spelling for spelling, token in front.tokenizer.added.items() if spelling.strip()}
    shown, position, run_start = [], 0, 0
    for index, token_id in enumerate(ids):
        if spelling := added.get(token_id):
            quoted = front.tokenizer.decode(list(ids[run_start:index])).count(spelling)
            start = position - len(spelling)
            for _ in range(quoted + 1):
                start = text.find(spelling, start + len(spelling))
            if start >= 0:
                shown += [visible(text[position:start]), visible(spelling, **_CONTROL)]
                position, run_start = start + len(spelling), index + 1
    click.echo("".join(shown) + visible(text[position:]))


def print_tokens(front: "Frontend", ids: Sequence[int]) -> None:
    if not sys.stdout.isatty():
        click.echo(" ".join(map(str, ids)))
        return
    for token_id, spelling in zip(ids, front.tokenizer.token_strings(ids), strict=True):
        style = _CONTROL if spelling in front.tokenizer.added else {}
        columns = visible(f"{token_id:>7}", fg="yellow"), visible(f"{repr(spelling)[1:-1]:<24}", **style)
        click.echo("  ".join([*columns, visible(repr(front.tokenizer.decode([token_id])), fg="green")]))


def print_info(info: Mapping[str, Any]) -> None:
    ids = info["special_token_ids"]
    tokens = {name: f"{token} ({ids.get(name, 'no id')})" for name, token in info["special_tokens"].items()}
    shown = {name: value for name, value in {**info, "special_tokens": tokens}.items() if name != "special_token_ids"}
    if not info["replies"]["call_format"]:
        shown["replies"] = {**info["replies"], "call_format": "none fits the template; name one with --call-format"}
    click.echo("\n".join(_info_lines(shown, "")))


def _info_lines(values: Mapping[str, Any], indent: str) -> Iterator[str]:
    for name, value in values.items():
        label = visible(f"{indent}{name.replace('_', ' ')}".ljust(28), bold=True)
        if isinstance(value, dict) and value:
            yield label
            yield from _info_lines(value, indent + "  ")
        elif isinstance(value, bool):
            yield label + (visible("yes", fg="green") if value else visible("no", fg="red"))
        else:
            text = ", ".join(map(str, value)) if isinstance(value, (list, dict)) else str(value)
            yield label + (
                visible("none", dim=True) if value is None or not text else visible(text.replace("\n", r"\n"))
            )
