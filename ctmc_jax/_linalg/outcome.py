"""Builds the fields of a merged result from the classes' probabilities."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ctmc_jax._base.status import Status
from ctmc_jax._linalg import masks
from ctmc_jax._linalg.layout import Layout
from ctmc_jax._linalg.masses import Masses
from ctmc_jax._linalg.softmax import ClassifierOutputs, constant


def outcome(
    outputs: ClassifierOutputs, probs: Masses, status: Int[Array, "*batch"]
) -> tuple[Array, ...]:
    """The fields of `Merged`, from each class's probability. An invalid row gets NaN."""
    layout, valid, values = outputs.layout, outputs.valid, probs.value()
    logs = masks.finite(probs.logarithm(), outputs.largest_mask[..., None])
    by_cell = layout.cell_atom.spread(layout.class_atom.sum(values, -1), -1)
    if outputs.covered_cells is not None:
        by_cell = jnp.where(outputs.covered_cells, by_cell, 0)
    return (
        jnp.where(valid[..., None], values, jnp.nan),
        jnp.where(valid[..., None], logs, jnp.nan),
        jnp.where(valid, _top(values), -1).astype(jnp.int32),
        jnp.where(valid[..., None], layout.cell_classifier.sum(by_cell, -1), jnp.nan),
        jnp.where(valid, status, int(Status.INVALID_INPUT)).astype(jnp.int32),
    )


def row_shapes(layout: Layout, dtype: jnp.dtype) -> tuple[jax.ShapeDtypeStruct, ...]:
    """The shapes and types of the fields that `outcome` returns, for one row."""
    by_class = jax.ShapeDtypeStruct((layout.column_class.count,), dtype)
    index = jax.ShapeDtypeStruct((), jnp.int32)
    return by_class, by_class, index, jax.ShapeDtypeStruct(layout.widths.shape, dtype), index


def _top(probs: Float[Array, "*batch classes"]) -> Float[Array, "*batch"]:
    """The first class within rounding of the largest. XLA's `argmax` is slow on a CPU."""
    least = probs.max(-1, keepdims=True) * (1 - 4 * float(jnp.finfo(probs.dtype).eps))
    return jnp.where(probs >= least, constant(np.arange(probs.shape[-1]), probs), jnp.inf).min(-1)
