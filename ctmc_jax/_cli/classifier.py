"""Keeps a classifier's outputs on disk, so that rows can be read in any order.

A store is a matrix of float64 logits, with its columns in `class_order`. An illegal row is +∞, and
a class that a row does not cover is NaN.
"""

import itertools
from pathlib import Path

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int

from ctmc_jax._cli.audit import Audit, sum_to_one
from ctmc_jax._cli.classes import class_order
from ctmc_jax._cli.messages import InputError
from ctmc_jax._cli.source import MAX_ROWS, OutputFile
from ctmc_jax._ensemble.softmax import SUM_TOLERANCE


def store_logits(given: OutputFile, store: Path) -> tuple[pa.Array | None, int]:
    """Reads the file through once. Returns its ids, if it has any, and its number of rows."""
    source, classes, are_logits, empty_uncovered, _ = given
    order = sorted(range(len(classes)), key=lambda i: class_order(classes[i]))
    ids, rows, audit = [], 0, Audit(given)
    with store.open("wb") as file:
        for block in source.outputs():
            if (rows := rows + len(block.values)) > MAX_ROWS:
                raise InputError(f"{source.path} is past the limit of {MAX_ROWS:,} rows. Split it.")
            logits = _logits(block.values, are_logits, np.isnan(block.values) & empty_uncovered)
            audit.add(block.values, logits[:, 0] == np.inf)
            file.write(logits.take(order, axis=1).tobytes())
            if block.ids is not None:
                ids.append(block.ids)
    audit.report()
    return pa.concat_arrays(ids) if ids else None, rows


def _logits(values: np.ndarray, are_logits: bool, uncovered: np.ndarray) -> np.ndarray:
    """Converts rows to logits, and marks the illegal ones."""
    with np.errstate(all="ignore"):
        if not are_logits:
            # A model that returns only its top few classes gives probabilities that sum to less.
            totals = np.where(uncovered, 0, values).sum(1)
            partial = uncovered.any(1) & (totals <= 1 + SUM_TOLERANCE)
            values = np.log(np.where((sum_to_one(values) | partial)[:, None], values, np.nan))
        largest = values.max(1, keepdims=True, where=~uncovered, initial=-np.inf)
        legal = np.isfinite(largest) | uncovered.all(1, keepdims=True)
        return np.where(legal, values, np.inf)


def read_logits(store: Path, width: int, rows: Int[np.ndarray, " n"]) -> Float[np.ndarray, "n _"]:
    """Reads the given rows. An index of −1 gives a row of zeros."""
    logits = np.zeros((len(rows), width))
    # One read for each run of consecutive rows. A memory map would keep every page it touched.
    breaks = np.flatnonzero((np.diff(rows) != 1) | (rows[:-1] < 0)) + 1
    offsets = (rows.astype(np.int64) * logits.strides[0]).tolist()
    with store.open("rb") as file:
        for start, stop in itertools.pairwise([0, *breaks.tolist(), len(rows)]):
            if offsets[start] >= 0:
                file.seek(offsets[start])
                file.readinto(logits[start:stop].data)
    return logits
