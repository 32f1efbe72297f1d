"""Clients with skewed labels, merged by a server that has few labelled rows or none."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import scipy.special
import scipy.stats

import ctmc_jax as cj
from ctmc_jax._report.table import Table
from experiments import clients
from experiments.config import Experiment
from experiments.data.dataset import Dataset, Rows, Split
from experiments.data.loading import Data
from experiments.errors import require
from experiments.report import Report
from experiments.scoring import RULES, Scores, measure, scores_of
from experiments.store import Store

_BASELINE = "ctmc with the prior"
_STACKING = "logistic stacking"
_TUNING = "fine-tuning"
_ALONE = "a network on the validation rows alone"
_POOLED = "a network on all the clients' rows"
# Each fit's name, and its options given the prior.
_FITS: dict[str, Callable[[np.ndarray], dict[str, Any]]] = {
    "fitted weights and temperatures": lambda prior: {},
    "fitted biases, from 0": lambda prior: {"bias": True},
    "fitted biases, from the prior": lambda prior: {"bias": prior},
    "fitted stack, without the prior": lambda prior: {"stack": True},
    "fitted stack, from the prior": lambda prior: {"bias": prior, "stack": True},
}

Setting = TypeVar("Setting")
# For a number of validation rows and a method, each measurement's value for each seed.
Results = Mapping[int, Mapping[str, Mapping[str, list[Any]]]]


@dataclasses.dataclass(frozen=True)
class Config:
    """The protocol.

    Attributes:
        seeds: Repeats. Each has its own clients, initial weights and validation rows.
        clients: How many share the training rows.
        concentration: The Dirichlet parameter. The smaller it is, the more skewed the labels.
        width: A network's hidden units.
        steps: The length of a client's training.
        batch_size: Rows a step.
        learning_rate: Adam's first learning rate for a client.
        rows: The sizes of the server's validation set. A size of 0 is always scored too.
        folds: Of the cross-validation that chooses the settings of stacking and fine-tuning.
            There are fewer if a fold would otherwise lack a class.
        stacking_c: The inverse strengths of stacking's L2 penalty to choose from.
        tuning_rates: The learning rates of fine-tuning to choose from.
        tuning_steps: The length of fine-tuning.
    """

    data: Data
    seeds: int = 10
    clients: int = 10
    concentration: float = 0.1
    width: int = 32
    steps: int = 500
    batch_size: int = 32
    learning_rate: float = 0.01
    rows: tuple[int, ...] = (30, 100, 1000)
    folds: int = 5
    stacking_c: tuple[float, ...] = (0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
    tuning_rates: tuple[float, ...] = (0.001, 0.003, 0.01, 0.03)
    tuning_steps: int = 300

    def __post_init__(self) -> None:
        for name in ("seeds", "clients", "folds"):
            require(self, name, getattr(self, name) >= 2, "2 or more")
        for name in (
            "concentration",
            "width",
            "steps",
            "batch_size",
            "learning_rate",
            "tuning_steps",
        ):
            require(self, name, 0 < getattr(self, name) < math.inf, "positive")
        for name in ("rows", "stacking_c", "tuning_rates"):
            values = getattr(self, name)
            positive = bool(values) and all(0 < value < math.inf for value in values)
            require(self, name, positive, "one or more positive numbers")
        require(self.data, "name", self.data.name == "mnist", "'mnist' for these clients")
        require(self.data, "trunk", not self.data.trunk, "empty for these clients")


@dataclasses.dataclass(frozen=True)
class Federation:
    """Trained clients, and how many rows of each class each one holds.

    Every client has a column for every class, and `covered=` hides those that it has not seen. So
    all the seeds share one coverage, and one compilation.
    """

    networks: clients.Networks
    counts: np.ndarray

    @property
    def coverage(self) -> cj.Coverage:
        """Every class for every client."""
        return cj.Coverage([range(self.counts.shape[1])] * len(self.counts))

    @property
    def covered(self) -> np.ndarray:
        """Which columns their client has seen."""
        return self.counts.ravel() > 0

    @property
    def prior(self) -> np.ndarray:
        """The bias that undoes each client's skew."""
        return -np.log(np.maximum(self.counts.ravel(), 1), dtype=np.float32)

    def logits(self, split: Split) -> np.ndarray:
        """The clients' joined logits."""
        return np.asarray(clients.logits(self.networks, split.inputs))

    def scores(self, split: Split, rule: str = "ctmc", **options: Any) -> Scores:
        """Combines and scores. `options` go to `combine`."""
        options = {"covered": self.covered, "bias": np.zeros_like(self.prior)} | options
        return measure(self.coverage, self.logits(split), split.labels, rule, **options)


