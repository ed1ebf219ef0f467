"""Arguments that several commands share."""

import functools
import inspect
import json
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

Model = Annotated[str, Argument(help="A Hub id, optionally with @revision, or a folder.", show_default=False)]
File = Annotated[Path | None, Option("--file", "-f", help="Read the input from this file; '-' is standard input.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


class ContentFormat(StrEnum):
    auto = "auto"
    string = "string"
    openai = "openai"


def _load_options(
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the Hub.")] = None,
    max_model_len: Annotated[int | None, Option(min=1, help="The context length, instead of the model's.")] = None,
    chat_template: Annotated[str | None, Option(help="A template: a file, Jinja text or a name.")] = None,
    chat_template_content_format: Annotated[
        ContentFormat, Option(help="Give the template content as strings or as lists of parts.")
    ] = ContentFormat.auto,
    default_chat_template_kwargs: Annotated[str | None, Option(help="Template variables, as a JSON object.")] = None,
    trust_request_chat_template: Annotated[
        bool, Option("--trust-request-chat-template", help="Let a request bring its own template.")
    ] = False,
    allow_control_tokens: Annotated[
        bool, Option("--allow-control-tokens", help="Let a chat's text spell control tokens.")
    ] = False,
    allow_dropped_content: Annotated[
        bool, Option("--allow-dropped-content", help="Let the template drop messages, tools and media.")
    ] = False,
    permissive: Annotated[bool, Option("--permissive", help="Allow both, as engines' own front ends do.")] = False,
) -> None:
    """Only its signature is used: one flag for each option of `Frontend.load`."""


def with_load_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the loading flags to a command, which gets them as one dict, `load_options`."""
    shared = inspect.signature(_load_options).parameters
    own = [
        parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "load_options"
    ]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        options = {name: arguments.pop(name) for name in shared}
        options["chat_template_content_format"] = str(options["chat_template_content_format"])
        options["default_chat_template_kwargs"] = _json_object(options["default_chat_template_kwargs"] or "{}")
        command(load_options=options, **arguments)

    run.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    run.__annotations__ = {**command.__annotations__, **_load_options.__annotations__}
    return run


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise BadParameter("it must be a JSON object.", param_hint="--default-chat-template-kwargs")
    return value
