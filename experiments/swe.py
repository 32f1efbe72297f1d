"""The Self-Weighted Ensemble paper: LeNets on MNIST, each weighted by its validation F1."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.stats

import ctmc_jax as cj
from ctmc_jax._report.figure import new_figure
from ctmc_jax._report.table import Table
from experiments.config import Experiment
from experiments.data.dataset import Dataset
from experiments.data.loading import Data
from experiments.errors import require
from experiments.members import Member, Recipe
from experiments.report import Report
from experiments.scoring import Logits, weightings
from experiments.store import Store

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# F1 of bagging and of SWE, and how often bagging won, they drew, and SWE won.
_PAPER = {
    "lenet-a": (0.98264, 0.98274, "9 / 3 / 18"),
    "lenet-b": (0.98578, 0.98601, "6 / 1 / 23"),
    "lenet-c": (0.98853, 0.98886, "8 / 0 / 22"),
}
_SOUND = "all sound"
_BAGGING = ("vote", "mean")
_METHODS = (*_BAGGING, "SWE", "fitted")
_GAINS = (("SWE", "vote"), ("SWE", "mean"), ("fitted", "mean"))

# For a network and a state of its members, each measurement's value in each repeat.
Results = Mapping[tuple[str, str], Mapping[str, np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Config:
    """The protocol.

    Attributes:
        networks: Some of lenet-a, lenet-b and lenet-c.
        repeats: Ensembles of each network. They share no member.
        members: Members an ensemble.
        steps: The length of a member's training.
        bad_steps: The length of training of the member that is stopped early.
        batch_size: Images a step.
        learning_rate: Adam's peak learning rate.
    """

    data: Data
    networks: tuple[str, ...] = tuple(_PAPER)
    repeats: int = 30
    members: int = 5
    steps: int = 500
    bad_steps: int = 10
    batch_size: int = 32
    learning_rate: float = 0.01

    def __post_init__(self) -> None:
        known = bool(self.networks) and set(self.networks) <= set(_PAPER)
        require(self, "networks", known, f"some of {', '.join(_PAPER)}")
        for name, least in {"repeats": 2, "members": 2, "steps": 1, "bad_steps": 1}.items():
            require(self, name, getattr(self, name) >= least, f"{least} or more")
        require(self, "bad_steps", self.bad_steps <= self.steps, f"at most steps, {self.steps}")
        require(self.data, "name", self.data.name == "mnist", "'mnist' for a LeNet")
        require(self.data, "trunk", not self.data.trunk, "empty for a LeNet")
        self.recipe(self.networks[0])  # which checks the rest

    def recipe(self, network: Any) -> Recipe:
        """How a sound member is trained."""
        return Recipe(
            network,
            "adamw",
            self.learning_rate,
            weight_decay=0.0,
            batch_size=self.batch_size,
            steps=self.steps,
            checkpoints=False,
        )


def run(config: Config, dataset: Dataset, store: Store) -> Report:
    """LeNets on MNIST, weighted by their validation F1 (the Self-Weighted Ensemble paper)."""
    classes = range(dataset.num_classes)
    repeats: dict[tuple[str, str], list[dict[str, float]]] = {}
    for network in dict.fromkeys(config.networks):
        for repeat in range(config.repeats):
            members = _members(config, network, repeat, classes)
            *others, last, early = (member.logits(dataset, store) for member in members)
            lasts = {_SOUND: last, "one stopped early": early, "one mislabelled": mislabel(last)}
            for state, logits in lasts.items():
                measured = store.keep(
                    f"{network}/repeat-{repeat}/{state.replace(' ', '-')}",
                    functools.partial(_measure, [*others, logits], dataset),
                )
                repeats.setdefault((network, state), []).append(
                    {name: round(float(value), 6) for name, value in measured.items()}
                )

    results = {
        key: {name: np.array([row[name] for row in rows]) for name in rows[0]}
        for key, rows in repeats.items()
    }
    measurements = {
        ", ".join(key): {name: values.tolist() for name, values in columns.items()}
        for key, columns in results.items()
    }
    return Report(tables(results), measurements, {"gains": _figure(results)})


def mislabel(logits: Logits) -> Logits:
    """What a member gives if the labels of half the classes were rotated in its training."""

    def rotate(array: np.ndarray) -> np.ndarray:
        right, wrong = np.array_split(array, 2, axis=1)
        return np.hstack([right, np.roll(wrong, 1, axis=1)])

    return {split: rotate(array) for split, array in logits.items()}


def tables(results: Results) -> dict[str, Table]:
    """The paper's two tables beside ours, the paired gains, and the ensembles with a bad member."""
    sound = {network: f1 for (network, state), f1 in results.items() if state == _SOUND}
    repeats = len(next(iter(sound.values()))["SWE"])

    def means(f1: Mapping[str, np.ndarray], *names: str) -> list[str]:
        return [f"{f1[name].mean():.5f}" for name in names]

    return {
        "f1": Table(
            f"Macro F1 on the test split, mean of {repeats} repeats",
            ["network", "one member", *_METHODS, "paper: bagging", "paper: SWE"],
            [
                [name, *means(f1, "last", *_METHODS), *(f"{x:.5f}" for x in _PAPER[name][:2])]
                for name, f1 in sound.items()
            ],
        ),
        "wins": Table(
            "Repeats that bagging wins / draws / that SWE wins",
            ["network", *_BAGGING, "paper"],
            [
                [name, *(_wins(f1["SWE"] - f1[rule]) for rule in _BAGGING), _PAPER[name][2]]
                for name, f1 in sound.items()
            ],
        ),
        "gains": Table(
            "Gain in F1 × 100,000, with its paired 95% interval over the repeats",
            ["network", *(" − ".join(pair) for pair in _GAINS), "paper"],
            [
                [
                    name,
                    *(_interval(f1[ours] - f1[theirs]) for ours, theirs in _GAINS),
                    f"{1e5 * (_PAPER[name][1] - _PAPER[name][0]):+.0f}",
                ]
                for name, f1 in sound.items()
            ],
        ),
        "bad": Table(
            f"Macro F1 with one bad member, mean of {repeats} repeats",
            ["network", "members", "that member", *_METHODS, "SWE − mean, × 100,000"],
            [
                [*key, *means(f1, "last", *_METHODS), _interval(f1["SWE"] - f1["mean"])]
                for key, f1 in results.items()
                if key[1] != _SOUND
            ],
            labels=2,
        ),
    }


