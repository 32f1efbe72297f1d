"""The main claim of Li and Lin (2017), that specialists beat one general network, with controls."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

import ctmc_jax as cj
from experiments import claim_report, specialists
from experiments.claim_report import Entry, Findings
from experiments.config import Experiment
from experiments.data.dataset import Dataset
from experiments.data.loading import Data
from experiments.errors import require
from experiments.members import Member, Recipe
from experiments.report import Report
from experiments.scoring import RULES, check_rules, measure, scores_of
from experiments.store import Store
from experiments.tuning import ALONE, Tuning

# Steps through the solve at a rate of 0 show what is owed to batch norm seeing all the classes.
_WARM, _NORMS = "warm", "norms"
_LABELS = {
    _WARM: claim_report.WARM,
    ALONE: claim_report.ALONE,
    _NORMS: claim_report.NORMS,
    "ctmc": claim_report.JOINT,
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The protocol.

    Attributes:
        count: Specialists on the ring.
        size: Classes a specialist.
        subsets: The ensembles, of different sizes, each a list of specialists such as 0,5,10,15.
            The controls are run on the smallest and the largest.
        warm_epochs: How long a specialist trains if it starts from the general network.
        steps: Further steps for each specialist, alone or through the solve.
        learning_rates: Peak rates to try for that start and for both kinds of further steps. Each
            takes, for each ensemble, the rate that does best on the validation split. With none
            given, those controls are left out.
        watched: Validation images of each class that are scored during the further steps.
        rules: The rules to score beside ctmc. With none given, all are.
    """

    data: Data
    recipe: Recipe
    count: int
    size: int
    subsets: tuple[tuple[int, ...], ...]
    warm_epochs: float
    steps: int
    learning_rates: tuple[float, ...]
    watched: int = 2
    rules: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        specialists.check_sizes(self.start)
        if self.learning_rates:
            specialists.check_rates(self.learning_rates)
        for name in ("warm_epochs", "steps", "watched"):
            require(self, name, 0 < getattr(self, name) < math.inf, "positive")
        require(self.recipe, "checkpoints", self.recipe.checkpoints, "on, for the learning curves")
        check_rules(self.rules)

    @property
    def start(self) -> specialists.Config:
        """The protocol that trains the specialists and the first general network."""
        return specialists.Config(self.data, self.recipe, self.count, self.size, self.subsets)


def run(config: Config, dataset: Dataset, store: Store) -> Report:
    """Whether specialists beat general networks, as the CTMC paper claims, and at what cost."""
    study = _Study(config, dataset, store)
    smallest, largest = study.ensembles[0], study.ensembles[-1]
    # Together they have as many classes as the specialists, and at equal epochs the same cost.
    generals = study.generals(math.ceil(len(largest) * config.size / dataset.num_classes))
    evens_first = [study.ring[k] for k in sorted(study.ring, key=lambda k: k % 2)]
    study.train([generals[0], study.rescaled, *evens_first, *generals[1:]])

    sizes = {len(members): members for members in (smallest, largest) if config.learning_rates}
    rates = dict.fromkeys(_LABELS, config.learning_rates) | {_NORMS: (0.0,)}
    grid = [(way, size, rate) for size in sizes for way in rates for rate in rates[way]]
    study.train(job for way, size, rate in grid for job in study.jobs(sizes[size], way, rate))
    trials: dict[str, dict[int, dict[float, float]]] = {}
    controls: dict[str, dict[int, Entry]] = {}
    for (way, label), (size, members) in itertools.product(_LABELS.items(), sizes.items()):
        errors = {rate: study.validation_error(members, way, rate) for rate in rates[way]}
        best = min(errors, key=errors.__getitem__)
        trials.setdefault(label, {})[size] = errors
        controls.setdefault(label, {})[size] = study.further(members, way, best)

    rules = dict.fromkeys(["ctmc", *(config.rules or RULES)])
    findings = Findings(
        rules={
            rule: {len(members): study.merged(members, rule) for members in study.ensembles}
            for rule in rules
        },
        generals=[study.merged([general], "mean") for general in generals],
        means=[study.merged(generals[: n + 1], "mean") for n in range(len(generals))],
        rescaled=study.merged([study.rescaled], "mean"),
        controls=controls,
        trials=trials,
        curves={
            name: [member.outputs(dataset, store)["curve"] for member in members]
            for name, members in {"general networks": generals, "specialists": largest}.items()
        },
    )
    return claim_report.report(findings, config.data.name)


