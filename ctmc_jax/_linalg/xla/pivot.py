"""The one step of every elimination, and the border that a chain carries through it.

To eliminate a state is to reroute what flows into it straight to where it would go next. Its
outflow is summed from its row, never read from a diagonal, so nothing is ever subtracted
(Grassmann, Taksar and Heyman, 1985). A state with no outflow at its turn is the *root* of a closed
class, and is given a unit rate of leaving the chain.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from ctmc_jax._linalg.xla.arithmetic import Number


class Border(NamedTuple):
    """Further rows and columns of the rates, which are never eliminated."""

    sources: Number  # [n, rows, batch], flows into each state from outside
    rewards: Number  # [n, columns, batch], what each state earns in a unit of time; time is first
    exits: Number  # [n, columns, batch], rates of leaving the chain; a root takes the last


def pivot(row: Number, outflow: Number, is_exit: Bool[Array, "..."]) -> tuple[Number, Number]:
    """A state's row, in which a root has its exit, and the mean length of a visit."""
    root = outflow.is_zero()
    return row.where(~(root & is_exit), 1), outflow.where(~root, 1).reciprocal()


def spread_from_roots(occupancy: Number, outflow: Number, time: Number) -> Number:
    """The occupancy that roots give their classes, as an addition to the last of some vectors.

    The first vector holds the mass that each root absorbs, and `time` is the length of an excursion
    from it. `occupancy` is `[vectors, states, batch]`, and the others are `[states, batch]`.
    """
    is_last = jnp.arange(occupancy.shape[0]) == occupancy.shape[0] - 1
    mask = is_last[:, None, None] & outflow.is_zero()[None]
    return (occupancy[0] * time.reciprocal())[None].where(mask)
