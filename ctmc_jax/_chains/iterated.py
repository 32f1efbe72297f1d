"""The kernel of the solvers `lu`, `power` and `gmres`.

They work on the jump chain of the closed class, whose stationary vector is the flow through each
state. That divides out the holding times, however much those differ.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from ctmc_jax._chains import inverses
from ctmc_jax._chains.balance import JumpChain, solve_flows
from ctmc_jax._chains.checks import as_rates, valid_rows
from ctmc_jax._chains.graph import Graph
from ctmc_jax._chains.solution import Solution, solution_of
from ctmc_jax._elimination.amounts import Amounts
from ctmc_jax._elimination.arithmetic import Number
from ctmc_jax._elimination.groups import Groups
from ctmc_jax._elimination.status import Status


class Options(NamedTuple):
    """The arguments of `stationary` that concern these solvers."""

    solver: str
    tolerance: float
    max_steps: int

    def footprint(self, graph: Graph) -> int:
        """Roughly how many numbers the solve of one chain holds."""
        entries = graph.size**2 if self.solver == "lu" else graph.entries
        return 8 * entries + 64 * graph.size


def kernel(
    graph: Graph, options: Options, number: type[Number], inputs: tuple[Amounts, Amounts | None]
) -> tuple[Solution, Array]:
    """Solves a block of rows, given wide numbers. See `map_rows`."""
    given, initial = inputs
    valid, dtype = valid_rows(graph, given, initial), given.values.dtype
    # A proof loses as many digits as the chain takes steps to mix, and float32 has too few.
    longest = jax.dtypes.canonicalize_dtype(jnp.float64)
    rates = as_rates(number, graph, jax.tree.map(lambda x: x.astype(longest), given), valid)

    steps = graph.size if options.solver == "lu" else options.max_steps
    linked = ~rates.is_zero() & jnp.expand_dims(valid, range(graph.ndim))
    inside, unique = jax.vmap(functools.partial(_closed_class, graph, steps), -1, -1)(linked)
    within = rates.where(graph.at_source(inside) & graph.at_target(inside))
    outflow = within.sum(graph.by_source)
    holding = outflow.where(~outflow.is_zero(), 1).reciprocal()
    jumps = (within * graph.at_source(holding)).value()

    def solve(jumps: Array, inside: Array) -> tuple[Array, Array]:
        chain = JumpChain(graph, jumps, inside)
        inverse = inverses.SOLVERS[options.solver](lax.stop_gradient(chain), options.max_steps)
        return solve_flows(chain, inverse, options.tolerance)

    flows, proved = jax.vmap(solve, 0, -1)(*(jnp.moveaxis(x, -1, 0) for x in (jumps, inside)))
    probs = (number.of(flows).where(inside) * holding).normalised()
    status = jnp.where(unique & proved, Status.OK, Status.NOT_CONVERGED)
    solution = solution_of(graph, rates, probs, status, valid)
    narrowed = jax.tree.map(lambda x: x.astype(dtype) if x.dtype == longest else x, solution)
    return narrowed, jnp.ones(len(valid), dtype)


def _closed_class(graph: Graph, steps: int, linked: Array) -> tuple[Bool[Array, " n"], Array]:
    """One closed class, and whether that many steps showed it to be the only one."""

    def spread(labels: Array, forwards: bool) -> tuple[Array, Array]:
        """Gives each state the largest label that reaches it, and says if it was cut short."""
        origin = graph.at_source if forwards else graph.at_target
        over = graph.by_target if forwards else graph.by_source

        def pass_on(carry: tuple) -> tuple:
            step, old, _ = carry
            sent = jnp.where(linked, origin(old), 0)
            new = jnp.maximum(old, over.max(sent) if isinstance(over, Groups) else sent.max(over))
            return step + 1, new, (new != old).any()

        start = 0, labels.astype(jnp.float32), jnp.array(True)
        return lax.while_loop(lambda carry: carry[2] & (carry[0] < steps), pass_on, start)[1:]

    states = jnp.arange(graph.size, dtype=jnp.float32)
    highest_ahead, cut = spread(states, forwards=False)
    # The least of these is the highest state of a closed class, since it reaches none higher.
    root = highest_ahead.min()
    inside, also_cut = spread(states == root, forwards=True)
    drains, _ = spread(highest_ahead == root, forwards=False)
    return inside > 0, (drains > 0).all() & ~cut & ~also_cut