class _Study:
    """The networks of one config. Only `_entry` sees the test labels."""

    def __init__(self, config: Config, dataset: Dataset, store: Store) -> None:
        self.config, self.dataset, self.store = config, dataset, store
        self.watched = dataset.validation.head(config.watched)
        self.general, self.ring = specialists.members(config.start, dataset.num_classes, seed=0)
        subsets = specialists.connected_subsets(config.start, dataset.num_classes)
        self.ensembles = [[self.ring[k] for k in subset] for subset in subsets]

    @property
    def rescaled(self) -> Member:
        """A general network on another schedule, which shows what the length of training gains.

        At equal epochs it is half as long. At equal steps it has as many epochs as a specialist.
        """
        full = self.config.recipe
        steps = full.steps * self.dataset.num_classes // self.config.size
        recipe = dataclasses.replace(full, epochs=full.epochs / 2, steps=steps)
        name = f"{self.general.name}-{f'steps-{steps}' if steps else 'halved'}"
        return Member(name, self.general.classes, recipe)

    def generals(self, count: int) -> list[Member]:
        """So many general networks, which differ in their random numbers."""
        names = [self.general.name, *(f"{self.general.name}-{k}" for k in range(1, count))]
        return [dataclasses.replace(self.general, name=name) for name in names]

    def jobs(self, members: Sequence[Member], way: str, rate: float) -> Sequence[Member | Tuning]:
        """What must be trained for one of the controls."""
        return self._warm(members, rate) if way == _WARM else [self._tuning(members, way, rate)]

    def train(self, jobs: Iterable[Member | Tuning]) -> None:
        """Skips what another process is training, so that several can share one run."""
        for job in jobs:
            if not self.store.is_busy(job.name):
                watched = [self.watched] if isinstance(job, Tuning) else []
                job.outputs(self.dataset, self.store, *watched)

    def cost(self, members: Sequence[Member]) -> float:
        """The images that they train on, as a multiple of the general network's."""
        return sum(map(self._images, members)) / self._images(self.general)

    def merged(self, members: Sequence[Member], rule: str) -> Entry:
        """The members as they are, merged by a rule."""
        return self._entry(members, self._joined(members, "test"), rule, self.cost(members))

    def further(self, members: Sequence[Member], way: str, rate: float) -> Entry:
        """One of the controls, merged by the chain."""
        if way == _WARM:
            cost = 1 + self.cost(self._warm(members, rate))
        else:
            images = len(members) * self.config.steps * self.config.recipe.batch_size
            cost = self.cost(members) + images / self._images(self.general)
        return self._entry(members, self._further(members, way, rate, "test"), "ctmc", cost)

    def validation_error(self, members: Sequence[Member], way: str, rate: float) -> float:
        """The top-1 error in percent of one of the controls."""
        logits = self._further(members, way, rate, "validation")
        return measure(_coverage(members), logits, self.dataset.validation.labels, "ctmc")["top1"]

    def _warm(self, members: Sequence[Member], rate: float) -> list[Member]:
        recipe = dataclasses.replace(
            self.config.recipe,
            learning_rate=rate,
            epochs=self.config.warm_epochs,
            steps=0,
            decay_every=0,
            checkpoints=False,
        )
        suffix = f"warm-epochs-{recipe.epochs}-rate-{rate}"
        return [
            Member(f"{member.name}-{suffix}", member.classes, recipe, self.general, whole=True)
            for member in members
        ]

    def _tuning(self, members: Sequence[Member], way: str, rate: float) -> Tuning:
        name = f"seed-0/budget-of-{len(members)}/{way}-rate-{rate}"
        through = ALONE if way == ALONE else "ctmc"
        return Tuning(name, members, through, self.config.steps, rate, mixup=0.0)

    def _further(self, members: Sequence[Member], way: str, rate: float, split: str) -> np.ndarray:
        if way == _WARM:
            return self._joined(self._warm(members, rate), split)
        tuning = self._tuning(members, way, rate)
        return tuning.outputs(self.dataset, self.store, self.watched)[split]

    def _joined(self, members: Sequence[Member], split: str) -> np.ndarray:
        return np.hstack([member.logits(self.dataset, self.store)[split] for member in members])

    def _images(self, member: Member) -> int:
        rows = int(np.isin(self.dataset.train.labels, member.classes).sum())
        return member.recipe.num_steps(rows) * member.recipe.batch_size

    def _entry(
        self, members: Sequence[Member], logits: np.ndarray, rule: str, cost: float
    ) -> Entry:
        labels = self.dataset.test.labels
        result = cj.combine(_coverage(members), logits=logits, rule=rule)
        return Entry(cost, np.asarray(result.prediction) != labels, scores_of(result, labels))


def _coverage(members: Sequence[Member]) -> cj.Coverage:
    return cj.Coverage([member.classes for member in members])


CPU = Config(
    Data("cifar100"),
    Recipe("slimnet", "muon", 0.03, 0.03, 128, epochs=12.0, crop=32, pad=4),
    count=20,
    size=30,
    subsets=specialists.PAPER.subsets[:4],
    warm_epochs=1.0,
    steps=60,
    learning_rates=(0.001, 0.003, 0.01),
)
# Each specialist has the steps that a general network has above, as in the paper's schedule.
STEPS = dataclasses.replace(
    CPU, recipe=dataclasses.replace(CPU.recipe, epochs=0.0, steps=4219), learning_rates=()
)
SMOKE = Config(
    dataclasses.replace(specialists.HEADS.data, validation=0.25, per_class=4, size=32),
    Recipe("head", "adamw", 3e-3, 0.05, 8, steps=2),
    count=2,
    size=60,
    subsets=((0, 1),),
    warm_epochs=0.1,
    steps=2,
    learning_rates=(0.01,),
    rules=("m-mean",),
)

EXPERIMENT = Experiment(run, {"cpu": CPU, "steps": STEPS, "smoke": SMOKE})
