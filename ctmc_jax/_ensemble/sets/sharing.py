"""Shares each set's probability among its classes, which leaves an ensemble without sets.

The shares are those of the distribution that the classifiers agree with, if there is one. Between
atoms they come from `linking.py`, or from `subtracting.py` where that is not enough. That settles
the chain on the atoms, and so each relevance ω_k. Within an atom, class i has a share in proportion
to Σ_k w_k ω_k p_k(i), over the classifiers that name it. That is also its share of the atom's mass
under the `ctmc` rule, which therefore needs no column for each entry. `tables.py` has the words,
and `trees.py` a short cut.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ctmc_jax._base.status import Status
from ctmc_jax._ensemble.evidence import Evidence
from ctmc_jax._ensemble.inputs import Inputs
from ctmc_jax._ensemble.masses import Masses
from ctmc_jax._ensemble.rules import RULES, Rule
from ctmc_jax._ensemble.rules.ctmc import merge
from ctmc_jax._ensemble.rules.outcome import Merged, row_shapes, top_class
from ctmc_jax._ensemble.sets.linking import LOG_TRACE, linked_masses, stages
from ctmc_jax._ensemble.sets.lumps import (
    Logs,
    Lumps,
    batch_first,
    computed,
    joined,
    log_sum,
    normalised,
)
from ctmc_jax._ensemble.sets.subtracting import MAX_ATOMS, subtracted_masses
from ctmc_jax._ensemble.sets.tables import SetTables, set_tables
from ctmc_jax._ensemble.sets.trees import merge_tree, tree_of
from ctmc_jax._ensemble.softmax import ClassifierOutputs, constant, read_outputs
from ctmc_jax._linalg import Cost, Executor, Scaled, accurate, last_axis_first, map_rows

# A logarithm below this links nothing, since it is more likely a mask, such as −1e4, than evidence.
_LOG_ZERO = -(2.0**11)


class _Shares(NamedTuple):
    """Logarithms, with the batch last.

    Attributes:
        columns: Each column's odds.
        cells: Each cell's odds, or NaN in a row with illegal inputs.
        within: Each class's share of its atom.
        atoms: The `ctmc` rule's result for the atoms, with the batch first.
        unique: The rows in which no share depends on `initial`.
    """

    tables: SetTables
    columns: Float[Array, "columns *batch"]
    cells: Float[Array, "cells *batch"]
    within: Float[Array, "classes *batch"]
    atoms: Merged
    unique: Bool[Array, "*batch"]


def merge_sets(inputs: Inputs, rule: Rule, backend: str) -> Merged:
    """Applies a rule to a coverage that has sets."""
    tables, evidence = _tables(inputs), inputs.evidence()
    shapes = Merged._make(row_shapes(tables.entry_layout, inputs.dtype))

    def by_shares(rows: Evidence) -> Merged:
        if rule == RULES["ctmc"]:
            merged, unique = _map_shares(_by_class, shapes, tables, rows, backend)
        else:
            entries, unique = _by_entry(tables, rows, backend)
            merged = rule.merge(tables.entry_layout, entries, rule.hard, backend)
        kept = unique | (merged.status != int(Status.OK))
        return merged._replace(status=jnp.where(kept, merged.status, int(Status.NOT_UNIQUE)))

    if rule == RULES["ctmc"] and not tables.masked and (tree := tree_of(inputs.coverage)):
        return merge_tree(tree, evidence, shapes, by_shares, backend)
    return by_shares(evidence)


def shared_outputs(inputs: Inputs) -> ClassifierOutputs:
    """Each classifier's weight, and its probability for each class that it covers in any way."""
    if not inputs.coverage._has_sets:
        return inputs.classifier_outputs()
    tables = _tables(inputs)
    return read_outputs(tables.entry_layout, _by_entry(tables, inputs.evidence(), "auto")[0])


def _tables(inputs: Inputs) -> SetTables:
    return set_tables(inputs.coverage, bool(inputs.covered))


