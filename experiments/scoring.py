"""Scoring ensembles of a run's members under every rule, and tabulating that over seeds."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

import ctmc_jax as cj
from ctmc_jax._report.figure import new_figure
from ctmc_jax._report.table import Table
from experiments.data.dataset import Dataset, Rows
from experiments.errors import UsageError
from experiments.report import spread
from experiments.store import Store

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BASELINES = ("vote", "mean", "m-mean", "prod", "m-prod")
RULES = ("ctmc", *BASELINES, "trace", "cross-entropy", "least-squares")

# One seed's measurements: errors, that of calibration too, in percent, and the log loss in nats.
Scores = dict[str, float]
# A member's logits, by split.
Logits = Mapping[str, np.ndarray]


@dataclasses.dataclass
class Scoreboard:
    """Named ensembles drawn from one pool of classifiers, and their scores so far.

    Attributes:
        ensembles: For each name, positions in the pool.
        rules: The rules to score.
    """

    ensembles: Mapping[str, Sequence[int]]
    rules: Sequence[str]
    scores: dict[str, dict[str, list[Scores]]] = dataclasses.field(default_factory=dict)
    general: list[Scores] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        check_rules(self.rules)

    def add_seed(
        self,
        coverage: cj.Coverage,
        logits: Sequence[np.ndarray],
        general: np.ndarray,
        labels: Rows,
        store: Store,
    ) -> None:
        """Scores the next seed's pool and general classifier. The store keeps each score."""
        seed, joined = len(self.general), np.hstack(logits)
        self.general.append(measure(cj.Coverage([coverage.classes]), [general], labels, "mean"))

        def score(members: Sequence[int], rule: str, _: Path) -> Scores:
            # A weight of 0 leaves a classifier out, and saves compiling for each ensemble.
            weights = np.isin(range(len(logits)), members).astype(np.float32)
            return measure(coverage, joined, labels, rule, weights=weights)

        for (name, members), rule in itertools.product(self.ensembles.items(), self.rules):
            compute = functools.partial(score, members, rule)
            kept = store.keep(f"seed-{seed}/scores/{name}/{rule}", compute)
            scores = {metric: value.item() for metric, value in kept.items()}
            self.scores.setdefault(name, {}).setdefault(rule, []).append(scores)

    def errors(self, name: str, rule: str, metric: str = "top1") -> np.ndarray:
        """One value a seed."""
        return np.array([scores[metric] for scores in self.scores[name][rule]])

    def general_errors(self, metric: str = "top1") -> np.ndarray:
        """The general classifier's, one value a seed."""
        return np.array([scores[metric] for scores in self.general])

    def tables(self) -> dict[str, Table]:
        """Top-1 and top-5 error, with a row for each rule and a column for each ensemble."""
        seeds = len(self.general)
        repeats = f"mean ± standard deviation of {seeds} seeds" if seeds > 1 else "one seed"
        tables = {}
        for metric, title in (("top1", "Top-1"), ("top5", "Top-5")):
            rows = [
                [rule, *(spread(self.errors(name, rule, metric)) for name in self.ensembles)]
                for rule in self.rules
            ]
            if {"ctmc", *BASELINES} <= set(self.rules):
                leads = (spread(self._lead(name, metric)) for name in self.ensembles)
                rows.append(["ctmc's lead over the paper's baselines", *leads])
            general = spread(self.general_errors(metric))
            tables[metric] = Table(
                f"{title} test error in %, {repeats}. One general classifier: {general}",
                ["rule", *self.ensembles],
                rows,
            )
        return tables

    def figure(self) -> "Figure":
        """Top-1 error with a panel for each ensemble. A mark is a seed."""
        figure = new_figure(2 + 1.6 * len(self.ensembles), 1.2 + 0.25 * len(self.rules))
        panels = figure.subplots(1, len(self.ensembles), sharex=True, sharey=True, squeeze=False)[0]
        for axes, name in zip(panels, self.ensembles, strict=True):
            for row, rule in enumerate(self.rules):
                errors = self.errors(name, rule)
                axes.barh(row, errors.mean(), color="C1" if rule == "ctmc" else "0.75")
                axes.plot(errors, np.full(len(errors), row), "k|", markersize=5)
            axes.axvline(self.general_errors().mean(), color="C0", linestyle="--", linewidth=1)
            axes.set_title(name, fontsize="medium")
        panels[0].set_yticks(range(len(self.rules)), self.rules)
        panels[0].invert_yaxis()
        figure.supxlabel("top-1 test error, % (dashed: one general classifier)", fontsize="medium")
        return figure

    def measurements(self) -> dict[str, Any]:
        """Every score, seed by seed."""
        return {"general": self.general, "ensembles": self.scores}

    def _lead(self, name: str, metric: str) -> np.ndarray:
        best = np.min([self.errors(name, rule, metric) for rule in BASELINES], axis=0)
        return best - self.errors(name, "ctmc", metric)


def check_rules(rules: Sequence[str]) -> None:
    """Refuses, before anything is trained, a rule that does not exist."""
    if unknown := set(rules) - set(RULES):
        raise UsageError(f"Unknown rule {min(unknown)!r}. Use some of {', '.join(RULES)}.")


def check_connected(coverage: cj.Coverage, ensembles: Mapping[str, Sequence[int]]) -> None:
    """Refuses, before anything is trained, an ensemble that CTMC could not combine."""
    for name, members in ensembles.items():
        try:
            parts = len(coverage.subset(members).components)
        except ValueError as error:
            raise UsageError(f"In ensemble {name!r}: {error}") from error
        if parts > 1:
            raise UsageError(
                f"Ensemble {name!r} falls into {parts} parts that share no class, but must be "
                "connected. Add a classifier that overlaps them."
            )


def weightings(
    coverage: cj.Coverage, pool: Sequence[Logits], dataset: Dataset, rule: str
) -> dict[str, dict[str, ArrayLike]]:
    """Options for `combine`: equal weights, and what can be learnt from the validation rows."""
    logits, labels = [each["validation"] for each in pool], dataset.validation.labels
    fitted = cj.fit(coverage, labels, logits=logits, rule=rule, regularisation=1)
    return {
        "plain": {"weights": np.ones(len(pool), np.float32)},
        "F1-weighted": {"weights": cj.reliability(coverage, labels, logits=logits)},
        "fitted": {"weights": fitted.weights, "temperature": fitted.temperature},
    }


def measure(
    coverage: cj.Coverage,
    logits: Sequence[np.ndarray] | np.ndarray,
    labels: Rows,
    rule: str,
    **options: Any,
) -> Scores:
    """Combines and scores. `options` go to `combine`."""
    return scores_of(cj.combine(coverage, logits=logits, rule=rule, **options), labels)


def scores_of(result: cj.Combination, labels: Rows) -> Scores:
    """The scores of what `combine` gave."""
    score = cj.score(result, labels)
    return {
        "top1": round(100 * float(score.top1_error), 3),
        "top5": round(100 * float(score.top5_error), 3),
        "log_loss": round(float(score.log_loss), 4),
        "calibration": round(100 * float(score.calibration_error), 3),
        "not_converged": int(np.sum(result.status == cj.Status.NOT_CONVERGED)),
    }
