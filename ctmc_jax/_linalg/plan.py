"""Plans the order in which a pattern of transitions is eliminated. Both executors follow it.

States with few neighbours go first, in rounds of states that are not neighbours of each other and
so can go at once. What remains is the core, which is solved as a dense matrix.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from ctmc_jax._linalg.executor import MAX_DENSE_STATES, MAX_UPDATES
from ctmc_jax._linalg.groups import pairs

IndexTable = Int[np.ndarray, " _"]


class Round(NamedTuple):
    """States that are eliminated together, and the neighbours that each has by then."""

    states: IndexTable
    degrees: IndexTable  # how many neighbours each has
    neighbours: IndexTable  # those of the first state, then those of the second, and so on


class Plan(NamedTuple):
    """The rounds go first to last, and then the states of the core go last to first."""

    rounds: tuple[Round, ...]
    core: IndexTable  # never empty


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
        rounds: list[Round] = []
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
            rounds.append(Round(remaining[chosen], degrees[chosen], remaining[around]))
            into, out = pairs(state[chosen[state]])
            place, remaining = np.cumsum(~chosen) - 1, remaining[~chosen]
            joined = np.r_[state[kept], around[into]], np.r_[neighbour[kept], around[out]]
            state, neighbour = _links(len(remaining), *(place[each] for each in joined))
        if len(remaining) > MAX_DENSE_STATES:
            raise ValueError(
                f"Eliminating this chain of {self.size:,} states leaves a dense one of "
                f"{len(remaining):,}, past the limit of {MAX_DENSE_STATES:,}."
            )
        return Plan(tuple(rounds), remaining)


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
