"""The `ctmc` rule: π_i = Σ_k F_k p_k(i) / d_i, where F_k is the occupancy of classifier k."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ctmc_jax._base.status import Status
from ctmc_jax._ensemble.evidence import Evidence
from ctmc_jax._ensemble.layout import Layout
from ctmc_jax._ensemble.masses import Masses
from ctmc_jax._ensemble.rules.native import run_rule
from ctmc_jax._ensemble.rules.outcome import Merged, outcome
from ctmc_jax._ensemble.softmax import read_outputs
from ctmc_jax._linalg import Executor, Scaled, Sparse, elimination_cost, executor, limit, masks


def merge(layout: Layout, evidence: Evidence, hard: bool, backend: str) -> Merged:
    """The `ctmc` rule. With `hard`, each classifier gives all its mass to its top class."""
    cost = functools.partial(elimination_cost, Sparse(layout.pattern), 2 * int(layout.widths.sum()))
    if not executor.may_use_kernel(backend):
        cost()  # It refuses too large a program, and tracing is the time to hear that.
    on_xla = functools.partial(_on_xla, layout, hard)
    return run_rule("ctmc", on_xla, cost, layout, evidence, hard, backend)


def _on_xla(
    layout: Layout, hard: bool, executor: Executor, evidence: Evidence
) -> tuple[Merged, Any]:
    """A classifier takes no time, so its odds need no normalising: their sum cancels."""
    outputs = read_outputs(layout, evidence, hard)
    atoms = layout.cell_atom.count
    never = jnp.zeros((layout.cell_classifier.count, 1), bool)
    found = limit(
        executor,
        Sparse(layout.pattern),
        rates=_scaled(outputs.cell_weights, outputs.odds.sum(layout.column_cell)),
        start=_scaled(
            outputs.start, Masses(None, never.astype(outputs.odds.log.dtype)).only(never)
        ),
        timed=_joined(outputs.known, never),
    )
    occupancy = Masses(found.occupancy.factor[atoms:], found.occupancy.log[atoms:])
    holding = outputs.cell_weights.sum(layout.cell_atom).reciprocal()
    gains = occupancy.spread(layout.cell_classifier) * holding.spread(layout.cell_atom)
    # Read afresh, or XLA would write out the shifted logits to serve both readings.
    outputs = read_outputs(layout, lax.optimization_barrier(evidence), hard)
    probs = (outputs.odds * gains.spread(layout.column_cell)).sum(layout.column_class)
    unresolved = found.several | masks.could_matter(outputs.largest_mask, found.log_slowest)
    status = jnp.where(unresolved, int(Status.NOT_UNIQUE), int(Status.OK))
    return outcome(outputs, probs, status), found.sound


def _joined(*parts: Array) -> Array:
    [rows] = jnp.broadcast_shapes(*(x.shape[1:] for x in parts))
    return jnp.concatenate([jnp.broadcast_to(x, (len(x), rows)) for x in parts])


def _scaled(*parts: Masses) -> Scaled:
    factors = (jnp.ones_like(x.log) if x.factor is None else x.factor for x in parts)
    return Scaled(_joined(*factors), _joined(*(x.log for x in parts)))
