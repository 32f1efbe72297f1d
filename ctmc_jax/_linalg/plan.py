"""Plans the order in which a pattern of transitions is eliminated. Both executors follow it.

States with few neighbours go first, in rounds of states that are not neighbours of each other and
so can go at once. What remains is the core, which is solved as a dense matrix.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

MAX_DENSE_STATES = 4096
MAX_UPDATES = 20_000_000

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
        # SciPy's sparse matrices are slow to import.
        from scipy.sparse import csr_array

        ends = np.concatenate([self.sources, self.targets])
        links = np.ones(len(ends), bool), (ends, np.roll(ends, len(self.sources)))
        graph = _without_loops(csr_array(links, (self.size, self.size)))
        rounds: list[Round] = []
        remaining, updates = np.arange(self.size), 0
        chosen = _next_round(graph) if self.first is None else np.isin(remaining, self.first)
        while chosen.any():
            around = graph[chosen]
            degrees = np.diff(around.indptr).astype(np.int64)
            if rounds or self.first is None:
                updates += degrees @ degrees
            if updates > MAX_UPDATES:
                break
            rounds.append(Round(remaining[chosen], degrees, remaining[around.indices]))
            around, remaining = around[:, ~chosen], remaining[~chosen]
            graph = _without_loops(graph[~chosen][:, ~chosen] + around.T @ around)
            chosen = _next_round(graph)
        if len(remaining) > MAX_DENSE_STATES:
            raise ValueError(
                f"Eliminating this chain of {self.size:,} states leaves a dense one of "
                f"{len(remaining):,}, past the limit of {MAX_DENSE_STATES:,}."
            )
        return Plan(tuple(rounds), remaining)


def _without_loops(graph: Any) -> Any:
    graph = graph.tocsr()
    graph.data &= graph.indices != np.repeat(np.arange(graph.shape[0]), np.diff(graph.indptr))
    graph.eliminate_zeros()
    graph.sort_indices()
    return graph


def _next_round(graph: Any) -> Bool[np.ndarray, " remaining"]:
    """Chooses states of low degree, no two of them neighbours, or none if the core is faster."""
    remaining, degrees = graph.shape[0], np.diff(graph.indptr)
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
    state, neighbour = np.repeat(np.arange(remaining), degrees), graph.indices
    while free.any():
        contested = free[state] & free[neighbour]
        state, neighbour = state[contested], neighbour[contested]
        winners = free.copy()
        winners[state[rank[neighbour] < rank[state]]] = False
        chosen |= winners
        free &= ~winners
        free[neighbour[winners[state]]] = False
    return chosen
