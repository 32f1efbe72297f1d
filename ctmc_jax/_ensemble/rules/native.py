"""The kernel's routine for an ensemble, and the map over rows of each rule that it has."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ctmc_jax._ensemble.evidence import Evidence
from ctmc_jax._ensemble.layout import Layout
from ctmc_jax._ensemble.rules.outcome import Merged, row_shapes
from ctmc_jax._ensemble.softmax import tempered
from ctmc_jax._linalg import (
    Arrays,
    Cost,
    Executor,
    Field,
    IndexTable,
    Scaled,
    call,
    executor,
    map_rows,
    offsets,
    tables,
)

# In the order of `Rule` in csrc/batch/job.h.
_RULES = "ctmc", "mean", "m-mean", "prod", "m-prod"
_OUTPUTS = Field.PROBS, Field.LOG_PROBS, Field.PREDICTION, Field.RELEVANCE, Field.STATUS


def run_rule(
    rule: str,
    on_xla: Callable[[Executor, Evidence], tuple[Merged, Any]],
    cost: Callable[[], Cost],
    layout: Layout,
    evidence: Evidence,
    hard: bool,
    backend: str,
) -> Merged:
    """Runs a rule in the kernel or else `on_xla`, which also differentiates all but `ctmc`."""
    if hard:  # The top class is piecewise constant, so only the weights and the start can move it.
        fixed = jax.lax.stop_gradient(evidence)
        evidence = dataclasses.replace(fixed, weights=evidence.weights, initial=evidence.initial)

    def merge(executor: Executor, rows: Evidence) -> tuple[Merged, Any]:
        if not executor.native:
            return on_xla(executor, rows)
        if executor.order > 1:  # The kernel has only a first derivative by the temperature.
            rows = tempered(layout, rows, hard)
        return Merged(*routine(rule, layout, hard)(rows, _roles(rows), _OUTPUTS)), True

    first = jax.tree.leaves(evidence)[0]
    return map_rows(
        merge,
        evidence,
        batch_axes=first.ndim - 1,
        outputs=Merged._make(row_shapes(layout, first.dtype)),
        cost=cost,
        kernel_orders=math.inf if rule == "ctmc" else 1,
        backend=backend,
        factors=(evidence.probs, evidence.weights and evidence.weights.factor),
    )


@functools.lru_cache(maxsize=64)
def routine(rule: str, layout: Layout, hard: bool) -> call.Routine:
    """csrc/ensemble/ctmc.h defines the state and the forcing."""
    classes, columns = layout.column_class.count, int(layout.widths.sum())
    rows = {
        **dict.fromkeys([Field.PROBS, Field.LOG_PROBS, Field.START_FORCING], (classes,)),
        **dict.fromkeys([Field.FORCING, Field.WEIGHT_FORCING], (columns,)),
        **dict.fromkeys([Field.PREDICTION, Field.STATUS], ()),
        Field.RELEVANCE: layout.widths.shape,
        Field.STATE: (1 + classes + len(layout.widths),),
    }
    forcing = functools.partial(_forcing, layout)
    return call.Routine("ensemble", _plan(rule, layout, hard), rows, _coefficients, forcing)


def _roles(evidence: Evidence) -> Evidence:
    def parts(arrays: list[Array] | None, field: Field) -> list[call.Role] | None:
        firsts = np.cumsum([0, *(array.shape[-1] for array in arrays or [])])[:-1]
        return [call.Role(field, first) for first in firsts.tolist()] or None

    return Evidence(
        logits=parts(evidence.logits, Field.LOGS),
        probs=parts(evidence.probs, Field.VALUES),
        temperature=call.Role(Field.TEMPERATURE),
        bias=call.Role(Field.BIAS),
        covered=call.Role(Field.COVERED),
        weights=call.WEIGHTS,
        initial=call.INITIAL,
    )


def _coefficients(evidence: Evidence) -> Arrays:
    given, bias = jnp.concatenate(evidence.logits or evidence.probs or [], -1), evidence.bias
    # A probability that is not covered, or is switched off, may hold anything.
    scaled = Scaled(log=given) if evidence.logits else Scaled(jnp.where(abs(given) < 2, given, 0))
    odds = scaled.coefficient()
    others = {Field.WEIGHT_FORCING: evidence.weights, Field.START_FORCING: evidence.initial}
    return {
        Field.FORCING: odds if bias is None else odds * Scaled(log=bias).coefficient(),
        **{kind: each.coefficient() for kind, each in others.items() if each},
    }


def _forcing(layout: Layout, state: Array, d: Arrays) -> Arrays:
    owner = layout.column_classifier
    sink, classes, classifiers = jnp.split(state, [1, 1 + layout.column_class.count], -1)
    flows = {
        Field.FORCING: lambda dc: owner.spread(classifiers, -1) * dc,
        Field.WEIGHT_FORCING: lambda dc: (
            layout.column_class.spread(classes, -1) * owner.spread(dc, -1)
        ),
        Field.START_FORCING: lambda dc: sink * dc,
    }
    return {kind: flows[kind](dc) for kind, dc in d.items()}


def _plan(rule: str, layout: Layout, hard: bool) -> IndexTable:
    """The tables that `ensemble_job` reads in csrc/ffi/checks.cc."""
    classes, cells = layout.column_class.ids, layout.column_cell.ids
    columns, atoms = np.arange(len(cells)), layout.cell_atom.count
    starts = (np.diff(cells, prepend=-1) != 0) | (np.diff(classes, prepend=-1) != 1)
    places = columns - np.maximum.accumulate(columns * starts)
    runs = np.flatnonzero(places % executor.LONGEST_RUN == 0)
    first_run = np.searchsorted(runs, offsets(layout.widths))
    first_cell = offsets(np.bincount(layout.cell_classifier.ids))
    if rule == "ctmc":
        position = layout.pattern.plan.position
        chain, numbers, terms = tables.of_pattern(layout.pattern)
    else:
        position = np.arange(1, atoms + len(layout.widths) + 1)
        chain, numbers, terms = (
            position[:0],
            2 * layout.column_cell.count,
            layout.column_class.count,
        )
    long_runs = len(cells) > executor.LONG_RUN * len(runs)
    held = tables.Held.of(numbers + len(cells), max(terms, np.diff(first_run).max()), long_runs)
    sizes = [*held, False, 1], [_RULES.index(rule), hard, len(position) + 1]
    firsts = first_run, first_cell, np.append(runs, len(cells))
    positions = position[atoms:], position[layout.cell_atom.ids], position[layout.class_atom.ids]
    members = tables.packed([*sizes, *firsts, *positions, classes[runs], cells[runs]])
    return np.concatenate([members, chain], dtype=np.int32)
