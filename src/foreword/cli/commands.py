"""The commands."""

from pathlib import Path
from typing import Any

import click

from foreword import __version__
from foreword.cli import display, options, reading
from foreword.cli.batch import batch
from foreword.cli.capi import capi
from foreword.cli.explain import diff, explain
from foreword.cli.loading import load
from foreword.cli.serve import serve

LoadOptions = dict[str, Any]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
def foreword() -> None:
    """The front end of LLM inference: from OpenAI-style requests to exactly what a model must be fed.

    MODEL is a Hub id, optionally with @revision, or a folder.
    """


@foreword.command()
@options.model
@click.argument("request", required=False)
@options.file
@click.option("--system", help="A system message to put before a message given as text.")
@options.as_json
@options.loading
def render(
    model: str, request: str | None, file: Path | None, system: str | None, as_json: bool, load_options: LoadOptions
) -> None:
    """Show the prompt for a chat request.

    REQUEST is a chat request as JSON, a JSON list of messages, or one user message as text.
    """
    body = reading.chat_request(reading.read_input(request, file), system, file, is_argument=request not in (None, "-"))
    front = load(model, load_options)
    prompt = front.chat(body)
    count = len(prompt.token_ids)
    if as_json:
        display.print_json({"text": prompt.text, "token_ids": prompt.token_ids, "count": count, "notes": prompt.notes})
    else:
        display.print_text(front, prompt.text or "", prompt.token_ids.tolist())
        display.print_notes([*prompt.notes, f"{count} tokens"])


@foreword.command()
@options.model
@click.argument("text", required=False)
@options.file
@click.option("--add-special-tokens/--no-add-special-tokens", default=True, help="Add tokens such as BOS (default).")
@click.option("--keep-newlines", is_flag=True, help="Do not read a file's CRLF as a plain newline.")
@options.as_json
@options.loading
def tokenize(
    model: str,
    text: str | None,
    file: Path | None,
    add_special_tokens: bool,
    keep_newlines: bool,
    as_json: bool,
    load_options: LoadOptions,
) -> None:
    """Show the tokens of a text.

    Control tokens in TEXT keep their meaning.
    """
    prompt = reading.read_input(text, file, keep_newlines=keep_newlines)
    front = load(model, load_options)
    result = front.tokenize({"prompt": prompt, "add_special_tokens": add_special_tokens, "return_token_strs": as_json})
    if as_json:
        display.print_json(result)
    else:
        display.print_tokens(front, list(map(int, result.tokens)))
        display.print_notes([f"{result.count} tokens"])


@foreword.command()
@options.model
@click.argument("ids", nargs=-1)
@options.file
@options.as_json
@options.loading
def detokenize(model: str, ids: tuple[str, ...], file: Path | None, as_json: bool, load_options: LoadOptions) -> None:
    """Turn token ids into text.

    IDS are numbers, or the JSON that tokenize or render prints.
    """
    token_ids = reading.token_ids(reading.read_input(" ".join(ids) if ids else None, file))
    front = load(model, load_options)
    text = front.decode(token_ids)
    if as_json:
        display.print_json({"prompt": text})
    else:
        display.print_text(front, text, token_ids)


@foreword.command()
@options.model
@options.as_json
@options.loading
def info(model: str, as_json: bool, load_options: LoadOptions) -> None:
    """Show what a model's template can and cannot do."""
    (display.print_json if as_json else display.print_info)(load(model, load_options).info())


foreword.add_command(explain)
foreword.add_command(diff)
foreword.add_command(batch)
foreword.add_command(serve)
foreword.add_command(capi)
