"""The explain and diff commands."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from foreword.cli import display, options, reading
from foreword.cli.loading import load
from foreword.errors import RequestError

_BAR_WIDTH = 30


@click.command()
@options.model
@click.argument("request", required=False)
@options.file
@options.as_json
@options.loading
def explain(model: str, request: str | None, file: Path | None, as_json: bool, load_options: dict[str, Any]) -> None:
    """Show where a request's tokens go, and what was rewritten or left out.

    REQUEST is a chat request as JSON, a JSON list of messages, or one user message as text.
    """
    body = reading.chat_request(reading.read_input(request, file), None, file, is_argument=request not in (None, "-"))
    result = load(model, load_options).explain(body)
    if as_json:
        display.print_json(result)
    else:
        click.echo("\n".join(_explanation(result)))


def _explanation(result: Mapping[str, Any]) -> Iterator[str]:
    total = len(result["token_ids"])
    width = max(len(it["source"]) for it in [*result["usage"], {"source": "source"}])
    yield display.visible(f"{'source':<{width}}  {'tokens':>9}  share", bold=True)
    for it in result["usage"]:
        bar = display.visible("#" * round(_BAR_WIDTH * it["tokens"] / total), fg="cyan")
        yield display.visible(f"{it['source']:<{width}}  {it['tokens']:>9,}  {it['tokens'] / total:>5.0%}  ") + bar
    yield display.visible(f"{'total':<{width}}  {total:>9,}", bold=True)
    yield ""
    if result["assistant_mask"] is None:
        yield display.visible(f"No assistant mask: {result['mask_error']}")
    else:
        yield f"The assistant mask covers {sum(map(int, result['assistant_mask'])):,} tokens."
    yield "Rewritten or left out:" if result["notes"] else "Nothing was rewritten or left out."
    yield from (display.visible(f"  {note}") for note in result["notes"])


@click.command()
@options.model
@click.argument("a")
@click.argument("b")
@options.as_json
@options.loading
def diff(model: str, a: str, b: str, as_json: bool, load_options: dict[str, Any]) -> None:
    """Show the first token at which two requests differ, and the field behind it.

    A and B are files with chat requests or lists of messages, or the JSON itself; '-' is standard input.
    """
    if a == b == "-":
        raise RequestError("Only one of the requests can come from standard input.")
    try:
        first, second = _request(a, "a"), _request(b, "b")
        result = load(model, load_options).diff(first, second)
    except RequestError as error:
        side, _, field = (error.param or "").partition(".")
        if side not in ("a", "b"):
            raise
        raise RequestError(str(error.at(field)), f"Request {side.upper()}") from None
    if as_json:
        display.print_json(result)
    else:
        click.echo("\n".join(_difference(result)))


def _request(argument: str, side: str) -> str | dict[str, Any]:
    file = None if argument.lstrip().startswith(("{", "[")) else Path(argument)
    try:
        text = reading.read_input(None, file) if file else argument
        return reading.chat_request(text, None, file, is_argument=False)
    except RequestError as error:
        raise RequestError(str(error), side) from None


def _difference(result: Mapping[str, Any]) -> Iterator[str]:
    yield display.visible(result["reason"], bold=True)
    if result["equal"]:
        return
    yield f"{result['common_tokens']:,} tokens are shared. Then:"
    for name in "ab":
        side = result[name]
        token = (
            "ends" if side["token_id"] is None else f"{side['text']!r} (id {side['token_id']}) from {side['source']}"
        )
        yield display.visible(f"  {name}, of {side['length']:,} tokens: {token}")
