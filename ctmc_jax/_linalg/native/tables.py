"""Packs a plan for the kernel, as integer tables that each follow their length. See job.h."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from ctmc_jax._linalg import executor
from ctmc_jax._linalg.groups import ranks
from ctmc_jax._linalg.plan import IndexTable, Pattern


class Held(NamedTuple):
    """How the kernel is to hold the rows, as `Job` has it."""

    by_lanes: bool
    long_sums: bool

    @classmethod
    def of(cls, numbers: int, terms: int, long_runs: bool = False) -> Self:
        """For rows that hold so many numbers, and whose longest sum has so many terms."""
        most = executor.MOST_IN_LANES_IF_LONG_RUNS if long_runs else executor.MOST_IN_LANES
        return cls(numbers <= most, terms > executor.LONGEST_FLOAT32_SUM)


class Sparse(NamedTuple):
    """The tables of a sparse chain, and what `Held` needs to know of them."""

    tables: IndexTable
    numbers: int
    terms: int


@functools.lru_cache(maxsize=64)
def of_chain(pattern: Pattern | None, size: int) -> tuple[Held, IndexTable]:
    """The tables of a sparse chain, or with no pattern of a dense one."""
    if pattern:
        tables, numbers, terms = of_pattern(pattern)
        return Held.of(numbers, terms), tables
    held, core = Held(size <= executor.MOST_DENSE_STATES_IN_LANES, False), size + 1
    return held, packed([[True, core, _stride(core)], [0], np.arange(1, core), [], [], [], [], []])


def of_pattern(pattern: Pattern) -> Sparse:
    """See `ChainPlan`."""
    plan = pattern.plan
    position, neighbour, core = plan.position, plan.neighbour, plan.core
    stride, partners = _stride(core), np.repeat(plan.links, plan.links)
    entering = np.repeat(np.arange(len(neighbour)), partners)
    leaving = np.repeat(plan.first_link[:-1], np.square(plan.links)) + ranks(partners)
    detours = plan.slot(neighbour[entering], neighbour[leaving], stride)
    ends = position[pattern.sources], position[pattern.targets]
    slots = plan.slot(*ends, stride)
    tables = [False, core, stride], plan.first_link, position, neighbour, detours, slots, *ends
    numbers = core * stride + 2 * len(neighbour) + len(slots)
    repeats = int(np.bincount(slots)[1:].max(initial=0))
    return Sparse(packed(tables), numbers, max(pattern.size, repeats))


def _stride(core: int) -> int:
    """The core's row stride. A large row is an odd number of cache lines, to avoid conflicts."""
    return (
        core | 1 if core <= executor.MOST_DENSE_STATES_IN_LANES + 1 else 16 * (-(-core // 16) | 1)
    )


def packed(tables: Sequence[ArrayLike]) -> IndexTable:
    """One int32 array that holds each table after its length."""
    parts = (part for table in tables for part in ([np.size(table)], table))
    return np.concatenate([np.asarray(part, np.int32) for part in parts])
