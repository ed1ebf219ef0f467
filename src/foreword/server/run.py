"""Loads the models and runs the app under uvicorn, in one process or several."""

import gc
import os
import sys

import msgspec
import uvicorn
from uvicorn.config import STARTUP_FAILURE

from foreword.checkpoint import locate
from foreword.errors import LoadError
from foreword.frontend import Frontend
from foreword.server.app import App
from foreword.server.models import ServedModel
from foreword.server.settings import Settings, parse_adapter

_SETTINGS_VARIABLE = "FOREWORD_WORKER_SETTINGS"
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep an idle connection by default
_GIL_SWITCH_SECONDS = 0.001
_GC_THRESHOLD = 50_000


def load_app(settings: Settings) -> App:
    names = settings.names()
    adapters = [parse_adapter(text) for text in settings.adapters]
    every_name = [*(name for aliases in names for name in aliases), *(adapter.name for adapter in adapters)]
    if len(set(every_name)) < len(every_name):
        raise LoadError("Two models or adapters have the same name. Give each its own.")
    served: dict[str, ServedModel] = {}
    for model, aliases in zip(settings.models, names, strict=True):
        served |= dict.fromkeys(aliases, ServedModel(Frontend.load(model, **settings.load_options)))
    for adapter in adapters:
        if len(names) > 1 and adapter.base_model_name not in served:
            raise LoadError(
                f"With several models, name the base of adapter {adapter.name!r}: "
                """--lora-modules '{"name": ..., "path": ..., "base_model_name": ...}'."""
            )
        base = adapter.base_model_name if adapter.base_model_name in served else names[0][0]
        served[adapter.name] = ServedModel(served[base].front.with_adapter(adapter.path), base)
    return App(served, api_keys=settings.api_keys, max_body_bytes=settings.max_body_bytes)


def _tuned_app(settings: Settings) -> App:
    app = load_app(settings)
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)  # so that the loop need not wait long for a thread's large request
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    return app


def worker_app() -> App:
    try:
        return _tuned_app(msgspec.json.decode(os.environ[_SETTINGS_VARIABLE], type=Settings))
    except LoadError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(STARTUP_FAILURE)


def serve(settings: Settings) -> None:
    app: App | str
    if settings.workers == 1:
        app = _tuned_app(settings)
    else:
        for model in settings.models:
            locate(model, settings.load_options.get("revision"))  # download once, not in every worker
        os.environ[_SETTINGS_VARIABLE] = msgspec.json.encode(settings).decode()
        app = f"{__name__}:{worker_app.__name__}"  # workers are spawned: fastokens can hang after a fork
    uvicorn.run(
        app,
        factory=isinstance(app, str),
        host=settings.host,
        port=settings.port,
        workers=settings.workers,
        interface="asgi3",
        lifespan="off",
        ws="none",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_worker_healthcheck=60,
    )
