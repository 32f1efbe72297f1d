"""The group that times columns that stand for several classes.

The yardstick is a plain solve, in which each classifier has a column for each class that it covers.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array
from scipy.special import logsumexp, softmax

import ctmc_jax as cj
from benchmarks import display, workloads
from benchmarks.results import Result
from benchmarks.suite import OURS, Case, Contender, Group, on_cpu
from ctmc_jax._report.table import Table

_PLAIN = ", plain"


def _runs(whole: range, size: int) -> list[range]:
    return [whole[first : first + size] for first in range(0, len(whole), size)]


def _tree(classes: int, *sizes: int) -> cj.Coverage:
    """A classifier over sets of the first size, one under each set, and so on down to classes."""
    domains: list[Sequence[Any]] = []
    parents = [range(classes)]
    for size in sizes:
        domains += [list(map(set, _runs(parent, size))) for parent in parents]
        parents = _runs(range(classes), size)
    return cj.Coverage([*domains, *parents])


def _rests(classes: int, size: int) -> cj.Coverage:
    return cj.Coverage([*own, cj.REST] for own in _runs(range(classes), size))


def _plain(coverage: cj.Coverage) -> cj.Coverage:
    columns = (coverage.encode(coverage.classes, k) for k in range(coverage.num_classifiers))
    return cj.Coverage(np.flatnonzero(own >= 0) for own in columns)


def _case(name: str, coverage: cj.Coverage) -> Case:
    """Each column's logit is its mass under one distribution, which is therefore the answer."""
    columns = [column for domain in coverage.domains for column in domain]

    def inputs(scale: float) -> np.ndarray:
        logits = workloads.gaussian((4096 if on_cpu() else 65_536, coverage.num_classes), scale)
        owners = (coverage.encode(coverage.classes, k) for k in range(coverage.num_classifiers))
        sets = (np.flatnonzero(own == j) for own in owners for j in range(own.max() + 1))
        masses = [
            logsumexp(logits[:, own], 1) if own[1:].size else logits[:, own[0]] for own in sets
        ]
        return np.stack(masses, 1)

    def reference(logits: np.ndarray) -> np.ndarray:
        return softmax(logits[:, list(map(columns.index, coverage.classes))].astype(float), 1)

    contender = Contender(OURS, functools.partial(_ours, coverage), answer="checked")
    return Case(name, inputs, [contender], reference)


def _ours(coverage: cj.Coverage, logits: Array) -> Array:
    return cj.combine(coverage, logits=logits).probs


def _cases(quick: bool) -> list[Case]:
    coverages = {"20 sets of 5": _tree(100, 5), "10 rests, 100 classes": _rests(100, 10)}
    if not quick:
        coverages["10 sets of 100"] = _tree(1000, 100)
        coverages["10 sets of 10 sets of 10"] = _tree(1000, 100, 10)
        coverages["10 rests, 1,000 classes"] = _rests(1000, 100)
    return [
        case
        for name, coverage in coverages.items()
        for case in (_case(name, coverage), _case(name + _PLAIN, _plain(coverage)))
    ]


def _tables(results: Sequence[Result]) -> dict[str, Table]:
    by_name, lines = {result.case: result for result in results}, []
    for name, result in by_name.items():
        if plain := by_name.get(name + _PLAIN):
            times = (display.timing(each.get(OURS)) for each in (result, plain))
            lines.append([name, *times, display.ratio(result.seconds(OURS) / plain.seconds(OURS))])
    header = ["coverage", "time a row", "a plain solve", "ratio"]
    return {"sets": Table("Sets and rests, beside a column for each class", header, lines)}


GROUP = Group("sets", _cases, _tables)