def _members(config: Config, network: str, repeat: int, classes: Sequence[int]) -> list[Member]:
    """One ensemble's members, and then the one that is stopped early."""
    recipe, folder = config.recipe(network), f"{network}/repeat-{repeat}"
    return [
        *(Member(f"{folder}/member-{k}", classes, recipe) for k in range(config.members)),
        Member(f"{folder}/early", classes, dataclasses.replace(recipe, steps=config.bad_steps)),
    ]


def _measure(pool: Sequence[Logits], dataset: Dataset, _: object) -> dict[str, Any]:
    """The test F1 of each way to merge the pool, and of its last member alone."""
    coverage = cj.Coverage([range(dataset.num_classes)] * len(pool))
    test = [logits["test"] for logits in pool]
    learnt = weightings(coverage, pool, dataset, "mean")

    def f1(rule: str, **options: Any) -> Any:
        result = cj.combine(coverage, logits=test, rule=rule, **options)
        return cj.score(result, dataset.test.labels).macro_f1

    return {
        "last": f1("mean", weights=np.eye(len(pool), dtype=np.float32)[-1]),
        "vote": f1("vote"),
        "mean": f1("mean", **learnt["plain"]),
        "SWE": f1("mean", **learnt["F1-weighted"]),
        "fitted": f1("mean", **learnt["fitted"]),
    }


def _wins(gains: np.ndarray) -> str:
    return f"{np.sum(gains < 0)} / {np.sum(gains == 0)} / {np.sum(gains > 0)}"


def _interval(gains: np.ndarray) -> str:
    mean = 1e5 * gains.mean()
    half = 1e5 * scipy.stats.t.ppf(0.975, len(gains) - 1) * scipy.stats.sem(gains)
    return f"{mean:+.1f} ({mean - half:+.1f}, {mean + half:+.1f})"


def _figure(results: Results) -> "Figure":
    sound = {network: f1 for (network, state), f1 in results.items() if state == _SOUND}
    figure = new_figure(1.5 + 2.2 * len(sound), 2.4)
    panels = figure.subplots(1, len(sound), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (network, f1) in zip(panels, sound.items(), strict=True):
        for row, (ours, theirs) in enumerate(_GAINS):
            gains = 1e5 * (f1[ours] - f1[theirs])
            axes.plot(gains, row + np.linspace(-0.25, 0.25, len(gains)), ".", color="0.6")
            axes.plot(gains.mean(), row, "|", color="C1", markersize=24, markeredgewidth=2)
        axes.axvline(0, color="k", linewidth=0.5)
        axes.axvline(1e5 * np.diff(_PAPER[network][:2]).item(), linestyle="--", linewidth=1)
        axes.set_title(network, fontsize="medium")
    panels[0].set_yticks(range(len(_GAINS)), [" − ".join(pair) for pair in _GAINS])
    panels[0].invert_yaxis()
    figure.supxlabel("gain in F1 × 100,000 (bar: mean; dashed: the paper's)", fontsize="medium")
    return figure


PAPER = Config(Data("mnist"))
SMOKE = Config(Data("mnist", 0.25, per_class=20), repeats=2, members=3, steps=20, bad_steps=1)

EXPERIMENT = Experiment(run, {"paper": PAPER, "smoke": SMOKE})
