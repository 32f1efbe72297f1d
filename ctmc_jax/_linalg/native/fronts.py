"""Plans the elimination of one large sparse chain as a tree of dense fronts. See fronts.h.

Nested dissection orders the states: a few that cut the chain in two go last, and each half is
ordered likewise. Each cut becomes a front, whose *border* is the later states that it neighbours.
"""

import ctypes
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from ctmc_jax._linalg.executor import (
    CONTRACTED_STATES,
    LEAST_LINKS_ORDERED_APART,
    LEAST_STEPS_TO_ITERATE,
    MAX_FRONT_BYTES,
)
from ctmc_jax._linalg.groups import offsets
from ctmc_jax._linalg.native import library, ordering
from ctmc_jax._linalg.native.tables import packed
from ctmc_jax._linalg.plan import IndexTable, Pattern


class Iteration(NamedTuple):
    """The relative error that an iteration must prove, and the steps that each solve may take."""

    tolerance: float
    max_steps: int


class Tree(NamedTuple):
    """The fronts, with each parent before its children.

    States are eliminated from the last position to the first. Position 0 is the sink of job.h.
    """

    position: IndexTable  # of each state
    parent: IndexTable  # of each front, or -1
    pivots: IndexTable  # how many states each front eliminates
    border: IndexTable  # how many others it holds, with the sink

    @property
    def factors(self) -> IndexTable:
        """How many factors each front stores."""
        return self.pivots * (self.pivots + 2 * self.border)

    @property
    def bytes(self) -> float:
        """The peak memory: all the factors, and the largest front together with its children."""
        entries = (self.pivots + self.border) ** 2.0
        children = np.bincount(self.parent + 1, entries, len(entries) + 1)[1:]
        return 8.0 * (self.factors.sum() + (entries + children).max())

    def steps(self, edges: int) -> float:
        """About how many steps of an iteration take as long as the elimination."""
        size = (self.pivots + self.border).astype(float)
        products = (self.pivots * size * (size + 2 * self.border)).sum() / 3
        return (products / 8 + 4 * self.factors.sum()) / (edges + 8 * len(self.position))


@functools.lru_cache(maxsize=16)
def tree_of(pattern: Pattern) -> Tree:
    """Plans the fronts and their sizes, without building them, so a vast plan is still quick."""
    size = pattern.size
    graph = _undirected(size, pattern.sources, pattern.targets)
    find = ordering.ranks_apart if graph.nnz > LEAST_LINKS_ORDERED_APART else ordering.ranks
    rank = find(graph.indptr, graph.indices)
    front, parent, border = np.zeros((3, size), np.int64)
    graph = _undirected(size, rank[pattern.sources], rank[pattern.targets])
    if not _call("find_fronts", graph, front, parent, border):
        raise MemoryError(f"There is not the memory to plan a chain of {size:,} states.")
    position = np.empty(size, np.int64)
    position[np.lexsort((-np.arange(size), front))] = np.arange(1, size + 1)
    pivots = np.bincount(front)
    return Tree(position[rank], parent[: len(pivots)], pivots, border[: len(pivots)])


@functools.lru_cache(maxsize=16)
def least_bytes(pattern: Pattern) -> float:
    """The memory that elimination takes, or a part of it that is already past the limit."""
    if pattern.size > 4 * CONTRACTED_STATES:
        part = tree_of.__wrapped__(_contracted(pattern)).bytes
        if part > MAX_FRONT_BYTES:
            return part
    return tree_of(pattern).bytes


def fits(pattern: Pattern) -> bool:
    """Whether eliminating the chain takes at most `MAX_FRONT_BYTES` of memory."""
    return least_bytes(pattern) <= MAX_FRONT_BYTES


