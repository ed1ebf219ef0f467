"""Converts chunks in other processes, in order, with only a few under way at a time."""

import atexit
import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from importlib.abc import MetaPathFinder
from itertools import chain, islice
from typing import Any

from foreword.batch.chunks import Converter, Piece
from foreword.batch.settings import BatchError, Settings
from foreword.checkpoint.preload import preload

_AHEAD = 3  # chunks for each worker, so that none waits while the output is written
_OBJECTS_PER_COLLECTION = 100_000  # rows hold no cycles, and a chunk of them lives until it is done
_ONE_THREAD = {
    "FASTOKENS_BPE_THREADS": "1",
    "FASTOKENS_SPIN_US": "0",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_converter: Converter | None = None


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def use_one_thread() -> None:
    """For a process that has not encoded yet. Workers share the cores, so the encoder's own pools would only spin."""
    os.environ.update(_ONE_THREAD)
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")  # or importing Arrow starts one


def converted(
    chunks: Iterator[tuple[Any, float | None]], settings: Settings, to_parquet: bool, workers: int
) -> Generator[tuple[Piece, float | None]]:
    """Each chunk comes with the share of the input that it completes, which is passed along."""
    global _converter
    first = list(islice(chunks, 2))
    if workers == 1 or len(first) < 2:
        convert = Converter(settings, to_parquet)
        yield from ((convert(chunk), share) for chunk, share in chain(first, chunks))
        return
    method = "fork" if _load_for_forks(settings, to_parquet) else "spawn"
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context(method), _start_worker)
    pending: deque[tuple[Future[Piece], float | None]] = deque()
    submitted = ((_submit(pool, it, settings, to_parquet), share) for it, share in chain(first, chunks))
    try:
        pending.extend(islice(submitted, _AHEAD * workers))
        while pending:
            future, share = pending.popleft()
            piece = future.result()
            pending.extend(islice(submitted, 1))
            yield piece, share
    except BrokenProcessPool:
        raise BatchError("A worker process died, perhaps for lack of memory. Try fewer --workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)
        _converter = None


def _load_for_forks(settings: Settings, to_parquet: bool) -> bool:
    """Building a tokenizer takes seconds, so workers inherit one where that is safe: threads do not survive a fork."""
    global _converter
    if not _ONE_THREAD.items() <= os.environ.items() or not _has_one_thread():
        return False
    preload(settings.model)
    _converter = Converter(settings, to_parquet)
    return _has_one_thread()


def _has_one_thread() -> bool:
    """Native ones included. Only Linux tells."""
    try:
        return len(os.listdir("/proc/self/task")) == 1
    except OSError:
        return False


def _submit(pool: ProcessPoolExecutor, *arguments: Any) -> Future[Piece]:
    """Ctrl-C is the parent's to handle. A worker that starts here inherits the block, so its imports are covered."""
    if not hasattr(signal, "pthread_sigmask"):
        return pool.submit(_convert, *arguments)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return pool.submit(_convert, *arguments)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker() -> None:
    use_one_thread()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a fork has its parent's handler
    gc.freeze()  # a collection would copy the pages that a fork shares
    atexit.register(os._exit, 0)  # all is handed over by then, and taking a tokenizer apart is slow
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _convert(chunk: Any, settings: Settings, to_parquet: bool) -> Piece:
    global _converter
    if _converter is None:
        _converter = Converter(settings, to_parquet)  # here, a LoadError reaches the parent as itself
    if to_parquet and isinstance(chunk, bytes):
        _spare_pandas()
    return _converter(chunk)


class _NoPandas(MetaPathFinder):
    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


@cache
def _spare_pandas() -> None:
    """Arrow's first array imports pandas, which JSON rows never need. If that fails, Arrow does not try again."""
    import pyarrow as pa

    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([0])
    finally:
        sys.meta_path.remove(finder)
