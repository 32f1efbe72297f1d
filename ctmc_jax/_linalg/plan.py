"""Plans the order in which a pattern of transitions is eliminated. Both executors follow it.

States with few neighbours go first, in rounds of states that are not neighbours of each other and
so can go at once. What remains is the core, which is solved as a dense matrix.
"""

import dataclasses
import functools
from typing import Self

import numpy as np
from jaxtyping import Bool, Int

from ctmc_jax._linalg.executor import MAX_DENSE_STATES, MAX_UPDATES
from ctmc_jax._linalg.groups import offsets, pairs

IndexTable = Int[np.ndarray, " _"]


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """States are eliminated from the last *position* to the first, one in each step.

    Position 0 is the *sink*, a further state that neighbours every other. A step's state is joined
    by a *link* to each neighbour that it has by then.
    """

    position: IndexTable  # of each state
    rounds: IndexTable  # how many steps each has
    links: IndexTable  # how many each step has
    neighbour: IndexTable  # the position that each link leads to, step by step and then in order

    @classmethod
    def of(cls, rounds: list[tuple[IndexTable, IndexTable, IndexTable]], core: IndexTable) -> Self:
        """From each round's states, their numbers of neighbours, and those neighbours."""
        states, degrees, neighbours = (
            np.concatenate([core[:0], *(each[field] for each in rounds)]) for field in range(3)
        )
        position = 1 + np.argsort(np.concatenate([core, states[::-1]]))
        steps = np.arange(len(states))
        step = np.concatenate([steps, np.repeat(steps, degrees)])
        neighbour = np.concatenate([np.zeros_like(steps), position[neighbours]])
        sizes = np.array([len(each[0]) for each in rounds], int)
        return cls(position, sizes, degrees + 1, neighbour[np.lexsort((neighbour, step))])

    @property
    def core(self) -> int:
        """How many positions the steps leave, with the sink."""
        return 1 + len(self.position) - len(self.links)

    @property
    def updates(self) -> int:
        """How many products the steps take, apart from the sink's."""
        return int(np.square(self.links - 1).sum())

    @functools.cached_property
    def first_link(self) -> IndexTable:
        """Where each step's links start, and then how many there are."""
        return offsets(self.links)

    def slot(self, source: IndexTable, target: IndexTable, stride: int) -> IndexTable:
        """Where the rate between two positions is stored. That of a loop is 0.

        The core's matrix comes first, with rows `stride` apart. Then each step has its rates out,
        and its rates in.
        """
        slots, last = source * stride + target, len(self.position)
        owner, other = np.maximum(source, target), np.minimum(source, target)
        sparse = np.flatnonzero((owner >= self.core) & (source != target))
        step = last - owner[sparse]
        link = np.searchsorted(self._keys, step * (last + 1) + other[sparse])
        inward = np.where(source[sparse] < target[sparse], self.links[step], 0)
        slots[sparse] = self.core * stride + self.first_link[step] + link + inward
        return np.where(source == target, 0, slots)

    @functools.cached_property
    def _keys(self) -> IndexTable:
        step = np.repeat(np.arange(len(self.links)), self.links)
        return step * (len(self.position) + 1) + self.neighbour


@dataclasses.dataclass(frozen=True, eq=False)
class Pattern:
    """The transitions of a sparse chain on `size` states. They may repeat, and loops are ignored.

    `first` may name states, no two of them neighbours, that are known to make a good first round.
    """

    size: int
    sources: IndexTable
    targets: IndexTable
    first: IndexTable | None = None

    @functools.cached_property
    def plan(self) -> Plan:
        """The order of elimination. Raises `ValueError` if it leaves too large a core."""
        ends = np.concatenate([self.sources, self.targets]).astype(np.int64)
        state, neighbour = _links(self.size, ends, np.roll(ends, len(self.sources)))
        rounds: list[tuple] = []
        remaining, updates = np.arange(self.size), 0
        while True:
            degrees = np.bincount(state, minlength=len(remaining))
            if self.first is None or rounds:
                chosen = _next_round(state, neighbour, degrees)
                updates += degrees[chosen] @ degrees[chosen]
            else:
                chosen = np.isin(remaining, self.first)
            if updates > MAX_UPDATES or not chosen.any():
                break
            around, kept = neighbour[chosen[state]], ~chosen[state] & ~chosen[neighbour]
            rounds.append((remaining[chosen], degrees[chosen], remaining[around]))
            into, out = pairs(state[chosen[state]])
            place, remaining = np.cumsum(~chosen) - 1, remaining[~chosen]
            joined = np.r_[state[kept], around[into]], np.r_[neighbour[kept], around[out]]
            state, neighbour = _links(len(remaining), *(place[each] for each in joined))
        if len(remaining) > MAX_DENSE_STATES:
            raise ValueError(
                f"Eliminating this chain of {self.size:,} states leaves a dense one of "
                f"{len(remaining):,}, past the limit of {MAX_DENSE_STATES:,}."
            )
        return Plan.of(rounds, remaining)


def _links(size: int, states: IndexTable, neighbours: IndexTable) -> tuple[IndexTable, IndexTable]:
    """The same links in order, without repeats and loops."""
    keys = np.sort((states * size + neighbours)[states != neighbours])
    return np.divmod(keys[np.diff(keys, prepend=-1) > 0], size)


def _next_round(
    state: IndexTable, neighbour: IndexTable, degrees: IndexTable
) -> Bool[np.ndarray, " remaining"]:
    """Chooses states of low degree, no two of them neighbours, or none if the core is faster."""
    remaining = len(degrees)
    chosen = np.zeros(remaining, bool)
    if remaining <= 12:
        return chosen
    # A dense step costs remaining² updates, and a sparse one degree². But a sparse update is
    # slower, most of all beside the matrix products that solve a large core.
    worthwhile = min(remaining / 4, 32) if remaining <= MAX_DENSE_STATES / 2 else remaining
    free = degrees <= min(worthwhile, 1.5 * degrees[1:].min() + 2)
    free[0] = False  # The core needs a state.
    # Each pass takes the free states that outrank their free neighbours. Ties are broken at random,
    # or else a line of states would need a pass for each.
    rank = degrees + np.random.default_rng(0).permutation(remaining) / remaining
    while free.any():
        contested = free[state] & free[neighbour]
        state, neighbour = state[contested], neighbour[contested]
        winners = free.copy()
        winners[state[rank[neighbour] < rank[state]]] = False
        chosen |= winners
        free &= ~winners
        free[neighbour[winners[state]]] = False
    return chosen
