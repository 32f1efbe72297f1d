"""Random paths of a batch of chains."""

import dataclasses
import functools
import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Key

from ctmc_jax._base.arguments import batch_shape
from ctmc_jax._base.status import HasStatus, Status, register_result
from ctmc_jax._chains.diagnosis import explained
from ctmc_jax._chains.inputs import Chains, Rates
from ctmc_jax._chains.programs import jit_of_chains
from ctmc_jax._linalg import Dense, Graph, Scaled, legal, masks


@register_result
@dataclasses.dataclass(frozen=True)
class Paths(HasStatus):
    """The result of `sample_paths`: one path of each chain.

    Attributes:
        states: `[..., length]`, the states in the order of their visits, or −1 in an invalid row.
        durations: `[..., length]`, how long each visit lasts. Their cumulative sums are the times
            of the jumps.
        status: `[...]`, a `Status` for each chain.

    Example:
        A state with no way out repeats to the end of the path, with a duration of ∞.

        >>> import jax
        >>> import ctmc_jax as cj
        >>> rates = [[0, 1, 0], [0, 0, 2], [0, 0, 0]]
        >>> path = cj.sample_paths(rates, key=jax.random.key(0), length=5, initial=[1, 0, 0])
        >>> print(path.states, path.durations[2:])
        [0 1 2 2 2] [inf inf inf]
    """

    states: Int[Array, "*batch length"]
    durations: Float[Array, "*batch length"]
    status: Int[Array, "*batch"]


def sample_paths(
    rates: Rates = None,
    *,
    log_rates: Rates = None,
    key: Key[Array, ""],
    length: int,
    initial: ArrayLike | None = None,
) -> Paths:
    """Simulates a random path of each chain in a batch.

    With q_ij the rate from i to j, and q_i the total rate out of i, a visit to state i has::

        duration ~ Exponential(q_i)
        P(the next state is j) = q_ij / q_i

    Each step draws an exponential waiting time for every transition out of the state, and takes the
    shortest. The rows are independent. For many paths of one chain, `vmap` over keys. Paths have no
    derivative.

    Args:
        rates: As for `transient`, dense or sparse, and of any size.
        log_rates: The logarithms of the rates, instead.
        key: A JAX random key.
        length: How many visits each path has, the first included.
        initial: `[..., n]`, the distribution of the first state, uniform by default.

    Returns:
        `Paths`, with the states and how long each visit lasts.

    Example:
        >>> import jax
        >>> import ctmc_jax as cj
        >>> cycle = [[0, 1, 0], [0, 0, 2], [4, 0, 0]]
        >>> print(cj.sample_paths(cycle, key=jax.random.key(0), length=5, initial=[1, 0, 0]).states)
        [0 1 2 0 1]
    """
    if not isinstance(length, numbers.Integral) or int(length) < 1:
        raise ValueError(f"length is {length!r}, but must be a fixed integer of 1 or more.")
    chains = Chains.of(rates, log_rates, timed=True)
    start = chains.initial(np.ones(chains.graph.size) if initial is None else initial)
    rescaled, log_slowdown = chains.rescaled()
    slowdown = Scaled.of(log_slowdown, chains.dtype, log=True)
    paths = _sample_paths(rescaled, slowdown, start, key, length=int(length))
    return explained(paths, chains, initial=start)


