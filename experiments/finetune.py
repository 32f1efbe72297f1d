"""Fine-tuning specialists through the ensemble, against other ways to spend the same budget."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import ctmc_jax as cj
from ctmc_jax._report.figure import new_figure
from ctmc_jax._report.table import Table
from experiments import specialists
from experiments.config import Experiment
from experiments.data.dataset import Dataset
from experiments.data.loading import Data
from experiments.errors import require
from experiments.members import Member, Recipe
from experiments.report import Report, spread
from experiments.scoring import Scores, measure
from experiments.store import Store
from experiments.tuning import ALONE, Tuning

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GENERAL = "general"
_PLAIN, _FITTED = "no fine-tuning", "weights and temperatures only"
_LABELS = {
    ALONE: "each member alone",
    "m-mean": "through m-mean",
    "ctmc": "through CTMC",
    _GENERAL: "general, trained further",
}

# A learning rate and a strength of mixup.
Setting = tuple[float, float]
# For an ensemble's size and a way to spend the budget, a record for each seed.
Results = Mapping[int, Mapping[str, Sequence[dict[str, Any]]]]


@dataclasses.dataclass(frozen=True)
class Config:
    """The protocol. Its members start as those of `specialists`, which --members-from copies.

    Attributes:
        count: Specialists on the ring.
        size: Classes a specialist.
        subsets: The ensembles, of different sizes, each a list of specialists such as 0,5,10,15.
        steps: The budget: further steps for each specialist. The general classifier may take as
            many as an ensemble's specialists together.
        learning_rates: Peak rates to try. Each method takes the rate and the mixup that do best on
            the validation split, with the first seed and the smallest ensemble.
        mixups: Strengths of mixup to try; 0 is none.
        methods: Some of alone, m-mean, ctmc and general.
        seeds: Independent repeats of all the training.
        watched: Validation images of each class behind the curves; 0 takes all.
    """

    data: Data
    recipe: Recipe
    count: int
    size: int
    subsets: tuple[tuple[int, ...], ...]
    steps: int
    learning_rates: tuple[float, ...]
    mixups: tuple[float, ...]
    methods: tuple[str, ...] = tuple(_LABELS)
    seeds: int = 1
    watched: int = 0

    def __post_init__(self) -> None:
        specialists.check_sizes(self.start)
        specialists.check_rates(self.learning_rates)
        require(self, "steps", self.steps >= 1, "1 or more")
        require(self, "watched", self.watched >= 0, "0 or more")
        mixups = bool(self.mixups) and all(0 <= x < math.inf for x in self.mixups)
        require(self, "mixups", mixups, "one or more numbers of 0 or more")
        known = bool(self.methods) and set(self.methods) <= set(_LABELS)
        require(self, "methods", known, f"some of {', '.join(_LABELS)}")

    @property
    def start(self) -> specialists.Config:
        """The protocol that trains the members."""
        return specialists.Config(
            self.data, self.recipe, self.count, self.size, self.subsets, self.seeds
        )


def run(config: Config, dataset: Dataset, store: Store) -> Report:
    """Fine-tuning through the ensemble, against other ways to spend the same budget."""
    study = _Study(config, dataset, store)
    grid = list(itertools.product(config.learning_rates, config.mixups))
    smallest = min(study.subsets)
    trials = {
        method: {s: study.error(study.tuning(0, smallest, method, s)) for s in grid}
        for method in config.methods
    }
    chosen = {method: min(errors, key=errors.__getitem__) for method, errors in trials.items()}

    results: dict[int, Any] = {size: collections.defaultdict(list) for size in study.subsets}
    for seed, size in itertools.product(range(config.seeds), study.subsets):
        for label, record in study.compare(seed, size, chosen).items():
            results[size][label].append(record)

    tables = {str(size): _scores(size, records) for size, records in results.items()}
    if "ctmc" in chosen:
        tables["leads"] = _leads(results)
    tables["settings"] = _settings(trials, chosen, smallest)
    measurements = {
        "ensembles": results,
        "trials": {
            method: [(*setting, error) for setting, error in errors.items()]
            for method, errors in trials.items()
        },
    }
    return Report(tables, measurements, {"curves": _figure(results)})


class _Study:
    """The runs of one config. Only `compare` sees the test labels."""

    def __init__(self, config: Config, dataset: Dataset, store: Store) -> None:
        self.config, self.dataset, self.store = config, dataset, store
        self.watched = dataset.validation.head(config.watched or len(dataset.validation))
        subsets = specialists.connected_subsets(config.start, dataset.num_classes)
        self.subsets = {len(subset): subset for subset in subsets}

    def members(self, seed: int, size: int) -> tuple[Member, list[Member]]:
        general, ring = specialists.members(self.config.start, self.dataset.num_classes, seed)
        return general, [ring[k] for k in self.subsets[size]]

    def tuning(self, seed: int, size: int, method: str, setting: Setting) -> Tuning:
        general, members = self.members(seed, size)
        name = f"seed-{seed}/budget-of-{size}/{method}-rate-{setting[0]}-mixup-{setting[1]}"
        if method == _GENERAL:
            return Tuning(name, [general], ALONE, size * self.config.steps, *setting)
        return Tuning(name, members, method, self.config.steps, *setting)

    def error(self, tuning: Tuning) -> float:
        """Top-1 error on the validation split."""
        logits = tuning.outputs(self.dataset, self.store, self.watched)["validation"]
        return measure(tuning.coverage, logits, self.dataset.validation.labels, tuning.rule)["top1"]

    def compare(self, seed: int, size: int, chosen: Mapping[str, Setting]) -> dict[str, Any]:
        """The test scores of every way to spend one ensemble's budget."""
        general, members = self.members(seed, size)
        records: dict[str, Any] = {_PLAIN: self._untuned(members, "ctmc")}
        records[_FITTED] = self._untuned(members, "ctmc", **self._fit(seed, members))
        for method, setting in chosen.items():
            tuning = self.tuning(seed, size, method, setting)
            if method == _GENERAL:
                records[_GENERAL] = self._untuned([general], "mean")
                # One head may overfit on the budget of many, so it may take a smaller one.
                sizes = (smaller for smaller in self.subsets if smaller <= size)
                tuning = min((self.tuning(seed, s, method, setting) for s in sizes), key=self.error)
            outputs = tuning.outputs(self.dataset, self.store, self.watched)
            records[_LABELS[method]] = {
                **measure(tuning.coverage, outputs["test"], self.dataset.test.labels, tuning.rule),
                "steps": tuning.steps,
                "skipped": int(outputs["skipped"]),
                "curve": outputs["curve"][:, 1].round(2).tolist(),
                "spent": (outputs["curve"][:, 0] * len(tuning.members) / size).tolist(),
            }
        return records

    def _joined(self, members: Sequence[Member], split: str) -> tuple[cj.Coverage, np.ndarray]:
        logits = [member.logits(self.dataset, self.store)[split] for member in members]
        return cj.Coverage([member.classes for member in members]), np.hstack(logits)

    def _untuned(self, members: Sequence[Member], rule: str, **options: Any) -> Scores:
        return measure(*self._joined(members, "test"), self.dataset.test.labels, rule, **options)

    def _fit(self, seed: int, members: Sequence[Member]) -> dict[str, np.ndarray]:
        coverage, logits = self._joined(members, "validation")

        def fit(_: object) -> dict[str, Any]:
            labels = self.dataset.validation.labels
            fitted = cj.fit(coverage, labels, logits=logits, regularisation=1)
            return {"weights": fitted.weights, "temperature": fitted.temperature}

        return self.store.keep(f"seed-{seed}/budget-of-{len(members)}/fit", fit)


