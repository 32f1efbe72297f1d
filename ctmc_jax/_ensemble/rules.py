"""The table of the rules that merge the classifiers' outputs."""

import dataclasses
import functools
from collections.abc import Callable

from ctmc_jax._ensemble import pooling
from ctmc_jax._ensemble.cross_entropy import cross_entropy
from ctmc_jax._ensemble.least_squares import least_squares
from ctmc_jax._linalg.evidence import Evidence
from ctmc_jax._linalg.layout import Layout
from ctmc_jax._linalg.solve import Merged, merge


@dataclasses.dataclass(frozen=True)
class Rule:
    """A way to merge. Its function is called as `merge(layout, evidence, hard, backend)`."""

    merge: Callable[[Layout, Evidence, bool, str], Merged]
    hard: bool = False  # whether it sees only each classifier's top class
    chain: bool = False  # whether it solves the ensemble's chain


RULES = {
    "ctmc": Rule(merge, chain=True),
    "trace": Rule(merge, hard=True, chain=True),
    "vote": Rule(functools.partial(pooling.pool, pooling.mean), hard=True),
    "mean": Rule(functools.partial(pooling.pool, pooling.mean)),
    "m-mean": Rule(functools.partial(pooling.pool, pooling.m_mean)),
    "prod": Rule(functools.partial(pooling.pool, pooling.prod)),
    "m-prod": Rule(functools.partial(pooling.pool, pooling.m_prod)),
    "cross-entropy": Rule(cross_entropy, chain=True),
    "least-squares": Rule(least_squares, chain=True),
}