@jit_of_chains("length")
def _sample_paths(
    chains: Chains, slowdown: Scaled, initial: Scaled, key: Array, length: int
) -> Paths:
    graph, dtype = chains.graph, chains.dtype
    batch = batch_shape(rates=chains.batch, initial=initial.shape[:-1])
    rows, count = math.prod(batch), math.prod(chains.batch)

    def first_axis_last(given: Scaled, count: int, ndim: int) -> Scaled:
        move = lambda x: jnp.moveaxis(x.reshape(count, *x.shape[-ndim:]), 0, -1)  # noqa: E731
        return jax.tree.map(move, lax.stop_gradient(given))

    # The rates are not broadcast: rows that share a chain look it up.
    chain_of_row = jnp.broadcast_to(jnp.arange(count).reshape(chains.batch), batch).ravel()
    rates = first_axis_last(chains.broadcast(chains.batch), count, graph.ndim)
    start = first_axis_last(initial.broadcast(batch, dtype), rows, 1)
    one_step = jnp.broadcast_to(chains.is_one_step(), chains.batch).ravel()
    valid = (legal.valid_rates(graph, rates) & ~one_step)[chain_of_row] & legal.valid_start(start)
    log_rates = jnp.where(graph.between[..., None], _logs(rates), -jnp.inf)
    log_rates = log_rates.reshape(graph.entries, count)
    # A finite mask is never taken. No rate that has a finite duration counts as one.
    least = jnp.minimum(log_rates.max(0, keepdims=True, initial=-jnp.inf), 0) - masks.resolution(
        dtype
    )
    log_rates = jnp.where(log_rates < least, -jnp.inf, log_rates)

    walk = functools.partial(_walk, graph, log_rates, length)
    states, speeds = jax.vmap(walk)(chain_of_row, _logs(start).T, jax.random.split(key, rows))
    log_slowdown = jnp.broadcast_to(slowdown.log.astype(dtype), batch).reshape(rows, 1)
    durations = jnp.exp(-(speeds + log_slowdown))
    return Paths(
        states=jnp.where(valid[:, None], states, -1).reshape(*batch, length),
        durations=jnp.where(valid[:, None], durations, jnp.nan).reshape(*batch, length),
        status=jnp.where(valid, Status.OK, Status.INVALID_INPUT).astype(jnp.int32).reshape(batch),
    )


def _logs(given: Scaled) -> Array:
    if given.factor is None:
        return given.log
    return jnp.log(given.factor) + (0 if given.log is None else given.log)


def _walk(
    graph: Graph, log_rates: Array, length: int, chain: Array, log_start: Array, key: Array
) -> tuple[Array, Array]:
    """The states, and −log of the duration of each visit."""

    def race(key: Array, log_rates: Array) -> tuple[Array, Array]:
        """The index of the earliest exponential clock, and −log of its time (a Gumbel variate)."""
        noise = jax.random.gumbel(key, log_rates.shape, log_rates.dtype, mode="high")
        # The noise would be lost in the rounding of a large logarithm.
        top = jnp.maximum(log_rates.max(), jnp.finfo(noise.dtype).min)
        speeds = (log_rates - top) + noise
        return speeds.argmax(), top + speeds.max()

    def visit(state: Array, key: Array) -> tuple[Array, tuple[Array, Array]]:
        edges, targets = _exits(graph, state)
        clocks = log_rates.at[edges, chain].get(mode="fill", fill_value=-np.inf)
        first, speed = race(key, clocks)
        return jnp.where(speed > -jnp.inf, targets[first], state), (state, speed)

    keys = jax.random.split(key, length + 1)
    return lax.scan(visit, race(keys[0], log_start)[0].astype(jnp.int32), keys[1:])[1]


def _exits(graph: Graph, state: Int[Array, ""]) -> tuple[Array, Array]:
    """The indices of a state's rates, padded with one out of range, and the states they lead to."""
    if isinstance(graph, Dense):
        targets = jnp.arange(graph.size, dtype=jnp.int32)
        return state * graph.size + targets, targets
    sources, ends = graph.pattern.sources, graph.pattern.targets
    degrees = np.bincount(sources, minlength=graph.size)
    by_source = np.append(np.argsort(sources, kind="stable"), graph.entries)
    first, degree, order, targets = (
        jnp.asarray(table, jnp.int32)
        for table in (degrees.cumsum() - degrees, degrees, by_source, np.append(ends, 0))
    )
    rank = jnp.arange(max(1, degrees.max()), dtype=jnp.int32)
    edges = order[jnp.where(rank < degree[state], first[state] + rank, graph.entries)]
    return edges, targets[edges]