def tables(pattern: Pattern, iteration: Iteration | None = None, steps: int = 0) -> IndexTable:
    """The kernel's plan, which may iterate before it eliminates. See `read_fronts` in checks.cc."""
    tolerance, steps = iteration or (1, steps)  # A transient's are its `strict_steps`.
    if iteration and fits(pattern):
        # An iteration that fails has then cost less than the elimination that follows it.
        worth = tree_of(pattern).steps(len(pattern.sources))
        steps = min(steps, int(worth / 4)) if worth > LEAST_STEPS_TO_ITERATE else 0
    settings = steps, math.ceil(-1024 * math.log2(tolerance))
    return np.concatenate([_tables(pattern), packed([settings])])


@functools.lru_cache(maxsize=4)
def _tables(pattern: Pattern) -> IndexTable:
    size = pattern.size
    if not fits(pattern):
        edges = pattern.sources + 1, pattern.targets + 1, 0 * pattern.sources
        return packed([[size], [0], [0], [], [], [], np.arange(1, size + 1), *edges, [], [], [0]])
    tree = tree_of(pattern)
    sources, targets = tree.position[pattern.sources], tree.position[pattern.targets]
    first_pivot, first_link = offsets(tree.pivots), offsets(tree.border)
    fronts = np.arange(len(tree.parent))
    front_of, owner = np.repeat(fronts, tree.pivots), np.repeat(fronts, tree.border)
    neighbour = np.zeros(first_link[-1], np.int64)
    graph = _undirected(size, sources - 1, targets - 1)
    _call("fill_borders", graph, front_of, tree.parent, first_link[:-1] + 1, neighbour)
    keys = owner * (size + 1) + neighbour

    def index(front: IndexTable, position: IndexTable) -> IndexTable:
        """A position's row in a front's matrix."""
        pivot = position - 1 - first_pivot[front]
        link = np.searchsorted(keys, front * (size + 1) + position) - first_link[front]
        return np.where(pivot >= 0, tree.border[front] + pivot, link)

    # A rate is stored in the front of whichever of its two states is eliminated first.
    home = front_of[np.maximum(sources, targets) - 1]
    order, slot = np.argsort(home, kind="stable"), np.empty_like(home)
    slot[order] = np.arange(1, len(order) + 1)
    links = first_link, tree.parent, neighbour, index(np.maximum(tree.parent[owner], 0), neighbour)
    edges = sources, targets, np.where(sources == targets, 0, slot)
    entries = (index(home[order], ends[order]) for ends in (sources, targets))
    first_edge = offsets(np.bincount(home, minlength=len(fronts)))
    return packed([[size], first_pivot, *links, tree.position, *edges, *entries, first_edge])


def _contracted(pattern: Pattern) -> Pattern:
    """Merges states into nearby ones, and drops some edges. Neither makes elimination harder."""
    rng, count = np.random.default_rng(0), CONTRACTED_STATES
    group = np.full(pattern.size, -1, np.int32)
    group[rng.choice(pattern.size, count, replace=False)] = np.arange(count)
    for ends in [(pattern.sources, pattern.targets), (pattern.targets, pattern.sources)] * 4:
        near = group[ends[0]]
        joins = (near >= 0) & (group[ends[1]] < 0)
        group[ends[1][joins]] = near[joins]
    sources, targets = group[pattern.sources], group[pattern.targets]
    kept = np.flatnonzero((sources >= 0) & (targets >= 0) & (sources != targets))
    kept = kept[:: len(kept) // (20 * count) + 1]
    return Pattern(count, sources[kept], targets[kept])


def _undirected(size: int, sources: IndexTable, targets: IndexTable) -> Any:
    # SciPy's sparse matrices are slow to import.
    from scipy.sparse import csr_array

    between = sources != targets
    ends = np.concatenate([sources[between], targets[between]])
    return csr_array((np.ones(len(ends), bool), (ends, np.roll(ends, len(ends) // 2))), (size,) * 2)


def _call(name: str, graph: Any, *arrays: IndexTable) -> bool:
    rows = (x.astype(np.int64) for x in (graph.indptr, graph.indices))
    function = library.function(name)
    function.argtypes = [
        ctypes.c_int64,
        *[np.ctypeslib.ndpointer(np.int64, flags="C")] * (2 + len(arrays)),
    ]
    function.restype = ctypes.c_bool
    return function(graph.shape[0], *rows, *arrays)
