"""What weighting wins back when some specialists are replaced by noise."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

import ctmc_jax as cj
from ctmc_jax._report.table import Table
from experiments.data.dataset import Dataset
from experiments.report import spread
from experiments.scoring import Logits, Scores, measure, weightings


def replace_by_noise(pool: Sequence[Logits], noisy: Collection[int], seed: int) -> list[Logits]:
    """The pool with Gaussian logits at those positions, as widely spread as the ones replaced."""
    rng = np.random.default_rng(seed)

    def noise(logits: Logits) -> Logits:
        scale = logits["validation"].std(axis=1).mean()
        return {
            name: scale * rng.standard_normal(z.shape, np.float32) for name, z in logits.items()
        }

    return [noise(logits) if k in noisy else logits for k, logits in enumerate(pool)]


def weigh(coverage: cj.Coverage, pool: Sequence[Logits], dataset: Dataset) -> dict[str, Scores]:
    """Test scores of CTMC as it is, and with what can be learnt from the validation rows."""
    test = [logits["test"] for logits in pool]
    return {
        name: measure(coverage, test, dataset.test.labels, "ctmc", **options)
        for name, options in weightings(coverage, pool, dataset, "ctmc").items()
    }


def table(scores: Mapping[str, Sequence[Mapping[str, Scores]]]) -> Table:
    """`scores[pool][seed]` is what `weigh` gave."""
    rows = [
        [
            *(pool, method),
            *(spread([seed[method][metric] for seed in seeds]) for metric in ("top1", "top5")),
            spread([seed[method]["log_loss"] for seed in seeds], 3),
        ]
        for pool, seeds in scores.items()
        for method in seeds[0]
    ]
    header = ["specialists", "CTMC", "top-1 error, %", "top-5 error, %", "log loss"]
    return Table("Weighting, with and without broken members", header, rows, labels=2)
