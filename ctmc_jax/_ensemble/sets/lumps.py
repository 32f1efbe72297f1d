"""The classifiers' outputs summed over each lump, and the sharing of a lump among its atoms."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ctmc_jax._ensemble.masses import Masses
from ctmc_jax._ensemble.sets.tables import SetTables
from ctmc_jax._linalg import Groups, accurate

Logs = Float[Array, "items *batch"]


@dataclasses.dataclass(frozen=True)
class Lumps:
    """Logarithms and masks with the whole batch, which comes last.

    Attributes:
        log_probs: The probability that its classifier gives to each lump.
        log_weights: By classifier, and −∞ for one that is off.
        covered: Whether each lump counts in the row, so is covered and has a classifier that is on.
    """

    tables: SetTables
    log_probs: Float[Array, "lumps *batch"]
    log_weights: Float[Array, "classifiers *batch"]
    covered: Bool[Array, "lumps *batch"]

    def by_cell(self, guide: Logs, start: Logs) -> Float[Array, "cells *batch"]:
        """Shares each lump among its atoms as `guide` does, or `start` if that gives them all 0."""
        lump, atom = self.tables.cell_lump, self.tables.cell_atom
        if len(lump.ids) == lump.count:
            return self.log_probs
        masses = atom.spread(guide)
        masses = jnp.where(lump.spread(lump.any(masses > -jnp.inf)), masses, atom.spread(start))
        return lump.spread(self.log_probs) + normalised(masses, lump)[0]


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
