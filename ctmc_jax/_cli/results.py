"""Writes the combined outputs as a table."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from ctmc_jax import Combination, Status
from ctmc_jax._base.storage import atomic
from ctmc_jax._cli import parquet
from ctmc_jax._cli.messages import InputError, quoted, warn

_SEPARATORS = {"": ",", ".csv": ",", ".txt": ",", ".tsv": "\t"}
_OWN_COLUMNS = ("id", "prediction", "status")
# What a spreadsheet would run: a sign starts a formula unless a plain number follows. Text that
# already has apostrophes before that gets one more, so that no two ids become the same.
_FORMULA = re.compile(r"'*([=@]|[-+](?![0-9]*\.?[0-9]+\Z))")


class ResultTable:
    """The columns of the output: every class's probability, or the `top` classes and theirs."""

    def __init__(
        self, path: Path | None, classes: Sequence[str], top: int | None, verbatim: bool
    ) -> None:
        self._path, self._suffix = path, path.suffix.lower() if path else ""
        if self._suffix not in (*_SEPARATORS, *parquet.SUFFIXES):
            raise InputError(
                f"The output is a table, so {path} should end in .csv or .tsv, or in .parquet."
            )
        # Parquet marks its text as text, so nothing takes it for a formula.
        self._verbatim, self._escaped = verbatim or self._suffix in parquet.SUFFIXES, 0
        self._classes = self._text(classes)
        self._top = top and min(top, len(classes))
        if self._top:
            names = [f"{x}_{rank + 1}" for rank in range(self._top) for x in ("class", "prob")]
        elif taken := [name for name in classes if name in _OWN_COLUMNS]:
            raise InputError(
                f"The class {quoted(taken[0])} has the name of one of the output's own columns. "
                "Rename the class, or use --top."
            )
        else:
            names = self._classes.to_pylist()
        self._names = [*_OWN_COLUMNS, *names]

    @contextlib.contextmanager
    def open(self) -> Iterator[Callable[[pa.Array, Combination], None]]:
        """Yields `write(ids, result)`. The file appears only if the block ends without an error."""
        with _destination(self._path) as file, contextlib.ExitStack() as stack:
            writer = None

            def write(ids: pa.Array, result: Combination) -> None:
                nonlocal writer
                rows = self._rows(ids, result)
                # The first rows bring the type of the probabilities.
                writer = writer or stack.enter_context(self._writer(file, rows.schema))
                writer.write_table(rows)

            yield write
        if self._escaped:
            warn(
                f"{self._escaped:,} ids or class names were given a leading apostrophe, so that a "
                "spreadsheet does not run them as formulas. --verbatim leaves them as they are."
            )

    def _writer(
        self, file: BinaryIO, schema: pa.Schema
    ) -> pyarrow.csv.CSVWriter | pyarrow.parquet.ParquetWriter:
        if self._suffix in parquet.SUFFIXES:
            return pyarrow.parquet.ParquetWriter(file, schema)
        options = pyarrow.csv.WriteOptions(delimiter=_SEPARATORS[self._suffix])
        return pyarrow.csv.CSVWriter(file, schema, write_options=options)

    def _rows(self, ids: pa.Array, result: Combination) -> pa.Table:
        # Cut on the host, where another length is no new compilation.
        parts = result.probs, result.prediction, result.status
        probs, prediction, status = (np.asarray(part)[: len(ids)] for part in parts)
        invalid = prediction < 0

        def names(indices: np.ndarray) -> pa.Array:
            return self._classes.take(pa.array(indices, mask=invalid))

        statuses = pa.array([each.name for each in Status]).take(status)
        columns = [self._text(ids.to_pylist()), names(prediction), statuses]
        if self._top:
            for indices in np.argsort(-probs, axis=1, kind="stable").T[: self._top]:
                chosen = probs[np.arange(len(probs)), indices]
                columns += [names(indices), pa.array(chosen, mask=invalid)]
        else:
            columns += [pa.array(column, mask=invalid) for column in probs.T]
        return pa.table(columns, names=self._names)

    def _text(self, cells: Sequence[str]) -> pa.Array:
        risky = [not self._verbatim and bool(_FORMULA.match(cell)) for cell in cells]
        self._escaped += sum(risky)
        return pa.array(["'" * mark + cell for mark, cell in zip(risky, cells, strict=True)])


@contextlib.contextmanager
def _destination(path: Path | None) -> Iterator[BinaryIO]:
    if path is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    else:
        with atomic(path) as scratch, scratch.open("wb") as file:
            yield file
