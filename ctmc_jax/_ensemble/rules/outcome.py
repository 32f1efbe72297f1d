"""Builds the fields of a merged result from the classes' probabilities."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ctmc_jax._base.status import Status
from ctmc_jax._ensemble.layout import Layout
from ctmc_jax._ensemble.masses import Masses
from ctmc_jax._ensemble.softmax import ClassifierOutputs, constant
from ctmc_jax._linalg import first_axis_last, masks


class Merged(NamedTuple):
    """The fields of a `Combination`."""

    probs: Float[Array, "*batch classes"]
    log_probs: Float[Array, "*batch classes"]
    prediction: Int[Array, "*batch"]
    relevance: Float[Array, "*batch classifiers"]
    status: Int[Array, "*batch"]


def outcome(outputs: ClassifierOutputs, probs: Masses, status: Int[Array, "*batch"]) -> Merged:
    """The result, from each class's probability. An invalid row gets NaN."""
    layout, valid, values = outputs.layout, outputs.valid, probs.value()
    logs = masks.finite(probs.logarithm(), outputs.largest_mask[None])
    by_cell = layout.cell_atom.spread(layout.class_atom.sum(values))
    if outputs.covered_cells is not None:
        by_cell = jnp.where(outputs.covered_cells, by_cell, 0)

    def shown(array: Array) -> Array:
        return first_axis_last(jnp.where(valid[None], array, jnp.nan))

    return Merged(
        shown(values),
        shown(logs),
        jnp.where(valid, top_class(values), -1).astype(jnp.int32),
        shown(layout.cell_classifier.sum(by_cell)),
        jnp.where(valid, status, int(Status.INVALID_INPUT)).astype(jnp.int32),
    )


def row_shapes(layout: Layout, dtype: jnp.dtype) -> tuple[jax.ShapeDtypeStruct, ...]:
    """The shapes and types of the fields that `outcome` returns, for one row."""
    by_class = jax.ShapeDtypeStruct((layout.column_class.count,), dtype)
    index = jax.ShapeDtypeStruct((), jnp.int32)
    return by_class, by_class, index, jax.ShapeDtypeStruct(layout.widths.shape, dtype), index


def top_class(probs: Float[Array, "classes *batch"]) -> Float[Array, "*batch"]:
    """The first class within rounding of the largest. XLA's `argmax` is slow on a CPU."""
    least = probs.max(0, keepdims=True) * (1 - 4 * float(jnp.finfo(probs.dtype).eps))
    return jnp.where(probs >= least, constant(np.arange(len(probs)), probs), jnp.inf).min(0)
