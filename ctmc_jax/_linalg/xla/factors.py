"""XLA's linear solve: factor a chain, solve with the factors, and solve the transpose.

A sparse chain's steps are eliminated first, each many states at once, by the formulas of dense.py.
Then comes its dense core. Vectors are by state, and pairs are by slot. The sink comes first in
occupancies and outflows, and has no reward or total. The batch is last.

The barriers end chains of gathers, which XLA would fuse into kernels that are slow to compile.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ctmc_jax._linalg.executor import MOST_WIDE_STATES, Executor
from ctmc_jax._linalg.graph import Graph
from ctmc_jax._linalg.groups import Groups
from ctmc_jax._linalg.xla.arithmetic import Number
from ctmc_jax._linalg.xla.blocks import Cost
from ctmc_jax._linalg.xla.dense import Core
from ctmc_jax._linalg.xla.steps import DROPPED, Step, check_size, gather, tables_of


class Eliminated(NamedTuple):
    """What a step's states were left with when their turn came."""

    inflow: Number  # q_ik, by link
    jumps: Number  # P_kj, by link
    outflow: Number  # s_k


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factors:
    """The factors of a chain's generator Q."""

    graph: Graph = dataclasses.field(metadata={"static": True})
    steps: Eliminated | None
    core: Core

    @classmethod
    def of(
        cls, executor: Executor, graph: Graph, rates: Number, exits: Number, start: Number
    ) -> Self:
        """Factors the rates, with `exits` as those into the sink and `start` as those out of it."""

        def eliminate(slots: Number, step: Step, _: None) -> tuple[Number, Eliminated]:
            inflow, leaving = _get(slots, step.slots_in), _get(slots, step.slots_out)
            outflow = leaving.sum(step.link_state)
            jumps = leaving / outflow.spread(step.link_state)
            return _detoured(slots, step, inflow, jumps), Eliminated(inflow, jumps, outflow)

        slots, steps = _scan(graph, eliminate, _placed(graph, rates, exits, start))
        return cls(graph, steps, Core.of(executor, _core_matrix(graph, slots)))

    def outflow(self) -> Number:
        """Each state's rate of reaching one that is eliminated after it."""
        known = self._with_core(self.core.outflow.reshape(-1))
        return self._sweep(lambda x, step, own: _put(x, step.states, own.outflow), known)

    def occupancy(self) -> Number:
        """The x with xQ = 0 that is 1 in the sink."""
        return self._solve_triangular(self._with_core(self.core.from_first()))

    def solve(self, flows: Number, from_sink: Number) -> Number:
        """The x with xQ = −div f that is 0 in the sink, for flows f along the edges."""

        def reroute(carry: tuple, step: Step, own: Eliminated) -> tuple[Number, Number]:
            slots, inflow = carry
            net = _get(slots, step.slots_in) - _get(slots, step.slots_out)
            inflow = _put(inflow, step.states, net.sum(step.link_state))
            return _detoured(slots, step, net, own.jumps), inflow

        slots = _placed(self.graph, flows, from_sink.full(0, self.graph.size), from_sink)
        slots, inflow = self._sweep(reroute, (slots, slots.full(0, 1 + self.graph.size)))
        x = self.core.solve(_core_matrix(self.graph, slots))
        return self._solve_triangular(self._with_core(x, inflow))

    def solve_transposed(self, reward: Number) -> tuple[Number, Number]:
        """For the h with Qh = −reward, its differences along the edges and from the sink."""

        def extend(pairs: Number, step: Step, own: Eliminated) -> Number:
            beyond = _get(pairs, step.targets).spread(step.detour_target)
            onward = (own.jumps.spread(step.detour_out) * beyond).sum(step.detour_in)
            inward = _get(earned, step.states).spread(step.link_state) + onward
            inward = lax.optimization_barrier(inward)
            return _put(_put(pairs, step.slots_in, inward), step.slots_out, -inward)

        (earned, of_core), size = self._earned(reward), _core_size(self.graph)
        pairs = self.core.differences(of_core)[:size, :size]
        if not self.graph.pattern:
            return pairs[1:, 1:], pairs[0, 1:]
        slots = tables_of(self.graph.pattern).slots
        pairs = pairs.concatenate([pairs.reshape(-1), pairs.full(0, slots.count - size**2)])
        by_edge = lax.optimization_barrier(self._sweep(extend, pairs, reverse=True).spread(slots))
        return by_edge[: self.graph.entries], by_edge[-self.graph.size :]

    def totals(self, reward: Number) -> Number:
        """That h itself, if the sink has no rates out and its own is 0."""

        def substitute(h: Number, step: Step, own: Eliminated) -> Number:
            return _add(h, step.states, _from_neighbours(h, step, own.jumps))

        earned, of_core = self._earned(reward)
        return self._sweep(substitute, self._with_core(self.core.totals(of_core), earned), True)[1:]

    def _solve_triangular(self, x: Number) -> Number:
        """Given the core's occupancy and each other state's inflow at its turn, finds theirs."""

        def substitute(x: Number, step: Step, own: Eliminated) -> Number:
            inflow = _get(x, step.states) + _from_neighbours(x, step, own.inflow)
            return _put(x, step.states, inflow / own.outflow.unit_of())

        return self._sweep(substitute, x, reverse=True)

    def _earned(self, reward: Number) -> tuple[Number, Number]:
        """What the steps' states earn at their turns, and the rewards that they leave the core."""

        def credit(reward: Number, step: Step, own: Eliminated) -> Number:
            earned = lax.optimization_barrier(_get(reward, step.states) / own.outflow.unit_of())
            credits = (own.inflow * earned.spread(step.link_state)).sum(step.link_neighbour)
            return _add(_put(reward, step.states, earned), step.neighbours, credits)

        pattern = self.graph.pattern
        earned = self._sweep(credit, reward.concatenate([reward.full(0, 1), reward]))
        return earned, _get(earned, tables_of(pattern).core) if pattern else earned

    def _with_core(self, of_core: Number, others: Number | None = None) -> Number:
        """A whole vector, which is 0 outside the core unless `others` are given."""
        of_core, pattern = of_core[: _core_size(self.graph)], self.graph.pattern
        if not pattern:
            return of_core
        return _put(others or of_core.full(0, 1 + pattern.size), tables_of(pattern).core, of_core)

    def _sweep(self, body: Callable, carry: Any, reverse: bool = False) -> Any:
        return _scan(self.graph, lambda *each: (body(*each), None), carry, self.steps, reverse)[0]


