"""Between Arrow tables and rows. Only Parquet and Ray import this."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from foreword.batch.kinds import JSON, Kind, kind_of
from foreword.batch.transform import Tokenized
from foreword.protocol.requests import JsonObject

_SCALARS = {
    "null": pa.null(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "long": pa.int64(),
    "float": pa.float64(),
    "string": pa.string(),
    JSON: pa.json_(),
}
_ADDED = {
    "input_ids": pa.list_(pa.int32()),
    "num_tokens": pa.int64(),
    "assistant_masks": pa.list_(pa.int8()),
    "num_assistant_tokens": pa.int64(),
    "notes": pa.string(),
}
encode_row = msgspec.json.Encoder(enc_hook=str).encode


def rows_of(table: pa.Table, names: Collection[str] | None = None, *, unpad: bool) -> list[JsonObject | str]:
    """Each row, or the reason why it cannot be read.

    With `unpad`, objects lose the nulls that Arrow gave them for the keys of other rows.
    """
    columns = {}
    for name in filter(lambda name: names is None or name in names, table.column_names):
        try:
            columns[name] = _values(table[name], unpad)
        except (ValueError, OverflowError) as error:  # text that is not UTF-8, or a date past the year 9999
            if table.num_rows == 1:
                return [f"{name}: the value cannot be read ({error}). Correct it, or remove the column."]
            return [rows_of(table.slice(at, 1), names, unpad=unpad)[0] for at in range(table.num_rows)]
    return [{name: values[at] for name, values in columns.items()} for at in range(table.num_rows)]


def _values(column: pa.ChunkedArray, unpad: bool) -> list[Any]:
    return list(map(_reader(column.type, unpad), column.to_pylist()))


def without(table: pa.Table, positions: Sequence[int]) -> pa.Table:
    """By slices, since `take` and `filter` do not know every type."""
    bounds = pairwise([-1, *positions, table.num_rows])
    return pa.concat_tables(table.slice(before + 1, after - before - 1) for before, after in bounds)


@cache
def _reader(type: pa.DataType, unpad: bool) -> Callable[[Any], Any]:
    """Goes by the type, so that a null inside JSON text is kept."""
    if isinstance(type, pa.JsonType):
        return _from_json
    if pa.types.is_struct(type):
        fields = {field.name: _reader(field.type, unpad) for field in type}
        return lambda it: it and {key: fields[key](v) for key, v in it.items() if v is not None or not unpad}
    if pa.types.is_map(type):
        item = _reader(type.item_type, unpad)
        return lambda it: None if it is None else {str(key): item(value) for key, value in it}
    if pa.types.is_nested(type) and hasattr(type, "value_type"):
        item = _reader(type.value_type, unpad)
        return lambda it: it and list(map(item, it))
    return lambda it: it


def _from_json(text: str | None) -> Any:
    try:
        return text and msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return text  # Arrow does not check such columns; the row is refused if it needs the value


def table_of(rows: Sequence[JsonObject]) -> tuple[dict[str, pa.Array], dict[str, Kind]]:
    columns, kinds = {}, {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        kinds[name] = kind_of(values)
        columns[name] = _array(values, kinds[name])
    return columns, kinds


def widened(table: pa.Table, kinds: Mapping[str, Kind], added: Collection[str]) -> pa.Table:
    """The table with the columns and types that other rows have made necessary."""
    columns = {}
    for name, kind in kinds.items():
        if name not in table.column_names:
            columns[name] = _array([None] * table.num_rows, kind)
        elif table[name].type == _arrow_type(kind):
            columns[name] = table[name]
        else:
            columns[name] = _array(_values(table[name], unpad=False), kind)
    return pa.table(columns | {name: table[name] for name in added})


def _array(values: Sequence[Any], kind: Kind) -> pa.Array:
    if kind != JSON:
        return pa.array(values, _arrow_type(kind))
    texts = pa.array([None if value is None else encode_row(value) for value in values], pa.string())
    return pa.ExtensionArray.from_storage(pa.json_(), texts)


def _arrow_type(kind: Kind) -> pa.DataType:
    if isinstance(kind, list):
        return pa.list_(_arrow_type(kind[0]))
    if isinstance(kind, dict):
        return pa.struct({key: _arrow_type(field) for key, field in kind.items()})
    return _SCALARS[kind]


def added_columns(results: Sequence[Tokenized | str], added: Mapping[str, str]) -> dict[str, pa.Array]:
    """Null where a row has a reason instead of a result."""
    return {
        name: pa.array([None if isinstance(it, str) else _cell(it, field) for it in results], _ADDED[field])
        for field, name in added.items()
    }


def _cell(result: Tokenized, field: str) -> Any:
    return result.input_ids.astype(np.int32) if field == "input_ids" else getattr(result, field)


def appended(table: pa.Table, columns: Mapping[str, pa.Array]) -> pa.Table:
    for name, column in columns.items():
        table = table.append_column(name, column)
    return table
