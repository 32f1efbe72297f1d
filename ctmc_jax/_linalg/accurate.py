"""exp and log that keep float32's accuracy on a TPU.

By JAX's page on numerical accuracy, a TPU's own are off by up to 116 and 4,031 units in the last
place.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array


def exp(x: Array) -> Array:
    """e^x."""
    return lax.exp(x, accuracy=lax.AccuracyMode.HIGHEST if x.dtype == jnp.float32 else None)


def log(x: Array) -> Array:
    """log x = y + log(x e^−y) for x ≥ 0, where y is a first estimate."""
    if x.dtype != jnp.float32:
        return jnp.log(x)
    rough = lax.stop_gradient(jnp.log(x)).clip(-87, 87)  # Past that, e^−y leaves float32.
    return rough + jnp.log(x * exp(-rough))
