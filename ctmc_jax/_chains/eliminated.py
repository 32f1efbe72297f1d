"""The kernel of `stationary`'s default solver."""

import jax.numpy as jnp
from jaxtyping import Array

from ctmc_jax._chains.checks import as_rates, valid_rows
from ctmc_jax._chains.graph import Graph
from ctmc_jax._chains.solution import Solution, solution_of
from ctmc_jax._elimination.amounts import Amounts
from ctmc_jax._elimination.arithmetic import Number, Plain
from ctmc_jax._elimination.solve import solve
from ctmc_jax._elimination.status import Status


def kernel(
    graph: Graph, number: type[Number], inputs: tuple[Amounts, Amounts | None]
) -> tuple[Solution, Array]:
    """Solves a block of rows by elimination. See `map_rows`."""
    given, initial = inputs
    valid = valid_rows(graph, given, initial, trust_rates=number is Plain)
    rates = as_rates(number, graph, given, valid)
    ones = number.indicator(jnp.ones((graph.size, len(valid)), bool), rates.dtype)
    start = initial.where(valid[None]).to(number) if initial else ones
    limit = solve(graph.pattern, graph.for_core(rates), start, ones)

    status = jnp.where(limit.roots.sum(0) > 1, Status.NOT_UNIQUE, Status.OK)
    solution = solution_of(graph, rates, limit.occupancy.normalised(), status, valid)
    # Rates above 1 magnify an underflow at most twice over. This also catches illegal ones.
    total = rates.reshape(-1).sum()[None] + ones[:1]
    headroom = limit.headroom * (total * total).reciprocal().headroom()
    return solution, jnp.where(valid, headroom, 0)
