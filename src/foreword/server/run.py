"""Loads the models and runs the app under uvicorn, in one process or several."""

import ctypes
import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from typing import Any

import msgspec
import uvicorn
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from foreword.checkpoint import locate
from foreword.engines import Engine, open_engine
from foreword.errors import LoadError
from foreword.frontend import Frontend
from foreword.server.asgi import App
from foreword.server.connection import Connection
from foreword.server.models import ServedModel
from foreword.server.settings import Settings, parse_adapter
from foreword.telemetry import Metrics, Telemetry
from foreword.telemetry.lines import log_to
from foreword.telemetry.output import STDERR
from foreword.telemetry.spans import exporting_provider

_SETTINGS_VARIABLE = "FOREWORD_WORKER_SETTINGS"
_KEEP_ALIVE_SECONDS = 75  # longer than load balancers keep an idle connection by default
_GIL_SWITCH_SECONDS = 0.0001  # the loop takes the GIL anew for each of its callbacks
_OPEN_FILES = 1 << 16
_GC_THRESHOLD = 50_000
_MALLOC_SETTINGS = {-3: 32 << 20, -1: 128 << 20}  # glibc's M_MMAP_THRESHOLD and M_TRIM_THRESHOLD
# The lines of uvicorn and asyncio must not block on a full pipe either.
_LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(levelname)s: %(message)s"}},
    "handlers": {
        "stderr": {"class": "logging.StreamHandler", "formatter": "plain", "stream": f"ext://{__name__}.STDERR"}
    },
    "root": {"handlers": ["stderr"]},
    "loggers": {"uvicorn": {"level": "INFO"}},
}


def load_app(settings: Settings) -> App:
    names = settings.names()
    adapters = [parse_adapter(text) for text in settings.adapters]
    every_name = [*(name for aliases in names for name in aliases), *(adapter.name for adapter in adapters)]
    if len(set(every_name)) < len(every_name):
        raise LoadError("Two models or adapters have the same name. Give each its own.")
    served: dict[str, ServedModel] = {}
    for model, aliases, spec in zip(settings.models, names, settings.engine_specs(), strict=True):
        front = Frontend.load(model, **settings.load_options)
        served |= dict.fromkeys(aliases, ServedModel(front, engine=_engine(spec, model, settings)))
    for adapter in adapters:
        if len(names) > 1 and adapter.base_model_name not in served:
            raise LoadError(
                f"With several models, name the base of adapter {adapter.name!r}: "
                """--lora-modules '{"name": ..., "path": ..., "base_model_name": ...}'."""
            )
        base = adapter.base_model_name if adapter.base_model_name in served else names[0][0]
        served[adapter.name] = ServedModel(served[base].front.with_adapter(adapter.path), base, served[base].engine)
    endpoint = settings.otlp_traces_endpoint
    telemetry = Telemetry(
        content=settings.log_content,
        metrics=Metrics(settings.metrics_folder),
        tracer_provider=exporting_provider(endpoint) if endpoint else None,
    )
    return App(
        served,
        api_keys=settings.api_keys,
        allowed_origins=settings.allowed_origins,
        allowed_hosts=settings.allowed_hosts,
        max_body_bytes=settings.max_body_bytes,
        max_requests=settings.max_requests,
        telemetry=telemetry,
        log_requests=settings.log_requests,
    )


def _engine(spec: str | None, model: str, settings: Settings) -> Engine | None:
    if spec is None:
        return None
    revision = settings.load_options.get("revision")
    return open_engine(
        spec, model=model, revision=revision, api_key=settings.engine_api_key, timeout=settings.engine_timeout
    )


def _allow_many_sockets() -> None:
    """The usual soft limit of 1,024 files would be reached before that on requests in flight."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def _reuse_large_buffers() -> None:
    """glibc would give each one back to the kernel, and the next request would fault its pages in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for setting in _MALLOC_SETTINGS.items():
            mallopt(*setting)


def _tuned_app(settings: Settings) -> App:
    log_to(STDERR, logging.CRITICAL if settings.log_level == "off" else settings.log_level.upper())
    Connection.client_timeout = settings.client_timeout
    app = load_app(settings)
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)  # so that the loop need not wait long for a thread's large request
    _reuse_large_buffers()
    _allow_many_sockets()
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    return app


def _end_with_parent() -> None:
    """A worker that outlived a killed parent would keep the port from the next server."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


def worker_app() -> App:
    threading.Thread(target=_end_with_parent, name="foreword-parent", daemon=True).start()
    try:
        return _tuned_app(msgspec.json.decode(os.environ[_SETTINGS_VARIABLE], type=Settings))
    except LoadError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(STARTUP_FAILURE)


def _listener(family: int, address: Any) -> socket.socket:
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        listener.setsockopt(socket.SOL_SOCKET, option, 1)
    listener.bind(address)
    return listener


class _ListenerForEach:
    """Becomes a socket of its own in each worker, for Linux to spread connections. From a shared one, one takes all."""

    def __init__(self, reserved: socket.socket) -> None:
        self.close = reserved.close
        self._place = reserved.family, reserved.getsockname()

    def __reduce__(self) -> tuple[Any, ...]:
        return _listener, self._place


class _Workers(Multiprocess):
    def keep_subprocess_alive(self) -> None:
        for worker in self.processes:
            worker.child_conn.close()  # or one that dies while being asked is not missed until the check times out
        super().keep_subprocess_alive()

    def terminate_all(self) -> None:
        # While the workers drain, a new client should be refused, and not left waiting in this socket's backlog.
        for listener in self.sockets:
            listener.close()
        super().terminate_all()


def serve(settings: Settings) -> None:
    if settings.workers == 1:
        return uvicorn.run(_tuned_app(settings), **_uvicorn_options(settings))
    for model in settings.models:
        locate(model, settings.load_options.get("revision"))  # download once, not in every worker
    with tempfile.TemporaryDirectory(prefix="foreword-metrics-") as settings.metrics_folder:
        os.environ[_SETTINGS_VARIABLE] = msgspec.json.encode(settings).decode()
        # Workers are spawned: fastokens can hang after a fork.
        config = uvicorn.Config(f"{__name__}:{worker_app.__name__}", factory=True, **_uvicorn_options(settings))
        listener: Any = config.bind_socket()
        if sys.platform == "linux":
            listener = _ListenerForEach(listener)
        workers = _Workers(config, [listener])
        workers.run()
    if any(worker.exitcode == STARTUP_FAILURE for worker in workers.processes):
        sys.exit(STARTUP_FAILURE)


def _uvicorn_options(settings: Settings) -> dict[str, Any]:
    return {
        "host": settings.host,
        "port": settings.port,
        "workers": settings.workers,
        "http": Connection,
        "interface": "asgi3",
        "lifespan": "on",
        "ws": "none",
        "log_config": _LOGGING,
        "access_log": False,
        "proxy_headers": False,
        "server_header": False,
        "timeout_keep_alive": _KEEP_ALIVE_SECONDS,
        "timeout_graceful_shutdown": settings.shutdown_timeout,
        "timeout_worker_healthcheck": 60,
    }
