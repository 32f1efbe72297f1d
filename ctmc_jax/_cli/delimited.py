"""Reads a table of separated text, a block at a time."""

import bisect
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctmc_jax._cli.header import Record, find_header, records
from ctmc_jax._cli.messages import InputError, id_hint, listed, quoted
from ctmc_jax._cli.source import texts
from ctmc_jax._cli.table import TableFile, parse_numbers

_BLOCK_CELLS = 1 << 18


class DelimitedFile(TableFile):
    """A CSV or similar file. Its header is the first row that names the id column or a key."""

    def __init__(self, path: Path, id_names: tuple[str, ...], keys: tuple[str, ...]) -> None:
        keys = ("id", *(name.casefold() for name in id_names if name), *keys)
        self._separator, self._line, names = find_header(path, keys)
        super().__init__(path, names, f"{path}, line {self._line}", id_names)

    def classes(self) -> list[str]:
        names = super().classes()
        numbers = parse_numbers(texts(names))
        if self._id is None and numbers is not None and _look_like_outputs(names, numbers):
            raise InputError(
                f"{self._header_place}: {listed(names)} look like outputs, not class names. Add "
                "a header that names the classes or, if these are their names, an id column."
            )
        return names

    def place(self, row: int) -> str:
        filled = (record for record in self._records() if record.filled)
        return f"{self.path}, line {next(itertools.islice(filled, row, None)).line}"

    def _blocks(self) -> Iterator[tuple[int, list[pa.Array]]]:
        rows, start, width = self._rows(), 0, len(self._names)
        while batch := list(itertools.islice(rows, max(1, _BLOCK_CELLS // width))):
            cells = pa.array(batch, pa.list_(pa.string())).flatten()
            cells = pc.utf8_trim_whitespace(cells.take(_transposed(len(batch), width)))
            empty = pc.equal(cells, "")
            cells = pc.if_else(empty, None, cells) if empty.true_count else cells
            yield start, [cells.slice(i * len(batch), len(batch)) for i in range(width)]
            start += len(batch)

    def _rows(self) -> Iterator[list[str]]:
        width, gap = len(self._names), False
        for record in self._records():
            if not record.filled:
                gap |= len(record.cells) == width and self._id is None
                continue
            if len(record.cells) != width:
                raise InputError(
                    f"{self.path}, line {record.line}: the row has {len(record.cells)} cells, but "
                    f"the header (line {self._line}) has {width}, separated by "
                    f"{self._separator!r}. The row begins {quoted(record.cells[0])}."
                )
            self.has_gap = gap
            yield record.cells

    def _records(self) -> Iterator[Record]:
        return (r for r in records(self.path, self._separator) if r.line > self._line)

    def _ids(self, start: int, block: list[pa.Array]) -> pa.Array | None:
        ids = super()._ids(start, block)
        if ids is None:
            return None
        as_wide = pc.greater_equal(pc.count_substring(ids, self._separator), len(block) - 1)
        if (row := pc.index(pc.and_(pc.match_substring(ids, "\n"), as_wide), True).as_py()) >= 0:
            raise InputError(
                f"{self.place(start + row)}: the id holds the rows below it. Is a quote left open?"
            )
        return ids

    def _values(self, start: int, block: list[pa.Array]) -> np.ndarray:
        cells = pa.concat_arrays([block[i] for i in self._columns])
        if (numbers := parse_numbers(cells)) is None:
            raise self._not_a_number(start, cells)
        return numbers.reshape(len(self._columns), -1).T

    def _not_a_number(self, start: int, cells: pa.Array) -> InputError:
        width = len(self._columns)
        cells = cells.take(_transposed(width, len(cells) // width))
        first = bisect.bisect(
            range(len(cells)), 0, key=lambda i: parse_numbers(cells[: i + 1]) is None
        )
        row, column = divmod(first, width)
        name = self._names[self._columns[column]]
        hint = f" {id_hint(name)}" if self._id is None else ""
        cause = (
            f"is not a number. Mend it, or remove the column if it is no class.{hint}"
            if parse_numbers(cells[first : first + 1]) is None
            else "has another decimal mark than the numbers before it."
        )
        return InputError(
            f"{self.place(start + row)}, column {quoted(name)}: "
            f"{quoted(cells[first].as_py())} {cause}"
        )


def _transposed(rows: int, columns: int) -> np.ndarray:
    """The indices that transpose a flattened matrix."""
    return np.arange(rows * columns).reshape(rows, columns).T.ravel()


def _look_like_outputs(names: list[str], numbers: np.ndarray) -> bool:
    # Whole numbers name classes, but 0.0 and 1.0 are also what a decision tree gives.
    return (abs(numbers - numbers.round()) > 0).any() or (numbers.sum() == 1 and "." in names[0])