def cost(graph: Graph, more: int = 0) -> Cost:
    """What one chain costs, if its caller holds so many `more` numbers. Raises past a limit."""
    if graph.pattern:
        check_size(graph.pattern)
        more += 2 * graph.pattern.plan.updates + 4 * graph.entries
    size = _core_size(graph)
    return Cost(more + 6 * size**2, plain_first=size > MOST_WIDE_STATES)


def _scan(
    graph: Graph, body: Callable, carry: Any, own: Eliminated | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """`lax.scan` of `body(carry, step, own)` over the chain's steps, if it has any."""
    if not graph.pattern or not (tables := tables_of(graph.pattern)).steps:
        return carry, None
    if not tables.stacked:
        return body(carry, tables.steps, own)
    stacked = jax.tree.map(jnp.asarray, tables.steps), own
    return lax.scan(lambda carry, one: body(carry, *one), carry, stacked, reverse=reverse)


def _core_size(graph: Graph) -> int:
    return graph.pattern.plan.core if graph.pattern else 1 + graph.size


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


def _get(numbers: Number, places: Any) -> Number:
    """The entries at some places of the first axis."""
    if isinstance(places, np.ndarray):
        return numbers.spread(Groups(places, numbers.shape[0]))
    return numbers.map(lambda x: gather(x, places))


def _put(numbers: Number, places: Any, new: Number) -> Number:
    """A copy with new entries at distinct places of the first axis."""
    if not isinstance(places, np.ndarray):
        return numbers.map(lambda x, y: x.at[places].set(y, unique_indices=True, **DROPPED), new)
    order = np.arange(numbers.shape[0], dtype=np.int32)
    order[places] = len(order) + np.arange(len(places))
    return _get(numbers.concatenate([numbers, new]), order)


def _add(numbers: Number, places: Any, more: Number) -> Number:
    return _put(numbers, places, (_get(numbers, places) + more).rescaled())


def _detoured(slots: Number, step: Step, inflow: Number, jumps: Number) -> Number:
    detours = inflow.spread(step.detour_in) * jumps.spread(step.detour_out)
    return _add(slots, step.targets, detours.sum(step.detour_target))


def _from_neighbours(vector: Number, step: Step, by_link: Number) -> Number:
    at_far_end = _get(vector, step.neighbours).spread(step.link_neighbour)
    return (at_far_end * by_link).sum(step.link_state)
