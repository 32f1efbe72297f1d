"""Index tables that say which classifier and class each column of a coverage belongs to."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Shaped

from ctmc_jax._ensemble.coverage import Coverage
from ctmc_jax._ensemble.layout import Layout


@functools.lru_cache(maxsize=64)
def layout_of(coverage: Coverage, masked: bool) -> Layout:
    """The tables for `coverage`. With `masked`, they also suit any `covered` mask.

    If it has sets, each column counts as a class of its own, which is enough to read the outputs.
    """
    widths = np.array([len(domain) for domain in coverage.domains], np.int32)
    if coverage._has_sets:
        return Layout.of(widths, np.arange(widths.sum(), dtype=np.int32), masked)
    return Layout.of(widths, np.concatenate(coverage._indices), masked)


def split_columns(coverage: Coverage, joined: ArrayLike) -> list[np.ndarray]:
    """Splits joined columns into a NumPy array for each classifier."""
    ends = np.cumsum([len(domain) for domain in coverage.domains])
    return np.split(np.asarray(joined), ends[:-1], axis=-1)


def tabulated(
    layout: Layout, columns: Shaped[Array, "*batch columns"]
) -> Shaped[Array, "*batch classifiers classes"]:
    """Spreads the joined columns into a table by classifier and class, with 0 elsewhere."""
    owner, target = layout.column_classifier, layout.column_class
    sharding = jax.typeof(columns[..., None]).sharding
    table = jnp.zeros((*columns.shape[:-1], owner.count, target.count), columns.dtype)
    return table.at[..., owner.ids, target.ids].set(
        columns, unique_indices=True, out_sharding=sharding if any(sharding.spec) else None
    )