def _column(records: Sequence[Mapping[str, Any]], name: str) -> np.ndarray:
    return np.array([record[name] for record in records])


def _scores(size: int, results: Mapping[str, Sequence[dict[str, Any]]]) -> Table:
    seeds = len(results[_PLAIN])
    repeats = f"mean ± standard deviation of {seeds} seeds" if seeds > 1 else "one seed"
    digits = {"top1": 2, "top5": 2, "log_loss": 3, "calibration": 2}
    return Table(
        f"{size} specialists on the test split, {repeats}",
        ["", "top-1 error, %", "top-5 error, %", "log loss", "calibration error, %"],
        [
            [label, *(spread(_column(records, name), digits[name]) for name in digits)]
            for label, records in results.items()
        ],
    )


def _leads(results: Results) -> Table:
    def cells(ensemble: Mapping[str, Sequence[dict[str, Any]]], rival: str) -> list[str]:
        ours, theirs = (_column(ensemble[label], "top1") for label in (_LABELS["ctmc"], rival))
        return [spread(theirs - ours), spread(100 * (1 - ours / theirs), 1)]

    rivals = [label for label in results[min(results)] if label != _LABELS["ctmc"]]
    return Table(
        "How much lower the top-1 test error is through CTMC, seed by seed",
        ["than", *(f"{size}: {unit}" for size in results for unit in ("points", "relative, %"))],
        [
            [rival, *(x for each in results.values() for x in cells(each, rival))]
            for rival in rivals
        ],
    )


