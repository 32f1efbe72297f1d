"""Matches the rows of frames and series by their labels."""

from collections.abc import Collection
from typing import Any

import numpy as np

from ctmc_jax._base.labels import abridged, is_default


class RowArray(np.ndarray):
    """An array made from a series, whose row labels it keeps. Slices and copies do not."""

    rows: Any = None  # a series with those labels

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array.view(np.ndarray)[()]


def keeping_rows(array: np.ndarray, source: Any) -> np.ndarray:
    """The array, from which `as_series` recovers the row labels that `source` has."""
    if array.ndim != 1 or not has_row_labels(source):
        return array
    kept = array.view(RowArray)
    kept.rows = source.index.to_series()
    return kept


def as_series(given: Any) -> Any:
    """A series in place of an array that keeps row labels, and anything else as it is."""
    if not isinstance(given, RowArray) or given.rows is None:
        return given
    return type(given.rows)(np.asarray(given), given.rows.index)


def row_labels(given: Any) -> Any:
    """The index of a pandas frame or series, and `None` for anything else."""
    return given.index if hasattr(given, "iloc") else None


def has_row_labels(given: Any) -> bool:
    """Whether it has an index other than the numbers that pandas gives by default."""
    return (index := row_labels(given)) is not None and not is_default(index)


def in_row_order(parts: dict[str, Any], leading: Collection[str]) -> dict[str, Any]:
    """Puts the rows of each frame and series in the order of the first one that has labels.

    Whatever needs no reordering comes back as the same object.

    Args:
        parts: Arguments of any type, by name.
        leading: The parts that set the order. If one has no labels, nothing says which of two
            orders it is in, so the others must agree already.

    Raises:
        ValueError: If the rows cannot be matched.
    """
    first = next((name for name, part in parts.items() if has_row_labels(part)), None)
    if first is None:
        return parts
    ordered = {
        name: _reordered(
            part, name, parts[first].index, first, name in leading and first in leading
        )
        for name, part in parts.items()
    }
    moved = [name for name in parts if ordered[name] is not parts[name]]
    if moved and (bare := [name for name in leading if not has_row_labels(parts[name])]):
        raise ValueError(
            f"{first} and {moved[0]} have their rows in two orders, and {bare[0]} has no labels to "
            "say which it follows. Put them in one order, as with frame.loc[other.index]."
        )
    return ordered


def _reordered(given: Any, name: str, wanted: Any, first: str, both_lead: bool) -> Any:
    index = row_labels(given)
    if index is None or index.equals(wanted):
        return given
    extra, missing = index[~index.isin(wanted)], wanted[~wanted.isin(index)]
    if is_default(index):
        # Labels from train_test_split share some numbers with the default ones by chance. Two
        # outputs that share some are more likely two slices of one frame.
        if len(extra) == len(index) or (not both_lead and (len(extra) or len(missing))):
            return given
        fault = "one has pandas' default numbers, which may be no labels, and both use them"
    elif len(extra) or len(missing):
        owner, only = (name, extra) if len(extra) else (first, missing)
        fault = f"only {owner} has {abridged(only.tolist())}"
    elif not (index.is_unique and wanted.is_unique):
        fault = "a label repeats"
    else:
        return given.take(index.get_indexer(wanted))
    raise ValueError(
        f"The rows of {name} cannot be matched to those of {first}: {fault}. Give them the same "
        "index, as with frame.loc[other.index], or pass .to_numpy() to match them by position."
    )
