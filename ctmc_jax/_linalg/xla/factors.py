"""XLA's linear solve: factor a chain, solve with the factors, and solve the transpose.

The chain has a further state, the *sink*, which comes first in every vector and neighbours every
other. Its sparse steps are eliminated first, and then its dense core. The batch is last.
"""

import dataclasses
from typing import Self

import jax

from ctmc_jax._linalg.executor import MOST_WIDE_STATES, Executor
from ctmc_jax._linalg.graph import Graph
from ctmc_jax._linalg.xla.arithmetic import Number
from ctmc_jax._linalg.xla.blocks import Cost
from ctmc_jax._linalg.xla.dense import Core
from ctmc_jax._linalg.xla.rounds import Rounds, get, put
from ctmc_jax._linalg.xla.steps import check_size, count_updates, tables_of


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factors:
    """The factors of a chain's generator Q."""

    graph: Graph = dataclasses.field(metadata={"static": True})
    rounds: Rounds
    core: Core

    @classmethod
    def of(
        cls, executor: Executor, graph: Graph, rates: Number, exits: Number, start: Number
    ) -> Self:
        """Factors the rates, with `exits` as those into the sink and `start` as those out of it."""
        tables = tables_of(graph.pattern) if graph.pattern else None
        rounds, slots = Rounds.of(tables, _placed(graph, rates, exits, start))
        return cls(graph, rounds, Core.of(executor, _core_matrix(graph, slots)))

    def outflow(self) -> Number:
        """Each state's rate of reaching one that is eliminated after it."""
        outflow = self.core.outflow.reshape(-1)
        return self.rounds.outflow(self._with_core(self._zeros(outflow), outflow))

    def occupancy(self) -> Number:
        """The x with xQ = 0 that is 1 in the sink."""
        x = self.core.from_first()
        return self.rounds.solve_triangular(self._with_core(self._zeros(x), x))

    def solve(self, flows: Number, from_sink: Number) -> Number:
        """The x with xQ = −div f that is 0 in the sink, for flows f along the edges."""
        slots = _placed(self.graph, flows, from_sink.full(0, self.graph.size), from_sink)
        slots, inflow = self.rounds.reroute(slots, self._zeros(slots))
        x = self.core.solve_triangular(self.core.reroute(_core_matrix(self.graph, slots)))
        return self.rounds.solve_triangular(self._with_core(inflow, x))

    def solve_transposed(self, reward: Number) -> tuple[Number, Number]:
        """For the h with Qh = −reward, its differences along the edges and from the sink."""
        earned, tables = self.rounds.solve_transposed(reward), self.rounds.tables
        size = _core_size(self.graph)
        pairs = self.core.differences(self.core.solve_transposed(self._of_core(earned)))
        if not tables:
            return pairs[1:size, 1:size], pairs[0, 1:size]
        spare = pairs.full(0, tables.slots.count - size**2)
        slots = pairs.concatenate([pairs[:size, :size].reshape(-1), spare])
        by_edge = self.rounds.differences(slots, earned).spread(tables.slots)
        return by_edge[: self.graph.entries], by_edge[-self.graph.size :]

    def totals(self, reward: Number) -> Number:
        """That h itself, which is 0 in the sink. The sink must have no rates out."""
        earned = self.rounds.solve_transposed(reward)
        return self.rounds.propagate(
            self._with_core(earned, self.core.totals(self._of_core(earned)))
        )

    def _zeros(self, like: Number) -> Number:
        return like.full(0, 1 + self.graph.size)

    def _of_core(self, vector: Number) -> Number:
        return get(vector, self.rounds.tables.core) if self.rounds.tables else vector

    def _with_core(self, vector: Number, of_core: Number) -> Number:
        of_core, tables = of_core[: _core_size(self.graph)], self.rounds.tables
        return put(vector, tables.core, of_core) if tables else of_core


def cost(graph: Graph, more: int = 0) -> Cost:
    """What one chain costs, if its caller holds so many `more` numbers. Raises past a limit."""
    if graph.pattern:
        check_size(graph.pattern)
        more += 2 * count_updates(graph.pattern.plan.rounds) + 4 * graph.entries
    size = _core_size(graph)
    return Cost(more + 6 * size**2, plain_first=size > MOST_WIDE_STATES)


def _core_size(graph: Graph) -> int:
    return 1 + (len(graph.pattern.plan.core) if graph.pattern else graph.size)


def _core_matrix(graph: Graph, slots: Number) -> Number:
    size = _core_size(graph)
    return slots[: size**2].reshape(size, size) if graph.pattern else slots


def _placed(graph: Graph, by_edge: Number, to_sink: Number, from_sink: Number) -> Number:
    """A sparse chain's slots, or a dense one's matrix."""
    join = by_edge.concatenate
    if graph.pattern:
        return join([by_edge, to_sink, from_sink]).sum(tables_of(graph.pattern).slots)
    first_row = join([from_sink.full(0, 1), from_sink])
    return join([first_row[None], join([to_sink[:, None], by_edge], 1)])
