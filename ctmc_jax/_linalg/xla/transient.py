"""The distribution of a batch of chains after a given time.

Adding a multiple of I to Qh leaves no negative entry, so the series for e^(Qh) over a short step h
never subtracts. Squaring then doubles the step, and a stiff chain costs only a few squarings more.
Every row is scaled back to sum to 1 each time, or else its rounding error would double too.
"""

import functools
import math
import operator

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from ctmc_jax._base.status import Status, without_derivative
from ctmc_jax._linalg.executor import Executor
from ctmc_jax._linalg.graph import Graph, Sparse, first_axis_last, last_axis_first
from ctmc_jax._linalg.legal import is_legal, is_zero, valid_rates, valid_start
from ctmc_jax._linalg.scaled import Scaled
from ctmc_jax._linalg.xla.arithmetic import Number, Plain, plain_dtype, power_of_two
from ctmc_jax._linalg.xla.reading import (
    read,
    read_rates,
    shown,
    status,
)
from ctmc_jax._linalg.xla.sloped import Sloped, Wide

_DEGREE = 8  # of the series
_MOST_SQUARINGS = 100
# A chain up to this size takes longer to compile than to run, so it gets the shortest program.
_SMALL = 8
_MOST_PLAIN_SQUARINGS = 32  # of a small chain


def kernel(
    graph: Graph, executor: Executor, inputs: tuple[Scaled, Scaled, Scaled]
) -> tuple[tuple[Array, ...], Array]:
    """For `[starts, n]` masses and a `[1]` time: probabilities, logarithms and statuses."""
    size, eps = graph.size, float(jnp.finfo(inputs[0].dtype).eps)
    number: type[Number] = Plain if executor.plain else Sloped if executor.by_factors else Wide
    given, initial, times = first_axis_last(inputs)
    valid = valid_rates(graph, given) & is_legal(times)[0]
    usable = valid[None] & valid_start(jax.tree.map(lambda x: x.swapaxes(0, 1), initial))
    if executor.plain:
        given, initial, times = jax.tree.map(
            lambda x: x.astype(plain_dtype()), (given, initial, times)
        )
    rates = read_rates(number, graph, given, valid)
    if isinstance(graph, Sparse):
        rates = rates.sum(graph.by_cell).reshape(size, size)
    time, start = read(number, times, valid[None]), read(number, initial, usable[:, None])
    jumps = rates * time[None]

    halvings = _halvings(jumps.constant().sum(1), eps)
    probs, sound = _evolved(start, jumps, halvings, eps)
    if executor.plain:
        linked = graph.as_matrix((~is_zero(given)).astype(jnp.float32)) > 0
        linked &= ~is_zero(times)[None] & valid[None, None]
        # What underflows in a rate, the time or the start grows by no more than this.
        growth = (1 + time.value()) * (1 + rates.value().max((0, 1))[None])
        growth *= 1 + start.sum(1).reciprocal().value()
        least = 2**13 * size * float(jnp.finfo(probs.dtype).tiny) / eps * growth
        least *= power_of_two(halvings)[None]
        sound &= _is_sound(probs, least, linked, ~is_zero(initial) & usable[:, None])
    early = halvings > _MOST_SQUARINGS
    values = (without_derivative(x, early[None, None]) for x in (probs.value(), probs.log()))
    codes = status(usable, Status.NOT_CONVERGED, early[None])
    return last_axis_first((*(shown(x, usable[:, None]) for x in values), codes)), sound


