"""A tree of classifiers, each of which splits one column of its parent, gives the chain rule.

Such classifiers cannot disagree, so no chain need be solved. The `mean` rule does the work on the
columns, in two calls. A *run* is a set, or consecutive columns of one classifier that name classes.
The first call finds each run's probability. The second takes the runs as classifiers, and weighs
each by the product of the probabilities on its path from the root.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ctmc_jax._ensemble.coverage import Coverage
from ctmc_jax._ensemble.evidence import Evidence
from ctmc_jax._ensemble.layout import Layout
from ctmc_jax._ensemble.masses import Masses
from ctmc_jax._ensemble.rules.outcome import Merged
from ctmc_jax._ensemble.rules.pooling import pool
from ctmc_jax._linalg import Cost, Executor, Groups, Scaled, accurate, map_rows, masks, offsets

# A run lighter than this may count as a mask beside the heaviest. The 64 is to spare.
_LOWEST_LOG_MASS = 64 - masks.RESOLUTION_OF_WEIGHTS


class Tree(NamedTuple):
    """Index tables. A *step* is one of the sets that a classifier lies under.

    Attributes:
        to_runs: The classifiers, with the runs as their classes.
        from_runs: The runs as classifiers. A set has the weight 0, so any of its classes will do.
    """

    to_runs: Layout
    from_runs: Layout
    run_classifier: Groups
    run_is_set: np.ndarray
    step_run: Groups
    step_classifier: Groups


@functools.lru_cache(maxsize=64)
def tree_of(coverage: Coverage) -> Tree | None:
    """The tables, or `None` if the coverage is no tree."""
    sizes = [np.bincount(columns) for _, columns in coverage._entries]
    widths, size = np.array(list(map(len, sizes)), np.int32), np.concatenate(sizes)
    owner, target = np.repeat(np.arange(len(widths)), widths), np.concatenate(coverage._indices)
    firsts, is_set = offsets(size)[:-1], size > 1
    below = {frozenset(own.tolist()): k for k, own in enumerate(coverage._indices)}
    sets = {frozenset(target[firsts[c] :][: size[c]].tolist()): c for c in np.flatnonzero(is_set)}
    everything = frozenset(range(coverage.num_classes))
    distinct = len(below) == len(widths) == is_set.sum() + 1
    if not distinct or widths.min() < 2 or below.keys() != {everything, *sets}:
        return None

    starts = np.diff(np.where(is_set, -1 - np.arange(len(size)), owner), prepend=len(widths)) != 0
    run = (starts.cumsum() - 1).astype(np.int32)
    paths: dict[int, list[int]] = {below[everything]: []}
    for own in sorted(sets, key=len, reverse=True):
        paths[below[own]] = [*paths[owner[sets[own]]], run[sets[own]]]
    steps = [paths[k] for k in range(len(widths))]
    return Tree(
        to_runs=Layout.of(widths, run),
        from_runs=Layout.of(np.bincount(run).astype(np.int32), target[firsts]),
        run_classifier=Groups(owner[starts].astype(np.int32), len(widths)),
        run_is_set=is_set[starts],
        step_run=Groups(np.concatenate(steps).astype(np.int32), int(starts.sum())),
        step_classifier=Groups.of_sizes(np.array(list(map(len, steps)))),
    )


def merge_tree(
    tree: Tree,
    evidence: Evidence,
    shapes: Merged,
    otherwise: Callable[[Evidence], Merged],
    backend: str,
) -> Merged:
    """The `ctmc` rule's result. `otherwise` gives derivatives, and the rows that are not plain."""

    def run(executor: Executor, rows: Evidence) -> tuple[Merged, bool]:
        if executor.order:  # The kernel has no derivative of the mean, and XLA's is slower.
            return otherwise(rows), True
        merged, plain = _chain_rule(tree, dataclasses.replace(rows, weights=None), backend)
        if rows.weights is not None:
            logs = Masses.of(rows.weights).logarithm()
            plain &= logs.max(-1) - logs.min(-1) < masks.RESOLUTION_OF_WEIGHTS

        def mended() -> Merged:
            pick = functools.partial(jax.vmap(jnp.where), plain)
            return jax.tree.map(pick, merged, otherwise(rows))

        return lax.cond(plain.all(), lambda: merged, mended), True

    # This map hides shards and `vmap`, which would run both branches. Inner ones make the blocks.
    batch_axes = jax.tree.leaves(evidence)[0].ndim - 1
    return map_rows(run, evidence, batch_axes=batch_axes, outputs=shapes, cost=lambda: Cost(1))


def _chain_rule(tree: Tree, evidence: Evidence, backend: str) -> tuple[Merged, jax.Array]:
    """The result, and the rows in which it holds: where no run of some mass is switched off."""
    runs = pool("mean", tree.to_runs, dataclasses.replace(evidence, initial=None), False, backend)
    log_probs = runs.log_probs + math.log(tree.run_classifier.count)
    log_relevances = tree.step_classifier.sum(tree.step_run.spread(log_probs, -1), -1)
    log_masses = log_probs + tree.run_classifier.spread(log_relevances, -1)
    temperature = evidence.temperature
    by_run = Evidence(
        logits=evidence.logits or [accurate.log(part) for part in evidence.probs or []],
        temperature=None if temperature is None else tree.run_classifier.spread(temperature, -1),
        bias=evidence.bias,
        weights=Scaled(log=jnp.where(tree.run_is_set[None], -jnp.inf, log_masses)),
        initial=evidence.initial,
    )
    merged = pool("mean", tree.from_runs, by_run, False, backend)
    valid = merged.prediction[..., None] >= 0
    off = log_masses < _LOWEST_LOG_MASS
    # A start may lie wholly in a run of no mass, which the second call would refuse.
    lost = off if evidence.initial is not None else off & (log_masses > -jnp.inf)
    relevance = jnp.where(valid, accurate.exp(log_relevances), jnp.nan)
    return merged._replace(relevance=relevance), ~lost.any(-1)
