"""What XLA's solves share: their inputs as numbers, and their results as arrays."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ctmc_jax._base.status import Status
from ctmc_jax._linalg import accurate, masks
from ctmc_jax._linalg.executor import Executor
from ctmc_jax._linalg.graph import Graph
from ctmc_jax._linalg.legal import is_zero, kept
from ctmc_jax._linalg.scaled import Scaled
from ctmc_jax._linalg.xla.arithmetic import Number, Plain, plain_dtype
from ctmc_jax._linalg.xla.wide import OnePassWide, Wide


class Rates(NamedTuple):
    """Rates with no loops and no masks, in a unit of time that brings the largest log near 0."""

    given: Scaled
    log_unit: Float[Array, " batch"]  # what was taken from the logarithms
    largest_mask: Float[Array, " batch"]

    @classmethod
    def of(cls, graph: Graph, given: Scaled, valid: Bool[Array, " batch"]) -> Self:
        """An invalid row gets no rates at all."""
        edges = tuple(range(graph.ndim))
        given = kept(given, graph.between[..., None] & jnp.expand_dims(valid, edges))
        if given.log is None:
            none = jnp.zeros(valid.shape, given.dtype)
            return cls(given, none, none - jnp.inf)
        top = jnp.where(is_zero(given), -jnp.inf, lax.stop_gradient(given.log))
        top = top.max(edges, keepdims=True, initial=-jnp.inf)
        top = jnp.where(top > -jnp.inf, jnp.trunc(top), 0)
        logs, largest_mask = masks.unmasked(masks.gaps(given.log, top), edges)
        return cls(Scaled(given.factor, logs), top.reshape(valid.shape), largest_mask)


class Numbers(NamedTuple):
    """Converts between arrays of one float type and the numbers that an executor solves in."""

    number: type[Number]
    dtype: jnp.dtype

    @classmethod
    def of(cls, executor: Executor, like: Scaled) -> Self:
        return cls(
            Plain if executor.plain else Wide if executor.on_cpu else OnePassWide, like.dtype
        )

    def read(self, given: Scaled) -> Number:
        """The given numbers, as constants."""
        dtype = plain_dtype() if self.number is Plain else self.dtype
        return self.number.of_scaled(
            jax.tree.map(lambda x: lax.stop_gradient(x).astype(dtype), given)
        )

    def units(self, given: Scaled) -> Number:
        """What the given numbers' coefficients are multiplied by."""
        return self.read(
            Scaled(log=jnp.zeros_like(given.factor) if given.log is None else given.log)
        )

    def split(self, numbers: Number) -> Scaled:
        """As `Wide.split`."""
        wide = numbers if isinstance(numbers, Wide) else Wide.of(numbers.value())
        return jax.tree.map(lambda x: x.astype(self.dtype), wide.split())

    def tangent(self, numbers: Number) -> Array:
        """As `Wide.tangent`. A plain one that overflows makes its row unsound."""
        return (
            numbers.tangent() if isinstance(numbers, Wide) else numbers.value().astype(self.dtype)
        )


def value_and_log(numbers: Scaled) -> tuple[Array, Array]:
    """For numbers with a moderate factor. The logarithm of 0 is −∞, and has no derivative."""
    factor, positive = numbers.factor, (numbers.factor > 0) & (numbers.log > -jnp.inf)
    logs = numbers.log + accurate.log(jnp.where(positive, factor, 1))
    # In two halves, so that the exponential overflows only if the number does.
    half = accurate.exp(numbers.log / 2)
    fits = jnp.isfinite(lax.stop_gradient(factor) * half * half)
    half = jnp.where(fits, half, 0)
    return jnp.where(fits, factor * half * half, jnp.inf), jnp.where(positive, logs, -jnp.inf)


def shown(values: Array, valid: Array) -> Array:
    """NaN in the invalid rows."""
    return jnp.where(jnp.broadcast_to(valid, values.shape), values, jnp.nan)


def status(valid: Array, code: Status = Status.OK, where: Array | bool = False) -> Array:
    """`OK`, but for the code where it applies, and for the invalid rows."""
    return jnp.where(valid, jnp.where(where, int(code), int(Status.OK)), int(Status.INVALID_INPUT))
