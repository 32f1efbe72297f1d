"""What the kernels of chains share: their inputs as numbers, and their results as arrays."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ctmc_jax._base.status import Status
from ctmc_jax._linalg.graph import Graph
from ctmc_jax._linalg.legal import kept
from ctmc_jax._linalg.scaled import Scaled
from ctmc_jax._linalg.xla.arithmetic import Number

_N = TypeVar("_N", bound=Number)


def batch_last(tree: Any) -> Any:
    """Moves the first axis of every array to the end."""
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), tree)


def batch_first(tree: Any) -> Any:
    """Moves the last axis of every array to the front."""
    return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), tree)


def read(number: type[_N], given: Scaled, mask: Bool[Array, "..."]) -> _N:
    """The numbers where the mask holds, and a constant 0 elsewhere."""
    return number.of_scaled(kept(given, mask)).where(mask)


def read_rates(number: type[_N], graph: Graph, given: Scaled, valid: Array) -> _N:
    """The rates without loops, and none at all in an invalid row."""
    return read(number, given, graph.between[..., None] & jnp.expand_dims(valid, range(graph.ndim)))


def shown(values: Array, valid: Array) -> Array:
    """NaN in the invalid rows."""
    return jnp.where(jnp.broadcast_to(valid, values.shape), values, jnp.nan)


def status(valid: Array, code: Status = Status.OK, where: Array | bool = False) -> Array:
    """`OK`, but for the code where it applies, and for the invalid rows."""
    return jnp.where(valid, jnp.where(where, int(code), int(Status.OK)), int(Status.INVALID_INPUT))
