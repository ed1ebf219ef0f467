"""A run from one file to another. The output gets its name only once it is complete."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from io import BufferedReader
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import msgspec

from foreword.batch import jsonl
from foreword.batch.chunks import Piece
from foreword.batch.settings import BatchError, Settings, require
from foreword.batch.workers import available_cores, converted
from foreword.checkpoint import locate

CHUNK_BYTES = 1 << 20
_ERRORS_KEPT = 10


@dataclass(slots=True)
class Summary:
    """A run so far."""

    errors_path: Path
    share: float | None = None
    """How much of the input is done, from 0 to 1. Unknown for a pipe."""
    lengths: Counter[int] = field(default_factory=Counter)
    """The number of rows written, by their number of tokens."""
    rows: int = 0
    tokens: int = 0
    assistant_tokens: int = 0
    rejected: int = 0
    first_errors: list[str] = field(default_factory=list)


def tokenize_file(
    settings: Settings,
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    workers: int | None = None,
    overwrite: bool = False,
    progress: Callable[[Summary], None] = lambda summary: None,
) -> Summary:
    """Write the good rows of `source` to `target` in order, and the bad ones to a file beside it."""
    source, target = Path(source), Path(target)
    summary = Summary(Path(f"{target}.errors"))
    to_parquet = target.suffix.lower() == ".parquet"
    try:
        with ExitStack() as stack:
            file = stack.enter_context(_opened(source))
            _check_target(source, target, summary.errors_path, overwrite)
            if to_parquet:
                require("pyarrow", "Writing Parquet")
            from_parquet = file.peek(4)[:4] == b"PAR1" or source.suffix.lower() == ".parquet"
            chunks = _tables(file, source, settings) if from_parquet else _blocks(file, source)
            # One download, not one for each worker.
            settings = replace(settings, model=str(locate(settings.model, settings.load_options.get("revision"))))
            scratch = Path(stack.enter_context(TemporaryDirectory(".partial", f".{target.name}.", target.parent)))
            pieces = stack.enter_context(closing(converted(chunks, settings, to_parquet, workers or available_cores())))
            with (scratch / "errors").open("wb") as errors:
                tallied = _tallied(pieces, summary, errors, "row" if from_parquet else "line", progress)
                (_write_parquet if to_parquet else _write_lines)(tallied, scratch / "output", settings)
            _publish(scratch, source, target, summary)
    except OSError as error:
        raise BatchError(f"Cannot write {target}: {error.strerror or error}.") from None
    return summary


def _opened(source: Path) -> BufferedReader:
    try:
        return source.open("rb")
    except OSError as error:
        raise BatchError(f"Cannot read {source}: {error.strerror}.") from None


def _check_target(source: Path, target: Path, errors: Path, overwrite: bool) -> None:
    if target.suffix.lower() not in (".parquet", ".jsonl", ".ndjson"):
        raise BatchError(f"{target} must end in .parquet or .jsonl, which chooses the format.")
    for path in filter(Path.exists, (target, errors)):
        if path.samefile(source):
            raise BatchError(f"{path} is the input, which would be lost. Choose another name for the output.")
        if not path.is_file():
            raise BatchError(f"{path} is not a file. Choose another name for the output.")
        # A run that wrote no row leaves only its report, which should not stand in the way of the next try.
        if not overwrite and (path == target or not _is_report(path)):
            raise BatchError(f"{path} exists. Choose another name, or replace it with --overwrite.")


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(16).startswith((b'{"line":', b'{"row":'))


def _blocks(file: BufferedReader, path: Path) -> Iterator[tuple[Any, float | None]]:
    size = os.fstat(file.fileno()).st_size if file.seekable() else 0
    return ((block, file.tell() / size if size else None) for block in jsonl.read_blocks(file, path, CHUNK_BYTES))


def _tables(file: BufferedReader, path: Path, settings: Settings) -> Iterator[tuple[Any, float | None]]:
    require("pyarrow", "Reading Parquet")
    from foreword.batch.parquet import read_tables

    return read_tables(file, path, CHUNK_BYTES, settings.added.values())


def _tallied(
    pieces: Iterator[tuple[Piece, float | None]],
    summary: Summary,
    errors: BinaryIO,
    unit: str,
    progress: Callable[[Summary], None],
) -> Iterator[Piece]:
    """The pieces that have output. Their bad rows are written to `errors` on the way."""
    first = 1
    for piece, share in pieces:
        for position, reason, text in piece.rejected:
            errors.write(msgspec.json.encode({unit: first + position, "error": reason, "input": text}) + b"\n")
            if len(summary.first_errors) < _ERRORS_KEPT:
                summary.first_errors.append(f"{unit} {first + position}: {reason}")
        first += piece.size
        summary.share = share
        summary.lengths.update(piece.lengths)
        summary.rows += len(piece.lengths)
        summary.tokens += sum(piece.lengths)
        summary.assistant_tokens += piece.assistant_tokens
        summary.rejected += len(piece.rejected)
        if piece.lengths:
            yield piece
        progress(summary)


def _write_lines(pieces: Iterator[Piece], path: Path, settings: Settings) -> None:
    with path.open("wb") as file:
        file.writelines(piece.output for piece in pieces)


def _write_parquet(pieces: Iterator[Piece], path: Path, settings: Settings) -> None:
    pieces = chain(list(islice(pieces, 1)), pieces)  # so that the workers do not wait for this import
    from foreword.batch.parquet import ParquetSink

    with closing(ParquetSink(path, settings.added.values())) as sink:
        for piece in pieces:
            sink.write(piece.output, piece.kinds)
        sink.finish()


def _publish(scratch: Path, source: Path, target: Path, summary: Summary) -> None:
    if not summary.rows and not summary.rejected:
        raise BatchError(f"{source} has no rows.")
    if summary.rejected:
        (scratch / "errors").replace(summary.errors_path)
    else:
        summary.errors_path.unlink(missing_ok=True)
    if not summary.rows:
        raise BatchError(f"Every row was rejected, so {target} was not written. See {summary.errors_path}.")
    with (scratch / "output").open("r+b") as file:
        os.fsync(file.fileno())  # or a power cut could leave the name without the data
    (scratch / "output").replace(target)
