"""Sums and products of probabilities along the first axis, at any scale. The batch is last."""

import dataclasses
import functools
from typing import Any, Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ctmc_jax._linalg import Groups, Scaled, accurate

# A factor within e^±8 is left as it is, so that ordinary numbers meet no rounding here.
_MODERATE, _LARGEST_SHIFT = 8.0, 80.0
# The derivative by a zero saturates at e^66, which leaves float32 room to add many of them.
_STEEPEST = 66.0


@dataclasses.dataclass(frozen=True)
class Masses:
    """Non-negative numbers stored as `factor · e^log`, so that none underflows.

    Unlike in `Scaled`, `log` is always present, and each factor is 0 or of moderate size. A
    `factor` of `None` stands for 1. A number that is 0 because of its factor still has a
    derivative, and one that is 0 because its `log` is −∞ has none.
    """

    factor: Any
    log: Float[Array, "..."]

    @classmethod
    def of(cls, given: Scaled) -> Self:
        """Moves the size of each factor into the logarithm."""
        if given.factor is None:
            return cls(None, given.log)
        size = jnp.log(lax.stop_gradient(jnp.where(given.factor > 0, given.factor, 1)))
        whole = jnp.round(size).clip(-_LARGEST_SHIFT, _LARGEST_SHIFT)
        shift = jnp.where(jnp.abs(size) > _MODERATE, whole, 0)
        return cls(
            given.factor * accurate.exp(-shift), shift if given.log is None else shift + given.log
        )

    @property
    def positive(self) -> Bool[Array, "..."]:
        """Where the numbers are not 0."""
        finite = self.log > -jnp.inf
        return finite if self.factor is None else finite & (self.factor > 0)

    def value(self) -> Float[Array, "..."]:
        """The numbers as plain floats, which may underflow."""
        if self.factor is None:
            return accurate.exp(self.log)
        steep = (self.factor == 0) & (self.log > _STEEPEST)
        return self.factor * accurate.exp(jnp.where(steep, _STEEPEST, self.log))

    def logarithm(self) -> Float[Array, "..."]:
        """The natural logarithms. That of 0 is −∞, and has no derivative."""
        logs, positive = self.log, self.positive
        if self.factor is not None:
            logs = logs + accurate.log(jnp.where(positive, self.factor, 1))
        return jnp.where(positive, logs, -jnp.inf)

    def only(self, mask: Bool[Array, "..."] | None) -> Self:
        """Puts a constant 0 where the mask is false. A mask of `None` keeps every number."""
        return (
            self if mask is None else type(self)(self.factor, jnp.where(mask, self.log, -jnp.inf))
        )

    def spread(self, groups: Groups) -> Self:
        """Gives each item its group's number."""
        factor = None if self.factor is None else groups.spread(self.factor)
        return type(self)(factor, groups.spread(self.log))

    def top(self, groups: Groups | None = None) -> Float[Array, "..."]:
        """The largest `log` of a positive number in each group, or in all. It is 0 if none is."""
        logs = lax.stop_gradient(self.log)
        logs = logs if self.factor is None else jnp.where(self.factor > 0, logs, -jnp.inf)
        top = groups.max(logs) if groups else logs.max(0, keepdims=True)
        return jnp.where(top > -jnp.inf, top, 0)

    def sum(self, groups: Groups | None = None) -> Self:
        """The sum of each group. Without groups, the sum of the whole axis, which keeps size 1."""
        top = self.top(groups)
        terms = type(self)(self.factor, self.log - (groups.spread(top) if groups else top))
        add = functools.partial(jnp.sum, keepdims=True) if groups is None else groups.sum
        return type(self)(add(terms.value(), axis=0), top)

    def __mul__(self, other: Self) -> Self:
        factors = [x.factor for x in (self, other) if x.factor is not None]
        factor = functools.reduce(jnp.multiply, factors) if factors else None
        return type(self)(factor, self.log + other.log)

    def reciprocal(self) -> Self:
        """1 / x, or a constant 0 where x is 0."""
        positive = self.positive
        factor = None if self.factor is None else 1 / jnp.where(positive, self.factor, 1)
        return type(self)(factor, jnp.where(positive, -self.log, -jnp.inf))
