"""Classifiers whose labels differ in grain: coarse ones, and specialists with a rest."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import log_softmax

import ctmc_jax as cj
from ctmc_jax._report.table import Table
from experiments import clients, federated
from experiments.config import Experiment
from experiments.data.dataset import Dataset, Split
from experiments.data.loading import Data
from experiments.errors import require
from experiments.report import Report
from experiments.scoring import Scores, measure, scores_of
from experiments.store import Store

_CLASSES = range(10)
_GROUPS = (0, 1, 2), (3, 4, 5), (6, 7, 8, 9)
_TREE = "coarse over specialists"
COVERAGES = {
    _TREE: cj.Coverage([map(set, _GROUPS), *_GROUPS]),
    "a rest each": cj.Coverage([*group, cj.REST] for group in _GROUPS),
    "a class that none names": cj.Coverage(([*group[:3], cj.REST] for group in _GROUPS), _CLASSES),
}
_GENERAL = cj.Coverage([_CLASSES])
_OURS = "ctmc with sets"

# For a method and a coverage, each measurement's value for each seed.
Results = Mapping[str, Mapping[str, Mapping[str, list[Any]]]]


@dataclasses.dataclass(frozen=True)
class Config:
    """The protocol.

    Attributes:
        seeds: Repeats. Each has its own groups of digits, initial weights and validation rows.
        width: A network's hidden units.
        steps: The length of a network's training.
        batch_size: Rows a step.
        learning_rate: Adam's first learning rate.
        rows: How many validation rows stacking learns from.
    """

    data: Data
    seeds: int = 10
    width: int = 32
    steps: int = 500
    batch_size: int = 32
    learning_rate: float = 0.01
    rows: int = 1000

    def __post_init__(self) -> None:
        require(self, "seeds", self.seeds >= 2, "2 or more")
        for name in ("width", "steps", "batch_size", "learning_rate"):
            require(self, name, 0 < getattr(self, name) < math.inf, "positive")
        require(self.data, "name", self.data.name == "mnist", "'mnist' for these networks")
        require(self.data, "trunk", not self.data.trunk, "empty for these networks")


def run(config: Config, dataset: Dataset, store: Store) -> Report:
    """Coarse classifiers and specialists with an "other" column on MNIST, merged as sets."""
    least, most = (
        2 * len(_CLASSES),
        len(_CLASSES) * int(min(np.bincount(dataset.validation.labels))),
    )
    require(config, "rows", least <= config.rows <= most, f"from {least} to {most}")
    splits = list(map(federated.shrink, dataset.splits.values()))
    results: dict[str, dict[str, dict[str, list[Any]]]] = {}
    for seed in range(config.seeds):
        job = functools.partial(_measure, config, splits, seed)
        for key, value in store.keep(f"seed-{seed}", job).items():
            method, coverage, name = key.split(": ")
            columns = results.setdefault(method, {}).setdefault(coverage, {})
            columns.setdefault(name, []).append(value.item())
    return Report(tables(results), results)


def trained(
    config: Config, coverage: cj.Coverage, split: Split, rng: np.random.Generator
) -> federated.Federation:
    """A network for each classifier, trained on every row that one of its columns holds."""
    seen = np.arange(len(_CLASSES)) < np.array([[len(domain)] for domain in coverage.domains])
    networks = []
    for k, own in enumerate(seen):
        columns = Split(split.inputs, coverage.encode(split.labels, classifier=k))
        network = clients.untrained(1, split.inputs[0].size, config.width, len(own), rng)
        rows = [np.flatnonzero(columns.labels >= 0)]
        batches = clients.draw(rows, config.steps, config.batch_size, rng)
        rate = config.learning_rate
        networks.append(clients.train_alone(network, columns, batches, own[None], rate))
    stacked = {name: np.concatenate([each[name] for each in networks]) for name in networks[0]}
    return federated.Federation(stacked, seen.astype(int))


def even_shares(
    coverage: cj.Coverage, logits: list[np.ndarray]
) -> tuple[cj.Coverage, list[np.ndarray]]:
    """A coverage without sets, and logits that share each set evenly among its classes."""
    domains, shared = [], []
    for k, own in enumerate(logits):
        columns = coverage.encode(coverage.classes, classifier=k)
        domains.append(np.flatnonzero(columns >= 0))
        columns = columns[columns >= 0]
        shared.append(own[:, columns] - np.log(np.bincount(columns), dtype=np.float32)[columns])
    return cj.Coverage(domains), shared


def chain_rule(coarse: np.ndarray, *fine: np.ndarray) -> np.ndarray:
    """log p(group) + log p(class | group), up to a constant."""
    return np.hstack([coarse[:, [k]] + log_softmax(own, 1) for k, own in enumerate(fine)])


def tables(results: Results) -> dict[str, Table]:
    """A row for each method and a column for each coverage."""

    def lines(name: str, digits: int) -> list[list[str]]:
        def cell(own: Mapping[str, list[Any]] | None) -> str:
            return federated.interval(np.array(own[name]), digits=digits) if own else "–"

        return [[method, *map(cell, map(own.get, COVERAGES))] for method, own in results.items()]

    ours = results[_OURS].values()
    over = f"mean of {len(results[_OURS][_TREE]['top1'])} seeds with its 95% interval"
    sound = [f"{np.mean(own['ok']):.3f}" for own in ours]
    header = ["method", *COVERAGES]
    return {
        "errors": Table(f"Test error in %, {over}", header, lines("top1", 1)),
        "losses": Table(f"Test log loss, {over}", header, lines("log_loss", 3)),
        "statuses": Table("Test rows that are OK, in %", header, [[_OURS, *sound]]),
    }


def _measure(config: Config, splits: list[Split], seed: int, _: object) -> dict[str, Any]:
    """One seed's test scores, as `method: coverage: score`."""
    rng = np.random.default_rng(seed)
    renumbered = rng.permutation(len(_CLASSES)).astype(np.int32)
    train, validation, test = (Split(each.inputs, renumbered[each.labels]) for each in splits)
    validation = validation.take(federated.balanced(validation.labels, rng)[: config.rows])

    def outputs(networks: federated.Federation) -> list[np.ndarray]:
        each = np.split(networks.logits(test), len(networks.counts), axis=1)
        return [own[:, seen > 0] for own, seen in zip(each, networks.counts, strict=True)]

    def alone(logits: np.ndarray) -> Scores:
        return measure(_GENERAL, logits, test.labels, "mean")

    general = alone(trained(config, _GENERAL, train, rng).logits(test))
    found: dict[str, Any] = {}
    for name, coverage in COVERAGES.items():
        networks = trained(config, coverage, train, rng)
        logits = outputs(networks)
        merged = cj.combine(coverage, logits=logits)
        sound = 100 * np.mean(np.asarray(merged.status) == cj.Status.OK)
        scores: dict[str, Mapping[str, Any]] = {
            _OURS: scores_of(merged, test.labels) | {"ok": sound}
        }
        scores["ctmc with even shares"] = measure(
            *even_shares(coverage, logits), test.labels, "ctmc"
        )
        if name == _TREE:
            scores["the chain rule by hand"] = alone(chain_rule(*logits))
        scores["logistic stacking"] = federated.stack(federated.MNIST, networks, validation, test)
        scores["one general network"] = general
        for method, own in scores.items():
            found |= {f"{method}: {name}: {score}": value for score, value in own.items()}
    return found


MNIST = Config(Data("mnist"))
SMOKE = Config(Data("mnist", 0.25, per_class=20), seeds=2, steps=10, rows=20)

EXPERIMENT = Experiment(run, {"mnist": MNIST, "smoke": SMOKE})
