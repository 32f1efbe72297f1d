"""Non-negative numbers as users give them: values, logarithms, or both."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

# A factor of about this size, or its reciprocal, stands in for a value that float32 cannot hold.
_LOG_LARGEST_FACTOR = math.log(1e30)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scaled:
    """Non-negative inputs stored as `factor · e^log`. Either array may be `None`, but not both.

    A user's values go in `factor`, where a 0 keeps its derivative. A user's logarithms go in `log`,
    where they cannot underflow. Both are set for values that the working type cannot hold.
    """

    factor: Any = None
    log: Any = None

    @classmethod
    def of(cls, array: Array | np.ndarray, dtype: DTypeLike, log: bool = False) -> Self:
        """Reads values, or with `log` their logarithms.

        If a NumPy value would underflow or overflow in `dtype`, part of its size moves to the
        logarithm. That includes subnormal float32 numbers, which XLA flushes to 0.
        """
        info = np.finfo(np.float32)
        narrowed = isinstance(array, np.ndarray) and array.dtype in ("f4", "f8") and dtype != "f8"
        if log:
            if narrowed and array.dtype == np.float64:
                array = np.where(np.isinf(array), array, array.clip(info.min, info.max))
            return cls(log=array)
        if not narrowed:
            return cls(array)
        sizes = np.abs(array)
        lost = ((sizes > 0) & (sizes < info.tiny)) | ((sizes > info.max) & (sizes < np.inf))
        if not lost.any():
            return cls(array)
        logs = np.log(np.where(lost, sizes, 1), dtype=np.float64)
        # The excess is a whole number, so that float32 holds it exactly.
        excess = np.round(logs - logs.clip(-_LOG_LARGEST_FACTOR, _LOG_LARGEST_FACTOR))
        return cls(array * np.exp(-excess), excess)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.log if self.factor is None else self.factor).shape

    @property
    def dtype(self) -> jnp.dtype:
        return (self.log if self.factor is None else self.factor).dtype

    def coefficient(self) -> Array:
        """The numbers in units of their present e^log, as derivative.py has them."""
        if self.log is None:
            return self.factor
        growth = _growth(jnp.where(jnp.isfinite(self.log), self.log, 0))
        return growth if self.factor is None else growth * jnp.nan_to_num(self.factor, posinf=0)

    def broadcast(self, batch: tuple[int, ...], dtype: DTypeLike, ndim: int = 1) -> Self:
        """Casts to `dtype`, and broadcasts the axes before the last `ndim` to the batch shape."""
        return jax.tree.map(
            lambda x: jnp.broadcast_to(jnp.asarray(x, dtype), (*batch, *x.shape[-ndim:])), self
        )


@jax.custom_jvp
def _growth(logs: Array) -> Array:
    """A constant 1 with the derivatives of an exponential."""
    return jnp.ones_like(logs)


_growth.defjvps(lambda d_logs, _, logs: _growth(logs) * d_logs)
