"""Numbers of unlimited range: a float mantissa with an exponent of its own."""

import dataclasses
import functools
import math
import operator
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from ctmc_jax._linalg import accurate
from ctmc_jax._linalg.executor import (
    LARGEST_PRODUCT_WRITTEN_OUT,
    LONGEST_WIDE_SUM_WRITTEN_OUT,
    MOST_WIDE_TERMS,
)
from ctmc_jax._linalg.scaled import Scaled
from ctmc_jax._linalg.xla.arithmetic import Number, power_of_two
from ctmc_jax._linalg.xla.steps import Grouping

# ln 2 in parts, the first two so short that their multiples are exact (Cody and Waite).
_LN2_PARTS = 11 / 16, 23 / 4096, math.log(2) - 11 / 16 - 23 / 4096
_EXPONENT_OF_ZERO = -1e35


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Wide(Number):
    """`mantissa · 2^exponent`, where the exponent is a whole number held in a float.

    `sum`, `@` and `/` bring the mantissa back to between 1 and 2, and `+` and `*` leave it to grow.
    They are never differentiated.
    """

    exponent: Array

    @classmethod
    def of(cls, values: Array) -> Self:
        return cls(values, jnp.zeros_like(values)).rescaled()

    @classmethod
    def exp(cls, logs: Array) -> Self:
        exponent = jnp.floor(logs * (1 / math.log(2)))
        return cls(accurate.exp(_less_doublings(logs, exponent)), exponent).where(logs > -jnp.inf)

    @classmethod
    def indicator(cls, mask: ArrayLike, dtype: DTypeLike) -> Self:
        exponent = jnp.where(mask, jnp.zeros((), dtype), jnp.asarray(_EXPONENT_OF_ZERO, dtype))
        return cls(jnp.asarray(mask).astype(dtype), exponent)

    @classmethod
    def total(cls, terms: Sequence[Self]) -> Self:
        lead = functools.reduce(jnp.maximum, (term.exponent for term in terms))
        return cls(functools.reduce(operator.add, (term._in_units(lead) for term in terms)), lead)

    def value(self) -> Array:
        number = self.rescaled()
        return number.mantissa * power_of_two(number.exponent)

    def tangent(self) -> Array:
        """The nearest floats, which saturate. One of the order of 1/ε is 0, as the answer jumps."""
        number = self.where(self.exponent < -self.epsilon().exponent / 2).rescaled()
        most = jnp.finfo(self.dtype).maxexp - 24
        return number.mantissa * power_of_two(jnp.minimum(number.exponent, most))

    def split(self) -> Scaled:
        """The same numbers as a moderate factor and a whole logarithm, which loses no digit."""
        number = self.rescaled()
        exponent = jnp.where(self.is_zero(), 0, number.exponent)
        logs = jnp.round(exponent * math.log(2))
        return Scaled(number.mantissa * accurate.exp(-_less_doublings(logs, exponent)), logs)

    def log(self) -> Array:
        number = self.rescaled()
        return accurate.log(number.mantissa) + number.exponent * math.log(2)

    def halved(self, times: Array) -> Self:
        return type(self)(self.mantissa, self.exponent - times)

    def epsilon(self) -> Self:
        """Its exponent is the largest to which any other can be added exactly."""
        exponent = -(2.0 ** jnp.finfo(self.dtype).nmant)
        return type(self)(jnp.ones((), self.dtype), jnp.asarray(exponent, self.dtype))

    def vanishes(self) -> Array:
        return self.exponent < self.epsilon().exponent / 2

    def reciprocal(self) -> Self:
        return type(self)(1 / self.mantissa, -self.exponent).where(~self.is_zero())

    def sum(self, over: int | Grouping = 0) -> Self:
        if not isinstance(over, int):
            lead = over.max(self.exponent)
            return type(self)(over.sum(self._in_units(over.spread(lead))), lead).rescaled()
        lead = self.exponent.max(over, initial=_EXPONENT_OF_ZERO)
        return type(self)(self._in_units(jnp.expand_dims(lead, over)).sum(over), lead).rescaled()

    def __mul__(self, other: Self) -> Self:
        return type(self)(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def __matmul__(self, other: Self) -> Self:
        if (depth := other.shape[0]) <= LONGEST_WIDE_SUM_WRITTEN_OUT:
            return self.total([self[:, k, None] * other[None, k] for k in range(depth)]).rescaled()
        row_of_product = lambda row: (row[:, None] * other).sum()  # noqa: E731
        terms = math.prod(x if isinstance(x, int) else 1 for x in other.shape)
        if isinstance(self, OnePassWide) or self.shape[0] * terms <= MOST_WIDE_TERMS:
            return jax.vmap(row_of_product)(self)
        return lax.map(row_of_product, self, batch_size=max(1, MOST_WIDE_TERMS // terms))

    def rescaled(self) -> Self:
        """The same numbers, with mantissas between 1 and 2."""
        info = jnp.finfo(self.dtype)
        whole, fraction = f"int{info.bits}", (1 << info.nmant) - 1
        bits = lax.bitcast_convert_type(self.mantissa, whole)
        biased, bias = (bits >> info.nmant) & (2 * info.maxexp - 1), info.maxexp - 1
        sign_and_fraction = bits & (jnp.iinfo(whole).min + fraction)
        mantissa = lax.bitcast_convert_type(sign_and_fraction | (bias << info.nmant), self.dtype)
        return type(self)(mantissa, self.exponent + (biased - bias).astype(self.dtype)).where(
            biased > 0
        )

    def _in_units(self, lead: Array) -> Array:
        """The mantissa for the exponent `lead`, which is no less than its own."""
        info = jnp.finfo(self.dtype)
        bias = info.maxexp - 1
        # Adding this leaves a whole number, biased, in the lowest bits.
        rounded = jnp.maximum(self.exponent - lead, -bias) + (2.0**info.nmant + bias)
        bits = lax.bitcast_convert_type(rounded, f"int{info.bits}") << info.nmant
        return self.mantissa * lax.bitcast_convert_type(bits, self.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OnePassWide(Wide):
    """Sums that rescale term by term. That saves a GPU launches, and takes a CPU thrice as long."""

    def sum(self, over: int | Grouping = 0) -> Self:
        if not isinstance(over, int):
            return super().sum(over)
        if isinstance(terms := self.shape[over], int) and 0 < terms <= LARGEST_PRODUCT_WRITTEN_OUT:
            return self.total([self[*[slice(None)] * over, k] for k in range(terms)]).rescaled()
        return lax.reduce(self, self.indicator(False, self.dtype), operator.add, [over]).rescaled()


def _less_doublings(logs: Array, doublings: Array) -> Array:
    """logs − doublings · ln 2. The clip acts only where they are too large to have a fraction."""
    for part in _LN2_PARTS:
        logs = logs - doublings * part
    return logs.clip(-1, 1)
