"""The numbers that XLA solves in: arrays that can be added, multiplied and divided.

An elimination never subtracts, so every result keeps its relative accuracy unless it leaves the
range of its type. `Plain` numbers are fast, and can leave it. `Wide` numbers cannot. Only tangents
are ever negative, and XLA never differentiates a number. The batch is the last axis.
"""

import abc
import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float

from ctmc_jax._linalg import accurate
from ctmc_jax._linalg.executor import LARGEST_PRODUCT_WRITTEN_OUT
from ctmc_jax._linalg.scaled import Scaled
from ctmc_jax._linalg.xla.steps import Grouping

# For each plain type: ε, and the least flow beside which ε is lost in rounding.
_EPSILONS = {"float64": (2.0**-900, 2.0**-830), "float32": (2.0**-100, 2.0**-66)}


@dataclasses.dataclass(frozen=True)
class Number(abc.ABC):
    """An array of numbers, as a pytree of equally shaped arrays."""

    mantissa: Array

    @classmethod
    @abc.abstractmethod
    def of(cls, values: Float[Array, "..."]) -> Self:
        """Those values."""

    @classmethod
    @abc.abstractmethod
    def exp(cls, logs: Float[Array, "..."]) -> Self:
        """`e^logs`."""

    @classmethod
    def of_scaled(cls, given: Scaled) -> Self:
        """`factor · e^log`."""
        if given.factor is None:
            return cls.exp(given.log)
        factor = cls.of(given.factor)
        return factor if given.log is None else factor * cls.exp(given.log)

    @classmethod
    @abc.abstractmethod
    def indicator(cls, mask: ArrayLike, dtype: DTypeLike) -> Self:
        """A constant 1 where the mask holds, and a constant 0 elsewhere."""

    @abc.abstractmethod
    def value(self) -> Float[Array, "..."]:
        """The nearest floats."""

    @abc.abstractmethod
    def log(self) -> Float[Array, "..."]:
        """The natural logarithms."""

    @abc.abstractmethod
    def halved(self, times: Float[Array, "..."]) -> Self:
        """Divided exactly by a whole power of 2."""

    def is_zero(self) -> Bool[Array, "..."]:
        """Where the numbers are 0."""
        return self.mantissa == 0

    @abc.abstractmethod
    def reciprocal(self) -> Self:
        """1 / x, and 0 where x is."""

    @abc.abstractmethod
    def sum(self, over: int | Grouping = 0) -> Self:
        """The sum over an axis, or within each group of the first axis."""

    @classmethod
    @abc.abstractmethod
    def total(cls, terms: Sequence[Self]) -> Self:
        """The sum of some terms."""

    @abc.abstractmethod
    def __mul__(self, other: Self) -> Self: ...

    @abc.abstractmethod
    def __matmul__(self, other: Self) -> Self:
        """The product of `[i, k, batch]` and `[k, j, batch]`."""

    def __neg__(self) -> Self:
        return dataclasses.replace(self, mantissa=-self.mantissa)

    def __abs__(self) -> Self:
        return dataclasses.replace(self, mantissa=jnp.abs(self.mantissa))

    def __add__(self, other: Self) -> Self:
        return self.total([self, other])

    def __sub__(self, other: Self) -> Self:
        return self + -other

    def __truediv__(self, other: Self) -> Self:
        return (self * other.reciprocal()).rescaled()

    @abc.abstractmethod
    def epsilon(self) -> Self:
        """A scalar ε, so small that no flow of a sound row comes near it."""

    @abc.abstractmethod
    def vanishes(self) -> Bool[Array, "..."]:
        """Where the numbers are 0, or of the order of ε."""

    def rescaled(self) -> Self:
        """The same numbers, ready for any further arithmetic."""
        return self

    def unit_of(self) -> Self:
        """These numbers, with 1 in place of 0."""
        return self.where(~self.is_zero(), 1)

    def at(self, index: ArrayLike, axis: int = 0) -> Self:
        """The entries at an index that may be traced."""
        return self.window(index, 1, axis).map(lambda x: x.squeeze(axis))

    def pasted(self, part: Self, start: ArrayLike) -> Self:
        """With `part` in place of the entries from `start` on."""
        return self.map(
            lambda x, y: lax.dynamic_update_slice_in_dim(
                x, y, start, 0, allow_negative_indices=False
            ),
            part,
        )

    def where(self, mask: ArrayLike, other: Self | int = 0) -> Self:
        """These numbers where the mask holds, and elsewhere `other`: numbers, 0 or 1."""
        if isinstance(other, int):
            other = self.indicator(bool(other), self.dtype)
        return self.map(lambda mine, theirs: jnp.where(mask, mine, theirs), other)

    def full(self, value: int, *shape: int) -> Self:
        """A constant 0 or 1 of that shape, with this batch after it."""
        return self.indicator(jnp.full((*shape, self.shape[-1]), bool(value)), self.dtype)

    def spread(self, groups: Grouping) -> Self:
        """Gives each item its group's entry."""
        return self.map(groups.spread)

    def window(self, start: ArrayLike, size: int, axis: int = 0) -> Self:
        """`size` consecutive entries, from a `start` that may be traced."""
        return self.map(
            lambda x: lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)
        )

    def reshape(self, *shape: int) -> Self:
        """Reshapes every axis but the batch."""
        return self.map(lambda array: array.reshape(*shape, array.shape[-1]))

    def transposed(self) -> Self:
        """With the first two axes swapped."""
        return self.map(lambda array: array.swapaxes(0, 1))

    @classmethod
    def concatenate(cls, parts: Sequence[Self], axis: int = 0) -> Self:
        """Joins numbers along an axis."""
        return jax.tree.map(lambda *arrays: lax.concatenate(arrays, axis), *parts)

    def map(self, rearrange: Callable[..., Array], *others: Self) -> Self:
        """Applies a function that moves entries about without computing on them."""
        return jax.tree.map(rearrange, self, *others)

    def __getitem__(self, index: Any) -> Self:
        return self.map(lambda array: array[index])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.mantissa.shape

    @property
    def dtype(self) -> jnp.dtype:
        return self.mantissa.dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plain(Number):
    """Ordinary floats, which are all mantissa."""

    @classmethod
    def of(cls, values: Array) -> Self:
        return cls(values)

    @classmethod
    def exp(cls, logs: Array) -> Self:
        return cls(accurate.exp(logs))

    @classmethod
    def indicator(cls, mask: ArrayLike, dtype: DTypeLike) -> Self:
        return cls(jnp.asarray(mask).astype(dtype))

    def value(self) -> Array:
        return self.mantissa

    def log(self) -> Array:
        return accurate.log(self.mantissa)

    def halved(self, times: Array) -> Self:
        return self.of(self.mantissa * power_of_two(-times))

    def reciprocal(self) -> Self:
        return self.of(jnp.where(self.is_zero(), 0, 1 / self.mantissa))

    def sum(self, over: int | Grouping = 0) -> Self:
        return self.of(
            self.mantissa.sum(over) if isinstance(over, int) else over.sum(self.mantissa)
        )

    @classmethod
    def total(cls, terms: Sequence[Self]) -> Self:
        return cls(functools.reduce(operator.add, (term.mantissa for term in terms)))

    def __mul__(self, other: Self) -> Self:
        return self.of(self.mantissa * other.mantissa)

    def __matmul__(self, other: Self) -> Self:
        sides = *self.shape[:2], other.shape[1]
        if not all(
            isinstance(side, int) and 0 < side <= LARGEST_PRODUCT_WRITTEN_OUT for side in sides
        ):
            return self.of(
                jnp.einsum("ikb,kjb->ijb", self.mantissa, other.mantissa, precision="highest")
            )
        # Without the barriers, XLA works each factor out afresh for every term.
        left, right = lax.optimization_barrier((self, other))
        terms = [left[:, k, None] * right[None, k] for k in range(sides[1])]
        return lax.optimization_barrier(self.total(terms))

    def epsilon(self) -> Self:
        return self.of(jnp.asarray(_EPSILONS[self.dtype.name][0], self.dtype))

    def vanishes(self) -> Array:
        return jnp.abs(self.mantissa) < _EPSILONS[self.dtype.name][1]


def power_of_two(exponent: Array) -> Array:
    """2^exponent, exactly, built from its bits. Out of range it is 0 or ∞."""
    info = jnp.finfo(exponent.dtype)
    bias = info.maxexp - 1
    biased = (jnp.clip(exponent, -bias, bias + 1) + bias).astype(f"int{info.bits}")
    return lax.bitcast_convert_type(biased << info.nmant, exponent.dtype)


def plain_dtype() -> jnp.dtype:
    """float64, which a kernel has wherever the platform does, and otherwise float32."""
    return jax.dtypes.canonicalize_dtype(jnp.float64)
