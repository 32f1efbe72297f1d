"""The expected time that a batch of chains spends in each state.

Each answer is a probability of a slightly larger chain. Up to a time, every state leaks into a
*meter* of its own, at a rate δ too small to disturb it, so the meter holds δ times the answer. For
ever, every closed class leads back to the start through a *hub*, and the answer is a state's
stationary probability over the flow through the hub.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from ctmc_jax._base.arguments import batch_shape, is_concrete
from ctmc_jax._base.status import HasStatus, Status, register_result
from ctmc_jax._chains.diagnosis import explained
from ctmc_jax._chains.edges import EdgeList
from ctmc_jax._chains.inputs import Chains, Rates
from ctmc_jax._chains.programs import jit_of_chains
from ctmc_jax._chains.transient import evolve, read_start_and_times
from ctmc_jax._linalg import Dense, Scaled, accurate, legal, masks, read_backend, solve
from ctmc_jax._linalg import transient as evolution

_ADVICE = "Use a smaller chain, or estimate with sample_paths."


@register_result
@dataclasses.dataclass(frozen=True)
class OccupationTimes(HasStatus):
    """The result of `occupation_times`, which has an example.

    Attributes:
        times: `[..., n]`, the expected time in each state.
        log_times: The logarithms of `times`. They stay accurate where a time leaves the floats.
        status: `[...]`, a `Status` for each row of the batch.
    """

    times: Float[Array, "*batch n"]
    log_times: Float[Array, "*batch n"]
    status: Int[Array, "*batch"]


def occupation_times(
    rates: Rates = None,
    *,
    log_rates: Rates = None,
    initial: ArrayLike,
    times: ArrayLike,
    backend: str = "auto",
) -> OccupationTimes:
    """Computes the expected time that each chain spends in each state, up to a given time.

    With p(s) the distribution at time s, as `transient` gives it::

        L(t) = ∫₀ᵗ p(s) ds

    A finite time costs a `transient` of twice the states. An infinite one costs two eliminations,
    and gives ∞ for each state that the chain may reach and then keep coming back to. Times that
    are traced by `jit` cost both.

    Args:
        rates: As for `transient`. A chain that is made dense may have 2,048 states.
        log_rates: The logarithms of the rates, instead.
        initial: `[..., n]`, the distribution at time 0.
        times: `[...]`, as for `transient`, or ∞ for the time until absorption.
        backend: As for `stationary`.

    Returns:
        An `OccupationTimes`.

    Example:
        State 0 decays into state 1 at the rate 4, so it lasts 1/4 on average.

        >>> import ctmc_jax as cj
        >>> decay, times = [[0, 4], [0, 0]], [0.25, float("inf")]
        >>> for row in cj.occupation_times(decay, initial=[1, 0], times=times).times:
        ...     print(f"{row[0]:.3f} {row[1]:.3f}")
        0.158 0.092
        0.250 inf
    """
    check_size = functools.partial(evolution.check_transient, backend=read_backend(backend))
    chains = Chains.of(rates, log_rates, check_size=check_size, advice=_ADVICE, timed=True)
    if initial is None:
        raise TypeError("initial is None, but must be the distribution at time 0.")
    start, moments = read_start_and_times(chains, initial, times)
    kinds = {False, True}
    if is_concrete(moments.factor) and moments.factor.size:
        kinds = set(np.isposinf(np.asarray(moments.factor)).ravel().tolist())
    result = _occupation_times(
        chains, start, moments, finite=False in kinds, infinite=True in kinds, backend=backend
    )
    return explained(result, chains, initial=start, times=moments, endless=True)


@jit_of_chains("finite", "infinite", "backend")
def _occupation_times(
    chains: Chains, initial: Scaled, times: Scaled, finite: bool, infinite: bool, backend: str
) -> OccupationTimes:
    batch = batch_shape(rates=chains.batch, initial=initial.shape[:-1], times=times.shape[:-1])
    chains, initial, times = (
        jax.tree.map(
            lambda x, ndim=ndim: jnp.array(x, chains.dtype, ndmin=len(batch) + ndim), given
        )
        for given, ndim in [(chains, chains.graph.ndim), (initial, 1), (times, 1)]
    )
    valid, endless = chains.is_valid() & ~chains.is_one_step(), times.factor == jnp.inf
    chains = chains.keeping(jnp.expand_dims(valid, range(-chains.graph.ndim, 0)))
    results = [_up_to(chains, initial, legal.kept(times, ~endless), backend)] if finite else []
    results += [_for_ever(chains, initial, backend)] if infinite else []
    first, last = results[0], results[-1]
    status = jnp.where(endless[..., 0], last.status, first.status)
    status = jnp.where(valid, status, int(Status.INVALID_INPUT))
    shown = status[..., None] != int(Status.INVALID_INPUT)
    pairs = (last.times, first.times), (last.log_times, first.log_times)
    values, logs = (jnp.where(shown, jnp.where(endless, *pair), jnp.nan) for pair in pairs)
    return OccupationTimes(values, logs, status)


def _up_to(chains: Chains, initial: Scaled, times: Scaled, backend: str) -> OccupationTimes:
    size, states = chains.graph.size, np.arange(chains.graph.size)
    spans = lax.stop_gradient(times)
    logs = jnp.log(spans.factor) + (0 if spans.log is None else spans.log)
    # The times of one chain share one δ, so that they can share one run.
    shared = [axis for axis, length in enumerate(chains.batch) if length == 1]
    longest = jnp.where(jnp.isfinite(logs), logs, -jnp.inf)
    longest = longest.max(shared, keepdims=True, initial=-jnp.inf)
    longest = jnp.where(longest > -jnp.inf, longest, 0)
    log_leak = -jnp.ceil(longest + math.log(8 / jnp.finfo(chains.dtype).eps))
    leaks = Scaled(jnp.ones_like(log_leak), log_leak)
    metered = _extended(chains, 2 * size, states, size + states, leaks)
    _check(evolution.check_transient, metered, backend)
    found = evolve(metered, _padded(initial, size), times, backend=backend)
    by_meter = found.probs[..., size:], found.log_probs[..., size:]
    return OccupationTimes(*_scaled(*by_meter, -log_leak), found.status)


def _for_ever(chains: Chains, initial: Scaled, backend: str) -> OccupationTimes:
    size, states, graph = chains.graph.size, np.arange(chains.graph.size), chains.graph
    _check(solve.check_elimination, chains, backend)
    edges, log_unit = tuple(range(-graph.ndim, 0)), jnp.zeros((*chains.batch, 1), chains.dtype)
    if chains.rates.log is not None:
        logs = jnp.where(legal.is_zero(chains.rates), -jnp.inf, lax.stop_gradient(chains.rates.log))
        top = logs.max(edges, keepdims=True, initial=-jnp.inf)
        top = jnp.where(top > -jnp.inf, jnp.trunc(top), 0)
        chains = dataclasses.replace(
            chains, rates=Scaled(chains.rates.factor, chains.rates.log - top)
        )
        is_mask = (logs > -jnp.inf) & (masks.unmasked(logs - top, edges)[0] == -jnp.inf)
        chains, log_unit = chains.keeping(~is_mask), top.reshape(log_unit.shape)
    links = Scaled((~legal.is_zero(chains.rates)).astype(chains.dtype))
    recurrent = solve.stationary(graph, links, None, backend)[1] > -jnp.inf
    # Any way out of a closed class would make the times jump, so a rate of 0 there has no slope.
    held = recurrent[..., graph.pattern.sources] if graph.pattern else recurrent[..., None]
    chains = jax.tree.map(lambda x: jnp.where(held, lax.stop_gradient(x), x), chains)

    batch = batch_shape(rates=chains.batch, initial=initial.shape[:-1])
    initial, exits = (
        initial.broadcast(batch, chains.dtype),
        jnp.broadcast_to(recurrent, (*batch, size)),
    )
    usable = legal.valid_start(jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), initial))
    mass = jnp.where(usable[..., None], initial.factor, 1)
    gaps = jnp.zeros_like(mass) if initial.log is None else initial.log
    gaps -= jnp.where(mass > 0, gaps, -jnp.inf).max(-1, keepdims=True)
    gaps = jnp.minimum(gaps, 0)
    mass /= (mass * jnp.exp(gaps)).sum(-1, keepdims=True)
    added = Scaled(
        jnp.concatenate([exits.astype(mass.dtype), mass], -1),
        jnp.concatenate([jnp.zeros_like(gaps), gaps], -1),
    )
    hub = np.full(size, size)
    looped = _extended(chains, size + 1, np.r_[states, hub], np.r_[hub, states], added)
    probs, logs, status, _ = solve.stationary(looped.graph, looped.rates, None, backend)
    values = _scaled(probs[..., :-1], logs[..., :-1], -logs[..., -1:] - log_unit)
    endless = exits & (logs[..., :-1] > -jnp.inf)
    status = jnp.where(usable, status, int(Status.INVALID_INPUT))
    times, log_times = (jnp.where(endless, jnp.inf, x) for x in values)
    return OccupationTimes(times, log_times, status)


def _check(check_size: Callable, chains: Chains, backend: str) -> None:
    try:
        check_size(chains.graph, backend)
    except ValueError as error:
        raise ValueError(
            f"{error} A finite time doubles the states, and one that may be infinite needs an "
            f"elimination. {_ADVICE}"
        ) from None


def _extended(
    chains: Chains, size: int, sources: np.ndarray, targets: np.ndarray, added: Scaled
) -> Chains:
    """The chains with more states, and more edges. `added` has both factors and logarithms."""
    batch, pattern = batch_shape(rates=chains.batch, added=added.shape[:-1]), chains.graph.pattern
    own, absent = chains.broadcast(batch), legal.is_zero(chains.broadcast(batch))
    if own.factor is None:
        own = Scaled((~absent).astype(chains.dtype), jnp.where(absent, 0, own.log))
    own = Scaled(own.factor, jnp.zeros_like(own.factor) if own.log is None else own.log)
    added = jax.tree.map(lambda x: jnp.broadcast_to(x, (*batch, len(sources))), added)
    if not pattern:
        more = size - chains.graph.size
        rates = jax.tree.map(
            lambda x, y: x.at[..., sources, targets].set(y), _padded(own, more, more), added
        )
        return Chains(rates, Dense(size), chains.dtype)
    ends = np.r_[pattern.sources, sources], np.r_[pattern.targets, targets]
    graph = EdgeList(*ends, np.zeros(len(ends[0])), size)._graph
    rates = jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), own, added)
    return Chains(rates, graph, chains.dtype)


def _padded(given: Scaled, *widths: int) -> Scaled:
    """With zeros at the end of the last axes."""
    padding = [(0, 0)] * (len(given.shape) - len(widths)) + [(0, width) for width in widths]
    return jax.tree.map(lambda x: jnp.pad(x, padding), given)


def _scaled(probs: Array, log_probs: Array, log_factor: Array) -> tuple[Array, Array]:
    """The probabilities times a factor, and the logarithms, which stand in for an underflow."""
    logs, largest = log_probs + log_factor, math.log(jnp.finfo(probs.dtype).max)
    # A probability of 0 has a derivative, and its logarithm has none.
    direct = (log_probs > -0.9 * largest) | (log_probs == -jnp.inf)
    direct &= jnp.abs(log_factor) < largest
    overflows = logs >= largest
    exponents = jnp.where(overflows, 0, jnp.where(direct, log_factor, logs))
    return jnp.where(
        overflows, jnp.inf, jnp.where(direct, probs, 1) * accurate.exp(exponents)
    ), logs
