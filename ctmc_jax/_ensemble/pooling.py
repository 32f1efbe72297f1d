"""The rules that need no solve: means and products of the classifiers' probabilities."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from ctmc_jax._base.status import Status
from ctmc_jax._linalg.evidence import Evidence
from ctmc_jax._linalg.layout import Layout
from ctmc_jax._linalg.masses import Masses
from ctmc_jax._linalg.outcome import outcome, row_shapes
from ctmc_jax._linalg.rows import map_rows
from ctmc_jax._linalg.softmax import ClassifierOutputs, read_outputs
from ctmc_jax._linalg.solve import Merged


def pool(
    score: Callable[[ClassifierOutputs], Masses],
    layout: Layout,
    evidence: Evidence,
    hard: bool,
    backend: str,
) -> Merged:
    """Runs the rule whose unnormalised score of each class is `score(outputs)`."""

    def kernel(_: object, rows: Evidence) -> tuple[Merged, Array]:
        outputs = read_outputs(layout, rows, hard)
        merged = normalised(outputs, score(outputs), int(Status.OK))
        return merged, jnp.ones_like(merged.status, bool)

    # Under `map_rows`, a CPU takes the rows in blocks that fit its cache.
    first = jax.tree.leaves(evidence)[0]
    return map_rows(
        kernel,
        evidence,
        batch_axes=first.ndim - 1,
        outputs=Merged._make(row_shapes(layout, first.dtype)),
        footprint=4 * int(layout.widths.sum()),
        plain_first=False,
        backend=backend,
    )


def normalised(
    outputs: ClassifierOutputs, scores: Masses, status: Int[Array, "*batch"] | int
) -> Merged:
    """Normalises the scores into a result. A row of zeros becomes uniform and `NOT_UNIQUE`."""
    decided = scores.positive.any(-1, keepdims=True)
    known = outputs.layout.class_atom.spread(outputs.known, -1)
    scores = Masses(
        None if scores.factor is None else jnp.where(decided, scores.factor, 1),
        jnp.where(decided, scores.log, 0),
    ).only(decided | known)
    status = jnp.where(decided[..., 0], status, int(Status.NOT_UNIQUE))
    return Merged(*outcome(outputs, scores * scores.sum().reciprocal(), status))


def mean(outputs: ClassifierOutputs) -> Masses:
    """Σ_k w_k p_k(i)."""
    layout = outputs.layout
    terms = outputs.probs * outputs.weights.spread(layout.column_classifier)
    return terms.sum(layout.column_class)


def m_mean(outputs: ClassifierOutputs) -> Masses:
    """Σ_k w_k p_k(i) / d_i."""
    layout = outputs.layout
    return (outputs.probs * outputs.shares.spread(layout.column_cell)).sum(layout.column_class)


def prod(outputs: ClassifierOutputs) -> Masses:
    """Π_k p_k(i)^(w_k / Σw), over the classifiers that cover i."""
    return _product(outputs, outputs.cell_weights * outputs.weights.sum().reciprocal())


def m_prod(outputs: ClassifierOutputs) -> Masses:
    """Π_k p_k(i)^(w_k / d_i)."""
    return _product(outputs, outputs.shares)


def _product(outputs: ClassifierOutputs, cell_powers: Masses) -> Masses:
    layout, probs = outputs.layout, outputs.probs
    powers, active = (
        layout.column_cell.spread(x, -1) for x in (cell_powers.value(), cell_powers.positive)
    )
    logs = powers * jnp.where(probs.positive, probs.logarithm(), 0)
    logs = layout.column_class.sum(jnp.where(active & ~probs.positive, -jnp.inf, logs), -1)
    return Masses(None, logs).only(layout.class_atom.spread(outputs.known, -1))