def _map_shares(
    finish: Callable[[_Shares], Any],
    shapes: Any,
    tables: SetTables,
    evidence: Evidence,
    backend: str,
) -> tuple[Any, Bool[Array, "*batch"]]:
    """What `finish` makes of each row's shares, and whether those are unique.

    The rows go in blocks that fit a cache, and a block pays only for its own zeros.
    """

    def run(_: Executor, rows: Evidence) -> tuple[Any, bool]:
        shares = _shares(tables, rows, backend)
        return (finish(shares), shares.unique), True

    return map_rows(
        run,
        evidence,
        batch_axes=jax.tree.leaves(evidence)[0].ndim - 1,
        outputs=(shapes, jax.ShapeDtypeStruct((), bool)),
        cost=lambda: Cost(4 * (tables.entry_source.count + tables.entry_share.count)),
    )


def _by_class(shares: _Shares) -> Merged:
    """The `ctmc` rule's result for the classes."""
    atoms = shares.atoms
    valid = (atoms.status != int(Status.INVALID_INPUT))[None]
    masses = jnp.where(valid, last_axis_first(atoms.log_probs), 0)
    logs = shares.tables.class_atom.spread(masses) + shares.within
    probs = accurate.exp(logs)
    shown = batch_first([jnp.where(valid, x, jnp.nan) for x in (probs, logs)])
    prediction = jnp.where(valid[0], top_class(probs), -1).astype(jnp.int32)
    return atoms._replace(probs=shown[0], log_probs=shown[1], prediction=prediction)


def _by_entry(
    tables: SetTables, given: Evidence, backend: str
) -> tuple[Evidence, Bool[Array, "*batch"]]:
    """The evidence with a column for each entry, and the rows in which it is unique."""
    shape = jax.ShapeDtypeStruct((len(tables.entry_column.ids),), jax.tree.leaves(given)[0].dtype)
    logits, unique = _map_shares(_entry_logits, shape, tables, given, backend)
    covered = None if given.covered is None else tables.entry_column.spread(given.covered, -1)
    return Evidence([logits], covered=covered, weights=given.weights, initial=given.initial), unique


def _entry_logits(shares: _Shares) -> Float[Array, "*batch entries"]:
    tables, within = shares.tables, shares.within
    logits = tables.entry_source.spread(joined(shares.columns, shares.cells))
    logits += tables.entry_share.spread(joined(within, jnp.zeros_like(within[:1])))
    return batch_first(jnp.where(jnp.isnan(shares.cells[:1]), jnp.nan, logits))


def _shares(tables: SetTables, evidence: Evidence, backend: str) -> _Shares:
    # The block is copied out, and then transposed just once. XLA drops the other two transposes.
    transposed = batch_first(last_axis_first(computed(evidence)))
    outputs = read_outputs(tables.column_layout, transposed, resolution=np.inf)
    columns = outputs.odds.logarithm()
    in_lump, totals = normalised(columns, tables.column_lump)

    def whole(array: Array) -> Array:
        """With the whole batch. The barrier keeps XLA from folding constants for every row."""
        return jnp.broadcast_to(lax.optimization_barrier(array), (len(array), *totals.shape[1:]))

    log_weights = whole(outputs.weights.logarithm())
    covered = tables.lump_classifier.spread(log_weights > -jnp.inf)
    if outputs.covered is not None:
        covered &= tables.column_lump.any(outputs.covered)
    lumps = Lumps(tables, totals, log_weights, covered)

    initial = outputs.initial or Masses(
        None, constant(np.zeros(len(tables.class_atom.ids)), totals)
    )
    start = jnp.maximum(initial.logarithm() - initial.top(), LOG_TRACE)
    by_start, start = normalised(start, tables.class_atom)
    cells, unique = _shared_lumps(lumps, whole(start), backend)
    legal_cells = jnp.where(outputs.legal[None], cells, jnp.nan)
    on_atoms = Evidence(
        logits=[batch_first(legal_cells)],
        covered=batch_first(tables.cell_lump.spread(covered)) if tables.masked else None,
        weights=evidence.weights,
        initial=Scaled(log=batch_first(whole(initial.sum(tables.class_atom).logarithm()))),
    )
    atoms = merge(tables.cell_layout, on_atoms, False, backend)

    named, split = _named_shares(lumps, in_lump, last_axis_first(atoms.log_probs))
    within = jnp.where(tables.class_atom.spread(split), named, by_start)
    unsplit = ~split & (constant(np.bincount(tables.class_atom.ids), totals) > 1)
    unique &= ~(tables.cell_atom.spread(unsplit) & _has_mass(lumps, cells)).any(0)
    return _Shares(tables, columns, legal_cells, within, atoms, unique)


