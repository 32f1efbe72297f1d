"""Wide numbers that XLA can differentiate, for `transient`."""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from ctmc_jax._linalg import accurate
from ctmc_jax._linalg.xla.arithmetic import Grouping, Number, power_of_two

# Logarithms saturate here, so that sums of exponents stay finite.
LARGEST_LOG = 1e30

# ln 2 in two parts, the first so short that its multiples are exact (Cody and Waite).
_LN2_HEAD = 0.693359375
_LN2_TAIL = -2.1219444005469058e-4

# The rank of a zero is (exponent − offset) · scale: exact, and below any number's exponent.
_ZERO_OFFSET, _ZERO_SCALE = 2.0**22, 2.0**103
_TOP_ZERO = -_ZERO_OFFSET / 2 * _ZERO_SCALE

# The most terms that a matrix product holds at once.
_MOST_TERMS = 2**22


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Wide(Number):
    """`mantissa · 2^exponent`, where the exponent is a whole number held in a float.

    Only the mantissa is differentiated, and each sum brings it back to between 1 and 2. Zero has
    mantissa 0, exponent −∞ and no derivative.
    """

    mantissa: Array
    exponent: Array

    @classmethod
    def of(cls, values: Array) -> Self:
        return cls(values, jnp.zeros_like(values))._rescaled()

    @classmethod
    def exp(cls, logs: Array) -> Self:
        positive = logs > -jnp.inf
        logs = jnp.where(positive, logs, 0)
        fixed = lax.stop_gradient(logs)
        exponent = jnp.floor(jnp.clip(fixed, -LARGEST_LOG, LARGEST_LOG) / math.log(2))
        # The clip acts only where a logarithm is too large to have a fractional part.
        rest = jnp.clip(fixed - exponent * _LN2_HEAD - exponent * _LN2_TAIL, -1, 1)
        return cls(accurate.exp(rest + (logs - fixed)), exponent).where(positive)

    @classmethod
    def indicator(cls, mask: ArrayLike, dtype: DTypeLike) -> Self:
        return cls(jnp.asarray(mask).astype(dtype), jnp.where(mask, 0, -jnp.inf).astype(dtype))

    def value(self) -> Array:
        number = self._rescaled()
        return number.mantissa * power_of_two(number.exponent)

    def log(self) -> Array:
        number = self.where(~self.is_zero(), 1)._rescaled()
        logs = accurate.log(number.mantissa) + number.exponent * math.log(2)
        return jnp.where(self.is_zero(), -jnp.inf, logs)

    def halved(self, times: Array) -> Self:
        return type(self)(self.mantissa, self.exponent - times)

    def is_zero(self) -> Array:
        return self.mantissa <= 0

    def reciprocal(self) -> Self:
        positive = ~self.is_zero()
        return type(self)(1 / jnp.where(positive, self.mantissa, 1), -self.exponent).where(positive)

    def constant(self) -> "Wide":
        return Wide(lax.stop_gradient(self.mantissa), self.exponent).where(~self.is_zero())

    def astype(self, dtype: DTypeLike) -> Self:
        """The same numbers, held in other floats."""
        return self.map(lambda array: array.astype(dtype))

    def unit(self) -> Self:
        """A constant `[batch]` power of 2, whose product with each number is less than 4."""
        exponent = jnp.where(self.is_zero(), -jnp.inf, self.exponent)
        top = exponent.max(range(exponent.ndim - 1), initial=-jnp.inf)
        return type(self)(jnp.ones_like(top), jnp.where(top > -jnp.inf, -top, 0))

    def times_each(self, factor: Self) -> Self:
        """Each row of the batch, times its own factor."""
        return self * factor.reshape(*[1] * (len(self.shape) - 1))

    def sum(self, over: int | Grouping = 0) -> Self:
        if isinstance(over, int):
            lead = self._rank().max(over, initial=-jnp.inf)
            return self._total(self._term(jnp.expand_dims(lead, over)).sum(over), lead)
        lead = over.max(self._rank())
        return self._total(over.sum(self._term(over.spread(lead))), lead)

    def __add__(self, other: Self) -> Self:
        lead = jnp.maximum(self._rank(), other._rank())
        return self._total(self._term(lead) + other._term(lead), lead)

    def __mul__(self, other: Self) -> Self:
        return type(self)(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def __matmul__(self, other: Self) -> Self:
        rows_at_once = max(1, _MOST_TERMS // math.prod(other.shape))
        if self.shape[0] <= rows_at_once:
            return (self[:, :, None] * other[None]).sum(1)
        row_of_product = jax.checkpoint(lambda row: (row[:, None] * other).sum())
        return lax.map(row_of_product, self, batch_size=rows_at_once)

    def _rank(self) -> Array:
        """Orders the terms of a sum."""
        return self.exponent

    def _term(self, lead: Array) -> Array:
        """The mantissa in the units of a sum whose leading term has that rank."""
        return self.mantissa * power_of_two(self.exponent - jnp.maximum(lead, _TOP_ZERO))

    @classmethod
    def _total(cls, terms: Array, lead: Array) -> Self:
        """The number whose terms, in those units, add up to that."""
        return cls(terms, lead)._rescaled()

    def _rescaled(self) -> Self:
        """The same numbers, with mantissas between 1 and 2."""
        shift = _floor_log2(lax.stop_gradient(self.mantissa))
        number = type(self)(self.mantissa * power_of_two(-shift), self.exponent + shift)
        return number.where(self.mantissa != 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sloped(Wide):
    """Wide numbers whose zeros have a derivative, as when a rate is learnt from 0.

    Such a zero has no scale of its own, so it is stored with a negative mantissa: its value is 0,
    and `|mantissa| · 2^exponent` is the size of its derivative, which goes through sums and
    products as a value would.
    """

    @classmethod
    def of(cls, values: Array) -> Self:
        return cls(_signed(values, 1), jnp.zeros_like(values))._rescaled()

    def value(self) -> Array:
        number = self._rescaled()
        exponent = jnp.where(self.is_zero(), _bounded(number.exponent), number.exponent)
        return number._unsigned() * power_of_two(exponent)

    def __mul__(self, other: Self) -> Self:
        size = jnp.abs(lax.stop_gradient(self.mantissa * other.mantissa))
        # Two zeros have a product with no first derivative. Its size must not outgrow theirs, or
        # it would compound through an elimination and swamp the zeros that do have one.
        larger = jnp.maximum(jnp.maximum(self.exponent, other.exponent), 0)
        excess = jnp.where(self.is_zero() & other.is_zero(), larger, 0)
        product = self._unsigned() * power_of_two(_bounded(excess)) * other._unsigned()
        return type(self)(_signed(product, size), self.exponent + other.exponent - excess)

    def _unsigned(self) -> Array:
        """The mantissa of the value."""
        return self.mantissa - jnp.minimum(lax.stop_gradient(self.mantissa), 0)

    def _rank(self) -> Array:
        of_zero = (jnp.maximum(self.exponent, -_ZERO_OFFSET) - _ZERO_OFFSET) * _ZERO_SCALE
        return jnp.where(self.is_zero(), jnp.minimum(of_zero, _TOP_ZERO), self.exponent)

    def _term(self, lead: Array) -> Array:
        scale = power_of_two(_bounded(self.exponent - _exponent_of_rank(lead)))
        # A zero can lie above its rank, which is capped.
        of_zeros = self.mantissa * jnp.minimum(scale, 1)
        return jnp.where(lead > _TOP_ZERO, self._unsigned() * scale, of_zeros)

    @classmethod
    def _total(cls, terms: Array, lead: Array) -> Self:
        return cls(terms, _exponent_of_rank(lead))._rescaled()


def _signed(value: Array, size: Array | float) -> Array:
    """The mantissa for a value, whose derivative has that size if the value is 0."""
    return jnp.where(value > 0, value, value - size)


def _exponent_of_rank(rank: Array) -> Array:
    of_zero = jnp.maximum(rank / _ZERO_SCALE + _ZERO_OFFSET, -_ZERO_OFFSET)
    return jnp.where(rank > _TOP_ZERO, rank, of_zero)


def _bounded(exponent: Array) -> Array:
    """Bounds the scale of a zero's derivative, so that a sum of many is still finite."""
    return jnp.minimum(exponent, jnp.finfo(exponent.dtype).maxexp - 32)


def _floor_log2(x: Array) -> Array:
    """⌊log₂|x|⌋, read from its bits, and kept where both it and its negative are exponents."""
    info = jnp.finfo(x.dtype)
    bias = info.maxexp - 1
    biased = lax.bitcast_convert_type(jnp.abs(x), f"int{info.bits}") >> info.nmant
    return jnp.minimum(biased - bias, bias - 1).astype(x.dtype)