def run(config: Config, dataset: Dataset, store: Store) -> Report:
    """Federated clients with Dirichlet label skew on MNIST, merged by rules, fits and stacking."""
    classes = dataset.num_classes
    least = 2 * classes
    most = classes * int(min(np.bincount(dataset.validation.labels)))
    enough = least <= min(config.rows) and max(config.rows) <= most
    require(config, "rows", enough, f"from {least}, two rows of each class, to {most}")
    train, validation, test = map(shrink, dataset.splits.values())
    dataset = Dataset(train, validation, test, classes)

    results: dict[int, dict[str, dict[str, list[Any]]]] = {}
    counts = []
    for seed in range(config.seeds):
        networks = store.keep(
            f"seed-{seed}/clients", functools.partial(_train, config, dataset, seed)
        )
        own_counts = networks.pop("counts")
        federation = Federation(networks, own_counts)
        counts.append(own_counts.tolist())
        for rows in sorted({0, *config.rows}):
            job = functools.partial(_measure, config, dataset, federation, seed, rows)
            for key, value in store.keep(f"seed-{seed}/rows-{rows}", job).items():
                method, _, name = key.partition(": ")
                columns = results.setdefault(rows, {}).setdefault(method, {})
                columns.setdefault(name, []).append(value.item())
    return Report(tables(results), {"counts": counts, "rows": results})


def shrink(split: Split) -> Split:
    """Each image as a vector of the means of its 2 × 2 blocks, from 0 to 1."""
    images = split.inputs[np.arange(len(split))]
    corners = [images[:, i::2, j::2].astype(np.float32) for i in (0, 1) for j in (0, 1)]
    return Split(np.sum(corners, axis=0).reshape(len(split), -1) / (4 * 255), split.labels)


