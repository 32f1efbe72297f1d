"""Splits a text file into rows of cells, and finds its separator and header."""

import csv
import io
import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ctmc_jax._cli.messages import InputError
from ctmc_jax._cli.source import tidy

SEPARATORS = ",;\t|"

_SEARCHED_ROWS = 50


class Record(NamedTuple):
    """A row, and the line on which it starts."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> bool:
        return any(map(str.strip, self.cells))


def find_header(path: Path, keys: tuple[str, ...]) -> tuple[str, int, list[str]]:
    """The separator, and the line and names of the first row with one of `keys`, in any case.

    If no row has one, the header is the first row with several filled cells, which skips any title.
    """
    candidates, failure = [], InputError(f"{path} is empty.")
    for separator in SEPARATORS:
        try:
            filled = (row for row in records(path, separator) if row.filled)
            rows = list(itertools.islice(filled, _SEARCHED_ROWS))
        except InputError as error:  # a wide row is one huge cell under the wrong separator
            failure = error
            continue
        if not rows:
            continue
        keyed = [row for row in rows if any(name.casefold() in keys for name in _names(row))]
        wide = [row for row in rows if sum(bool(cell.strip()) for cell in row.cells) > 1]
        header = (keyed or wide or rows)[0]
        width, below = len(header.cells), [len(row.cells) for row in rows if row.line > header.line]
        fits = not below or statistics.mode(below) == width
        merit = (bool(keyed), width > 1, fits, -header.line, width)
        candidates.append((merit, separator, header, bool(below)))
    if not candidates:
        raise failure
    _, separator, header, has_rows = max(candidates, key=lambda candidate: candidate[0])
    if not has_rows:
        raise InputError(f"{path} has no rows below its header, line {header.line}.")
    return separator, header.line, _names(header)


def records(path: Path, separator: str) -> Iterator[Record]:
    """Yields every row. Arrow's faster reader would keep a quote that follows a space as text."""
    with io.TextIOWrapper(pa.input_stream(path), "utf-8-sig", newline="") as stream:
        reader, line = csv.reader(stream, delimiter=separator, skipinitialspace=True), 1
        try:
            for cells in reader:
                yield Record(line, cells)
                line = reader.line_num + 1
        except UnicodeDecodeError as error:
            # Text is decoded ahead of the reader, so the fault may be some lines further on.
            line = reader.line_num + len(error.object[: error.start + 1].splitlines())
            raise InputError(
                f"{path}, line {line}: this is not UTF-8 text. Save the table as 'CSV UTF-8' or "
                "as .parquet, or the arrays as .npz."
            ) from None
        except csv.Error as error:
            raise InputError(f"{path}, line {line}: {error}. Is a quote left open?") from None
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error}") from None


def _names(header: Record) -> list[str]:
    first, *others = header.cells
    return [tidy(first.removeprefix("# ")), *map(tidy, others)]  # np.savetxt writes it as a comment
