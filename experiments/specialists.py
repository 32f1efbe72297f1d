"""Section 4.1 of Li and Lin (2017): specialists on a ring, against a general classifier."""

import collections
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

import ctmc_jax as cj
from ctmc_jax._report.table import Table
from experiments import noise
from experiments.config import Experiment
from experiments.data.dataset import Dataset
from experiments.data.loading import Data
from experiments.errors import UsageError, require
from experiments.members import Member, Recipe
from experiments.paper import beside_paper
from experiments.report import Report
from experiments.scoring import RULES, Logits, Scoreboard, check_connected
from experiments.store import Store


@dataclasses.dataclass(frozen=True)
class Config:
    """The protocol.

    Attributes:
        count: Specialists on the ring.
        size: Classes a specialist.
        subsets: The ensembles to score, each a list of specialists such as 0,5,10,15. Only the
            specialists that they name are trained.
        seeds: Independent repeats of all the training.
        rules: The rules to score. With none given, all are.
        noisy: Specialists to replace by noise, for one more table on all that were trained.
    """

    data: Data
    recipe: Recipe
    count: int
    size: int
    subsets: tuple[tuple[int, ...], ...]
    seeds: int = 1
    rules: tuple[str, ...] = ()
    noisy: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        require(self, "seeds", self.seeds >= 1, "1 or more")
        on_ring = bool(self.trained) and 0 <= self.trained[0] <= self.trained[-1] < self.count
        require(self, "subsets", on_ring, f"lists of specialists from 0 to {self.count - 1}")
        require(self, "noisy", set(self.noisy) <= set(self.trained), "among those in subsets")

    @property
    def trained(self) -> list[int]:
        """The specialists that the subsets name."""
        return sorted(set().union(*self.subsets))


def members(config: Config, num_classes: int, seed: int) -> tuple[Member, dict[int, Member]]:
    """One seed's general classifier, and its specialists by their places on the ring."""
    whole = ring(config, num_classes)
    return Member(f"seed-{seed}/general", whole.classes, config.recipe), {
        k: Member(f"seed-{seed}/specialist-{k}", whole.domains[k], config.recipe)
        for k in config.trained
    }


def run(config: Config, dataset: Dataset, store: Store) -> Report:
    """Specialists on a ring against a general classifier (the CTMC paper, section 4.1)."""
    whole, trained = ring(config, dataset.num_classes), config.trained
    ensembles = {
        name: [trained.index(k) for k in subset] for name, subset in _named(config).items()
    }
    board = Scoreboard(ensembles, config.rules or RULES)
    check_connected(whole, _named(config))
    coverage = whole.subset(trained)

    weighting = collections.defaultdict(list)
    for seed in range(config.seeds):
        general, specialists = members(config, dataset.num_classes, seed)
        pool = [member.logits(dataset, store) for member in specialists.values()]
        board.add_seed(
            coverage,
            [logits["test"] for logits in pool],
            general.logits(dataset, store)["test"],
            dataset.test.labels,
            store,
        )
        if seed == 0:
            intervals = _intervals(coverage, pool, dataset, board.rules)
        if config.noisy:
            broken = noise.replace_by_noise(pool, [trained.index(k) for k in config.noisy], seed)
            weighting[f"all {len(pool)} sound"].append(noise.weigh(coverage, pool, dataset))
            weighting[f"{len(config.noisy)} are noise"].append(
                noise.weigh(coverage, broken, dataset)
            )

    tables = board.tables() | {"intervals": intervals}
    if "ctmc" in board.rules:
        largest = max(ensembles, key=lambda name: len(ensembles[name]))
        errors = board.errors(largest, "ctmc"), board.general_errors()
        tables |= beside_paper(config.data.name, len(ensembles[largest]), *errors)
    if weighting:
        tables["noise"] = noise.table(weighting)
    measurements = board.measurements() | {"weighting": weighting}
    return Report(tables, measurements, {"errors": board.figure()})


def ring(config: Config, num_classes: int) -> cj.Coverage:
    """The coverage of every specialist, trained or not."""
    try:
        return cj.Coverage.ring(num_classes, config.size, config.count)
    except ValueError as error:
        raise UsageError(str(error)) from error


