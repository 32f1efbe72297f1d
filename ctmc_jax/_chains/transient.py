"""The distribution of a batch of chains after a given time."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ctmc_jax._base.arguments import as_array, batch_shape
from ctmc_jax._base.labels import is_frame
from ctmc_jax._base.rows import in_row_order
from ctmc_jax._chains.diagnosis import explained
from ctmc_jax._chains.inputs import Chains, Rates
from ctmc_jax._chains.probabilities import Probabilities
from ctmc_jax._chains.programs import jit_of_chains
from ctmc_jax._linalg import Scaled, read_backend, solve
from ctmc_jax._linalg import transient as evolution


def transient(
    rates: Rates = None,
    *,
    log_rates: Rates = None,
    initial: ArrayLike | None = None,
    times: ArrayLike,
    backend: str = "auto",
) -> Probabilities:
    """Computes the distribution of each chain in a batch after a given time.

    With Q the generator, whose entry q_ij is the rate from i to j and whose rows sum to 0::

        p(t) = p(0) P(t)        where        P(t) = exp(Qt)

    The method is uniformisation with squaring, so even the smallest probability keeps its relative
    accuracy. If the largest rate times t passes about 1e30, the row is `NOT_CONVERGED`, and holds
    the distribution at the time when that product is reached. A log-probability below −1e15 counts
    as a mask, and its derivative is 0.

    The cost grows as n³. It is many times higher where a probability is below 1e-280, as in the far
    end of a long queue at an early time. Leave out the states that cannot matter by then.

    On a CPU, a sparse chain of over 64 states stays sparse where that is cheaper, and then all its
    times share one run. Past 1,000 states, that has two limits. Once the largest rate out of a
    state times t passes 10,000, the promise is only that the errors sum to less than 1e-8. And a
    probability below 1e-280 may be inexact or 0 past that point, or where finding it would take
    over 3e8 operations.

    Args:
        rates: As for `stationary`, except that a one-step transition matrix is `INVALID_INPUT`. A
            chain that is made dense may have 4,096 states.
        log_rates: The logarithms of the rates, instead.
        initial: `[..., n]`, the distribution at time 0. Without it, the result is P(t).
        times: `[...]`, finite and not negative. Its axes are batch axes, so for every chain of a
            batch `[B]` at every one of T times, give it the shape `[T, 1]`.
        backend: As for `stationary`.

    Returns:
        `Probabilities` of shape `[..., n]`. Without `initial` the shape is `[..., n, n]`, and
        `[..., i, j]` is the chance of being in j after a start in i.

    Example:
        State 0 decays into state 1 at the rate 1, so its probability is exp(−t).

        >>> import ctmc_jax as cj
        >>> result = cj.transient([[0, 1], [0, 0]], initial=[1, 0], times=[0.0, 1.0])
        >>> print(result.probs.round(2))
        [[1.   0.  ]
         [0.37 0.63]]
        >>> print(cj.transient([[0, 1], [0, 0]], times=1.0).probs.round(2))
        [[0.37 0.63]
         [0.   1.  ]]
    """
    check_size: Callable = functools.partial(
        evolution.check_transient, backend=read_backend(backend)
    )
    advice = "Use a smaller chain, or estimate with sample_paths."
    if initial is None:
        check_size, advice = solve.check_dense, "Give initial, for the distribution from one start."
    chains = Chains.of(rates, log_rates, check_size=check_size, advice=advice, timed=True)
    start, moments = read_start_and_times(chains, initial, times)
    result = evolve(chains, start, moments, backend=backend)
    return explained(result, chains, initial=start, times=moments)


def read_start_and_times(chains: Chains, initial: Any, times: Any) -> tuple[Any, Scaled]:
    """The start, if there is one, and the times as `[..., 1]`."""
    if is_frame(initial):
        initial, times = in_row_order({"initial": initial, "times": times}, ()).values()
    return chains.initial(initial), Scaled.of(as_array(times, "times")[..., None], chains.dtype)


@jit_of_chains("backend")
def evolve(chains: Chains, initial: Scaled | None, times: Scaled, backend: str) -> Probabilities:
    """`transient`, for arguments that have been read. The times are `[..., 1]`."""
    rows = batch_shape(rates=chains.batch, times=times.shape[:-1])
    # An illegal time makes the row invalid, on any executor.
    times = times.broadcast(rows, chains.dtype)
    one_step = jnp.broadcast_to(chains.is_one_step(), rows)[..., None]
    times = dataclasses.replace(times, factor=jnp.where(one_step, jnp.nan, times.factor))
    if initial is not None:
        return _by_cheaper_method(chains, initial, times, backend)
    # The start becomes the last batch axis.
    rates = jax.tree.map(lambda x: jnp.expand_dims(x, len(chains.batch)), chains.rates)
    result = _by_cheaper_method(
        dataclasses.replace(chains, rates=rates),
        Scaled(jnp.eye(chains.graph.size, dtype=chains.dtype)),
        jax.tree.map(lambda x: x[..., None], times),
        backend,
    )
    return dataclasses.replace(result, status=result.status.max(-1))


def _by_cheaper_method(
    chains: Chains, initial: Scaled, times: Scaled, backend: str
) -> Probabilities:
    def for_each_chain(given: Scaled) -> int:
        batch = batch_shape(rates=chains.batch, initial=given.shape[:-1])
        own = (1,) * (len(batch) - len(chains.batch)) + chains.batch
        return math.prod(length for length, one in zip(batch, own, strict=True) if one == 1)

    sparse = evolution.stays_sparse(
        chains.graph, for_each_chain(times), for_each_chain(initial), backend
    )
    return (_all_times_at_once if sparse else _each_time_alone)(chains, initial, times, backend)


def _each_time_alone(chains: Chains, initial: Scaled, times: Scaled, backend: str) -> Probabilities:
    """Solves a chain as a dense matrix."""
    size, dtype = chains.graph.size, chains.dtype
    rows = batch_shape(rates=chains.batch, times=times.shape[:-1])
    batch = batch_shape(rates=rows, initial=initial.shape[:-1])
    # Along the trailing batch axes only the start varies, so those rows share one exp(Qt).
    rows = (1,) * (len(batch) - len(rows)) + rows
    split = max((axis + 1 for axis, length in enumerate(rows) if length != 1), default=0)
    outer, starts = batch[:split], math.prod(batch[split:])

    def reshaped(given: Scaled, *shape: int) -> Scaled:
        return jax.tree.map(lambda array: array.reshape(*outer, *shape), given)

    rows = outer + rows[split:]
    outputs = evolution.from_starts(
        chains.graph,
        reshaped(chains.broadcast(rows), *chains.rates.shape[-chains.graph.ndim :]),
        reshaped(initial.broadcast(batch, dtype), starts, size),
        reshaped(times.broadcast(rows, dtype), 1),
        backend,
    )
    return Probabilities(*(array.reshape(batch + array.shape[split + 1 :]) for array in outputs))


def _all_times_at_once(
    chains: Chains, initial: Scaled, times: Scaled, backend: str
) -> Probabilities:
    """Solves a sparse chain. Rows that differ only in their time share one run of it."""
    rows = batch_shape(rates=chains.batch, initial=initial.shape[:-1])
    batch = batch_shape(rates=rows, times=times.shape[:-1])
    rows = (1,) * (len(batch) - len(rows)) + rows
    shared = [axis for axis, length in enumerate(rows) if length == 1]
    last, lengths = range(len(batch) - len(shared), len(batch)), [batch[axis] for axis in shared]
    outer = tuple(length for length in rows if length != 1)

    def by_row(given: Scaled) -> Scaled:
        return jax.tree.map(lambda x: x.squeeze(shared), given.broadcast(rows, chains.dtype))

    moments = jax.tree.map(
        lambda x: jnp.moveaxis(x, shared, last).reshape(*outer, math.prod(lengths)),
        times.broadcast(batch, chains.dtype),
    )
    outputs = evolution.at_times(
        chains.graph, by_row(chains.rates), by_row(initial), moments, backend
    )
    unfolded = (x.reshape((*outer, *lengths, *x.shape[len(outer) + 1 :])) for x in outputs)
    return Probabilities(*(jnp.moveaxis(x, last, shared) for x in unfolded))
