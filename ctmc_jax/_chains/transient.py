"""The distribution of a batch of chains after a given time.

Adding a multiple of I to Qh leaves no negative entry, so the series for e^(Qh) over a short step h
never subtracts. Squaring then doubles the step, and a stiff chain costs only a few squarings more.
Every row is scaled back to sum to 1 each time, or else its rounding error would double too.
"""

import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Int

from ctmc_jax._chains.checks import as_rates, crosses, valid_rows
from ctmc_jax._chains.graph import Graph
from ctmc_jax._chains.inputs import Chains, Rates
from ctmc_jax._chains.probabilities import Probabilities, probabilities_of
from ctmc_jax._elimination.amounts import Amounts, as_array, batch_shape
from ctmc_jax._elimination.arithmetic import Number, Plain
from ctmc_jax._elimination.rows import map_rows
from ctmc_jax._elimination.status import Status

_DEGREE = 8  # of the series
_MOST_FUSED = 24  # Up to this size, one loop over the batch beats many small matrix products.
_RUN = 10  # Squarings come in at most this many runs of this many.


def transient(
    rates: Rates = None, *, log_rates: Rates = None, initial: ArrayLike, times: ArrayLike
) -> Probabilities:
    """The distribution p(t) = p(0) e^(Qt) of each chain, by uniformisation with squaring.

    Even the smallest probability keeps its relative accuracy. A row whose largest rate times t
    passes about 1e30 is `NOT_CONVERGED`, and holds the distribution at that earlier time.

    The cost grows as n³. It is many times higher where a probability is below 1e-280, as in the
    far end of a long queue at an early time. Leave out the states that cannot matter by then.

    Args:
        rates: As for `stationary`. A sparse chain is made dense, so the limit is 4,096 states.
        log_rates: The logarithms of the rates, instead.
        initial: `[..., n]`, the distribution at time 0. The identity matrix gives e^(Qt) itself.
        times: `[...]`, finite and not negative. Its axes are batch axes, so for every chain of a
            batch `[B]` at every one of T times, give it the shape `[T, 1]`.

    Example:
        >>> transient([[0, 1], [0, 0]], initial=[1, 0], times=[0.0, 1.0]).probs.round(2)
        Array([[1.  , 0.  ],
               [0.37, 0.63]], dtype=float32)
    """
    advice = "Use a smaller chain, or estimate with sample_paths."
    chains = Chains.of(rates, log_rates, needs="matrix", advice=advice)
    start = chains.initial(as_array(initial, "initial"))
    return _transient(chains, start, Amounts.of(as_array(times, "times")[..., None], chains.dtype))


@jax.jit
def _transient(chains: Chains, initial: Amounts, times: Amounts) -> Probabilities:
    size, dtype = chains.graph.size, chains.dtype
    rows = batch_shape(rates=chains.batch, times=times.values.shape[:-1])
    batch = batch_shape(rates=rows, initial=initial.values.shape[:-1])
    # Along the last axes only the start may vary, and then one matrix serves them all.
    rows = (1,) * (len(batch) - len(rows)) + rows
    split = max((axis + 1 for axis, length in enumerate(rows) if length != 1), default=0)
    outer, starts = batch[:split], math.prod(batch[split:])

    def reshaped(amounts: Amounts, *shape: int) -> Amounts:
        return jax.tree.map(lambda array: array.reshape(*outer, *shape), amounts)

    rows = outer + rows[split:]
    inputs = (
        reshaped(chains.broadcast(rows), *chains.rates.values.shape[-chains.graph.ndim :]),
        reshaped(initial.broadcast(batch, dtype), starts, size),
        reshaped(times.broadcast(rows, dtype), 1),
    )
    kernel = functools.partial(_kernel, chains.graph)
    result = map_rows(kernel, inputs, batch_axes=split, footprint=(24 * size + 4 * starts) * size)
    return jax.tree.map(lambda array: array.reshape(batch + array.shape[split + 1 :]), result)


def _kernel(
    graph: Graph, number: type[Number], inputs: tuple[Amounts, Amounts, Amounts]
) -> tuple[Probabilities, Array]:
    given, initial, times = inputs
    valid = valid_rows(graph, given, None) & times.legal()[0]
    usable = initial.legal().all(1) & ~initial.is_zero().all(1)
    rates = graph.as_matrix(as_rates(number, graph, given, valid))
    time = times.where(valid[None]).to(number)
    start = initial.where(usable[:, None]).to(number)
    outflow, mass = rates.sum(1), start.sum(1)

    # The last few doublings are cheaper as single steps of the start distributions.
    singly = min(6, int(math.log2(max(1, 4 * graph.size / max(1, start.shape[0])))))
    halvings = jnp.maximum(_halvings(outflow * time), singly)
    squarings = jnp.minimum(halvings - singly, _RUN**2).astype(jnp.int32)
    step = time * number.of(jnp.ones_like(times.values), -halvings[None])
    matrix = _short_step(rates * step[None], (outflow * step).value())
    matrix = _squared(matrix, squarings)
    probs = lax.fori_loop(0, 2**singly, lambda _, p: _product(p, matrix), _stochastic(start))
    probs = _stochastic(probs)

    status = jnp.where(halvings - singly > _RUN**2, Status.NOT_CONVERGED, Status.OK)
    result = jax.vmap(probabilities_of, (0, None, 0))(probs, status, valid[None] & usable)
    if number is not Plain:
        return result, probs.reshape(-1).headroom()
    # A zero is not an underflow if no mass starts in it, and no state with mass has a rate to it.
    zero = probs.is_zero()
    lost = (zero & ~initial.is_zero()).any((0, 1))
    lost |= crosses(graph, given, out_of=~zero, into=zero)
    # What underflows in a rate, the time or the short step grows by no more than these factors.
    growth = (1 + time.value()[0]) * (1 + outflow.value().max(0)) * graph.size
    least = probs.where(~zero, 1).reshape(-1).headroom() * mass.headroom() * step.headroom()
    return result, jnp.where(valid & ~lost, least / lax.stop_gradient(growth), 0)


