"""The same transform as a step of a Ray Data pipeline."""

from typing import TYPE_CHECKING, Any

from foreword.batch import jsonl
from foreword.batch.conversations import columns_read
from foreword.batch.settings import BatchError, Settings, refuse_clash, require
from foreword.batch.transform import Transform

if TYPE_CHECKING:
    import pyarrow as pa
    from ray.data import Dataset

_LONGEST_LINE = 32 << 20


def read_lines(paths: str | list[str], **read_options: Any) -> "Dataset":
    """JSONL as a column `line` of bytes.

    Ray's `read_json` turns objects into structs, and its `read_text` also ends a line at a U+2028 inside a string.
    So this reads CSV, with a delimiter that JSON cannot hold.
    """
    require("ray", "Ray Data")
    import pyarrow as pa
    import ray.data
    from pyarrow import csv

    dataset: Dataset = ray.data.read_csv(
        paths,
        read_options=csv.ReadOptions(column_names=["line"], block_size=_LONGEST_LINE, use_threads=False),
        parse_options=csv.ParseOptions(delimiter="\x1f", quote_char=False),
        convert_options=csv.ConvertOptions(column_types={"line": pa.binary()}),
        **{"file_extensions": None, **read_options},
    )
    return dataset


def tokenize_dataset(
    settings: Settings, dataset: "Dataset", *, json_column: str | None = None, **map_options: Any
) -> "Dataset":
    """Add the columns and `error`, in order. A bad row stays, with its reason there and null in the others.

    With `json_column`, each row is the JSON text in that column. `map_options` go to `Dataset.map_batches`.
    """
    require("ray", "Ray Data")
    options = {"batch_size": 256, "num_cpus": 1, **map_options}
    result = dataset.map_batches(_Step, fn_constructor_args=(settings, json_column), batch_format="pyarrow", **options)
    result.context.execution_options.preserve_order = True
    return result


class _Step:
    def __init__(self, settings: Settings, json_column: str | None) -> None:
        self._settings = settings
        self._json_column = json_column
        self._transform: Transform | None = None

    def __call__(self, table: "pa.Table") -> "pa.Table":
        import pyarrow as pa

        from foreword.batch import tables

        # Not in the constructor, where Ray would take a LoadError for a crash of the actor.
        transform = self._transform = self._transform or Transform(self._settings)
        added, error = self._settings.added, self._settings.prefix + "error"
        refuse_clash(table.column_names, [*added.values(), error])
        if self._json_column is None:
            rows = tables.rows_of(table, columns_read(self._settings.column), unpad=True)
        elif self._json_column in table.column_names:
            lines = table[self._json_column].cast(pa.large_binary()).to_pylist()
            rows = [jsonl.parse_line(jsonl.trimmed(line or b"")) for line in lines]
        else:
            raise BatchError(f"json_column must be one of {', '.join(table.column_names)}.")
        results = transform(rows)
        reasons = pa.array([it if isinstance(it, str) else None for it in results], pa.string())
        return tables.appended(table, tables.added_columns(results, added) | {error: reasons})
