"""What the columns of a table mean, whatever its format: ids, and classes or labels."""

import abc
import dataclasses
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctmc_jax._cli.messages import InputError, id_hint, listed, quoted, say
from ctmc_jax._cli.source import LABEL_NAMES, MISSING, Block, Source, find_id, may_be_ids, texts

_UNNAMED = re.compile(r"(Unnamed: \d+|__index_level_\d+__)?")  # pandas' names for no name
# Also what was meant as a number, such as 70%, (1.5) or #DIV/0!, so that its class is not lost.
_NUMBER = re.compile(r"\W*(\d[\d.,'\s]*(e\W?\d+)?|inf|infinity)\W*|#\S*[!?]", re.IGNORECASE)
_WORDS = re.compile(r"(?s).*\w.*")
_FRACTION = re.compile(r"[.,]\d*[1-9]")


@dataclasses.dataclass
class _Tally:
    """Counts a column's cells, until they show it to be a class."""

    numbers: int = 0
    fractions: int = 0
    words: int = 0
    empty: bool = True

    @property
    def is_class(self) -> bool:
        return self.fractions > 1 or self.numbers > self.words + 2

    def add(self, column: pa.Array) -> None:
        cells = map(str, (column.cast("int8") if column.type == "bool" else column).drop_null())
        for cell in (cell for cell in cells if cell not in MISSING):
            self.empty = False
            if _NUMBER.fullmatch(cell):
                self.numbers += 1
                self.fractions += bool(_FRACTION.search(cell))
            else:
                self.words += bool(_WORDS.fullmatch(cell))
            if self.is_class:
                return


class TableFile(Source):
    """A table with a row for each sample, under a header of `names`."""

    def __init__(
        self, path: Path, names: list[str], header_place: str, id_names: tuple[str, ...]
    ) -> None:
        self.path, self._names, self._header_place = path, names, header_place
        self._id, self._id_names = find_id(header_place, names, id_names), id_names
        self.id_name = None if self._id is None else names[self._id]
        others = [i for i in range(len(names)) if i != self._id]
        self._columns = [i for i in others if not _UNNAMED.fullmatch(names[i])]
        # Beside the ids, an unnamed first column is the index that pandas and R save.
        unnamed = sorted(set(others) - set(self._columns))
        self._unnamed = [i for i in unnamed if self._id is None or not (i == 0 or names[i])]
        self.doubtful: dict[str, bool] = {}  # classes that may be remarks, and if each is empty

    def classes(self) -> list[str]:
        if len(self._columns) > 1:
            text, self.doubtful = self._remarks()
            if text:
                self._columns = [i for i in self._columns if i not in text]
                names = listed([self._names[i] for i in sorted(text)])
                say(f"{self.path}: left out the columns of text, {names}.")
        if len(self._columns) == 1:
            raise InputError(
                f"{self._header_place}: the only class is {quoted(self._names[self._columns[0]])}. "
                "Give each class a column, between commas, semicolons, tabs or bars. A binary "
                "classifier needs two: for a score z, the logits 0 and z."
            )
        return [self._names[i] for i in self._columns]

    def leave_out(self, names: list[str]) -> list[str]:
        """Reads the named columns no more, and returns the classes that remain."""
        dropped = set(names)
        self._columns = [i for i in self._columns if self._names[i] not in dropped]
        return [self._names[i] for i in self._columns]

    def outputs(self) -> Iterator[Block]:
        for start, block in self._blocks():
            self._check_unnamed(start, block)
            ids = self._ids(start, block)
            by_default = self.id_name not in self._id_names
            if start == 0 and ids is not None and by_default and _are_fractions(ids):
                raise InputError(
                    f"{self._header_place}: the column {self.id_name} holds fractions. If it is a "
                    f"class, name the ids with --id. If it is the ids, pass --id {self.id_name}."
                )
            yield Block(ids, self._values(start, block))

    def labels(self) -> tuple[pa.Array | None, pa.Array]:
        named = [i for i in self._columns if self._names[i].casefold() in LABEL_NAMES]
        if len(columns := named or self._columns) != 1:
            hint = f" {id_hint(self._names[0])}" if self._id is None else ""
            raise InputError(
                f"{self._header_place}: one column must be named label, but the header has "
                f"{listed(self._names)}.{hint}"
            )
        ids, labels = [], []
        for start, block in self._blocks():
            self._check_not_ids(start, block, (i for i in range(len(block)) if i not in columns))
            ids.append(self._ids(start, block))
            labels.append(_as_text(block[columns[0]]))
        return None if self._id is None else pa.concat_arrays(ids), pa.concat_arrays(labels)

    @abc.abstractmethod
    def _blocks(self) -> Iterator[tuple[int, list[pa.Array]]]:
        """Each block's first row and its columns, with null for an empty cell."""

    @abc.abstractmethod
    def _values(self, start: int, block: list[pa.Array]) -> np.ndarray:
        """The numbers in the classes' columns, as [rows, classes]."""

    def _ids(self, start: int, block: list[pa.Array]) -> pa.Array | None:
        return None if self._id is None else _as_text(block[self._id])

    def _remarks(self) -> tuple[set[int], dict[str, bool]]:
        """The columns of words alone, and the others with few numbers or none."""
        undecided, rows = {i: _Tally() for i in self._columns}, 0
        for start, block in self._blocks():
            for i, tally in undecided.items():
                tally.add(block[i])
            if not (undecided := {i: x for i, x in undecided.items() if not x.is_class}):
                break
            rows = start + len(block[0])
            wordy = (i for i, x in undecided.items() if x.words > x.numbers)
            self._check_not_ids(start, block, wordy)
        text = {i for i, x in undecided.items() if x.words and not x.numbers}
        few = {i for i, x in undecided.items() if x.numbers <= x.words and 2 * x.numbers < rows}
        return text, {self._names[i]: undecided[i].empty for i in sorted(few - text)}

    def _check_not_ids(self, start: int, block: list[pa.Array], unread: Iterable[int]) -> None:
        """Leaving out the ids would match the rows by position."""
        for i in sorted(unread) if start == 0 and self._id is None else []:
            if may_be_ids(block[i]):
                hint = id_hint(self._names[i])
                raise InputError(f"{self._header_place}: no id column. {hint} If not, remove it.")

    def _check_unnamed(self, start: int, block: list[pa.Array]) -> None:
        for i in self._unnamed:
            if (row := pc.index(block[i].is_valid(), True).as_py()) >= 0:
                raise InputError(
                    f"{self.place(start + row)}: column {i + 1} holds "
                    f"{quoted(str(block[i][row].as_py()))}, but is unnamed in the header. "
                    f"{id_hint(self._names[i])} If not, name it or remove it."
                )


def _as_text(column: pa.Array) -> pa.Array:
    return texts("" if cell is None else str(cell) for cell in column.to_pylist())


def _are_fractions(cells: pa.Array) -> bool:
    numbers = parse_numbers(cells)
    return numbers is not None and bool((abs(numbers - numbers.round()) > 0).any())


def parse_numbers(cells: pa.Array) -> np.ndarray | None:
    """The cells as numbers, with NaN for the missing, if all have the same decimal mark."""
    try:
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        if (missing := pc.is_in(cells, texts(MISSING).cast(cells.type))).true_count:
            return parse_numbers(pc.if_else(missing, None, cells))
        commas, points = (pc.match_substring(cells, mark).true_count for mark in ",.")
        if points or not commas:
            return None
        return parse_numbers(pc.replace_substring(cells, ",", "."))
