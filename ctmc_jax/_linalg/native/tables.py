"""Packs a plan for the kernel, as integer tables that each follow their length. See job.h."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ctmc_jax._linalg.layout import Layout
from ctmc_jax._linalg.plan import IndexTable, Pattern, Plan

# The kernel puts one row in each lane of a vector while a block of rows fits the cache, which is
# while a row holds at most this many numbers. The limits are lower for an ensemble with long runs
# and for a dense chain, since one such row can fill the vectors by itself.
_MOST_IN_LANES, _MOST_IN_LANES_IF_LONG_RUNS, _LARGEST_DENSE_IN_LANES = 2**18, 2**14, 96
_LONG_RUN = 64
# A sum's rounding error grows with its terms. Runs are cut short, and longer sums use float64.
_LONGEST_RUN, _LONGEST_SUM = 256, 2048


@functools.lru_cache(maxsize=64)
def of_chain(pattern: Pattern | None, size: int) -> IndexTable:
    """The tables of a sparse chain, or with no pattern of a dense one."""
    if pattern is None:
        by_lanes, core = size <= _LARGEST_DENSE_IN_LANES, size + 1
        sizes = [by_lanes, True, False, core, _stride(core)]
        return packed([sizes, [0], np.arange(1, core), [], [], [], [], []])
    return packed(_chain(pattern, columns=0, long_runs=False, terms=size))


@functools.lru_cache(maxsize=64)
def of_ensemble(layout: Layout, hard: bool) -> IndexTable:
    """The tables of an ensemble's chain, and then those of its columns."""
    classes, cells = np.asarray(layout.column_class.ids), np.asarray(layout.column_cell.ids)
    columns = np.arange(len(cells))
    starts = (np.diff(cells, prepend=-1) != 0) | (np.diff(classes, prepend=-1) != 1)
    places = columns - np.maximum.accumulate(columns * starts)
    runs = np.flatnonzero(places % _LONGEST_RUN == 0)
    first_run = np.searchsorted(runs, offsets(layout.widths))
    first_cell = offsets(np.bincount(layout.cell_classifier.ids))
    terms = max(np.diff(first_run).max(), layout.pattern.size)
    long_runs = len(cells) > _LONG_RUN * len(runs)
    starts_of = [first_run, first_cell, np.append(runs, len(cells))]
    chain = _chain(layout.pattern, len(cells), long_runs, terms)
    return packed([*chain, [hard], *starts_of, layout.class_atom.ids, classes[runs], cells[runs]])


def _chain(pattern: Pattern, columns: int, long_runs: bool, terms: int) -> list[ArrayLike]:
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
    terms = max(terms, int(np.bincount(edge_slot)[1:].max(initial=0)))  # Repeats are summed.
    held = core * stride + 2 * len(neighbour) + len(sources) + columns
    by_lanes = held <= (_MOST_IN_LANES_IF_LONG_RUNS if long_runs else _MOST_IN_LANES)
    return [
        [by_lanes, False, terms > _LONGEST_SUM, core, stride],
        first_link,
        position,
        neighbour,
        slot(neighbour[entering], neighbour[leaving]),
        edge_slot,
        sources,
        targets,
    ]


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
    return core | 1 if core <= _LARGEST_DENSE_IN_LANES + 1 else 16 * (-(-core // 16) | 1)


def offsets(sizes: IndexTable) -> IndexTable:
    """Where each of some consecutive parts starts, and then their total size."""
    return np.concatenate([[0], np.cumsum(sizes)])


def packed(tables: Sequence[ArrayLike]) -> IndexTable:
    """One int32 array that holds each table after its length."""
    parts = (part for table in tables for part in ([np.size(table)], table))
    return np.concatenate([np.asarray(part, np.int32) for part in parts])
