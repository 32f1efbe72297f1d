"""The `ctmc` rule as the XLA executor runs it. Only the reduced chain needs wide numbers."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from ctmc_jax._base.status import Status
from ctmc_jax._linalg.evidence import Evidence
from ctmc_jax._linalg.groups import Groups, pairs
from ctmc_jax._linalg.layout import Layout
from ctmc_jax._linalg.masses import Masses
from ctmc_jax._linalg.outcome import outcome
from ctmc_jax._linalg.scaled import Scaled
from ctmc_jax._linalg.softmax import read_outputs
from ctmc_jax._linalg.xla import chain, straight
from ctmc_jax._linalg.xla.blocks import Method
from ctmc_jax._linalg.xla.wide import Wide

_MOST_OVERLAPS = 2**17


def is_small(layout: Layout) -> bool:
    """Whether the chain on the classifiers is solved in a straight line, with no hard rows."""
    few = layout.cell_classifier.count <= straight.MOST_STATES
    return few and _overlaps(layout) <= _MOST_OVERLAPS


def footprint(layout: Layout) -> int:
    """Roughly how many numbers one row holds at once. Raises if the plan is past a limit."""
    columns = 2 * int(layout.widths.sum())
    if is_small(layout):
        return columns + _overlaps(layout) + 4 * layout.cell_classifier.count**2
    return columns + chain.footprint(layout.pattern, layout.pattern.size)


def kernel(
    layout: Layout, hard: bool, method: Method, evidence: Evidence
) -> tuple[tuple[Array, ...], Bool[Array, " rows"]]:
    """π_i = Σ_k F_k p_k(i) / d_i, where F_k is the occupancy of classifier k.

    A classifier takes no time, so its odds need no normalising: their sum cancels in F_k p_k(i).
    """
    outputs = read_outputs(layout, evidence, hard)
    rows = outputs.odds.log.shape[0]

    def wide(masses: Masses) -> Wide:
        return method.number.of_scaled(Scaled(masses.factor, masses.log)).transposed()

    odds = outputs.odds.sum(layout.column_cell)
    cells = wide(odds.only(odds.positive) if outputs.odds.factor is None else odds)
    weights = wide(outputs.cell_weights)
    start = wide(outputs.start * outputs.start.sum().reciprocal())
    holding = weights.sum(layout.cell_atom).reciprocal().spread(layout.cell_atom)
    # An atom that nothing covers, or a classifier that is switched off, is no closed class.
    closed = outputs.weights.positive.T
    if is_small(layout):
        occupancy, roots = _on_classifiers(layout, cells, weights, holding, start)
        count, sound = (roots & closed).sum(0), jnp.ones(rows, bool)
    else:
        occupancy, roots, sound = _on_both(layout, cells, weights, start, method.plain)
        atoms = layout.cell_atom.count
        count = (roots[:atoms] & outputs.known.T).sum(0) + (roots[atoms:] & closed).sum(0)

    shares = _masses(occupancy.spread(layout.cell_classifier) * holding)
    # Read afresh, or XLA would write out the shifted logits to serve both readings.
    outputs = read_outputs(layout, lax.optimization_barrier(evidence), hard)
    probs = (outputs.odds * shares.spread(layout.column_cell)).sum(layout.column_class)
    status = jnp.where(count > 1, int(Status.NOT_UNIQUE), int(Status.OK))
    return outcome(outputs, probs, status), sound


def _on_both(layout: Layout, cells: Wide, weights: Wide, start: Wide, plain: bool) -> chain.Limit:
    """Solves `layout.pattern`, and keeps the occupancy of the classifiers."""
    atoms, classifiers, join = start.shape[0], layout.cell_classifier.count, cells.concatenate
    limit = chain.limit(
        layout.pattern,
        rates=join([_by_row(weights, cells), cells]),
        start=_by_row(join([start, start.full(0, classifiers)]), cells),
        time=_by_row(join([start.full(1, atoms), start.full(0, classifiers)]), cells),
        plain=plain,
    )
    return limit._replace(occupancy=limit.occupancy[atoms:])


def _on_classifiers(
    layout: Layout, cells: Wide, weights: Wide, holding: Wide, start: Wide
) -> tuple[Wide, Bool[Array, "classifiers rows"]]:
    """Solves the chain that goes from classifier k to l at the rate Σ_i p_k(i) w_l a_li / d_i."""
    owner, (leaving, entering, by_rate) = layout.cell_classifier, _detours(layout)
    shares = weights * holding
    rates = (cells.spread(leaving) * shares.spread(entering)).sum(by_rate)
    return straight.limit(
        rates.reshape(owner.count, owner.count),
        start=(start.spread(layout.cell_atom) * shares).sum(owner),
        time=(cells * holding).sum(owner),
    )


@functools.lru_cache(maxsize=64)
def _detours(layout: Layout) -> tuple[Groups, Groups, Groups]:
    """Each pair of cells in one atom, by its first cell, its second, and its two classifiers."""
    owner = layout.cell_classifier
    first, second = pairs(np.asarray(layout.cell_atom.ids))
    by_rate = Groups(owner.ids[first] * owner.count + owner.ids[second], owner.count**2)
    return Groups(first, len(owner.ids)), Groups(second, len(owner.ids)), by_rate


def _overlaps(layout: Layout) -> int:
    return int(np.square(np.bincount(layout.cell_atom.ids)).sum())


def _by_row(numbers: Wide, like: Wide) -> Wide:
    """With the whole batch. The barrier keeps XLA from folding constants for every row."""
    shape = numbers.shape[0], like.shape[-1]
    return lax.optimization_barrier(numbers).map(lambda array: jnp.broadcast_to(array, shape))


def _masses(numbers: Wide) -> Masses:
    """The same numbers, with the batch first."""
    factor = numbers.mantissa - jnp.minimum(lax.stop_gradient(numbers.mantissa), 0)
    return Masses(factor.T, numbers.exponent.T * math.log(2))