def _halvings(expected_jumps: Number) -> Array:
    """How often to halve the time, so that the series is exact even for the farthest state.

    With c = n + max qᵢt and a step of t/s, no entry has a relative error above c(c/s)^m / (m + 1)!
    for a series of degree m.
    """
    size, eps = expected_jumps.shape[0], float(jnp.finfo(expected_jumps.dtype).eps)
    per_step = min(1, (8 * eps * math.factorial(_DEGREE + 1) / size) ** (1 / _DEGREE))
    log_jumps = jnp.logaddexp(lax.stop_gradient(expected_jumps).log().max(0), math.log(size))
    return jnp.ceil(jnp.nan_to_num(log_jumps - math.log(per_step), posinf=0) / math.log(2))


def _short_step(rates: Number, outflow: Array) -> Number:
    """e^Q, given the rates and their row sums, which are below 1."""
    number, diagonal = type(rates), np.eye(len(outflow), dtype=bool)[..., None]
    shift = lax.stop_gradient(outflow.max(0, keepdims=True)) * 1.001
    first = rates.where(~diagonal, number.of(shift - outflow)[:, None])
    identity = number.indicator(jnp.broadcast_to(diagonal, rates.shape), rates.dtype)

    def mix(*terms: tuple[float, Number]) -> Number:
        weighted = (term * number.of(jnp.array(weight, rates.dtype)) for weight, term in terms)
        return functools.reduce(operator.add, weighted)

    # Taylor's polynomial in three products (Bader, Blanes and Casas, 2019). No weight is negative.
    r = math.sqrt(177)
    second = _product(first, first)
    fourth = _product(second, mix(((1 + r) / 132, first), ((1 + r) / 528, second)))
    cofactor = mix(
        ((29 * r - 271) / 210, identity),
        (11 * (r - 1) / 840, first),
        (11 * (r - 9) / 3360, second),
        ((89 - r) / 2240, fourth),
    )
    eighth = _product(fourth + mix((2 / 3, second)), cofactor)
    return _stochastic(identity + first + mix(((857 - 58 * r) / 630, second)) + eighth)


def _product(left: Number, right: Number) -> Number:
    if not (isinstance(left, Plain) and isinstance(right, Plain)):
        # Only an addition stops wide mantissas from drifting.
        return left @ right + left.zeros(1, 1)
    if right.shape[0] > _MOST_FUSED:
        return left @ right
    terms = (left[:, k, None] * right[None, k] for k in range(right.shape[0]))
    # Without the barrier, XLA works the product out afresh for each of its uses.
    return lax.optimization_barrier(functools.reduce(operator.add, terms))


def _stochastic(matrix: Number) -> Number:
    return matrix * matrix.sum(1).reciprocal()[:, None]


@jax.custom_jvp
def _squared(matrix: Number, counts: Int[Array, " batch"]) -> Number:
    """Squares each row's matrix that many times."""
    square = lambda index, matrix: _square_unless_done(counts, matrix, index)  # noqa: E731
    return lax.fori_loop(0, counts.max(), square, matrix)


@_squared.defjvp
def _squared_jvp(primals: tuple[Number, Array], tangents: tuple) -> tuple[Number, Number]:
    """Reverse mode needs loops of a fixed length. Two levels of them keep few matrices."""
    matrix, counts = primals
    run = jnp.arange(_RUN, dtype=jnp.int32)

    def over(indices: Array, action: Callable, matrix: Number) -> Number:
        @jax.checkpoint
        def if_needed(matrix: Number, index: Array) -> tuple[Number, None]:
            return lax.cond(index < counts.max(), action, lambda m, _: m, matrix, index), None

        return lax.scan(if_needed, matrix, indices)[0]

    def one_run(matrix: Number, first: Array) -> Number:
        return over(first + run, functools.partial(_square_unless_done, counts), matrix)

    return jax.jvp(functools.partial(over, _RUN * run, one_run), (matrix,), tangents[:1])


def _square_unless_done(counts: Array, matrix: Number, index: Array) -> Number:
    return _stochastic(_product(matrix, matrix)).where((index < counts)[None, None], matrix)
