"""Reads arguments as users give them: arrays of any real type, whose batch axes broadcast."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool


def as_array(given: Any, name: str) -> Array | np.ndarray:
    """Converts an argument to a JAX or NumPy array of real numbers. NumPy's float64 is kept."""
    leaves = jax.tree.leaves(given)
    refuse_coordinates(leaves, name)
    if any(map(np.ma.is_masked, leaves)):
        raise TypeError(
            f"{name} is a masked array, and its mask would be lost. Say what the masked entries "
            "stand for, as in array.filled(0)."
        )
    try:
        traced = any(isinstance(leaf, jax.Array) for leaf in leaves)
        array = jnp.asarray(given) if traced else np.asarray(given)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of real numbers: {error}") from error
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool)):
        raise TypeError(f"{name} must hold real numbers, but has dtype {array.dtype}.")
    return array


def refuse_coordinates(parts: list[Any], name: str) -> None:
    """Raises for an xarray `DataArray` with labels, which NumPy would read by position."""
    if any(hasattr(type(part), "indexes") and len(part.indexes) for part in parts):
        raise TypeError(
            f"{name} is a DataArray, and its coordinates would be lost. Pass .to_pandas() to match "
            "it by its labels, or .to_numpy() to read it by position."
        )


def is_concrete(given: Any) -> bool:
    """Whether this process can see the values of every array in `given`."""
    return not any(
        isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True)
        for leaf in jax.tree.leaves(given)
    )


def as_mask(given: Any, name: str) -> Array | np.ndarray:
    """Converts booleans, or the integers 0 and 1, to booleans."""
    mask = as_array(given, name)
    if mask.dtype == bool:
        return mask
    # Floats may be an additive mask, in which 0 stands for true.
    if not jnp.issubdtype(mask.dtype, jnp.integer):
        raise TypeError(
            f"{name} must be boolean, or the integers 0 and 1, but is {mask.dtype}. "
            "Pass `mask != 0`."
        )
    if is_concrete(mask) and (stray := np.setdiff1d(mask, [0, 1])).size:
        raise ValueError(f"{name} must be a mask of 0 and 1, but holds {stray[0]}.")
    return mask != 0


def read_where(given: Any, shape: tuple[int, ...]) -> Bool[Array | np.bool, "..."]:
    """Checks a `where` mask, and broadcasts it to `shape`. `None` is true everywhere."""
    if given is None:
        return np.True_
    mask = jnp.asarray(as_mask(given, "where"))
    try:
        return jnp.broadcast_to(mask, shape)
    except ValueError:
        raise ValueError(f"where has shape {mask.shape}, but must broadcast to {shape}.") from None


def warn(message: str) -> None:
    """Warns about an argument, at the line that called the package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ctmc_jax."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def working_dtype(*arrays: Array | np.ndarray) -> jnp.dtype:
    """The type to solve in: float64 if an array has it and JAX enables it, and else float32."""
    double = jax.config.jax_enable_x64 and any(array.dtype == np.float64 for array in arrays)
    return jnp.dtype(jnp.float64 if double else jnp.float32)


def exactly_one(**arguments: Any) -> tuple[str, Any]:
    """The name and value of the one argument that is not `None`."""
    given = [name for name, value in arguments.items() if value is not None]
    if len(given) != 1:
        raise TypeError(
            f"Give exactly one of {', '.join(arguments)}, but got {' and '.join(given) or 'none'}."
        )
    return given[0], arguments[given[0]]


def batch_shape(**shapes: Sequence[int]) -> tuple[int, ...]:
    """The shape to which the named batch shapes broadcast."""
    batch: tuple[int, ...] = ()
    for name, shape in shapes.items():
        try:
            batch = jnp.broadcast_shapes(batch, tuple(shape))
        except ValueError:
            raise ValueError(
                f"{name} has batch axes {tuple(shape)}, which do not broadcast with the {batch} "
                "of the inputs before it."
            ) from None
    return batch
