"""Reads a Parquet table, a block at a time."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctmc_jax._cli.messages import InputError, quoted
from ctmc_jax._cli.source import tidy
from ctmc_jax._cli.table import TableFile

SUFFIXES = (".parquet", ".pq")

_BLOCK_CELLS = 1 << 20
_BUFFER_BYTES = 1 << 16  # for each column; without a buffer, Arrow reads a whole row group
_IS_BYTES = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_binary_view)


class ParquetFile(TableFile):
    """The columns of the file, and then any named index that pandas stored only as a range."""

    def __init__(self, path: Path, id_names: tuple[str, ...]) -> None:
        with _opened(path) as file:
            schema, rows = file.schema_arrow, file.metadata.num_rows
            indices = (schema.pandas_metadata or {}).get("index_columns", [])
        if not rows:
            raise InputError(f"{path} has no rows.")
        named = [index for index in indices if isinstance(index, dict) and index["name"]]
        ranges = {str(x["name"]): range(x["start"], x["stop"], x["step"]) for x in named}
        # A range goes stale when another program filters the table, and pandas then ignores it too.
        self._ranges = {k: v for k, v in ranges.items() if len(v) == rows and k not in schema.names}
        super().__init__(path, [*map(tidy, [*schema.names, *self._ranges])], str(path), id_names)

    def place(self, row: int) -> str:
        return f"{self.path}, index {row}"

    def _blocks(self) -> Iterator[tuple[int, list[pa.Array]]]:
        start, size = 0, max(1, _BLOCK_CELLS // len(self._names))
        with _opened(self.path) as file:
            for batch in file.iter_batches(size, use_threads=False):
                stop = start + len(batch)
                indices = [pa.array(values[start:stop]) for values in self._ranges.values()]
                yield start, [*map(_decoded, batch.columns), *indices]
                start = stop

    def _values(self, start: int, block: list[pa.Array]) -> np.ndarray:
        values = np.empty((len(self._columns), len(block[0])))
        for k, i in enumerate(self._columns):
            try:
                values[k] = block[i].cast(pa.float64(), safe=False)
            except pa.ArrowException as error:
                name = quoted(self._names[i])
                raise InputError(f"{self.path}: column {name} must hold numbers: {error}") from None
        return values.T


def _decoded(column: pa.Array) -> pa.Array:
    """Categories as their values, and bytes as text, which some writers do not mark as such."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    return column.cast(pa.large_string()) if any(t(column.type) for t in _IS_BYTES) else column


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None
