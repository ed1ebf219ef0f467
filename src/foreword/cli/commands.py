"""The commands."""

import re
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, Typer

from foreword import __version__
from foreword.cli.options import AsJson, File, Model, with_load_options
from foreword.cli.reading import read_input
from foreword.errors import RequestError

if TYPE_CHECKING:
    from foreword.frontend import Frontend

LoadOptions = dict[str, Any]
_LIST_FLAGS = ("--served-model-name", "--lora-modules", "--api-key")

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def spread_lists(arguments: list[str]) -> list[str]:
    """Read `--lora-modules a=x b=y` as vLLM does, by repeating the flag for each value."""
    result: list[str] = []
    flag = None
    for argument in arguments:
        if argument.startswith("-"):
            flag = argument if argument in _LIST_FLAGS else None
        elif flag and result[-1] != flag:
            result.append(flag)
        result.append(argument)
    return result


def _load(model: str, options: LoadOptions) -> "Frontend":
    from foreword.frontend import Frontend

    return Frontend.load(model, **options)


@app.callback(invoke_without_command=True)
def foreword(version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    """The front end of LLM inference: from OpenAI-style requests to exactly what a model must be fed."""
    if version:
        print(__version__)
        raise Exit


@app.command()
@with_load_options
def render(
    load_options: LoadOptions,
    model: Model,
    request: Annotated[
        str | None, Argument(help="A chat request as JSON, a JSON list of messages, or one user message as text.")
    ] = None,
    file: File = None,
    system: Annotated[str | None, Option(help="A system message to put before a message given as text.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the prompt for a chat request."""
    from foreword.cli import display

    body = _chat_request(read_input(request, file), system, is_argument=request not in (None, "-"))
    front = _load(model, load_options)
    prompt = front.chat(body)
    count = len(prompt.token_ids)
    if as_json:
        display.print_json({"text": prompt.text, "token_ids": prompt.token_ids, "count": count, "notes": prompt.notes})
    else:
        display.print_text(front, prompt.text or "", prompt.token_ids.tolist())
        display.print_notes([*prompt.notes, f"{count} tokens"])


def _chat_request(text: str, system: str | None, *, is_argument: bool) -> str | dict[str, Any]:
    if re.match(r"\s*(\{|\[\s*[{\]])", text):
        if system is not None:
            raise RequestError("it goes with plain text. In JSON, add a system message.", "--system")
        return text if text.lstrip().startswith("{") else f'{{"messages":{text}}}'
    if not text.strip():
        raise RequestError("The input is empty. Give a chat request or a message.")
    if is_argument and re.fullmatch(r"\S+\.json", text):
        raise RequestError(f"To read the request from {text}, write --file {text}.")
    first = [] if system is None else [{"role": "system", "content": system}]
    return {"messages": [*first, {"role": "user", "content": text if is_argument else text.strip("\n")}]}


@app.command()
@with_load_options
def tokenize(
    load_options: LoadOptions,
    model: Model,
    text: Annotated[str | None, Argument(help="Plain text, in which control tokens keep their meaning.")] = None,
    file: File = None,
    add_special_tokens: Annotated[bool, Option(help="Add the tokenizer's own tokens, such as BOS.")] = True,
    keep_newlines: Annotated[bool, Option("--keep-newlines", help="Do not read CRLF as a plain newline.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the tokens of a text."""
    from foreword.cli import display

    prompt = read_input(text, file, keep_newlines=keep_newlines)
    front = _load(model, load_options)
    result = front.tokenize({"prompt": prompt, "add_special_tokens": add_special_tokens, "return_token_strs": as_json})
    if as_json:
        display.print_json(result)
    else:
        display.print_tokens(front, list(map(int, result.tokens)))
        display.print_notes([f"{result.count} tokens"])


@app.command()
@with_load_options
def detokenize(
    load_options: LoadOptions,
    model: Model,
    ids: Annotated[list[str] | None, Argument(help="Token ids, or the JSON of tokenize or render.")] = None,
    file: File = None,
    as_json: AsJson = False,
) -> None:
    """Turn token ids into text."""
    from foreword.cli import display

    token_ids = _token_ids(read_input(" ".join(ids) if ids else None, file))
    front = _load(model, load_options)
    text = front.decode(token_ids)
    if as_json:
        display.print_json({"prompt": text})
    else:
        display.print_text(front, text, token_ids)


def _token_ids(text: str) -> list[int]:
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


@app.command()
@with_load_options
def info(load_options: LoadOptions, model: Model, as_json: AsJson = False) -> None:
    """Show a model's limits, and what its chat template can and cannot do."""
    from foreword.cli import display

    (display.print_json if as_json else display.print_info)(_load(model, load_options).info())


@app.command()
@with_load_options
def serve(
    load_options: LoadOptions,
    models: Annotated[list[str], Argument(help="Hub ids, optionally with @revision, or folders.", show_default=False)],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on.")] = 8000,
    served_model_name: Annotated[
        list[str] | None, Option(help="Names for the one model, or one name for each model.")
    ] = None,
    lora_modules: Annotated[list[str] | None, Option(help="Adapters, each as name=path.")] = None,
    workers: Annotated[int, Option(min=1, help="The number of processes.")] = 1,
    api_key: Annotated[
        list[str] | None, Option(envvar="FOREWORD_API_KEY", help="Keys, of which a request must bear one.")
    ] = None,
    max_body_bytes: Annotated[int, Option(min=1, help="Refuse a larger request.")] = 64 << 20,
) -> None:
    """Serve vLLM's render and tokenize routes."""
    from foreword.server import run
    from foreword.server.settings import Settings

    settings = Settings(
        models=models,
        served_names=served_model_name or [],
        adapters=lora_modules or [],
        load_options=load_options,
        api_keys=api_key or [],
        max_body_bytes=max_body_bytes,
        host=host,
        port=port,
        workers=workers,
    )
    run.serve(settings)
