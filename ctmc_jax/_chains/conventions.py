"""Warns when a matrix looks transposed, or otherwise does not hold rates from row to column."""

from typing import Any

import jax
import numpy as np

from ctmc_jax._base.arguments import warn
from ctmc_jax._linalg.graph import Dense, Graph
from ctmc_jax._linalg.legal import ROUNDINGS

# A larger array is not fetched from its device for the sake of a warning.
_MOST_FETCHED = 2**20
_LEAST_LEAK = 1e-3


def check_convention(graph: Graph, rates: Any, timed: bool) -> None:
    """Inspects the first chain of a batch, if its values are known. See `Chains.of` for `timed`."""
    if isinstance(rates, jax.Array) and (
        isinstance(rates, jax.core.Tracer)
        or not rates.is_fully_addressable
        or rates.size > _MOST_FETCHED
    ):
        return
    if graph.size > 1 and rates.size:
        first = np.asarray(rates)[(0,) * (rates.ndim - graph.ndim)]
        with np.errstate(all="ignore"):
            message = _diagnosis(*_sums(graph, first), int(np.count_nonzero(first)), timed)
        if message:
            warn(message)


def _sums(graph: Graph, rates: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The diagonal, and the sums of the rows and of the columns."""
    if isinstance(graph, Dense):
        return rates.diagonal().astype(float), rates.sum(1, float), rates.sum(0, float)
    sources, targets, values = graph.pattern.sources, graph.pattern.targets, rates.astype(float)
    return (
        np.bincount(sources, values * (sources == targets), graph.size),
        np.bincount(sources, values, graph.size),
        np.bincount(targets, values, graph.size),
    )


def _diagnosis(
    diagonal: np.ndarray, rows: np.ndarray, columns: np.ndarray, entries: int, timed: bool
) -> str | None:
    """The warning for a matrix with this diagonal and these sums, if it deserves one."""

    def vanish(sums: np.ndarray, share: float) -> bool:
        return bool((np.abs(sums) <= share * (sums - diagonal + np.abs(diagonal))).all())

    if (diagonal < 0).any():
        if any(vanish(columns, within) and not vanish(rows, past) for within, past in ROUNDINGS):
            return (
                "rates looks like a transposed generator: its columns sum to 0, and its rows do "
                "not. rates[i, j] must be the rate from i to j, so pass its transpose."
            )
        if len(leaking := np.flatnonzero((diagonal < 0) & (rows < _LEAST_LEAK * diagonal))):
            return (
                f"rates looks like a generator that leaks: row {leaking[0]} sums to "
                f"{rows[leaking[0]]:.3g}. The diagonal is ignored, and the leak with it. To keep "
                "the leak, add an absorbing state that it flows into. To drop it, zero the "
                "diagonal."
            )
        return None
    by_row, by_column = ((np.abs(sums - 1) < 0.011).all() for sums in (rows, columns))
    if by_column and not by_row:
        return (
            "rates looks column-stochastic: its columns sum to 1, and its rows do not. rates[i, j] "
            "is read as the rate from i to j, so pass its transpose if it goes from j to i."
        )
    # A matrix with a single 1 in each row may well hold unit rates, so it gets no warning.
    if timed and by_row and (diagonal.any() or entries > len(rows)):
        return (
            "rates looks like a one-step transition matrix P: its rows sum to 1. It is read as "
            "rates in continuous time. For k steps, use initial @ jnp.linalg.matrix_power(P, k). "
            "If these are rates, pass P - I."
        )
    return None
