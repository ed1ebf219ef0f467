"""Parquet files, in and out, a piece at a time."""

from collections.abc import Collection, Iterator, Mapping
from io import BufferedReader
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from foreword.batch.kinds import Kind, merged
from foreword.batch.settings import BatchError, refuse_clash
from foreword.batch.tables import widened

_ROWS_READ = 32  # few, as a row can be megabytes; they are gathered by size
_GROUP_BYTES = 8 << 20
_WRITE_BATCH = 1 << 15


def read_tables(
    file: BufferedReader, path: Path, size: int, added: Collection[str]
) -> Iterator[tuple[pa.Table, float]]:
    """Tables of about `size` bytes, each with the share of the file that has been read."""
    try:
        source = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        refuse_clash(names := source.schema_arrow.names, added)
        if twice := [name for name in names if names.count(name) > 1]:
            raise BatchError(f"{path} has two columns named {twice[0]}. Rename one.")
        gathered, held, done = [], 0, 0
        for batch in source.iter_batches(_ROWS_READ, use_threads=False):
            gathered.append(batch)
            held, done = held + batch.nbytes, done + batch.num_rows
            if held >= size or done == source.metadata.num_rows:
                yield pa.Table.from_batches(gathered), done / source.metadata.num_rows
                gathered, held = [], 0
    except (pa.ArrowException, OSError) as error:
        raise BatchError(f"Cannot read {path} as Parquet: {str(error).strip()}") from None


class ParquetSink:
    """A file has one schema, but JSON rows may bring new columns and types to the very end.

    When they do, a new part begins, and the parts are joined at the end under the last schema.
    """

    def __init__(self, path: Path, added: Collection[str]) -> None:
        self._path = path
        self._added = added
        self._kinds: dict[str, Kind] = {}
        self._parts: list[Path] = []
        self._writer: pq.ParquetWriter | None = None
        self._waiting: list[pa.Table] = []
        self._held = 0

    def write(self, table: pa.Table, kinds: Mapping[str, Kind]) -> None:
        for name, kind in kinds.items():
            self._kinds[name] = merged(self._kinds.get(name, "null"), kind)
        if self._kinds:
            table = widened(table, self._kinds, self._added)
        if self._writer is None or self._writer.schema != table.schema:
            self._begin_part(table.schema)
        self._waiting.append(table)
        self._held += table.nbytes
        if self._held >= _GROUP_BYTES:
            self._flush()

    def finish(self) -> None:
        self._end_part()
        if len(parts := self._parts.copy()) > 1:
            for part in parts:
                with pq.ParquetFile(part) as source:
                    for group in range(source.num_row_groups):
                        self.write(source.read_row_group(group), {})
                part.unlink()
            self._end_part()
        if self._parts:
            self._parts[-1].rename(self._path)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _begin_part(self, schema: pa.Schema) -> None:
        self._end_part()
        self._parts.append(self._path.with_name(f"part-{len(self._parts)}"))
        flat = [field.name for field in schema if not pa.types.is_nested(field.type)]  # nobody filters by the others
        self._writer = pq.ParquetWriter(self._parts[-1], schema, write_statistics=flat, write_batch_size=_WRITE_BATCH)

    def _end_part(self) -> None:
        self._flush()
        self.close()

    def _flush(self) -> None:
        if self._writer is not None and self._waiting:
            self._writer.write_table(pa.concat_tables(self._waiting))
        self._waiting, self._held = [], 0
