"""The interface that the reader of each file format implements."""

import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.csv
from jaxtyping import Float

from ctmc_jax._cli.messages import InputError, quoted

LABEL_NAMES = ("label", "labels")
MAX_CLASSES = 100_000
MAX_ROWS = 50_000_000
MISSING = frozenset([*pyarrow.csv.ConvertOptions().null_values, "<NA>"])  # NA, #N/A, NULL, ...


class Block(NamedTuple):
    """Some consecutive rows of a classifier's outputs."""

    ids: pa.Array | None
    values: Float[np.ndarray, "rows classes"]


class Source(Protocol):
    """A file of outputs or of labels."""

    path: Path
    id_name: str | None  # the column or array of ids
    has_gap: bool = False  # whether an empty row was skipped between rows without ids

    def classes(self) -> list[str]:
        """The name of each column of outputs."""

    def holds_logits(self, flagged: bool) -> bool:
        """Whether the outputs are logits, given whether `--logits` named the file."""
        return flagged

    def outputs(self) -> Iterator[Block]:
        """The outputs, a few megabytes at a time."""

    def labels(self) -> tuple[pa.Array | None, pa.Array]:
        """The ids, if any, and the labels."""

    def place(self, row: int) -> str:
        """The file and where in it that row is. It may be slow, so is only for messages."""


class OutputFile(NamedTuple):
    """A classifier's file, and what its numbers mean."""

    source: Source
    classes: list[str]  # in the file's own order
    are_logits: bool
    empty_uncovered: bool  # whether an empty cell is a class that its row does not cover
    declared: list[str]  # names that are classes, whatever they look like


def find_id(place: str, names: Sequence[str], id_names: Sequence[str]) -> int | None:
    """Which of `names` is one that `--id` gave or, failing that, `id`, in any letter case."""
    for wanted in ({name.casefold() for name in id_names}, {"id"}):
        match [i for i, name in enumerate(names) if name.casefold() in wanted]:
            case [only]:
                return only
            case [first, second, *_]:
                raise InputError(
                    f"{place}: columns {first + 1} and {second + 1} are both named as the id: "
                    f"{quoted(names[first])} and {quoted(names[second])}. Keep one."
                )
    return None


def may_be_ids(cells: Collection[object]) -> bool:
    """Whether nearly every row has a value of its own."""
    return len(set(map(str, cells)) - {"None"}) >= 0.9 * len(cells)


def tidy(text: str) -> str:
    """Strips the text, and normalises its accents, so that names that look equal are equal."""
    return unicodedata.normalize("NFC", text.strip())


def texts(cells: Iterable[str]) -> pa.Array:
    return pa.array(map(tidy, cells), pa.large_string())
