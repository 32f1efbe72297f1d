"""Checks the values of rates and start distributions, for `INVALID_INPUT`. Batch axes come last."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ctmc_jax._linalg import accurate
from ctmc_jax._linalg.graph import Graph, total
from ctmc_jax._linalg.scaled import Scaled

_NOISE = 1e-5  # of a sum in float32, as a share of its terms
_LEAST_LEAK = 1e-3  # as a share of the diagonal, so that four significant figures pass
_NEGLIGIBLE = 1e-30  # Below this, the terms of a sum may have underflowed.
_UNSEEN_TERMS = 8  # of a printed row: its diagonal, and rates that were rounded to 0
_PLACES_IN_SUM = 11  # by which printed probabilities may miss 1, as 0.33 + 0.33 + 0.33 does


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
    """Whether a chain's rates are legal, and are in no other convention."""
    valid = (is_legal(rates) | _loops(graph, rates)).all(range(graph.ndim))
    if not has_loops(graph):
        return valid
    sums = Sums.of(graph, rates)
    if rates.factor is not None:  # Logarithms cannot hold a generator's diagonal.
        valid &= ~sums.leaks().any(0) & ~sums.is_transposed_generator()
    return valid & ~sums.is_column_stochastic()


def has_loops(graph: Graph) -> bool:
    """Whether the graph has a diagonal, which is all that can give away another convention."""
    return not graph.pattern or bool((graph.pattern.sources == graph.pattern.targets).any())


class Sums(NamedTuple):
    """What tells a matrix's convention, for each state. csrc/dense/conventions.h mirrors it."""

    diagonal: Float[Array, "n ..."]
    # These three leave out the diagonal.
    row: Float[Array, "n ..."]
    column: Float[Array, "n ..."]
    terms: Float[Array, "n ..."]  # how many entries of the row are positive

    @classmethod
    def of(cls, graph: Graph, rates: Scaled) -> Self:
        """Adds up a chain's entries."""
        rates, loops = lax.stop_gradient(rates), _loops(graph, rates)
        values = 1 if rates.factor is None else rates.factor
        values = values if rates.log is None else values * accurate.exp(rates.log)
        between = jnp.where(loops, 0, values)
        return cls(
            total(jnp.where(loops, values, 0), graph.by_source),
            total(between, graph.by_source),
            total(between, graph.by_target),
            total((between > 0).astype(between.dtype), graph.by_source),
        )

    def leaks(self) -> Bool[Array, "n ..."]:
        """The rows whose sum is further below 0 than the rounding of their entries explains."""
        slack = _LEAST_LEAK * jnp.abs(self.diagonal) + self._rounding()
        return -(self.diagonal + self.row) > slack

    def is_transposed_generator(self) -> Bool[Array, "..."]:
        """Whether the columns sum to 0 and the rows do not. One that was rounded `leaks`."""
        diagonal, row, column, size = *self[:3], jnp.abs(self.diagonal)
        columns_fit = jnp.abs(diagonal + column) < _NOISE * (size + column) + _NEGLIGIBLE
        rows_off = jnp.abs(diagonal + row) > 2 * _NOISE * (size + row) + _NEGLIGIBLE
        return columns_fit.all(0) & rows_off.any(0)

    def is_column_stochastic(self) -> Bool[Array, "..."]:
        """Whether there is a diagonal, the columns sum to 1, and a row falls clearly short of 1."""
        leaves = 1 - self.diagonal
        worst, shortfall = jnp.abs(self.column - leaves).max(0), (0.99 * leaves - self.row).max(0)
        return self._is_stochastic(self.column) & (shortfall > 2 * worst + _NOISE / 10)

    def is_one_step(self) -> Bool[Array, "..."]:
        """Whether there is a diagonal and the rows sum to 1. Zeros on that of log-rates pass."""
        return self._is_stochastic(self.row) & (self.diagonal < 1 - _NOISE / 10).any(0)

    def _rounding(self) -> Float[Array, "n ..."]:
        """How far a row's sum may have moved when its entries were printed."""
        terms = jnp.minimum(self.terms + _UNSEEN_TERMS, len(self.terms))
        return _last_place(jnp.abs(self.diagonal)) * terms / 2 + _NEGLIGIBLE

    def _is_stochastic(self, sums: Array) -> Bool[Array, "..."]:
        slack = 2 * _NOISE + _PLACES_IN_SUM * _last_place(jnp.abs(self.diagonal))
        fits = jnp.abs(sums - (1 - self.diagonal)) < slack
        return fits.all(0) & (self.diagonal > _NEGLIGIBLE).any(0)


def _last_place(x: Array) -> Array:
    """The unit of the last decimal place of x ≥ 0, if it has 6 places or fewer, and else 0.

    It is at most 0.001. So printed figures are allowed their rounding, and computed ones are not.
    """
    found = jnp.zeros_like(x)
    for place in 1e-6, 1e-5, 1e-4, 1e-3:
        units = x * (1 / place)
        found = jnp.where(jnp.abs(units - jnp.round(units)) <= 1e-6 * units, place, found)
    return found


def _loops(graph: Graph, rates: Scaled) -> Bool[Array, "..."]:
    return jnp.expand_dims(~graph.between, range(graph.ndim, len(rates.shape)))
