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
from importlib.abc import MetaPathFinder
from itertools import chain, islice
from typing import Any

from foreword.batch.chunks import Converter, Piece
from foreword.batch.settings import BatchError, Settings

_AHEAD = 3  # chunks for each worker, so that none waits while the output is written
_OBJECTS_PER_COLLECTION = 100_000  # rows hold no cycles, and a chunk of them lives until it is done
_converter: Converter | None = None


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def converted(
    chunks: Iterator[tuple[Any, float | None]], settings: Settings, to_parquet: bool, workers: int
) -> Generator[tuple[Piece, float | None]]:
    """Each chunk comes with the share of the input that it completes, which is passed along."""
    first = list(islice(chunks, 2))
    if workers == 1 or len(first) < 2:
        convert = Converter(settings, to_parquet)
        yield from ((convert(chunk), share) for chunk, share in chain(first, chunks))
        return
    # The encoder's threads do not survive a fork.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker)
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
    # The processes already share the cores, so the encoder's own pools would only spin.
    os.environ.update(FASTOKENS_BPE_THREADS="1", FASTOKENS_SPIN_US="0", RAYON_NUM_THREADS="1")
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


def _spare_pandas() -> None:
    """Arrow's first array imports pandas, which JSON rows never need. If that fails, Arrow does not try again."""
    import pyarrow as pa

    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([0])
    finally:
        sys.meta_path.remove(finder)
