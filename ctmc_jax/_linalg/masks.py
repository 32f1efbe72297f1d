"""Finite masks: logarithms so far below the largest of their kind that they count as −∞.

A wide number's exponent is exact only so far, and past that the solve would lose the ordinary
numbers beside it. So the answer is that of −∞, with two differences. The logarithm of a probability
of 0 is the row's largest mask, which keeps it finite. And a row is `NOT_UNIQUE` if its chain is so
slow that rates of that size could have moved the answer. csrc/vectors/numbers.h has the same rule.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

# Whether a classifier is off can decide the answer, so every executor and type has the same limit.
RESOLUTION_OF_WEIGHTS = 2.0**14
_LOG_MARGIN = 64


def resolution(dtype: jnp.dtype) -> float:
    """How far below the largest a logarithm may be, and not be a mask."""
    return 2.0**14 if dtype == jnp.float32 else 2.0**33


def gaps(logs: Float[Array, "..."], top: Float[Array, "..."]) -> Float[Array, "..."]:
    """`logs − top`, which is finite wherever both are."""
    gap = logs - top
    overflows = (gap == -jnp.inf) & (logs > -jnp.inf) & (top < jnp.inf)
    return jnp.where(overflows, jnp.finfo(gap.dtype).min, gap)


def unmasked(
    gap: Float[Array, "..."], axis: int | tuple[int, ...], limit: float | None = None
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """The gaps with −∞ for each mask, and the largest mask along the axis, or −∞ if it has none."""
    masked = gap < -(limit or resolution(gap.dtype))
    largest = jnp.where(masked, lax.stop_gradient(gap), -jnp.inf).max(axis, initial=-jnp.inf)
    return jnp.where(masked, -jnp.inf, gap), largest


def could_matter(
    largest_mask: Float[Array, "..."], log_time: Float[Array, "..."]
) -> Bool[Array, "..."]:
    """Whether masked rates could move a chain that takes e^log_time to settle."""
    return largest_mask + log_time > -_LOG_MARGIN


def finite(logs: Float[Array, "..."], largest_mask: Float[Array, "..."]) -> Float[Array, "..."]:
    """The logarithms of probabilities, with the largest mask in place of −∞."""
    return jnp.where(logs == -jnp.inf, largest_mask, logs)
