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
        masses = atom.spread(guide)
        masses = jnp.where(lump.spread(lump.any(masses > -jnp.inf)), masses, atom.spread(start))
        return lump.spread(self.log_odds) + normalised(masses, lump)[0]


def batch_first(tree: Any) -> Any:
    """Transposes arrays once they are computed. Fused into that, no arithmetic is vectorised."""
    return first_axis_last(jax.tree.map(jax.lax.optimization_barrier, tree))


def joined(*parts: Array) -> Array:
    """Concatenates arrays at once. Fused into a gather, they would be computed entry by entry."""
    return jax.lax.optimization_barrier(jnp.concatenate(parts))


def log_sum(logs: Logs, groups: Groups) -> Logs:
    """The logarithm of each group's sum."""
    return Masses(None, logs).sum(groups).logarithm()


def normalised(logs: Logs, groups: Groups) -> tuple[Logs, Logs]:
    """Each item's share of its group, and the groups' sums. A group of zeros has shares of 0."""
    total = Masses(None, logs).sum(groups)
    some = total.factor > 0
    log_factor = accurate.log(jnp.where(some, total.factor, 1))
    shares = logs - groups.spread(total.log) - groups.spread(log_factor)
    return shares, jnp.where(some, total.log + log_factor, -jnp.inf)
