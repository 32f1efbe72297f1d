"""Packs a plan for the kernel, as integer tables that each follow their length. See job.h."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from ctmc_jax._linalg import executor
from ctmc_jax._linalg.plan import IndexTable, Pattern, Plan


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
    position: IndexTable  # of each state
    numbers: int
    terms: int


@functools.lru_cache(maxsize=64)
def of_chain(pattern: Pattern | None, size: int) -> tuple[Held, IndexTable]:
    """The tables of a sparse chain, or with no pattern of a dense one."""
    if pattern:
        tables, _, numbers, terms = of_pattern(pattern)
        return Held.of(numbers, terms), tables
    held, core = Held(size <= executor.MOST_DENSE_STATES_IN_LANES, False), size + 1
    return held, packed([[True, core, _stride(core)], [0], np.arange(1, core), [], [], [], [], []])


def of_pattern(pattern: Pattern) -> Sparse:
    """See `ChainPlan`."""
    position, links, neighbour = _links(pattern.plan, pattern.size)
    core, first_link = len(pattern.plan.core) + 1, offsets(links)
    stride, step = _stride(core), np.repeat(np.arange(len(links)), links)
    keys = step * (pattern.size + 1) + neighbour

    def slot(source: IndexTable, target: IndexTable) -> IndexTable:
        """Where a rate is stored: with the first of its states to be eliminated, or in the core."""
        slots = source * stride + target
        owner, other = np.maximum(source, target), np.minimum(source, target)
        sparse = np.flatnonzero((owner >= core) & (source != target))
        own_step = pattern.size - owner[sparse]
        link = np.searchsorted(keys, own_step * (pattern.size + 1) + other[sparse])
        inward = np.where(source[sparse] < target[sparse], links[own_step], 0)
        slots[sparse] = core * stride + first_link[own_step] + link + inward
        return np.where(source == target, 0, slots)

    partners = links[step]
    entering = np.repeat(np.arange(len(step)), partners)
    leaving = np.arange(len(entering)) + np.repeat(
        first_link[step] - offsets(partners)[:-1], partners
    )
    sources, targets = position[pattern.sources], position[pattern.targets]
    edge_slot = slot(sources, targets)
    repeats = int(np.bincount(edge_slot)[1:].max(initial=0))
    detours = slot(neighbour[entering], neighbour[leaving])
    by_edge = edge_slot, sources, targets
    tables = packed([[False, core, stride], first_link, position, neighbour, detours, *by_edge])
    numbers = core * stride + 2 * len(neighbour) + len(sources)
    return Sparse(tables, position, numbers, max(pattern.size, repeats))


def _links(plan: Plan, size: int) -> tuple[IndexTable, IndexTable, IndexTable]:
    """Each state's position, each step's number of links, and the positions that they lead to."""
    states, degrees, neighbours = (
        np.concatenate([np.zeros(0, int), *(each[field] for each in plan.rounds)])
        for field in range(3)
    )
    position = np.empty(size, np.int64)
    position[np.concatenate([plan.core, states[::-1]])] = np.arange(1, size + 1)
    steps = np.arange(len(states))
    step = np.concatenate([steps, np.repeat(steps, degrees)])
    neighbour = np.concatenate([np.zeros_like(steps), position[neighbours]])
    return position, degrees + 1, neighbour[np.lexsort((neighbour, step))]


def _stride(core: int) -> int:
    """The core's row stride. A large row is an odd number of cache lines, to avoid conflicts."""
    return (
        core | 1 if core <= executor.MOST_DENSE_STATES_IN_LANES + 1 else 16 * (-(-core // 16) | 1)
    )


def offsets(sizes: IndexTable) -> IndexTable:
    """Where each of some consecutive parts starts, and then their total size."""
    return np.concatenate([[0], np.cumsum(sizes)])


def packed(tables: Sequence[ArrayLike]) -> IndexTable:
    """One int32 array that holds each table after its length."""
    parts = (part for table in tables for part in ([np.size(table)], table))
    return np.concatenate([np.asarray(part, np.int32) for part in parts])
