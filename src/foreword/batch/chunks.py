"""A worker's job: a piece of the input to a piece of the output, ready to be written."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from foreword.batch import jsonl
from foreword.batch.conversations import columns_read
from foreword.batch.kinds import Kind
from foreword.batch.settings import Settings
from foreword.batch.transform import Tokenized, Transform

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(slots=True)
class Piece:
    size: int
    """The lines or rows that were read, blank and bad ones included."""
    output: Any = None
    """JSON lines as bytes, or an Arrow table."""
    kinds: dict[str, Kind] = field(default_factory=dict)
    lengths: list[int] = field(default_factory=list)
    assistant_tokens: int = 0
    rejected: list[tuple[int, str, str]] = field(default_factory=list)
    """The position within the piece, the reason and the text of each bad row."""

    def count(self, result: Tokenized) -> None:
        self.lengths.append(result.num_tokens)
        self.assistant_tokens += result.num_assistant_tokens


class Converter:
    def __init__(self, settings: Settings, to_parquet: bool) -> None:
        self._transform = Transform(settings)
        self._added = settings.added
        self._read = columns_read(settings.column)
        self._to_parquet = to_parquet

    def __call__(self, chunk: "bytes | pa.Table") -> Piece:
        return self._from_lines(chunk.splitlines()) if isinstance(chunk, bytes) else self._from_table(chunk)

    def _from_lines(self, lines: list[bytes]) -> Piece:
        piece = Piece(len(lines))
        kept: list[Any] = []
        results = []
        filled = {position: line for position, line in enumerate(map(jsonl.trimmed, lines)) if line}
        rows = list(map(jsonl.parse_line, filled.values()))
        converted = self._transform(rows, is_json=True)
        for (position, line), row, result in zip(filled.items(), rows, converted, strict=True):
            if isinstance(result, str):
                piece.rejected.append((position, result, line.decode(errors="backslashreplace")))
                continue
            piece.count(result)
            results.append(result)
            kept.append(row if self._to_parquet else jsonl.extended(line, result, self._added))
        if self._to_parquet:
            import pyarrow as pa

            from foreword.batch import tables

            columns, piece.kinds = tables.table_of(kept)
            piece.output = pa.table(columns | tables.added_columns(results, self._added))
        else:
            piece.output = b"".join(kept)
        return piece

    def _from_table(self, table: "pa.Table") -> Piece:
        from foreword.batch import tables

        piece = Piece(table.num_rows)
        results, lines = [], []
        rows = tables.rows_of(table, self._read, unpad=True)
        copies = None if self._to_parquet else tables.rows_of(table, unpad=False)
        if copies:
            rows = [copy if isinstance(copy, str) else row for copy, row in zip(copies, rows, strict=True)]
        for position, result in enumerate(self._transform(rows)):
            if isinstance(result, str):
                [whole] = tables.rows_of(table.slice(position, 1), unpad=True)
                text = "" if isinstance(whole, str) else tables.encode_row(whole).decode()
                piece.rejected.append((position, result, text))
                continue
            piece.count(result)
            results.append(result)
            if copies:
                lines.append(jsonl.extended(tables.encode_row(copies[position]), result, self._added))
        if self._to_parquet:
            kept = tables.without(table, [position for position, _, _ in piece.rejected])
            piece.output = tables.appended(kept, tables.added_columns(results, self._added))
        else:
            piece.output = b"".join(lines)
        return piece
