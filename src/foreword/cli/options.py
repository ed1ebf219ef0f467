"""Arguments that several commands share."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Command = Callable[..., None]

model = click.argument("model")
file = click.option(
    "--file", "-f", type=Path, metavar="PATH", help="Read the input from a file; '-' is standard input."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _json_object(text: str) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError("it must be a JSON object.")
    return value


def _flag(help: str) -> dict[str, Any]:
    return {"is_flag": True, "help": help}


# One for each option of `Frontend.load`.
_LOAD_OPTIONS: dict[str, dict[str, Any]] = {
    "revision": {"help": "A branch, tag or commit on the Hub."},
    "max_model_len": {"type": click.IntRange(1), "metavar": "N", "help": "The context length, instead of the model's."},
    "chat_template": {"help": "A template: a file, Jinja text, or the name of one in the checkpoint."},
    "chat_template_content_format": {
        "type": click.Choice(["auto", "string", "openai"]),
        "default": "auto",
        "help": "Give the template content as strings or as lists of parts.",
    },
    "default_chat_template_kwargs": {"type": _json_object, "metavar": "JSON", "help": "Variables for the template."},
    "call_format": {"metavar": "NAME", "help": "How the model writes calls, instead of what its template shows."},
    "constraint_format": {
        "type": click.Choice(["auto", "json_schema", "structural_tag", "llguidance"]),
        "default": "auto",
        "help": "The form in which constraints go to an engine.",
    },
    "skip_tokenizer_init": _flag("Load no tokenizer, and take only token ids and embeddings."),
    "enable_prompt_embeds": _flag("Take prompts as embeddings."),
    "allowed_local_media_path": {"metavar": "FOLDER", "help": "Let requests read media files under this folder."},
    "allowed_private_media_hosts": {"multiple": True, "metavar": "HOST", "help": "Private hosts to fetch media from."},
    "media_limits": {"type": _json_object, "metavar": "JSON", "help": "Limits on media, such as max_items."},
    "mm_processor_cache_gb": {"type": float, "default": 1.0, "help": "The size of the cache of processed media."},
    "mm_device_do_normalize": {
        "type": bool,
        "help": "Whether the engine normalizes pixels itself, and so gets them as uint8. By default, as vLLM does.",
    },
    "trust_request_chat_template": _flag("Let a request bring its own template."),
    "allow_control_tokens": _flag("Let a chat's text spell control tokens."),
    "allow_dropped_content": _flag("Let the template drop messages, tools and media."),
    "permissive": _flag("Allow both, as engines' own front ends do."),
}


def loading(command: Command) -> Command:
    """Add the loading flags to a command, which gets them as one dict, `load_options`."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        options = {name: arguments.pop(name) for name in _LOAD_OPTIONS}
        command(load_options=options, **arguments)

    for name, settings in reversed(_LOAD_OPTIONS.items()):
        click.option("--" + name.replace("_", "-"), **settings)(run)
    return run


class ListCommand(click.Command):
    """Reads `--lora-modules a=x b=y` as vLLM does: a repeatable option takes every value up to the next flag."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        repeatable = {name for option in self.params if option.multiple for name in option.opts}
        spread: list[str] = []
        flag = None
        for argument in args:
            if argument.startswith("-"):
                flag = argument if argument in repeatable else None
            elif flag and spread[-1] != flag:
                spread.append(flag)
            spread.append(argument)
        return super().parse_args(ctx, spread)
