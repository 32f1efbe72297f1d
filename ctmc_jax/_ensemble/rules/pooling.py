"""The rules that need no solve: means and products of the classifiers' probabilities."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from ctmc_jax._base.status import Status
from ctmc_jax._ensemble.evidence import Evidence
from ctmc_jax._ensemble.layout import Layout
from ctmc_jax._ensemble.masses import Masses
from ctmc_jax._ensemble.rules.native import run_rule
from ctmc_jax._ensemble.rules.outcome import Merged, outcome
from ctmc_jax._ensemble.softmax import ClassifierOutputs, read_outputs
from ctmc_jax._linalg import Cost, Executor

# Multiples of this are split off the logarithms in a product, so that they swamp no fraction.
_COARSE = 64


def pool(rule: str, layout: Layout, evidence: Evidence, hard: bool, backend: str) -> Merged:
    """Runs one of these rules."""

    def on_xla(_: Executor, rows: Evidence) -> tuple[Merged, bool]:
        outputs = read_outputs(layout, rows, hard)
        return normalised(outputs, _SCORES[rule](outputs), int(Status.OK)), True

    cost = Cost(4 * int(layout.widths.sum()))
    return run_rule(rule, on_xla, lambda: cost, layout, evidence, hard, backend)


def normalised(
    outputs: ClassifierOutputs, scores: Masses, status: Int[Array, "*batch"] | int
) -> Merged:
    """Normalises the scores into a result. A row of zeros becomes uniform and `NOT_UNIQUE`."""
    decided = scores.positive.any(0, keepdims=True)
    known = outputs.layout.class_atom.spread(outputs.known)
    scores = Masses(
        None if scores.factor is None else jnp.where(decided, scores.factor, 1),
        jnp.where(decided, scores.log, 0),
    ).only(decided | known)
    status = jnp.where(decided[0], status, int(Status.NOT_UNIQUE))
    return outcome(outputs, scores * scores.sum().reciprocal(), status)


def _mean(outputs: ClassifierOutputs) -> Masses:
    """Σ_k w_k p_k(i)."""
    layout = outputs.layout
    terms = outputs.probs * outputs.weights.spread(layout.column_classifier)
    return terms.sum(layout.column_class)


def _m_mean(outputs: ClassifierOutputs) -> Masses:
    """Σ_k w_k p_k(i) / d_i."""
    layout = outputs.layout
    return (outputs.probs * outputs.shares.spread(layout.column_cell)).sum(layout.column_class)


def _prod(outputs: ClassifierOutputs) -> Masses:
    """Π_k p_k(i)^(w_k / Σw), over the classifiers that cover i."""
    return _product(outputs, outputs.cell_weights * outputs.weights.sum().reciprocal())


def _m_prod(outputs: ClassifierOutputs) -> Masses:
    """Π_k p_k(i)^(w_k / d_i)."""
    return _product(outputs, outputs.shares)


def _product(outputs: ClassifierOutputs, cell_powers: Masses) -> Masses:
    layout = outputs.layout
    powers, active = (
        layout.column_cell.spread(x) for x in (cell_powers.value(), cell_powers.positive)
    )
    known = layout.class_atom.spread(outputs.known)
    possible = known & ~layout.column_class.any(active & ~outputs.odds.positive)
    odds = outputs.odds
    coarse = lax.stop_gradient(jnp.where(odds.positive, jnp.round(odds.log / _COARSE) * _COARSE, 0))
    fine = Masses(odds.factor, odds.log - coarse) * outputs.per_total
    scores = layout.column_class.sum(powers * coarse)
    scores -= Masses(None, scores).only(possible).top()
    scores += layout.column_class.sum(powers * jnp.where(odds.positive, fine.logarithm(), 0))
    return Masses(None, scores).only(possible)


_SCORES = {"mean": _mean, "m-mean": _m_mean, "prod": _prod, "m-prod": _m_prod}