def balanced(labels: Rows, rng: np.random.Generator) -> Rows:
    """Random rows that take the classes in turn, for as long as every class has one left."""
    own = [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    return np.array(list(zip(*own, strict=False))).ravel()


def cross_validate(
    settings: Sequence[Setting],
    predict: Callable[[Setting, Rows], np.ndarray],
    labels: Rows,
    folds: int,
) -> Setting:
    """The setting with the lowest held-out log loss, on rows in the order of `balanced`.

    `predict(setting, rows)` learns from those rows, and gives log probabilities for all of them.
    """
    classes = len(np.unique(labels))
    folds = min(folds, len(labels) // classes)
    fold = np.arange(len(labels)) // classes % folds

    def loss(setting: Setting) -> float:
        held_out = (
            predict(setting, np.flatnonzero(fold != k))[fold == k, labels[fold == k]]
            for k in range(folds)
        )
        total = -sum(map(np.sum, held_out))
        return math.inf if math.isnan(total) else total

    return min(settings, key=loss)


def stack(config: Config, federation: Federation, validation: Split, test: Split) -> dict[str, Any]:
    """The test scores of a logistic regression on the clients' outputs, and its settings."""
    # Here, so that the other experiments run without scikit-learn.
    from sklearn.linear_model import LogisticRegression

    known, unknown = (stacking_features(federation, split) for split in (validation, test))

    def predict(setting: tuple[str, float], rows: Rows, on: Any = known) -> np.ndarray:
        kind, c = setting
        # A weight of c on every row is the same as C=c, which scikit-learn 1.10 deprecates.
        model = LogisticRegression(max_iter=2000)
        model.fit(known[kind][rows], validation.labels[rows], sample_weight=c)
        return scipy.special.log_softmax(model.decision_function(on[kind]), axis=1)

    settings = list(itertools.product(known, config.stacking_c))
    best = cross_validate(settings, predict, validation.labels, config.folds)
    log_probs = predict(best, np.arange(len(validation)), unknown)
    return _scores(log_probs, test) | {"features": best[0], "c": best[1]}


def stacking_features(federation: Federation, split: Split) -> dict[str, np.ndarray]:
    """The clients' outputs with the prior, for the classes seen, in each form that is tried."""
    ends = np.cumsum(np.count_nonzero(federation.counts, axis=1))
    joined = (federation.logits(split) + federation.prior)[:, federation.covered].astype(float)
    own = [part for part in np.split(joined, ends[:-1], axis=1) if part.size]
    # One penalty serves all the columns, so the logits are brought to the size of probabilities.
    logits = np.hstack([part - part.mean(axis=1, keepdims=True) for part in own]) / 10
    probs = np.hstack([scipy.special.softmax(part, axis=1) for part in own])
    return {"logits": logits, "probabilities": probs, "both": np.hstack([logits, probs])}


def fine_tune(
    config: Config, federation: Federation, validation: Split, test: Split, seed: int
) -> dict[str, Any]:
    """The test scores after training every client through `ctmc` with the prior, and the rate."""
    coverage = federation.coverage
    options: dict[str, Any] = {"covered": federation.covered, "bias": federation.prior}

    def tuned(rate: float, rows: Rows) -> Federation:
        rng = np.random.default_rng([seed, 2])
        batches = clients.draw([rows], config.tuning_steps, config.batch_size, rng)[:, 0]
        networks = clients.train_together(
            federation.networks, validation, batches, rate, coverage, **options
        )
        return Federation(networks, federation.counts)

    def predict(rate: float, rows: Rows) -> np.ndarray:
        logits = tuned(rate, rows).logits(validation)
        return np.asarray(cj.combine(coverage, logits=logits, **options).log_probs)

    rate = cross_validate(config.tuning_rates, predict, validation.labels, config.folds)
    return tuned(rate, np.arange(len(validation))).scores(test, **options) | {"rate": rate}


def tables(results: Results) -> dict[str, Table]:
    """The rules, the methods that learn from validation rows, and the paired differences."""
    sizes = [rows for rows in results if rows]
    methods, headings = list(results[sizes[0]]), [f"{rows:,} rows" for rows in sizes]

    def values(method: str, rows: int = 0, name: str = "top1") -> np.ndarray:
        return np.array(results[0 if method in results[0] else rows][method][name])

    def rule_row(rule: str) -> list[str]:
        plain, corrected = values(rule), values(f"{rule} with the prior")
        against = "" if rule == "ctmc" else interval(corrected - values(_BASELINE), "+")
        return [
            rule,
            *map(interval, (plain, corrected)),
            interval(corrected - plain, "+"),
            against,
        ]

    def learnt(name: str, digits: int) -> list[list[str]]:
        return [
            [method, *(interval(values(method, rows, name), digits=digits) for rows in sizes)]
            for method in (_BASELINE, *methods, _POOLED)
        ]

    first, _, biases, private, stacked = _FITS
    pairs = [(first, _BASELINE), (biases, _BASELINE), (_STACKING, _BASELINE)]
    pairs += [(stacked, _BASELINE), (stacked, _STACKING), (private, _STACKING)]
    pairs += [(biases, _STACKING), (_TUNING, _STACKING), (biases, _ALONE)]
    over = f"mean of {len(values(_BASELINE))} seeds with its 95% interval"
    return {
        "rules": Table(
            f"Test error in % with no validation rows, {over}",
            ["rule", "plain", "with the prior", "change from the prior", f"minus {_BASELINE}"],
            [rule_row(rule) for rule in RULES],
        ),
        "errors": Table(f"Test error in %, {over}", ["method", *headings], learnt("top1", 1)),
        "differences": Table(
            "Difference in test error, in points, with its paired 95% interval",
            ["this method", "minus this one", *headings],
            [
                [
                    *pair,
                    *(interval(np.subtract(*(values(m, n) for m in pair)), "+") for n in sizes),
                ]
                for pair in pairs
            ],
            labels=2,
        ),
        "losses": Table(f"Test log loss, {over}", ["method", *headings], learnt("log_loss", 2)),
    }


def _train(config: Config, dataset: Dataset, seed: int, _: object) -> dict[str, Any]:
    """One seed's trained clients, and their `counts`."""
    rng, labels = np.random.default_rng([seed, 0]), dataset.train.labels
    holdings = clients.deal(labels, config.clients, config.concentration, rng)
    counts = np.array([np.bincount(labels[own], minlength=dataset.num_classes) for own in holdings])
    return _networks(config, dataset.train, holdings, counts > 0, rng) | {"counts": counts}


def _networks(
    config: Config, split: Split, holdings: list[Rows], seen: np.ndarray, rng: np.random.Generator
) -> clients.Networks:
    """A network trained on each holding."""
    count, classes = seen.shape
    networks = clients.untrained(count, split.inputs[0].size, config.width, classes, rng)
    batches = clients.draw(holdings, config.steps, config.batch_size, rng)
    return clients.train_alone(networks, split, batches, seen, config.learning_rate)


def _measure(
    config: Config, dataset: Dataset, federation: Federation, seed: int, rows: int, _: object
) -> dict[str, Any]:
    """The test scores of each method that has that many validation rows, as `method: score`."""
    rng, test = np.random.default_rng([seed, 1]), dataset.test
    scores: dict[str, Mapping[str, Any]] = {}

    def one_network(split: Split) -> Scores:
        seen = np.ones((1, dataset.num_classes), bool)
        network = _networks(config, split, [np.arange(len(split))], seen, rng)
        return _scores(np.asarray(clients.logits(network, test.inputs)), test)

    if rows:
        validation = dataset.validation.take(balanced(dataset.validation.labels, rng)[:rows])
        known, unknown = (federation.logits(split) for split in (validation, test))
        for name, options in _FITS.items():
            given: dict[str, Any] = {"covered": federation.covered, **options(federation.prior)}
            fit = cj.fit(federation.coverage, validation.labels, logits=known, **given)
            merged = fit.combine(logits=unknown, covered=federation.covered)
            scores[name] = scores_of(merged, test.labels)
        scores[_STACKING] = stack(config, federation, validation, test)
        scores[_TUNING] = fine_tune(config, federation, validation, test, seed)
        scores[_ALONE] = one_network(validation)
    else:
        for rule in RULES:
            scores[rule] = federation.scores(test, rule)
            scores[f"{rule} with the prior"] = federation.scores(test, rule, bias=federation.prior)
        scores[_POOLED] = one_network(dataset.train)
    return {f"{method}: {name}": x for method, own in scores.items() for name, x in own.items()}


def _scores(logits: np.ndarray, test: Split) -> Scores:
    coverage = cj.Coverage([range(logits.shape[1])])
    return measure(coverage, logits.astype(np.float32), test.labels, "mean")


def interval(values: np.ndarray, sign: str = "", digits: int = 1) -> str:
    """The mean ± half its 95% Student interval."""
    half = scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values)
    return f"{values.mean():{sign}.{digits}f} ± {half:.{digits}f}"


MNIST = Config(Data("mnist"))
SMOKE = Config(
    Data("mnist", 0.25, per_class=20),
    seeds=2,
    clients=3,
    concentration=0.5,
    steps=10,
    rows=(20,),
    folds=2,
    stacking_c=(0.1, 10.0),
    tuning_rates=(0.001, 0.01),
    tuning_steps=5,
)

EXPERIMENT = Experiment(run, {"mnist": MNIST, "smoke": SMOKE})
