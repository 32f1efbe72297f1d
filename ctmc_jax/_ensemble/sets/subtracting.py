"""Weighs the atoms where that takes a subtraction, as for a class that no classifier names.

Classifiers that agree with the masses m satisfy the linear equations m(c) = p_k(c) m(I_k), for each
lump c of each classifier k. This is their least-squares solution with Σ m = 1. Of several, it takes
the one with the least Σ m² / start, which shares as `start` does whatever nothing splits.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ctmc_jax._ensemble.sets.lumps import Logs, Lumps
from ctmc_jax._ensemble.sets.tables import SetTables
from ctmc_jax._ensemble.softmax import constant
from ctmc_jax._linalg import first_axis_last, last_axis_first

# Each row takes a singular value decomposition with a column for each atom.
MAX_ATOMS = 256

# The share of a lump's mass that the floors may add to it, and the least mass of a classifier.
_FLOOR, _LEAST_RELEVANCE = 5e-4, 1e-9
# A row is not unique if errors of so many ε in its probabilities could move a mass by this much.
_ROUNDING, _MOST_ERROR = 8, 4e-4
# Smaller singular values count as 0. Weights and start masses are held above a share of their
# largest, so that they cannot bring one so low.
_RANK_TOLERANCE, _LEAST_WEIGHT, _LEAST_START = 1e-5, 1e-3, 1e-4
# Rows whose matrices have more entries than the first go in blocks with about the second.
_SMALL_MATRIX, _BLOCK = 2**10, 2**22


def subtracted_masses(lumps: Lumps, start: Logs) -> tuple[Logs, Bool[Array, "*batch"]]:
    """The atoms' masses, and whether the equations leave them no choice, even after rounding."""
    tables, batch = lumps.tables, start.shape[1:]

    def root(logs: Array, least: float) -> Array:
        return jnp.exp(jnp.maximum(logs - logs.max(0, keepdims=True), math.log(least)) / 2)

    weights = root(jnp.nan_to_num(lumps.log_weights), _LEAST_WEIGHT)
    weights = jnp.where(lumps.covered, tables.lump_classifier.spread(weights), 0)
    rows = first_axis_last((jnp.exp(lumps.log_probs), weights, root(start, _LEAST_START)))
    solve = functools.partial(_solve, tables)
    if (size := tables.cell_lump.count * tables.cell_atom.count) <= _SMALL_MATRIX:
        masses, unique = jnp.vectorize(solve, signature="(c),(c),(a)->(a),()")(*rows)
    else:
        flat = [x.reshape(-1, x.shape[-1]) for x in rows]
        by_row = jax.checkpoint(lambda row: solve(*row))
        masses, unique = lax.map(by_row, flat, batch_size=max(1, _BLOCK // size))
        masses, unique = masses.reshape(rows[-1].shape), unique.reshape(batch)
    masses = last_axis_first(masses)
    logs, floor = jnp.log(jnp.where(masses > 0, masses, 1)), _floor(lumps, abs(masses))
    return jnp.where((masses > 0) & (logs > floor), logs, floor), unique


def _floor(lumps: Lumps, masses: Float[Array, "atoms *batch"]) -> Logs:
    """The least that each atom gets: a share of the least mass of a lump that holds it.

    A floor that took a large share of any lump, however small, could upset what that lump links.
    """
    tables, atom = lumps.tables, lumps.tables.cell_atom
    owner, covered = tables.cell_layout.column_classifier, tables.cell_lump.spread(lumps.covered)
    inside = owner.sum(jnp.where(covered, atom.spread(masses), 0))
    relevances = inside / jnp.maximum(masses.sum(0, keepdims=True), _LEAST_RELEVANCE)
    log_relevances = owner.spread(jnp.log(relevances + _LEAST_RELEVANCE))
    holders = jnp.where(covered, tables.cell_lump.spread(lumps.log_probs) + log_relevances, 0)
    # `Groups.max` has no derivative, so the least is picked out again.
    least = holders == atom.spread(-atom.max(-holders))
    bound = atom.sum(jnp.where(least, holders, 0)) / atom.sum(least.astype(holders.dtype))
    named = atom.any(covered & ~constant(tables.cell_is_set, covered))
    unnamed = (atom.any(covered) & ~named).sum(0, bound.dtype, keepdims=True)
    return bound + jnp.log(_FLOOR / jnp.maximum(unnamed, 1))


def _solve(tables: SetTables, probs: Array, weights: Array, scale: Array) -> tuple[Array, Array]:
    """For one row. `weights` and `scale` are the roots of the weights and of the start masses."""
    owner, working = tables.lump_classifier, jax.dtypes.canonicalize_dtype(np.float64)
    holds = np.zeros((tables.cell_lump.count, tables.cell_atom.count), bool)
    holds[tables.cell_lump.ids, tables.cell_atom.ids] = True
    inside = jnp.where(weights[:, None] > 0, holds, False).astype(working)
    domain, known = owner.spread(owner.sum(inside)), inside.any(0)
    scale = jnp.where(known, scale, 0).astype(working)

    def system(probs: Array) -> Array:
        # Normalised again, so that 1 − p is as accurate as the other probabilities that sum to it.
        probs /= jnp.maximum(owner.spread(owner.sum(probs)), 0.5)
        residuals = weights[:, None] * (inside - probs[:, None] * domain)
        return jnp.concatenate([residuals, jnp.ones_like(residuals[:1])]) * scale[None]

    def has_full_rank(matrix: Array) -> Array:
        values = jnp.linalg.svdvals(lax.stop_gradient(matrix))
        return (values > _RANK_TOLERANCE * values[0]).sum() == known.sum()

    matrix = system(probs.astype(working))
    inverse = jnp.linalg.pinv(matrix, rtol=_RANK_TOLERANCE)
    # Skeel's bound |A⁺| |δA| |x|, where δA comes from rounding the probabilities and the solve.
    slack = jnp.finfo(probs.dtype).eps * abs(matrix) @ abs(inverse[:, -1]) + jnp.finfo(working).eps
    accurate = (_ROUNDING * scale * (abs(inverse) @ slack)).max() < _MOST_ERROR
    # Disagreement raises the rank, so it is also taken for outputs that agree with some masses.
    probe = np.random.default_rng(0).uniform(1, 2, (1, len(scale))).astype(working)
    agreeing = (inside * probe).sum(1) / jnp.maximum((domain * probe).sum(1), 1)
    unique = accurate & has_full_rank(matrix) & has_full_rank(system(agreeing))
    return (scale * inverse[:, -1]).astype(probs.dtype), unique
