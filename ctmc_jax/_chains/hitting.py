"""When a chain first reaches some target states, and which of them it reaches."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from ctmc_jax._chains.checks import as_rates, crosses, scaled, valid_rows
from ctmc_jax._chains.graph import Graph
from ctmc_jax._chains.inputs import Chains, Rates
from ctmc_jax._chains.probabilities import Probabilities, probabilities_of
from ctmc_jax._elimination.amounts import Amounts, as_array, batch_shape
from ctmc_jax._elimination.arithmetic import Number, Plain
from ctmc_jax._elimination.rows import map_rows
from ctmc_jax._elimination.solve import accumulate
from ctmc_jax._elimination.status import HasStatus, Status

_ADVICE = "Only elimination can solve this. Use a smaller chain, or estimate with sample_paths."

# `map_rows` clips anything larger when it narrows float64.
_LONGEST_PLAIN = 2.0**96


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HittingTimes(HasStatus):
    """The mean time to reach a target, from each state of each chain.

    Attributes:
        times: 0 at a target, and ∞ where there is a chance of never reaching one.
        log_times: Their logarithms, which stay finite where `times` merely overflows.
        status: A `Status` for each chain.
    """

    times: Float[Array, "*batch n"]
    log_times: Float[Array, "*batch n"]
    status: Int[Array, "*batch"]


def hitting_times(
    rates: Rates = None, *, log_rates: Rates = None, targets: ArrayLike
) -> HittingTimes:
    """The mean time until each chain first enters a target, from every state.

    Solves Σⱼ qᵢⱼ hⱼ = −1, with h = 0 on the targets, by an elimination that never subtracts.

    Args:
        rates: As for `stationary`, dense or sparse.
        log_rates: The logarithms of the rates, instead.
        targets: A state, a list of states, or a boolean mask `[..., n]` that may differ by row.

    Example:
        >>> hitting_times([[0, 2, 0], [0, 0, 4], [1, 0, 0]], targets=2).times.round(4)
        Array([0.75, 0.25, 0.  ], dtype=float32)
    """
    chains = Chains.of(rates, log_rates, needs="elimination", advice=_ADVICE)
    given = _read_targets(targets, chains.graph.size, mask_axes=1)
    return _run(_times_kernel, chains, given, mask_axes=1)


def absorption_probabilities(
    rates: Rates = None, *, log_rates: Rates = None, targets: ArrayLike
) -> Probabilities:
    """The chance that each of k targets is the first to be entered, from every state.

    The targets need not be absorbing. `probs` has shape `[..., n, k]`, and a state's row sums to
    less than 1 by its chance of never reaching a target.

    Args:
        rates: As for `stationary`, dense or sparse.
        log_rates: The logarithms of the rates, instead.
        targets: A list of k states, or boolean masks `[..., k, n]` of k sets of states.

    Example:
        >>> absorption_probabilities([[0, 1, 3], [0, 0, 0], [0, 0, 0]], targets=[1, 2]).probs[0]
        Array([0.25, 0.75], dtype=float32)
    """
    chains = Chains.of(rates, log_rates, needs="elimination", advice=_ADVICE)
    given = _read_targets(targets, chains.graph.size, mask_axes=2)
    return _run(_absorption_kernel, chains, given, mask_axes=2)


def _read_targets(given: ArrayLike, size: int, mask_axes: int) -> Array | np.ndarray:
    targets = as_array(sorted(given) if isinstance(given, set) else given, "targets")
    if targets.dtype == bool:
        fits = targets.ndim >= mask_axes and targets.shape[-1] == size
    else:
        fits = targets.ndim <= 1 and jnp.issubdtype(targets.dtype, jnp.integer)
    if not fits:
        raise ValueError(
            f"targets has dtype {targets.dtype} and shape {targets.shape}, but must be a list of "
            f"states, or booleans of shape [..., {'k, ' * (mask_axes - 1)}{size}]."
        )
    if isinstance(targets, np.ndarray) and len(
        out := targets[(targets < -size) | (targets >= size)]
    ):
        raise ValueError(f"targets names state {out[0]}, but states are 0 to {size - 1}.")
    return targets


@functools.partial(jax.jit, static_argnames=("kernel", "mask_axes"))
def _run(kernel: Callable, chains: Chains, targets: Array, mask_axes: int) -> Any:
    size = chains.graph.size
    if targets.dtype == bool:
        masks = targets.astype(chains.dtype)
    else:  # A state that is out of range gives NaN.
        states, rows = jnp.atleast_1d(targets).astype(jnp.int32), jnp.arange(size, dtype=jnp.int32)
        masks = (states[:, None] % size == rows[None]).astype(chains.dtype)
        masks = jnp.where(((states >= -size) & (states < size)).all(), masks, jnp.nan)
        masks = masks.sum(0) if mask_axes == 1 else masks
    batch = batch_shape(rates=chains.batch, targets=masks.shape[:-mask_axes])
    masks = jnp.broadcast_to(masks, (*batch, *masks.shape[-mask_axes:]))
    return map_rows(
        functools.partial(kernel, chains.graph),
        (chains.broadcast(batch), masks),
        batch_axes=len(batch),
        footprint=chains.footprint + 4 * math.prod(masks.shape[-mask_axes:]),
    )


def _times_kernel(
    graph: Graph, number: type[Number], inputs: tuple[Amounts, Array]
) -> tuple[HittingTimes, Array]:
    given, mask = inputs
    valid, target = valid_rows(graph, given, None) & ~jnp.isnan(mask).any(0), mask > 0
    rates, factor = scaled(graph, as_rates(number, graph, given, valid))
    times, trapped, headroom = _until_stopped(graph, rates, target, ~target[None])
    never = ~trapped[0].is_zero()

    times = (times * factor).where(~never & ~target, 1)
    logs = times.log()
    overflows = logs >= math.log(jnp.finfo(logs.dtype).max)
    values = jnp.where(never | overflows, jnp.inf, times.where(~overflows, 1).value())
    result = HittingTimes(
        times=jnp.where(valid[None], jnp.where(target, 0, values), jnp.nan),
        log_times=jnp.where(
            valid[None], jnp.select([target, never], [-jnp.inf, jnp.inf], logs), jnp.nan
        ),
        status=jnp.where(valid, Status.OK, Status.INVALID_INPUT).astype(jnp.int32),
    )
    # Underflow can make a trap or hide a way into one, so only wide numbers may give ∞.
    headroom *= factor.reciprocal().headroom() * times.reciprocal().headroom()
    valid &= (values < _LONGEST_PLAIN).all(0)
    return result, jnp.where(valid | (number is not Plain), headroom, 0)


def _absorption_kernel(
    graph: Graph, number: type[Number], inputs: tuple[Amounts, Array]
) -> tuple[Probabilities, Array]:
    given, masks = inputs
    valid, members = valid_rows(graph, given, None) & ~jnp.isnan(masks).any((0, 1)), masks > 0
    target = members.any(0)
    rates, factor = scaled(graph, as_rates(number, graph, given, valid))
    _, probs, headroom = _until_stopped(graph, rates, target, members)

    # A zero is not an underflow if no state with a zero has a rate to a state without one.
    zero = probs.is_zero()
    exact = number is not Plain or ~crosses(graph, given, zero & ~target[None], ~zero)
    headroom *= factor.reciprocal().headroom() * probs.where(~zero, 1).reshape(-1).headroom()

    by_state = probs.map(lambda array: array.swapaxes(0, 1))
    return probabilities_of(by_state, Status.OK, valid), jnp.where(valid & exact, headroom, 0)


def _until_stopped(
    graph: Graph, rates: Number, target: Bool[Array, "n batch"], sets: Bool[Array, "k n batch"]
) -> tuple[Number, Number, Float[Array, " batch"]]:
    """Runs each chain until it enters a target or the root of a closed class.

    Returns the mean time taken, the chance that it stops in each set, and a headroom.
    """
    rates = graph.for_core(rates.where(~graph.at_source(target)))
    none = jnp.zeros_like(sets)
    running = rates.indicator(jnp.concatenate([jnp.ones_like(target)[None], none]), rates.dtype)
    final = rates.indicator(jnp.concatenate([jnp.zeros_like(target)[None], sets]), rates.dtype)
    totals = accumulate(graph.pattern, rates, running, final)
    # An underflow shifts a rate by a tiny amount, which acts for as long as the chain runs.
    longest = totals[0].map(lax.stop_gradient)
    return totals[0], totals[1:], longest.where(~longest.is_zero(), 1).reciprocal().headroom()