def connected_subsets(config: Config, num_classes: int) -> list[list[int]]:
    """The subsets, each in order and the smallest first. Refuses one that is not connected."""
    subsets = sorted((sorted(set(subset)) for subset in config.subsets), key=len)
    check_connected(ring(config, num_classes), {",".join(map(str, s)): s for s in subsets})
    return subsets


def check_sizes(config: Config) -> None:
    """Refuses ensembles that their sizes do not tell apart."""
    sizes = {len(set(subset)) for subset in config.subsets}
    apart = len(sizes - {1}) == len(config.subsets)
    require(config, "subsets", apart, "of different sizes over 1")


def check_rates(learning_rates: Sequence[float]) -> None:
    """Refuses rates that cannot be tried."""
    if not learning_rates or not all(0 < rate < math.inf for rate in learning_rates):
        raise UsageError(
            f"learning_rates is {learning_rates!r}, but must be one or more positive numbers."
        )


def _named(config: Config) -> dict[str, list[int]]:
    """The subsets under short names such as `6 uneven`, or under their lists if those clash."""
    subsets = [sorted(set(subset)) for subset in config.subsets]

    def short(subset: list[int]) -> str:
        gaps = np.diff([*subset, subset[0] + config.count])
        return f"{len(subset)} uneven" if np.ptp(gaps) else f"{len(subset)} even"

    uses = collections.Counter(map(short, subsets))
    return {short(s) if uses[short(s)] == 1 else ",".join(map(str, s)): s for s in subsets}


def _intervals(
    coverage: cj.Coverage, pool: Sequence[Logits], dataset: Dataset, rules: Sequence[str]
) -> Table:
    """What is owed to the choice of test images, which the spread over seeds does not show."""
    compared = cj.compare(
        coverage,
        dataset.test.labels,
        logits=[logits["test"] for logits in pool],
        rules=rules,
        weights=np.ones(len(pool), np.float32),  # The programs for the subsets serve again.
    )
    return cj.comparison_table(compared, f"All {len(pool)} specialists of the first seed")


MINIMAL = (0, 5, 10, 15)

PAPER = Config(
    Data("cifar100"),
    Recipe("resnet56", "sgd", 0.1, 5e-4, 128, steps=135_000, decay_every=45_000, crop=32, pad=4),
    count=20,
    size=30,
    subsets=(
        *(tuple(range(0, 20, stride)) for stride in (5, 4, 2, 1)),
        (0, 1, 2, 5, 10, 15),
        (*range(11), 15),
    ),
)
HEADS = dataclasses.replace(
    PAPER,
    data=Data("cifar100", trunk="timm/resnet18.a1_in1k"),
    recipe=Recipe("head", "adamw", 3e-3, 0.05, 256, epochs=15, checkpoints=False),
    seeds=3,
    noisy=(3, 13),
)
SCRATCH = dataclasses.replace(
    PAPER,
    recipe=Recipe("convnet", "nesterov", 0.1, 1e-3, 64, epochs=6, crop=32, pad=2),
    subsets=(MINIMAL,),
)
ILSVRC = Config(
    Data("ilsvrc", validation=0.01, size=342),
    Recipe(
        "inception-resnet-v2", "rmsprop", 0.45, 5e-4, 512, 250_000, decay_every=120_000, crop=299
    ),
    count=10,
    size=300,
    # The even ones, the odd ones, and the even ones with more and more of the odd.
    subsets=(
        (0, 2, 4, 6, 8),
        (1, 3, 5, 7, 9),
        *((0, 2, 4, 6, 8, *range(1, last + 1, 2)) for last in (1, 3, 5, 7, 9)),
    ),
)
SMOKE = dataclasses.replace(
    SCRATCH,
    data=Data("cifar100", validation=0.25, per_class=4),
    recipe=dataclasses.replace(SCRATCH.recipe, batch_size=8, epochs=0.0, steps=2),
    rules=("ctmc",),
)

EXPERIMENT = Experiment(
    run, {"heads": HEADS, "scratch": SCRATCH, "paper": PAPER, "ilsvrc": ILSVRC, "smoke": SMOKE}
)
