"""The arithmetic of jets, as `[parts, rows, columns, batch]` numbers. See ../jets.py.

A *part* is the derivative along a subset of the directions, whose bits are its index. Each product
is one operation on all the parts, so a program is hardly longer for a higher order.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from ctmc_jax._linalg.scaled import Scaled
from ctmc_jax._linalg.xla.arithmetic import Number


def of_scaled(number: type[Number], jet: Sequence[Scaled]) -> tuple[Number, Number]:
    """The jets of `factor · e^log` and of e^log, given an input and then its directions."""
    first, *directions = jet
    values = number.of_scaled(first)[None]
    units = number.exp(jnp.zeros_like(first.factor) if first.log is None else first.log)[None]
    for direction in directions:
        d_values, d_units = values.where(False), units.where(False)
        if first.log is not None:
            d_logs = number.of(jnp.where(first.log > -jnp.inf, direction.log, 0))[None]
            d_values, d_units = values * d_logs, units * d_logs
        if first.factor is not None:
            d_values += units * number.of(direction.factor)[None]
        values, units = joined(values, d_values), joined(units, d_units)
    return values.rescaled(), units.rescaled()


def constant(value: Number, parts: int) -> Number:
    """The jet with that value and no derivatives."""
    return value.concatenate([value[None], *[value[None].where(False)] * (parts - 1)])


def joined(lower: Number, upper: Number) -> Number:
    """lower + ε·upper, for a new direction's ε."""
    return lower.concatenate([lower, upper])


def halves(jet: Number) -> tuple[Number, Number]:
    """The inverse of `joined`."""
    return jet[: jet.shape[0] // 2], jet[jet.shape[0] // 2 :]


def times(left: Number, right: Number) -> Number:
    """The product, entry by entry."""
    if left.shape[0] == 1:
        return (left * right).rescaled()
    return (left[:, None] * _multiplier(right)).sum(0)


def matmul(left: Number, right: Number) -> Number:
    """The matrix product."""
    (parts, rows, depth), columns = left.shape[:3], right.shape[2]
    blocks = _multiplier(right).map(lambda x: x.swapaxes(1, 2))
    found = left.transposed().reshape(rows, parts * depth) @ blocks.reshape(
        parts * depth, parts * columns
    )
    return found.reshape(rows, parts, columns).transposed()


def transposed(jet: Number) -> Number:
    """The matrix transpose."""
    return jet.map(lambda x: x.swapaxes(1, 2))


def reciprocal(jet: Number) -> Number:
    """1 / x, and 0 where x is. With r = 1 / x₀, it is r Σ_m (1 − rx)^m, which ends at the order."""
    parts, inverse = jet.shape[0], jet[0].reciprocal()
    rest = (-jet * inverse[None]).where(np.arange(parts).reshape(-1, 1, 1, 1) > 0)
    found = first = constant(inverse, parts)
    for _ in range(parts.bit_length() - 1):
        found = first + times(rest, found)
    return found.rescaled()


def row_sums(jet: Number) -> Number:
    """As a column."""
    return jet.sum(2)[:, :, None]


def normalised(jet: Number) -> Number:
    """With each row scaled to sum to 1."""
    return times(jet, reciprocal(row_sums(jet)))


def centred(jet: Number, weights: Number) -> Number:
    """Less each row's mean under `weights`: the transpose of `normalised`, but for the division."""
    return (jet - row_sums(times(jet, weights))).rescaled()


def _multiplier(jet: Number) -> Number:
    """`[t, s]` is what part t of another factor is multiplied by, in part s of a product."""
    if jet.shape[0] == 1:
        return jet[None]
    t, s = np.indices(jet.shape[:1] * 2)
    return jet[s ^ t].where((s & t == t)[..., *[None] * len(jet.shape[1:])])
