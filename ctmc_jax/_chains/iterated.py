"""The solvers `lu`, `power` and `gmres`.

They work on the jump chain of the closed class, whose stationary vector is the flow through each
state. That divides out the holding times, however much those differ.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ctmc_jax._base.status import Status, without_derivative
from ctmc_jax._chains import inverses
from ctmc_jax._chains.balance import JumpChain, solve_flows
from ctmc_jax._chains.solution import Solution
from ctmc_jax._linalg import (
    Cost,
    Executor,
    Graph,
    Scaled,
    accurate,
    largest,
    legal,
    map_rows,
    total,
)

# The error bound grows with the steps that the chain takes to mix, so float32 proves little.
_LEAST_FLOAT32_TOLERANCE = 1e-2


class Options(NamedTuple):
    """The arguments of `stationary` that concern these solvers."""

    solver: str
    tolerance: float
    max_steps: int


def stationary(graph: Graph, rates: Scaled, initial: Scaled | None, options: Options) -> Solution:
    """Solves each chain of a batch, in float64 wherever the platform has it."""
    by_state = jax.ShapeDtypeStruct((graph.size,), rates.dtype)
    status, residual = (jax.ShapeDtypeStruct((), dtype) for dtype in (jnp.int32, rates.dtype))
    entries = graph.size**2 if options.solver == "lu" else graph.entries

    def solve_block(_: Executor, block: tuple[Scaled, Scaled | None]) -> tuple[Solution, bool]:
        solution = jax.vmap(functools.partial(_solve, graph, options))(*block)
        failed = (solution.status == int(Status.NOT_CONVERGED))[:, None]
        probs, logs = (without_derivative(x, failed) for x in (solution.probs, solution.log_probs))
        return Solution(probs, logs, solution.status, solution.residual), True

    return map_rows(
        solve_block,
        (rates, initial),
        batch_axes=len(rates.shape) - graph.ndim,
        outputs=Solution(by_state, by_state, status, residual),  # type: ignore[arg-type]
        cost=lambda: Cost(8 * entries + 64 * graph.size),
    )


def _solve(graph: Graph, options: Options, rates: Scaled, initial: Scaled | None) -> Solution:
    """πᵢ ∝ xᵢ / qᵢ, where x is the stationary vector of the jumps and qᵢ is the rate of leaving."""
    valid = legal.valid_rates(graph, rates) & (legal.valid_start(initial) if initial else True)
    dtype, tolerance = jax.dtypes.canonicalize_dtype(jnp.float64), options.tolerance
    if dtype == jnp.float32:
        tolerance = max(tolerance, _LEAST_FLOAT32_TOLERANCE)
    lowest = float(jnp.finfo(rates.dtype).min)
    rates = legal.kept(jax.tree.map(lambda x: x.astype(dtype), rates), graph.between & valid)

    steps = graph.size if options.solver == "lu" else options.max_steps
    inside, unique = _closed_class(graph, steps, ~legal.is_zero(rates))
    within = graph.at_source(inside) & graph.at_target(inside)
    jumps, log_outflow = _jumps(graph, legal.kept(rates, within), inside)
    chain = JumpChain(graph, jumps, inside)
    inverse = inverses.SOLVERS[options.solver](lax.stop_gradient(chain), options.max_steps)
    flows, proved = solve_flows(chain, inverse, tolerance)

    log_times = accurate.log(jnp.where(inside, flows, 1)) - log_outflow
    log_probs = jnp.where(
        inside, jax.nn.log_softmax(log_times, where=inside).clip(lowest), -jnp.inf
    )
    residual = _residual(graph, *lax.stop_gradient((rates, log_probs)), inside)
    status = jnp.where(unique & proved, int(Status.OK), int(Status.NOT_CONVERGED))
    return Solution(
        probs=jnp.where(valid, jnp.exp(log_probs), jnp.nan),
        log_probs=jnp.where(valid, log_probs, jnp.nan),
        status=jnp.where(valid, status, int(Status.INVALID_INPUT)),
        residual=jnp.where(valid, residual, jnp.nan),
    )


def _jumps(graph: Graph, rates: Scaled, inside: Array) -> tuple[Array, Float[Array, " n"]]:
    """Returns the jump probabilities, and the log of each state's outflow, less a constant.

    The constant leaves the slowest state `inside` near 0, where rounding keeps its fraction.
    """
    values = jnp.ones_like(rates.log) if rates.factor is None else rates.factor
    top = jnp.zeros(graph.size, rates.dtype)
    if rates.log is not None:
        top = largest(jnp.where(legal.is_zero(rates), -jnp.inf, rates.log), graph.by_source)
        top = jnp.where(top > -jnp.inf, top, 0)
        below = rates.log - graph.at_source(top)
        values *= accurate.exp(jnp.where(below > 0, 0, below))  # Only a zero lies above the top.
        top -= jnp.where(inside, top, jnp.inf).min()
    # Dividing by the largest first keeps the sum from overflowing.
    peak = largest(values, graph.by_source)
    moves, peak = peak > 0, jnp.where(peak > 0, peak, 1)
    values /= graph.at_source(peak)
    outflow = jnp.where(moves, total(values, graph.by_source), 1)
    return values / graph.at_source(outflow), top + accurate.log(peak) + accurate.log(outflow)


def _residual(graph: Graph, rates: Scaled, log_probs: Array, inside: Array) -> Float[Array, ""]:
    """‖πQ‖₁ over the total flow. It reads all the rates, as the class may not be closed."""
    jumps, log_outflow = _jumps(graph, rates, inside)
    flows = graph.at_source(jax.nn.softmax(log_probs + log_outflow)) * jumps
    return jnp.abs(total(flows, graph.by_target) - total(flows, graph.by_source)).sum()


def _closed_class(graph: Graph, steps: int, linked: Array) -> tuple[Bool[Array, " n"], Array]:
    """Finds one closed class, and whether `steps` steps of search show it to be the only one."""

    def spread(labels: Array, forwards: bool) -> tuple[Array, Array]:
        """Gives each state the largest label that reaches it, and says if it was cut short."""
        origin = graph.at_source if forwards else graph.at_target
        over = graph.by_target if forwards else graph.by_source

        def pass_on(carry: tuple) -> tuple:
            step, old, _ = carry
            sent = jnp.where(linked, origin(old), 0)
            new = jnp.maximum(old, largest(sent, over))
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
