"""Hitting times and absorption probabilities: when and where a chain first enters a target."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from ctmc_jax._base.arguments import batch_shape
from ctmc_jax._base.status import HasStatus, register_result
from ctmc_jax._chains.diagnosis import explained
from ctmc_jax._chains.inputs import Chains, Rates
from ctmc_jax._chains.probabilities import Probabilities
from ctmc_jax._chains.programs import jit_of_chains
from ctmc_jax._chains.solvers import read_solver
from ctmc_jax._chains.targets import read_targets
from ctmc_jax._linalg import Cost, Executor, Iteration, Scaled, map_rows, read_backend, solve

_SOLVERS = "auto", "elimination"
_ADVICE = "On a CPU, solver='auto' takes an EdgeList of any size. Or estimate with sample_paths."


@register_result
@dataclasses.dataclass(frozen=True)
class HittingTimes(HasStatus):
    """The result of `hitting_times`: the mean time to reach a target, from each state.

    Attributes:
        times: `[..., n]`. It is 0 at a target, and ∞ at a state from which the chain may never
            reach one.
        log_times: The logarithms of `times`. They stay finite where a finite time overflows.
        status: `[...]`, a `Status` for each chain.
        variance: `[..., n]`, the variance of the time, if it was asked for.

    Example:
        The chain cannot leave state 1, so from there it never reaches state 2.

        >>> import ctmc_jax as cj
        >>> result = cj.hitting_times([[0, 0, 2], [0, 0, 0], [1, 0, 0]], targets=2)
        >>> print(result.times.round(4))
        [0.5 inf 0. ]
    """

    times: Float[Array, "*batch n"]
    log_times: Float[Array, "*batch n"]
    status: Int[Array, "*batch"]
    variance: Float[Array, "*batch n"] | None = None


def hitting_times(
    rates: Rates = None,
    *,
    log_rates: Rates = None,
    targets: ArrayLike,
    variance: bool = False,
    solver: str = "auto",
    tolerance: float = 1e-6,
    max_steps: int = 20_000,
    backend: str = "auto",
) -> HittingTimes:
    """Computes the mean time until a chain first enters a target state, from every state.

    With q_ij the rate from i to j, and q_i the total rate out of i, the times h solve::

        h_i = 0                                 if i is a target
        h_i = (1 + Σ_{j≠i} q_ij h_j) / q_i      otherwise

    They are found in the same way as in `stationary`, so each keeps its relative accuracy.
    For a one-step transition matrix, they are the mean numbers of steps.

    Args:
        rates: As for `stationary`, dense or sparse.
        log_rates: The logarithms of the rates, instead.
        targets: A state, a list of states, or a mask `[..., n]` that may differ by row.
            The states of a frame may be named by their labels. A number that is one state's label
            and another's position is refused, so write such a label as a string.
        variance: Whether to find the variances too, by two more solves in float64. Their errors
            are a few of its roundings of the squared mean. To count steps, a one-step matrix needs
            a diagonal.
        solver: `"auto"` or `"elimination"`, as for `stationary`. Only the CPU kernel iterates.
        tolerance: As for `stationary`.
        max_steps: As for `stationary`.
        backend: As for `stationary`.

    Returns:
        A `HittingTimes`.

    Example:
        From state 0, the chain waits 1/2 on average to reach state 1, and 1/4 more to reach 2.

        >>> import ctmc_jax as cj
        >>> rates = [[0, 2, 0], [0, 0, 4], [1, 0, 0]]
        >>> print(cj.hitting_times(rates, targets=2).times.round(4))
        [0.75 0.25 0.  ]
    """
    iteration = read_solver(solver, _SOLVERS, tolerance, max_steps)
    chains = _read_chains(rates, log_rates, backend, iteration)
    given = read_targets(targets, chains, mask_axes=1)
    options = {"backend": backend, "iteration": iteration}
    result = HittingTimes(*_until_stopped(chains, given, mask_axes=1, **options))
    if variance:
        result = _with_variance(chains, result, given, **options)
    return explained(result, chains, targets=given)


def absorption_probabilities(
    rates: Rates = None,
    *,
    log_rates: Rates = None,
    targets: ArrayLike,
    solver: str = "auto",
    tolerance: float = 1e-6,
    max_steps: int = 20_000,
    backend: str = "auto",
) -> Probabilities:
    """Computes the probability that a chain enters each target first, from every state.

    With q_ij the rate from i to j, and q_i the total rate out of i, the probabilities b of entering
    target t before the other targets solve::

        b_it = 1                            if i is in target t
        b_it = 0                            if i is in another target
        b_it = Σ_{j≠i} q_ij b_jt / q_i      otherwise

    One elimination, as in `stationary`, serves all the targets. They need not be absorbing.

    Args:
        rates: As for `stationary`, dense or sparse.
        log_rates: The logarithms of the rates, instead.
        targets: A list of k states, or boolean masks `[..., k, n]` of k sets of states. They
            are named as for `hitting_times`.
        solver: `"auto"` or `"elimination"`, as for `stationary`. Only the CPU kernel iterates.
        tolerance: As for `stationary`.
        max_steps: As for `stationary`.
        backend: As for `stationary`.

    Returns:
        `Probabilities` of shape `[..., n, k]`. A state's k probabilities sum to less than 1 if the
        chain may never reach a target from there.

    Example:
        State 0 jumps to state 1 at the rate 1, and to state 2 at the rate 3.

        >>> import ctmc_jax as cj
        >>> rates = [[0, 1, 3], [0, 0, 0], [0, 0, 0]]
        >>> print(cj.absorption_probabilities(rates, targets=[1, 2]).probs[0])
        [0.25 0.75]
    """
    iteration = read_solver(solver, _SOLVERS, tolerance, max_steps)
    chains = _read_chains(rates, log_rates, backend, iteration)
    given = read_targets(targets, chains, mask_axes=2)
    found = _until_stopped(
        chains.rescaled()[0], given, mask_axes=2, backend=backend, iteration=iteration
    )
    return explained(Probabilities(*found), chains, targets=given)


@jit_of_chains("backend", "iteration")
def _with_variance(
    chains: Chains, mean: HittingTimes, targets: Array, backend: str, iteration: Iteration | None
) -> HittingTimes:
    """Half the mean square is the mean time of a chain that each state slows by its own mean."""
    graph, batch = chains.graph, mean.status.shape

    def variances(_: Executor, inputs: tuple[Scaled, Array, Array]) -> tuple[tuple, bool]:
        # In float64 where there is one, since the squared mean can be most of the mean square.
        precise = jax.dtypes.canonicalize_dtype(jnp.float64)
        rates, masks, one_step = jax.tree.map(lambda x: x.astype(precise), inputs)
        times, logs, _status = solve.until_stopped(graph, rates, masks, True, backend, iteration)
        times, logs = times[..., 0], jnp.where(jnp.isfinite(logs), logs, 0)
        logs = logs[:, graph.pattern.sources, 0] if graph.pattern else logs
        logs = jnp.broadcast_to(-logs, rates.shape) if rates.log is None else rates.log - logs
        slowed = Scaled(rates.factor, logs)
        half_square, _logs, status = solve.until_stopped(
            graph, slowed, masks, True, backend, iteration
        )
        finite = (half_square[..., 0] < jnp.finfo(precise).max / 2) & (times < jnp.inf)
        half_square, first = (jnp.where(finite, x, 0) for x in (half_square[..., 0], times))
        # A step lasts exactly 1, where a holding time of that mean has a variance of 1.
        variance = jnp.maximum(2 * half_square - first**2 - one_step[:, None] * first, 0)
        return (jnp.where(finite, variance, jnp.inf), status), True

    masks = jnp.broadcast_to(_masks(chains, targets, 1), (*batch, graph.size))[..., None, :]
    variance, status = map_rows(
        variances,
        (chains.keeping().broadcast(batch), masks, jnp.broadcast_to(chains.is_one_step(), batch)),
        batch_axes=len(batch),
        outputs=(
            jax.ShapeDtypeStruct((graph.size,), chains.dtype),
            jax.ShapeDtypeStruct((), jnp.int32),
        ),
        cost=lambda: Cost(4 * graph.entries),
    )
    variance = jnp.where(jnp.isnan(mean.times), jnp.nan, variance)
    return HittingTimes(mean.times, mean.log_times, jnp.maximum(mean.status, status), variance)


def _read_chains(
    rates: Rates, log_rates: Rates, backend: str, iteration: Iteration | None
) -> Chains:
    check_size = functools.partial(
        solve.check_elimination, backend=read_backend(backend), iteration=iteration
    )
    return Chains.of(rates, log_rates, check_size=check_size, advice=_ADVICE)


@jit_of_chains("mask_axes", "backend", "iteration")
def _until_stopped(
    chains: Chains, targets: Array, mask_axes: int, backend: str, iteration: Iteration | None
) -> Sequence[Array]:
    """Solves for hitting times if `mask_axes` is 1, and for absorption probabilities if it is 2."""
    masks = _masks(chains, targets, mask_axes)
    batch = batch_shape(rates=chains.batch, targets=masks.shape[:-mask_axes])
    masks = jnp.broadcast_to(masks, (*batch, *masks.shape[-mask_axes:]))
    rates = chains.broadcast(batch)
    if mask_axes == 2:
        return solve.until_stopped(chains.graph, rates, masks, False, backend, iteration)
    times, logs, status = solve.until_stopped(
        chains.graph, rates, masks[..., None, :], True, backend, iteration
    )
    return times[..., 0], logs[..., 0], status


def _masks(chains: Chains, targets: Array, mask_axes: int) -> Array:
    size = chains.graph.size
    if targets.dtype == bool:
        masks = targets.astype(chains.dtype)
    else:  # A state that is out of range gives NaN.
        states, rows = jnp.atleast_1d(targets).astype(jnp.int32), jnp.arange(size, dtype=jnp.int32)
        masks = (states[:, None] % size == rows[None]).astype(chains.dtype)
        masks = jnp.where(((states >= -size) & (states < size)).all(), masks, jnp.nan)
        masks = masks.sum(0) if mask_axes == 1 else masks
    return masks
