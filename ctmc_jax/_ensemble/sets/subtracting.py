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
from jaxtyping import Array, Bool

from ctmc_jax._ensemble.sets.lumps import Logs, Lumps
from ctmc_jax._ensemble.sets.tables import SetTables
from ctmc_jax._linalg import first_axis_last, last_axis_first

# Each row takes a singular value decomposition with a column for each atom.
MAX_ATOMS = 256

# An atom gets at least this share of the least probability of a lump that holds it.
_FLOOR = 5e-4
# Smaller singular values count as 0. Weights and start masses are held above a share of their
# largest, so that they cannot bring one so low.
_RANK_TOLERANCE, _LEAST_WEIGHT, _LEAST_START = 1e-5, 1e-3, 1e-4
# Rows whose matrices have more entries than the first go in blocks with about the second.
_SMALL_MATRIX, _BLOCK = 2**10, 2**22


def subtracted_masses(lumps: Lumps, start: Logs) -> tuple[Logs, Bool[Array, "*batch"]]:
    """The atoms' masses, and whether the equations leave them no choice."""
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

    holders = tables.cell_lump.spread(jnp.where(lumps.covered, lumps.log_probs, 0))
    least = tables.cell_atom.spread(-tables.cell_atom.max(-holders))
    # `Groups.max` has no derivative, so the least is picked out again.
    ties = (holders == least).astype(holders.dtype)
    bound = tables.cell_atom.sum(jnp.where(holders == least, holders, 0))
    floor = math.log(_FLOOR) + bound / tables.cell_atom.sum(ties)
    logs = jnp.log(jnp.where(masses > 0, masses, 1))
    return jnp.where((masses > 0) & (logs > floor), logs, floor), unique


def _solve(tables: SetTables, probs: Array, weights: Array, scale: Array) -> tuple[Array, Array]:
    """For one row. `weights` and `scale` are the roots of the weights and of the start masses."""
    owner = tables.lump_classifier
    holds = np.zeros((tables.cell_lump.count, tables.cell_atom.count), bool)
    holds[tables.cell_lump.ids, tables.cell_atom.ids] = True
    inside = jnp.where(weights[:, None] > 0, holds, False).astype(probs.dtype)
    domain, known = owner.spread(owner.sum(inside)), inside.any(0)
    scale = jnp.where(known, scale, 0)

    def system(probs: Array) -> Array:
        residuals = weights[:, None] * (inside - probs[:, None] * domain)
        return jnp.concatenate([residuals, jnp.ones_like(residuals[:1])]) * scale[None]

    def has_full_rank(probs: Array) -> Array:
        values = jnp.linalg.svdvals(lax.stop_gradient(system(probs)))
        return (values > _RANK_TOLERANCE * values[0]).sum() == known.sum()

    # Disagreement raises the rank, so it is also taken for outputs that agree with some masses.
    probe = np.random.default_rng(0).uniform(1, 2, (1, len(scale))).astype(probs.dtype)
    agreeing = (inside * probe).sum(1) / jnp.maximum((domain * probe).sum(1), 1)
    masses = scale * jnp.linalg.pinv(system(probs), rtol=_RANK_TOLERANCE)[:, -1]
    return masses, has_full_rank(probs) & has_full_rank(agreeing)
