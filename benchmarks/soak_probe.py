"""The `foreword` command, with workers that tell the soak what cannot be seen from outside."""

import asyncio
import ctypes
import gc
import json
import os
import signal
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil

FOLDER_VARIABLE = "FOREWORD_SOAK_FOLDER"
_LARGE = 16 << 20
_caches: dict[str, Any] = {}
_reading = threading.Lock()


def _report(kind: str, value: object) -> None:
    draft = Path(os.environ[FOLDER_VARIABLE], f"{os.getpid()}.{kind}.draft")
    draft.write_text(json.dumps(value))
    draft.replace(draft.with_suffix(""))


def _counted_bytes(cache: Any) -> int:
    with _reading:
        return sum(size for _, size in [*cache._old.values(), *cache._new.values()])


def _watch_caches() -> None:
    """For each kind of large cache, the most of its bound that one has held."""
    peaks: dict[str, float] = {}
    while True:
        for name, cache in list(_caches.items()):
            kind = name.partition("#")[0]
            peaks[kind] = max(peaks.get(kind, 0), _counted_bytes(cache) / (2 * cache._generation_bytes))
        _report("caches", peaks)
        time.sleep(1)


def _resident_bytes() -> int:
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def _take_stock(*_: object) -> None:
    """Empties the caches, as what that frees is their real size."""
    from foreword.engines.generation import Generation
    from foreword.inputs.prompt import Prompt
    from foreword.server.capacity import Capacity
    from foreword.server.connection import Connection

    gc.unfreeze()
    objects = gc.get_objects()
    kinds = Counter(map(type, objects))
    left = {kind.__name__: kinds[kind] for kind in (Connection, Generation, Prompt)}
    (capacity,) = (it for it in objects if type(it) is Capacity)
    del objects
    counted, before = sum(map(_counted_bytes, _caches.values())), _resident_bytes()
    with _reading:
        for cache in _caches.values():
            cache._old, cache._new = {}, {}
    stock = {"tasks": len(asyncio.all_tasks()), "free_requests": capacity._free_requests, "objects": left}
    _report("stock", stock | {"counted_bytes": counted, "real_bytes": before - _resident_bytes()})


def _install() -> None:
    from foreword.cache import BoundedCache

    create = BoundedCache.__init__

    def register(cache: Any, max_bytes: int) -> None:
        create(cache, max_bytes)
        if max_bytes >= _LARGE:
            owner = Path(sys._getframe(1).f_code.co_filename).stem
            _caches[f"{owner} {max_bytes >> 20} MiB#{id(cache)}"] = cache

    BoundedCache.__init__ = register
    signal.signal(signal.SIGUSR1, _take_stock)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])  # a mask is inherited
    threading.Thread(target=_watch_caches, daemon=True).start()


if __name__ == "__mp_main__":
    _install()
elif __name__ == "__main__":
    from foreword.cli import main

    main()
