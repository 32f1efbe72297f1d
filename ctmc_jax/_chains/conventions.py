"""Warns of a matrix that is a legal table of rates, but may have been meant as probabilities.

With a diagonal there is no doubt, and legal.py makes the row `INVALID_INPUT`.
"""

from typing import Any

import jax
import numpy as np

from ctmc_jax._base.arguments import warn
from ctmc_jax._linalg import Dense, Graph

# A larger array is not fetched from its device for the sake of a warning.
_MOST_FETCHED = 2**20


def warn_if_ambiguous(graph: Graph, rates: Any, timed: bool) -> None:
    """Inspects the first chain of a batch, if its values are known. See `Chains.of` for `timed`."""
    if not rates.size or (
        isinstance(rates, jax.Array)
        and (
            isinstance(rates, jax.core.Tracer)
            or not rates.is_fully_addressable
            or rates.size > _MOST_FETCHED
        )
    ):
        return
    first = np.asarray(rates)[(0,) * (rates.ndim - graph.ndim)]
    # With a single 1 in each row or column, these are unit rates.
    if np.count_nonzero(first) <= graph.size:
        return
    with np.errstate(all="ignore"):
        diagonal, *sums = _sums(graph, first)
    by_row, by_column = ((np.abs(each - 1) < 0.011).all() for each in sums)
    if by_column and not by_row and not diagonal.any():
        warn(
            "rates may be column-stochastic: its columns sum to 1, and its rows do not. rates[i, "
            "j] is read as the rate from i to j, so pass its transpose if it goes from j to i."
        )
    if timed and by_row and not diagonal.any():
        warn(
            "rates may be a one-step transition matrix P: its rows sum to 1. It is read as rates "
            "in continuous time. For k steps, use initial @ jnp.linalg.matrix_power(P, k). If "
            "these are rates, pass P - I."
        )


def _sums(graph: Graph, rates: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The diagonal, and the sums of the rows and of the columns."""
    if isinstance(graph, Dense):
        return rates.diagonal(), rates.sum(1, float), rates.sum(0, float)
    sources, targets, values = graph.pattern.sources, graph.pattern.targets, rates.astype(float)
    return (
        values[sources == targets],
        np.bincount(sources, values, graph.size),
        np.bincount(targets, values, graph.size),
    )
