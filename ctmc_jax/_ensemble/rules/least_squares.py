"""The `least-squares` rule: the logits nearest to every classifier's, up to a shift for each.

It finds the θ that minimises Σ_k w_k Σ_i (θ_i − log p_k(i) − s_k)². Run the ctmc rule on the logits
t · log p_k, and differentiate πQ = 0 by t at t = 0: the result is this problem's normal equations.
So θ is the derivative of log π there, and the usual elimination finds it. Unlike a linear solve, it
does not lose to rounding a classifier of small weight that links two of large weight.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ctmc_jax._base.status import Status
from ctmc_jax._ensemble.evidence import Evidence
from ctmc_jax._ensemble.layout import Layout
from ctmc_jax._ensemble.masses import Masses
from ctmc_jax._ensemble.rules.atoms import atom_evidence, atom_layout
from ctmc_jax._ensemble.rules.ctmc import merge
from ctmc_jax._ensemble.rules.outcome import Merged, row_shapes
from ctmc_jax._ensemble.rules.pooling import normalised
from ctmc_jax._ensemble.softmax import read_outputs
from ctmc_jax._linalg import Cost, accurate, map_rows

# The error is a few roundings of the largest logarithm. Past this many, a logit is a mask.
_COARSEST_ROUNDING = 2.0**-10


def least_squares(layout: Layout, evidence: Evidence, hard: bool, backend: str) -> Merged:
    """The `least-squares` rule.

    A class that an active classifier rules out gets 0, and the others are fitted without it.
    """
    first = jax.tree.leaves(evidence)[0]
    return map_rows(
        lambda _, rows: (_fit(layout, rows, hard, backend), True),
        evidence,
        batch_axes=first.ndim - 1,
        outputs=Merged._make(row_shapes(layout, first.dtype)),
        cost=lambda: Cost(4 * int(layout.widths.sum())),
    )


def _fit(layout: Layout, evidence: Evidence, hard: bool, backend: str) -> Merged:
    eps = float(jnp.finfo(jax.tree.leaves(evidence)[0].dtype).eps)
    outputs = read_outputs(layout, evidence, hard, min(_COARSEST_ROUNDING / eps, 2.0**33))
    owner, cell, probs = layout.column_classifier, layout.column_cell, outputs.probs
    dtype, masked = probs.log.dtype, outputs.covered is not None
    active = cell.spread(outputs.cell_weights.positive)
    ruled_out = layout.column_class.any(active & ~probs.positive)
    live = ~ruled_out & layout.class_atom.spread(outputs.known)
    fitted = layout.column_class.spread(live)
    fitted = fitted if outputs.covered is None else fitted & outputs.covered

    counts = cell.sum(fitted.astype(dtype))
    sizes = layout.cell_classifier.sum(counts)
    per_size = 1 / jnp.maximum(sizes, 1)
    logs = jnp.where(fitted & probs.positive, probs.logarithm(), 0)
    centred = jnp.where(fitted, logs - owner.spread(owner.sum(logs) * per_size), 0)
    weights = outputs.weights.only(sizes > 0)

    def solve(logits: Float[Array, "cells *batch"], initial: Masses) -> tuple[Array, Array]:
        """The ctmc rule on the atoms: log π, with −∞ in an invalid row, and the status."""
        given = atom_evidence(outputs, Masses(None, logits), weights, initial)
        merged = merge(atom_layout(layout, masked), given, False, backend)
        return jnp.where(merged.log_probs > -jnp.inf, merged.log_probs, -jnp.inf).T, merged.status

    members = layout.class_atom.sum(live.astype(dtype))
    even = Masses(None, accurate.log(members))
    tilt = cell.sum(centred) / jnp.maximum(counts, 1)
    _, atom_logits, status = jax.jvp(lambda z: solve(z, even), [accurate.log(counts)], [tilt], True)
    shifts = layout.cell_classifier.sum(counts * layout.cell_atom.spread(atom_logits))
    shares = cell.spread(outputs.shares.value())
    terms = shares * (centred + owner.spread(shifts * per_size))
    scores = Masses(None, layout.column_class.sum(terms)).only(live)

    # Unlinked parts get their masses from one more solve. Its classifiers all agree with the
    # scores, so it keeps the ratios within each part, and gives the part its mass under `initial`.
    by_atom = scores.sum(layout.class_atom)
    masses, _ = solve(by_atom.spread(layout.cell_atom).logarithm(), outputs.start.only(members > 0))
    rescaling = (Masses(None, masses) * by_atom.reciprocal()).logarithm()
    rescaling = jnp.where(status[None] == int(Status.NOT_UNIQUE), rescaling, 0)
    scores *= Masses(None, rescaling).spread(layout.class_atom)

    return normalised(outputs, scores, status)
