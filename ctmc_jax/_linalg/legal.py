"""Checks the values of rates and start distributions, for `INVALID_INPUT`. Batch axes come last."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from ctmc_jax._linalg.graph import Graph, total
from ctmc_jax._linalg.groups import Groups
from ctmc_jax._linalg.scaled import Scaled

# Pairs (within, past), as shares of the total size of a sum's terms. A sum below `within` counts as
# 0, and one above `past` does not. The first pair suits floats, and the second figures rounded in
# print.
ROUNDINGS = (1e-5, 1e-5), (1e-2, 1e-1)


def is_legal(given: Scaled) -> Bool[Array, "..."]:
    """Where the numbers are neither NaN, infinite nor negative."""
    if given.factor is None:
        return given.log < jnp.inf
    return (given.factor >= 0) & (given.factor < jnp.inf)


def is_zero(given: Scaled) -> Bool[Array, "..."]:
    """Where the numbers are exactly 0."""
    return given.log == -jnp.inf if given.factor is None else given.factor == 0


def kept(given: Scaled, mask: Bool[Array, "..."]) -> Scaled:
    """Keeps the numbers where the mask holds, and puts a constant 0 elsewhere."""
    if given.factor is None:
        return Scaled(log=jnp.where(mask, given.log, -jnp.inf))
    return jax.tree.map(lambda x: jnp.where(mask, x, 0), given)


def valid_start(initial: Scaled) -> Bool[Array, "..."]:
    """Whether the masses along the first axis are legal, and not all 0."""
    return is_legal(initial).all(0) & ~is_zero(initial).all(0)


def valid_rates(graph: Graph, rates: Scaled) -> Bool[Array, "..."]:
    """Whether a chain's rates are legal, and are not a transposed generator."""
    loops = jnp.expand_dims(~graph.between, range(graph.ndim, len(rates.shape)))
    valid = (is_legal(rates) | loops).all(range(graph.ndim))
    if rates.factor is None:
        return valid
    values = rates.factor if rates.log is None else rates.factor * jnp.exp(rates.log)
    values = lax.stop_gradient(values)

    def imbalance(over: int | Groups) -> Array:
        scale = total(jnp.abs(values), over)
        share = jnp.abs(total(values, over)) / jnp.where(scale > 0, scale, 1)
        return jnp.where(scale < jnp.inf, share, 1).max(0)

    # A generator's rows sum to 0. If its columns do and its rows do not, it is transposed.
    columns, rows = imbalance(graph.by_target), imbalance(graph.by_source)
    for within, past in ROUNDINGS:
        valid &= (columns > within) | (rows <= past)
    return valid
