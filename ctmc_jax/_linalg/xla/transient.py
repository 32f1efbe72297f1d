"""The distribution of a batch of chains after a given time.

Adding a multiple of I to Qh leaves no negative entry, so the series for e^(Qh) over a short step h
never subtracts. Squaring then doubles the step, and a stiff chain costs only a few squarings more.
Every row is scaled back to sum to 1 each time, or else its rounding error would double too.

All of it runs over jets, and so does its gradient, which is one sweep back through the squarings.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from ctmc_jax._base.status import Status
from ctmc_jax._linalg.executor import Executor
from ctmc_jax._linalg.graph import Graph, Sparse, first_axis_last, last_axis_first
from ctmc_jax._linalg.jets import Jet, Smooth
from ctmc_jax._linalg.legal import is_legal, is_zero, kept, valid_rates
from ctmc_jax._linalg.scaled import Scaled
from ctmc_jax._linalg.xla import jets
from ctmc_jax._linalg.xla.arithmetic import Number, Plain, plain_dtype, power_of_two
from ctmc_jax._linalg.xla.reading import shown, status
from ctmc_jax._linalg.xla.wide import Wide

_DEGREE = 8  # of the series
_MOST_SQUARINGS = 100
# The gradient keeps this many of the squares, and finds any others again.
_KEPT = 16
# So many of the last doublings may be cheaper as single steps of the start distributions.
_MOST_WALKED = 5
# A logarithm is brought within this size, so that no sum of exponents passes that of a wide 0.
_LARGEST_LOG = 1e30


def from_starts(
    executor: Executor, graph: Graph, rates: Scaled, initial: Scaled, time: Array
) -> list[Array]:
    """For `[starts, n]` masses and a `[1]` time: probabilities, logarithms, status, soundness."""
    inputs, structure = jax.tree.flatten((rates, initial, Scaled(time)))
    run = functools.partial(_run, Plain if executor.plain else Wide, graph, structure)
    flags = [jax.ShapeDtypeStruct(time.shape[:1], dtype) for dtype in (jnp.int32, bool)]
    return Smooth(run, [jax.ShapeDtypeStruct(initial.shape, time.dtype)] * 2, flags)(inputs)


def _run(
    number: type[Number], graph: Graph, structure: Any, jet: Jet, cotangents: Sequence[Array]
) -> list[Array]:
    dtype, size = jet[0][0].dtype, graph.size
    given = [first_axis_last(jax.tree.unflatten(structure, arrays)) for arrays in jet]
    valid = valid_rates(graph, given[0][0]) & is_legal(given[0][2])[0]
    between = graph.between[..., None] & jnp.expand_dims(valid, range(graph.ndim))
    (rates, rate_units), (start, start_units), (time, _) = (
        jets.of_scaled(number, [_widened(kept(each, mask)) for each in input_jet])
        for input_jet, mask in zip(
            zip(*given, strict=True), (between, jnp.array(True), valid[None]), strict=True
        )
    )
    time, matrix = time[:, None], _as_matrix(graph, rates)
    jumps = jets.times(matrix, time)
    halvings = _halvings(jumps[0].sum(1), float(jnp.finfo(dtype).eps))
    early = halvings > _MOST_SQUARINGS
    counts = jnp.minimum(halvings, _MOST_SQUARINGS).astype(jnp.int32)
    first = _shifted(jumps.halved(halvings[None, None, None]))

    def tangent(found: Number) -> Array:
        """The top part. A row that stopped early has none, and a wide one saturates."""
        top, bound = found[-1], float(jnp.finfo(dtype).max) / 256
        values = top.value() if number is Plain else top.value().clip(-bound, bound)
        stopped, legal = (jnp.broadcast_to(x, values.shape) for x in (early, valid))
        values = jnp.where(stopped & ~top.is_zero(), jnp.nan, values)
        return last_axis_first(jnp.where(legal, values, 0).astype(dtype))

    if cotangents:
        d_probs, d_logs = (number.of(x.astype(first.dtype)) for x in first_axis_last(cotangents))
        d_start, d_step = _gradient(start, first, counts, early, d_probs, d_logs)
        d_jumps = d_step.halved(halvings[None, None, None])
        d_time = jets.times(d_jumps, matrix).sum(2).sum(1)[:, None]
        d_rates = _as_edges(graph, jets.times(d_jumps, time))
        found = [
            Scaled(jets.times(d, units), jets.times(d, values))
            for d, units, values in [(d_rates, rate_units, rates), (d_start, start_units, start)]
        ]
        pairs = zip(given[0], [*found, Scaled(d_time)], strict=True)
        return [
            tangent(d)
            for each, cotangent in pairs
            for x, d in [(each.factor, cotangent.factor), (each.log, cotangent.log)]
            if x is not None
        ]

    probs = _evolved(start, jets.normalised(_series(first)), counts)
    if jet[1:]:
        lower, upper = jets.halves(probs)
        return [tangent(probs), tangent(jets.times(upper, _per_probs(lower, early)))]

    sound = jnp.ones_like(valid)
    if number is Plain:
        linked = graph.as_matrix((~is_zero(given[0][0]) & between).astype(jnp.float32)) > 0
        # What underflows in a rate, the time or the start grows by no more than this.
        growth = (1 + time.value()[0, 0]) * (1 + matrix.value().max((0, 1)).max(0)[None])
        growth *= (1 + start[0].sum(1).reciprocal().value()) * power_of_two(halvings)[None]
        least = 2**13 * size * float(jnp.finfo(probs.dtype).tiny / jnp.finfo(dtype).eps) * growth
        linked &= ~is_zero(given[0][2])[None]
        sound = _is_sound(probs[0], least, linked, ~is_zero(given[0][1])) & ~early | ~valid
    values = (shown(x.astype(dtype), valid) for x in (probs[0].value(), probs[0].log()))
    codes = status(valid, Status.NOT_CONVERGED, early).astype(jnp.int32)
    return [*last_axis_first(list(values)), codes, sound]


def _widened(given: Scaled) -> Scaled:
    factor, log = (x if x is None else x.astype(plain_dtype()) for x in (given.factor, given.log))
    if log is not None:
        log = jnp.where(jnp.isfinite(log), log.clip(-_LARGEST_LOG, _LARGEST_LOG), log)
    return Scaled(factor, log)


def _as_matrix(graph: Graph, rates: Number) -> Number:
    if not isinstance(graph, Sparse):
        return rates
    by_cell = rates.transposed().sum(graph.by_cell).transposed()
    return by_cell.reshape(rates.shape[0], graph.size, graph.size)


def _as_edges(graph: Graph, matrix: Number) -> Number:
    """The transpose of `_as_matrix`."""
    return matrix[:, graph.pattern.sources, graph.pattern.targets] if graph.pattern else matrix


def _per_probs(probs: Number, early: Bool[Array, " batch"]) -> Number:
    """The derivative of the logarithms. As at a mask, it is 0 where an exponent is inexact."""
    inverse = jets.reciprocal(probs)
    if isinstance(probs, Plain):
        return inverse
    return inverse.where(~probs[:1].vanishes() | early[None, None, None])


def _evolved(start: Number, matrix: Number, counts: Int[Array, " batch"]) -> Number:
    """The distributions after 2^counts steps of the matrix."""
    starts, size = start.shape[1:3]
    ratio = size // max(1, 2 * starts) if isinstance(starts, int) else 1
    walked = min(_MOST_WALKED, max(1, ratio).bit_length() - 1)
    matrix = _squared(matrix, counts - walked, 0, counts.max() - walked)
    walk = lambda _, probs: jets.matmul(probs, matrix)  # noqa: E731
    return jets.normalised(lax.fori_loop(0, 2**walked, walk, start))


def _gradient(
    start: Number, first: Number, counts: Array, early: Array, d_probs: Number, d_logs: Number
) -> tuple[Number, Number]:
    """The cotangents of the start and of the rates times the short step, given `_shifted` ones.

    Centring each cotangent keeps its differences within a cluster of fast states, which would
    otherwise be lost beside a term that doubles with every squaring.
    """
    series, parts, most = _series(first), first.shape[0], counts.max()
    stride = jnp.maximum(1, -(-most // _KEPT))

    def keep(index: Array, carry: tuple[Number, Number]) -> tuple[Number, Number]:
        matrix, stored = carry
        later = _squared(matrix, counts, index * stride, (index + 1) * stride)
        return later, stored.pasted(matrix[None], index)

    def sweep(step: Array, d_later: Number) -> Number:
        index = most - 1 - step
        matrix = _squared(stored.at(index // stride), counts, index - index % stride, index)
        flipped = jets.transposed(matrix)
        d = jets.centred(jets.matmul(d_later, flipped) + jets.matmul(flipped, d_later), matrix)
        return d.where((index < counts)[None, None, None], d_later)

    step, zero = jets.normalised(series), jnp.int32(0)
    blank = step.map(lambda x: jnp.zeros((_KEPT, *x.shape), x.dtype))
    last, stored = lax.fori_loop(zero, -(-most // stride), keep, (step, blank))
    masses = jets.matmul(start, last)
    probs = jets.normalised(masses)
    d = jets.constant(d_probs, parts) + d_logs[None] * _per_probs(probs, early)
    d = jets.times(jets.centred(d, probs), jets.reciprocal(jets.row_sums(masses)))
    d_last = jets.centred(jets.matmul(jets.transposed(start), d), last)
    d_series = lax.fori_loop(zero, most, sweep, d_last) / jets.row_sums(series[:1])
    # The transpose of a polynomial's derivative is its derivative at the transposed matrix.
    _, d_first = jets.halves(_series(jets.joined(jets.transposed(first), d_series)))
    d_step = d_first - jets.row_sums(d_first.where(_diagonal(first.shape[1])))
    return jets.matmul(d, jets.transposed(last)), d_step.rescaled()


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


def _shifted(rates: Number) -> Number:
    """The generator of rates whose row sums are below 1, shifted so that no entry is negative."""
    outflow = jets.row_sums(rates)
    shift = jets.constant(rates.of(outflow[0].value().max(0, keepdims=True)), rates.shape[0])
    return rates.where(~_diagonal(rates.shape[1]), shift - outflow).rescaled()


def _series(first: Number) -> Number:
    """Taylor's polynomial in three products (Bader, Blanes and Casas, 2019). It only adds."""
    identity = first.indicator(_diagonal(first.shape[1])[0], first.dtype)
    identity = jets.constant(identity, first.shape[0])

    def mix(*terms: tuple[float, Number]) -> Number:
        return first.total([x * first.of(jnp.array(weight, first.dtype)) for weight, x in terms])

    r = math.sqrt(177)
    second = jets.matmul(first, first)
    fourth = jets.matmul(second, mix(((1 + r) / 132, first), ((1 + r) / 528, second)))
    cofactor = mix(
        ((29 * r - 271) / 210, identity),
        (11 * (r - 1) / 840, first),
        (11 * (r - 9) / 3360, second),
        ((89 - r) / 2240, fourth),
    )
    eighth = jets.matmul(fourth + mix((2 / 3, second)), cofactor)
    return first.total([identity, first, mix(((857 - 58 * r) / 630, second)), eighth])


def _diagonal(size: int) -> Bool[Array, "1 n n 1"]:
    return jnp.eye(size, dtype=bool)[None, ..., None]


def _squared(matrix: Number, counts: Int[Array, " batch"], begin: Any, end: Array) -> Number:
    """Makes the squarings from `begin` to `end`, of which each row has only its count."""

    def square(index: Array, matrix: Number) -> Number:
        later = jets.normalised(jets.matmul(matrix, matrix))
        return later.where((index < counts)[None, None, None], matrix)

    return lax.fori_loop(jnp.asarray(begin, jnp.int32), end, square, matrix)
