"""The serve command."""

import json
import os
import re
from typing import Any

import click

from foreword.cli import loading, options

_ORIGIN = re.compile(r"\*|null|[a-z][\w+.-]*://[^/\s,*]+/?", re.IGNORECASE)


def _origins(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> list[str]:
    """vLLM takes them as one JSON list."""
    try:
        origins = [it for value in values for it in (json.loads(value) if value.lstrip()[:1] == "[" else [value])]
        if all(map(_ORIGIN.fullmatch, origins)):
            return origins
    except (ValueError, TypeError):
        pass
    raise click.BadParameter("give origins such as https://app.example:8443, or '*', or a JSON list of them.")


def _keys(_context: click.Context, _option: click.Parameter, keys: tuple[str, ...]) -> list[str]:
    if not all(map(str.strip, keys)):
        raise click.BadParameter("an empty key would let anyone in. Is its variable set?")
    return [key.strip() for key in keys]


@click.command(cls=options.ListCommand, context_settings={"show_default": True})
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, metavar="N", help="The port to listen on.")
@click.option("--served-model-name", "served_names", multiple=True, help="Names for one model, or one for each.")
@click.option("--lora-modules", "adapters", multiple=True, metavar="NAME=PATH", help="Adapters to serve by name.")
@click.option("--workers", type=click.IntRange(1), default=1, metavar="N", help="The number of processes.")
@click.option(
    "--api-key",
    "api_keys",
    multiple=True,
    envvar="FOREWORD_API_KEY",
    callback=_keys,
    help="A request must bear one of these.",
)
@click.option(
    "--allowed-origins", multiple=True, metavar="URL", callback=_origins, help="Sites whose pages may call this server."
)
@click.option("--allowed-hosts", multiple=True, metavar="NAME", help="Public names by which this server is reached.")
@click.option("--max-body-bytes", type=click.IntRange(1), default=64 << 20, metavar="N", help="Refuse larger requests.")
@click.option(
    "--max-requests", type=click.IntRange(1), default=4096, metavar="N", help="Requests in flight in each worker."
)
@click.option(
    "--client-timeout",
    type=click.FloatRange(0.1, 86400),
    default=30,
    metavar="SECONDS",
    help="How long a client may stall, or lag behind 16 KiB a second, as it sends or reads.",
)
@click.option(
    "--engine",
    "engines",
    multiple=True,
    metavar="KIND=URL",
    help="Generate with llama.cpp=URL, vllm=URL, sglang=URL or local. One for each model.",
)
@click.option("--engine-api-key", envvar="FOREWORD_ENGINE_API_KEY", metavar="KEY", help="The engine's own key.")
@click.option(
    "--engine-timeout",
    type=click.FloatRange(0, 86400, min_open=True),
    default=300,
    metavar="SECONDS",
    help="How long an engine may stay silent.",
)
@click.option(
    "--shutdown-timeout",
    type=click.IntRange(0),
    default=30,
    metavar="SECONDS",
    help="How long requests may run on after SIGTERM.",
)
@click.option(
    "--log-level",
    type=click.Choice(["info", "warning", "off"]),
    default="info",
    help="Which events go to standard error.",
)
@click.option(
    "--log-content",
    type=click.Choice(["none", "preview", "full"]),
    default="none",
    help="How much of messages and replies the events show.",
)
@click.option("--log-requests", "--enable-log-requests", is_flag=True, help="Log render and tokenize requests too.")
@click.option("--otlp-traces-endpoint", metavar="URL", help="Send spans to this OTLP/HTTP collector.")
@options.loading
def serve(**settings: Any) -> None:
    """Serve vLLM's render and tokenize routes, and with --engine, OpenAI's completions."""
    # Requests already share the cores, so fastokens' own pools would only spin. It reads these when it loads.
    for name, value in (("FASTOKENS_BPE_THREADS", "1"), ("FASTOKENS_SPIN_US", "0"), ("RAYON_NUM_THREADS", "1")):
        os.environ.setdefault(name, value)
    if settings["workers"] == 1:
        loading.preload(settings["models"][0])
    from foreword.server import run
    from foreword.server.settings import Settings

    run.serve(Settings(**settings))