def _evolved(start: Number, jumps: Number, halvings: Array, eps: float) -> tuple[Number, Array]:
    """The distributions after e^jumps, and whether there were squarings enough."""
    size, starts = jumps.shape[0], start.shape[0]
    counts, singly = jnp.minimum(halvings, _MOST_SQUARINGS).astype(jnp.int32), 0
    runs: tuple[int, ...] = (10, _MOST_SQUARINGS // 10)
    if size <= _SMALL and not isinstance(jumps, Plain):
        # A step this much shorter needs no series.
        extra = math.ceil(math.log2(size / eps))
        matrix = jumps.halved((halvings + extra)[None, None]).where(~_diagonal(size), 1)
        counts, runs = counts + extra, (_MOST_SQUARINGS + extra,)
    else:
        matrix = _short_step(jumps.halved(halvings[None, None]))
        if size <= _SMALL:
            runs = (_MOST_PLAIN_SQUARINGS,)
        elif isinstance(starts, int):
            # The last few doublings are cheaper as single steps of the start distributions.
            singly = min(6, int(math.log2(max(1, size / max(1, starts)))))
    matrix = _squared(runs, matrix, jnp.minimum(counts - singly, math.prod(runs)))
    if singly:
        start = lax.fori_loop(1, 2**singly, lambda _, probs: probs @ matrix, start)
    return (start @ matrix).normalised(1), counts <= math.prod(runs)


def _is_sound(probs: Number, least: Array, linked: Array, started: Array) -> Bool[Array, " batch"]:
    """Whether each probability is too large for an underflow to matter, or else exactly 0."""
    # A zero is exact if no mass starts in it, and no state with mass has a rate to it.
    zero = probs.is_zero()
    fed = Plain.indicator(~zero, jnp.float32) @ Plain.indicator(linked, jnp.float32)
    return jnp.where(zero, fed.is_zero() & ~started, probs.value() >= least[:, None]).all((0, 1))


def _halvings(expected_jumps: Number, eps: float) -> Array:
    """How often to halve the time, so that the series is exact even for the farthest state.

    With c = n + max qᵢt and a step of t/s, no entry has a relative error above c(c/s)^m / (m + 1)!
    for a series of degree m.
    """
    size = expected_jumps.shape[0]
    per_step = min(1, (8 * eps * math.factorial(_DEGREE + 1) / size) ** (1 / _DEGREE))
    log_jumps = jnp.logaddexp(expected_jumps.log().max(0), math.log(size))
    return jnp.ceil((log_jumps - math.log(per_step)) / math.log(2))


def _short_step(rates: Number) -> Number:
    """e^Q, given rates whose row sums are below 1."""
    outflow, diagonal = rates.sum(1).value(), _diagonal(rates.shape[0])
    # The shift leaves every diagonal entry positive, so that each has a derivative.
    shift = jnp.maximum(lax.stop_gradient(outflow.max(0, keepdims=True)) * 1.001, 2.0**-20)
    first = rates.where(~diagonal, rates.of(shift - outflow)[:, None])
    identity = rates.indicator(diagonal, rates.dtype)

    def mix(*terms: tuple[float, Number]) -> Number:
        weighted = (term * rates.of(jnp.array(weight, rates.dtype)) for weight, term in terms)
        return functools.reduce(operator.add, weighted)

    # Taylor's polynomial in three products (Bader, Blanes and Casas, 2019). No weight is negative.
    r = math.sqrt(177)
    second = first @ first
    fourth = second @ mix(((1 + r) / 132, first), ((1 + r) / 528, second))
    cofactor = mix(
        ((29 * r - 271) / 210, identity),
        (11 * (r - 1) / 840, first),
        (11 * (r - 9) / 3360, second),
        ((89 - r) / 2240, fourth),
    )
    eighth = (fourth + mix((2 / 3, second))) @ cofactor
    return (identity + first + mix(((857 - 58 * r) / 630, second)) + eighth).normalised(1)


def _diagonal(size: int) -> Bool[Array, "n n 1"]:
    return jnp.eye(size, dtype=bool)[..., None]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _squared(runs: tuple[int, ...], matrix: Number, counts: Int[Array, " batch"]) -> Number:
    """Squares each row's matrix that many times, which is at most the product of `runs`."""
    return lax.fori_loop(0, counts.max(), functools.partial(_square_unless_done, counts), matrix)


@_squared.defjvp
def _squared_jvp(runs: tuple[int, ...], primals: tuple, tangents: tuple) -> tuple[Number, Number]:
    """Reverse mode needs loops of a fixed length. Two levels of them keep few matrices."""
    matrix, counts = primals
    most = counts.max()

    def square_from(runs: tuple[int, ...], first: Array | int, matrix: Number) -> Number:
        if not runs:
            return _square_unless_done(counts, first, matrix)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def if_needed(matrix: Number, index: Array) -> tuple[Number, None]:
            run = functools.partial(square_from, runs[1:], index)
            return lax.cond(index < most, run, lambda same: same, matrix), None

        indices = first + math.prod(runs[1:]) * jnp.arange(runs[0], dtype=jnp.int32)
        return lax.scan(if_needed, matrix, indices)[0]

    return jax.jvp(functools.partial(square_from, runs, 0), (matrix,), tangents[:1])


def _square_unless_done(counts: Array, index: Array | int, matrix: Number) -> Number:
    return (matrix @ matrix).normalised(1).where((index < counts)[None, None], matrix)