def _settings(
    trials: Mapping[str, Mapping[Setting, float]], chosen: Mapping[str, Setting], size: int
) -> Table:
    def cell(method: str, setting: Setting) -> str:
        return f"{'→ ' if setting == chosen[method] else ''}{trials[method][setting]:.2f}"

    return Table(
        f"Top-1 validation error in %, at the budget of {size} specialists; → marks the choice",
        ["learning rate", "mixup", *(_LABELS[method] for method in trials)],
        [
            [*(f"{value:g}" for value in setting), *(cell(method, setting) for method in trials)]
            for setting in next(iter(trials.values()))
        ],
        labels=2,
    )


def _figure(results: Results) -> "Figure":
    figure = new_figure(3 + 3 * len(results), 3.2)
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (size, ensemble) in zip(panels, results.items(), strict=True):
        for colour, label in enumerate(_LABELS.values()):
            for seed, record in enumerate(ensemble.get(label, ())):
                style = {"color": f"C{colour}", "linewidth": 1, "label": None if seed else label}
                axes.plot(record["spent"], record["curve"], **style)
        axes.set_title(f"{size} specialists", fontsize="medium")
        axes.set_xlabel("steps for each specialist, or their worth")
    panels[0].set_ylabel("top-1 validation error, %")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def _from(start: specialists.Config, **fields: Any) -> Config:
    return Config(start.data, start.recipe, start.count, start.size, **fields)


HEADS = _from(
    specialists.HEADS,
    subsets=(specialists.MINIMAL, tuple(range(20))),
    steps=500,
    learning_rates=(3e-4, 1e-3, 3e-3),
    mixups=(0.0, 0.4),
    seeds=3,
)
SCRATCH = _from(
    specialists.SCRATCH,
    subsets=(specialists.MINIMAL,),
    steps=100,
    learning_rates=(0.01,),
    mixups=(0.0,),
    methods=(ALONE, "ctmc"),
    watched=3,
)
SMOKE = Config(
    dataclasses.replace(HEADS.data, validation=0.25, per_class=4, size=32),
    dataclasses.replace(HEADS.recipe, batch_size=8, epochs=0.0, steps=2),
    count=2,
    size=60,
    subsets=((0, 1),),
    steps=2,
    learning_rates=(0.01,),
    mixups=(0.4,),
)

EXPERIMENT = Experiment(run, {"heads": HEADS, "scratch": SCRATCH, "smoke": SMOKE})
