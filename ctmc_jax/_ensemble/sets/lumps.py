"""The classifiers' outputs summed over each lump, and the sharing of a lump among its atoms."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ctmc_jax._ensemble.masses import Masses
from ctmc_jax._ensemble.sets.tables import SetTables
from ctmc_jax._linalg import Groups, accurate, first_axis_last

Logs = Float[Array, "items *batch"]


@dataclasses.dataclass(frozen=True)
class Lumps:
    """Logarithms and masks with the whole batch, which comes last.

    Attributes:
        log_odds: The probability that its classifier gives to each lump, not yet normalised.
        log_weights: By classifier, and −∞ for one that is off.
        covered: Whether each lump counts in the row, so is covered and has a classifier that is on.
    """

    tables: SetTables
    log_odds: Float[Array, "lumps *batch"]
    log_weights: Float[Array, "classifiers *batch"]
    covered: Bool[Array, "lumps *batch"]

    @property
    def log_totals(self) -> Float[Array, "classifiers *batch"]:
        """The sum of each classifier's odds."""
        return log_sum(self.log_odds, self.tables.lump_classifier)

    @property
    def log_probs(self) -> Float[Array, "lumps *batch"]:
        """The odds, normalised."""
        return normalised(self.log_odds, self.tables.lump_classifier)[0]

    def by_cell(self, guide: Logs, start: Logs) -> Float[Array, "cells *batch"]:
        """Shares each lump's odds as `guide` does, or `start` if that gives all its atoms 0."""
        lump, atom = self.tables.cell_lump, self.tables.cell_atom
        if len(lump.ids) == lump.count:
            return self.log_odds
        shares, totals = normalised(atom.spread(computed(guide)), lump)
        by_start, _ = normalised(atom.spread(start), lump)
        shares = jnp.where(lump.spread(computed(totals)) > -jnp.inf, shares, by_start)
        return lump.spread(self.log_odds) + shares


def computed(tree: Any) -> Any:
    """Writes the arrays out. XLA vectorises nothing that it fuses into a gather or transpose."""
    return jax.tree.map(jax.lax.optimization_barrier, tree)


def batch_first(tree: Any) -> Any:
    """Transposes arrays once they are computed."""
    return first_axis_last(computed(tree))


def joined(*parts: Array) -> Array:
    """Concatenates arrays, and writes them out."""
    return computed(jnp.concatenate(parts))


def log_sum(logs: Logs, groups: Groups) -> Logs:
    """The logarithm of each group's sum."""
    return normalised(logs, groups)[1]


def normalised(logs: Logs, groups: Groups) -> tuple[Logs, Logs]:
    """Each item's share of its group, and the groups' sums. A group of zeros has shares of 0."""
    logs = computed(logs)
    top = computed(Masses(None, logs).top(groups))
    gaps = computed(logs - groups.spread(top))
    total = groups.sum(computed(accurate.exp(gaps)))
    log_total = computed(accurate.log(jnp.where(total > 0, total, 1)))
    return gaps - groups.spread(log_total), jnp.where(total > 0, top + log_total, -jnp.inf)
