"""Which rows of a kernel's inputs are legal, and those inputs as numbers."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ctmc_jax._chains.graph import Dense, Graph
from ctmc_jax._elimination.amounts import Amounts
from ctmc_jax._elimination.arithmetic import Number, Plain
from ctmc_jax._elimination.groups import Groups


def valid_rows(
    graph: Graph, rates: Amounts, initial: Amounts | None, trust_rates: bool = False
) -> Bool[Array, " batch"]:
    """Which rows are not `INVALID_INPUT`.

    With `trust_rates` it does not look for illegal rates, and the caller must check their sum.
    """
    if trust_rates:
        valid = jnp.ones(rates.values.shape[-1], bool)
    else:
        valid = (rates.legal() | ~graph.between).all(tuple(range(graph.ndim)))
    if not rates.log:
        valid &= ~_is_transposed(graph, rates.rounded())
    if initial:
        valid &= initial.legal().all(0) & ~initial.is_zero().all(0)
    return valid


def as_rates(number: type[Number], graph: Graph, given: Amounts, valid: Array) -> Number:
    """The rates without loops.

    In plain numbers an illegal rate spoils their sum. In wide numbers, those of an invalid row are
    constants.
    """
    if number is Plain and not given.log:
        given = Amounts(jnp.where(given.values < 0, jnp.nan, given.values), given.exponents)
        return given.to(number).where(graph.between)
    legal = jnp.asarray(graph.between)
    if number is not Plain:
        legal = legal & jnp.expand_dims(valid, range(graph.ndim))
    return given.where(legal).to(number).where(graph.between)


def scaled(graph: Graph, rates: Number) -> tuple[Number, Number]:
    """Rates no larger than the elimination takes, and the constant `[1, batch]` factor used."""
    one = rates.indicator(jnp.ones((1, rates.shape[-1]), bool), rates.dtype)
    if not isinstance(rates, Plain) or graph.size == 1:
        return rates, one
    factor = rates.sum(graph.by_target).sum()[None].map(lax.stop_gradient).reciprocal()
    return rates * factor.reshape(*(1,) * graph.ndim), factor


def crosses(
    graph: Graph, rates: Amounts, out_of: Bool[Array, "k n batch"], into: Bool[Array, "k n batch"]
) -> Bool[Array, " batch"]:
    """Whether any of k sets of states has a rate into its partner, from which it is disjoint."""

    def linked(out_of: Array, into: Array) -> Array:
        leaving = (~rates.is_zero() & graph.at_source(out_of)).astype(rates.values.dtype)
        return ((Plain(leaving).sum(graph.by_target).value() > 0) & into).any(0)

    def search() -> Array:
        return lax.map(lambda pair: linked(*pair), (out_of, into)).any(0)

    return lax.cond(out_of.any() & into.any(), search, lambda: jnp.zeros(into.shape[-1], bool))


def _is_transposed(graph: Graph, rates: Float[Array, "... batch"]) -> Bool[Array, " batch"]:
    """Whether the columns sum to 0, as a generator's rows should, and the rows do not."""

    def vanish(rates: Array, over: int | Groups) -> Array:
        total, scale = (Plain(x).sum(over).value() for x in (rates, jnp.abs(rates)))
        return ((jnp.abs(total) <= 1e-5 * scale) & (scale < jnp.inf)).all(0)

    def check(rates: Array) -> Array:
        return vanish(rates, graph.by_target) & ~vanish(rates, graph.by_source)

    if not isinstance(graph, Dense):
        return check(rates)
    # One column nearly always clears a whole block.
    suspect = vanish(rates[:, :1], graph.by_target)
    return lax.cond(suspect.any(), check, lambda _: suspect, lax.stop_gradient(rates))
