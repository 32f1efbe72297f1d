"""The table of the rules that merge the classifiers' outputs."""

import dataclasses
import functools
from collections.abc import Callable

from ctmc_jax._ensemble.evidence import Evidence
from ctmc_jax._ensemble.layout import Layout
from ctmc_jax._ensemble.rules import pooling
from ctmc_jax._ensemble.rules.cross_entropy import cross_entropy
from ctmc_jax._ensemble.rules.ctmc import merge
from ctmc_jax._ensemble.rules.least_squares import least_squares
from ctmc_jax._ensemble.rules.outcome import Merged


@dataclasses.dataclass(frozen=True)
class Rule:
    """A way to merge. Its function is called as `merge(layout, evidence, hard, backend)`."""

    merge: Callable[[Layout, Evidence, bool, str], Merged]
    hard: bool = False  # whether it sees only each classifier's top class
    chain: bool = False  # whether it solves the ensemble's chain


RULES = {
    "ctmc": Rule(merge, chain=True),
    "trace": Rule(merge, hard=True, chain=True),
    "vote": Rule(functools.partial(pooling.pool, "mean"), hard=True),
    "mean": Rule(functools.partial(pooling.pool, "mean")),
    "m-mean": Rule(functools.partial(pooling.pool, "m-mean")),
    "prod": Rule(functools.partial(pooling.pool, "prod")),
    "m-prod": Rule(functools.partial(pooling.pool, "m-prod")),
    "cross-entropy": Rule(cross_entropy, chain=True),
    "least-squares": Rule(least_squares, chain=True),
}
