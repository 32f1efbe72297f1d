"""Tells the user why some rows are not `OK`."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
import pyarrow as pa

from ctmc_jax import Combination, Status
from ctmc_jax._cli.messages import quoted, warn
from ctmc_jax._cli.outputs import Batch


class Problems:
    """Counts the statuses, and keeps the cause of the first row that has each."""

    def __init__(self, names: Sequence[str], merge: Callable[..., Combination]) -> None:
        self.counts = np.zeros(len(Status), int)
        self._names, self._merge = names, merge
        self._first: dict[Status, str] = {}

    def merged(self, ids: pa.Array, batch: Batch) -> Combination:
        """Merges and counts a batch. `ids` name its rows, and any rows after those are padding."""
        result = self._merge(**batch)
        status = np.asarray(result.status)[: len(ids)]
        self.counts += np.bincount(status, minlength=len(Status))
        for code in {Status.INVALID_INPUT, Status.NOT_UNIQUE} - self._first.keys():
            rows = np.flatnonzero(status == code)
            # An illegal row of a file is +∞, and was reported with its line when it was read.
            for logits in batch["logits"]:
                rows = rows[~np.isposinf(logits[rows]).any(1)]
            if len(rows) and (why := self._cause(batch, rows[0], code)):
                self._first[code] = f"{quoted(ids[rows[0]].as_py())}, {why}"
        return result

    def _cause(self, batch: Batch, row: int, code: Status) -> str | None:
        # A result explains only its first such row. Rolling keeps the shapes, and so the program.
        rolled = jax.tree.map(lambda x: np.roll(x, -row, 0), batch)
        return self._merge(**rolled)._causes[code](self._names)

    def report(self) -> None:
        for code, example in sorted(self._first.items()):
            share = f"{self.counts[code]:,} of {self.counts.sum():,} rows"
            warn(f"{code.name} in {share}. For sample {example}.")