def _named_shares(
    lumps: Lumps, in_lump: Logs, masses: Logs
) -> tuple[Float[Array, "classes *batch"], Bool[Array, "atoms *batch"]]:
    """Each class's share of its atom by the columns that name it, and the atoms that have some."""
    tables, owner = lumps.tables, lumps.tables.lump_classifier
    speaks = lumps.covered & (lumps.log_odds > -jnp.inf)
    split = tables.naming_atom.any(tables.naming_lump.spread(speaks))
    named = tables.name_column.spread(in_lump)
    if np.bincount(tables.name_class.ids).max(initial=0) <= 1:
        return tables.name_class.sum(named), split
    masses = tables.cell_atom.spread(jnp.where(jnp.isnan(masses), 0, masses))
    masses = jnp.where(tables.cell_lump.spread(lumps.covered), masses, -jnp.inf)
    relevances = log_sum(masses, tables.cell_layout.column_classifier)
    flows = jnp.where(speaks, lumps.log_probs, -jnp.inf)
    flows += owner.spread(lumps.log_weights + jnp.where(relevances > -jnp.inf, relevances, 0))
    voices, _ = normalised(tables.naming_lump.spread(flows), tables.naming_atom)
    voices = tables.name_column.spread(tables.column_lump.spread(tables.naming_lump.sum(voices)))
    return log_sum(named + voices, tables.name_class), split


def _shared_lumps(lumps: Lumps, start: Logs, backend: str) -> tuple[Logs, Bool[Array, "*batch"]]:
    """Each cell's odds, and the rows in which those do not depend on `start`."""
    plan, atoms = stages(lumps.tables), len(start)

    def subtracted() -> tuple[Logs, Array]:
        masses, unique = subtracted_masses(lumps, start)
        return lumps.by_cell(masses, start), unique

    if plan is None:
        if atoms > MAX_ATOMS:
            raise ValueError(
                f"The sets can be shared only by subtraction, which is limited to {MAX_ATOMS} "
                f"groups of classes, but they form {atoms:,}. With `covered`, each named class is "
                "a group. Add a classifier that names the classes that none does."
            )
        return subtracted()
    cells = lumps.by_cell(linked_masses(lumps, start, backend), start)
    everywhere, positive = jnp.ones_like(start[0], bool), lumps.log_odds > _LOG_ZERO
    if not plan:
        return cells, everywhere

    def find_unlinked() -> Array:
        """The rows in which a relevant classifier's cells depend on the start, or on a mask."""
        zeroed = dataclasses.replace(lumps, log_odds=jnp.where(positive, lumps.log_odds, -jnp.inf))
        shifted = start + constant(np.random.default_rng(0).uniform(-2, 2, atoms), start)
        guide = linked_masses(zeroed, shifted, backend)
        moved = zeroed.by_cell(guide, shifted)
        differ = ~jnp.isclose(cells, moved, rtol=1e-5, atol=1e-3)
        owner = lumps.tables.cell_layout.column_classifier
        relevant = owner.spread(owner.any(lumps.tables.cell_atom.spread(guide > _LOG_ZERO)))
        return (differ & relevant & _has_mass(lumps, jnp.maximum(cells, moved))).any(0)

    # Only a zero can break a link of the plan.
    broken = ~(lumps.covered & positive).all(0)
    unlinked = broken & lax.cond(broken.any(), find_unlinked, lambda: ~everywhere)
    if atoms > MAX_ATOMS:
        return cells, ~unlinked
    mended, unique = lax.cond(unlinked.any(), subtracted, lambda: (cells, everywhere))
    return jnp.where(unlinked[None], mended, cells), unique | ~unlinked


def _has_mass(lumps: Lumps, cells: Logs) -> Bool[Array, "cells *batch"]:
    """The cells of sets that count, and that get some probability."""
    counted = lumps.tables.cell_lump.spread(lumps.covered)
    counted &= constant(lumps.tables.cell_is_set, counted)
    return counted & (cells > _LOG_ZERO)
