"""Chooses a fit's penalty by the log loss of rows that it was not fitted on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ctmc_jax._ensemble.fits.fit_objective import Objective, Rows, Unknowns

_FOLDS = 5
# A fold's fit only ranks the penalties, so it may stop sooner than the fit that is kept.
_TOLERANCE = 1e-4
# A clear gain exceeds its standard error by this many nats. The error alone would trust the tiny,
# even gains of sharper outputs on rows that happen to hold no mistake.
_MARGIN = 3.0


class Trial(NamedTuple):
    """A penalty, each fold's fit under it, and each row's loss under the fit that left it out."""

    penalty: float
    unknowns: list[Unknowns]
    losses: Float[np.ndarray, " used"]

    def clearly_beats(self, other: "Trial") -> bool:
        """Whether its held-out loss is lower by more than chance would make it."""
        with np.errstate(invalid="ignore"):  # An infinite loss decides nothing.
            gains = other.losses - self.losses
            return gains.sum() > _MARGIN + gains.std() * np.sqrt(len(gains))


def deal_folds(labels: Int[np.ndarray, "*batch"], used: Rows) -> list[Rows]:
    """Splits the used rows into folds as they were drawn, the same way every time.

    The folds are stratified only if the classes are balanced. Otherwise they would all share the
    sample's chance excess of each class, and held-out rows would reward a bias for learning it.
    """
    rows = np.random.default_rng(0).permutation(np.flatnonzero(used))
    if np.ptp(np.unique(labels[labels >= 0], return_counts=True)[1]) == 0:
        rows = rows[np.argsort(labels.ravel()[rows], kind="stable")]
    fold = np.full(used.size, -1)
    fold[rows] = np.arange(len(rows)) % _FOLDS
    return [fold.reshape(used.shape) == k for k in range(min(_FOLDS, len(rows)))]


def cross_validate(
    objectives: Sequence[Objective],
    folds: Sequence[Rows],
    penalties: Sequence[float],
    baseline: Float[np.ndarray, " used"],
) -> Trial:
    """The trial with the lowest held-out loss. Its penalty is infinite unless it clearly gains.

    Args:
        objectives: One for each fold.
        folds: The rows that each fold holds out.
        penalties: In rising or falling order. Each fit starts from the one before, and the search
            ends once the loss is clearly past its lowest.
        baseline: The held-out loss of each of the folds' rows, where the unknowns are 0.
    """
    used, trials = np.any(folds, axis=0), []
    unknowns = [objective.guess for objective in objectives]
    for penalty in penalties:
        fits = [
            objective.minimise(used & ~fold, penalty, start, _TOLERANCE)
            for objective, fold, start in zip(objectives, folds, unknowns, strict=True)
        ]
        unknowns = [found for found, _ in fits]
        trials.append(Trial(penalty, unknowns, np.select(folds, [x for _, x in fits])[used]))
        best = min(trials, key=lambda trial: trial.losses.sum())
        if best.clearly_beats(trials[-1]):
            break
    unchanged = Trial(np.inf, [objective.zeros for objective in objectives], baseline)
    return best if best.clearly_beats(unchanged) else unchanged
