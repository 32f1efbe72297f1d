"""The factors of the sparse steps, each of which eliminates many states at once, and their sweeps.

The formulas and the methods are those of dense.py. Vectors are by state, and pairs by slot.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ctmc_jax._linalg.groups import Groups
from ctmc_jax._linalg.xla.arithmetic import Number
from ctmc_jax._linalg.xla.steps import DROPPED, Step, Tables


class Eliminated(NamedTuple):
    """What a step's states were left with when their turn came."""

    inflow: Number  # q_ik, by link
    jumps: Number  # P_kj, by link
    outflow: Number  # s_k


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rounds:
    """The factors of every step. With no tables or no steps, each sweep changes nothing."""

    tables: Tables | None = dataclasses.field(metadata={"static": True})
    factors: Eliminated | None = None

    @classmethod
    def of(cls, tables: Tables | None, slots: Number) -> tuple[Self, Number]:
        """Eliminates the steps' states, and also returns the slots that this leaves."""

        def eliminate(slots: Number, step: Step, _: None) -> tuple[Number, Eliminated]:
            inflow, leaving = get(slots, step.slots_in), get(slots, step.slots_out)
            outflow = leaving.sum(step.link_state)
            jumps = leaving / outflow.spread(step.link_state)
            return _detoured(slots, step, inflow, jumps), Eliminated(inflow, jumps, outflow)

        slots, factors = cls(tables)._scan(eliminate, slots)
        return cls(tables, factors), slots

    def outflow(self, known: Number) -> Number:
        """Fills in the outflow that each of the steps' states had at its turn."""
        return self._scan(lambda x, step, own: (put(x, step.states, own.outflow), None), known)[0]

    def solve_triangular(self, x: Number) -> Number:
        """Given the core's occupancy and each other state's inflow at its turn, finds theirs."""

        def substitute(x: Number, step: Step, own: Eliminated) -> tuple[Number, None]:
            inflow = get(x, step.states) + _from_neighbours(x, step, own.inflow)
            return put(x, step.states, inflow / own.outflow.unit_of()), None

        return self._scan(substitute, x, reverse=True)[0]

    def solve_transposed(self, reward: Number) -> Number:
        """Finds what the steps' states earn at their turns, and adds it to the core's rewards."""

        def credit(reward: Number, step: Step, own: Eliminated) -> tuple[Number, None]:
            earned = get(reward, step.states) / own.outflow.unit_of()
            credits = (own.inflow * earned.spread(step.link_state)).sum(step.link_neighbour)
            return _add(put(reward, step.states, earned), step.neighbours, credits), None

        return self._scan(credit, reward)[0]

    def propagate(self, h: Number) -> Number:
        """Given the core's totals and what each other state earns at its turn, finds theirs."""

        def substitute(h: Number, step: Step, own: Eliminated) -> tuple[Number, None]:
            return _add(h, step.states, _from_neighbours(h, step, own.jumps)), None

        return self._scan(substitute, h, reverse=True)[0]

    def differences(self, pairs: Number, earned: Number) -> Number:
        """Extends the core's differences to every slot."""

        def extend(pairs: Number, step: Step, own: Eliminated) -> tuple[Number, None]:
            beyond = get(pairs, step.targets).spread(step.detour_target)
            onward = (own.jumps.spread(step.detour_out) * beyond).sum(step.detour_in)
            inward = get(earned, step.states).spread(step.link_state) + onward
            return put(put(pairs, step.slots_in, inward), step.slots_out, -inward), None

        return self._scan(extend, pairs, reverse=True)[0]

    def reroute(self, flows: Number, inflow: Number) -> tuple[Number, Number]:
        """The flows that are left for the core, and each other state's net inflow at its turn."""

        def reroute(carry: tuple, step: Step, own: Eliminated) -> tuple[tuple, None]:
            flows, inflow = carry
            net = get(flows, step.slots_in) - get(flows, step.slots_out)
            inflow = put(inflow, step.states, net.sum(step.link_state))
            return (_detoured(flows, step, net, own.jumps), inflow), None

        return self._scan(reroute, (flows, inflow))[0]

    def _scan(self, body: Callable, carry: Any, reverse: bool = False) -> tuple[Any, Any]:
        if not self.tables or not self.tables.steps:
            return carry, None
        if not self.tables.stacked:
            return body(carry, self.tables.steps, self.factors)
        stacked = jax.tree.map(jnp.asarray, self.tables.steps), self.factors
        return lax.scan(lambda carry, one: body(carry, *one), carry, stacked, reverse=reverse)


def get(numbers: Number, places: Any) -> Number:
    """The entries at some places of the first axis."""
    if isinstance(places, np.ndarray):
        return numbers.spread(Groups(places, numbers.shape[0]))
    return numbers.map(lambda x: x.at[places].get(fill_value=0, **DROPPED))


def put(numbers: Number, places: Any, new: Number) -> Number:
    """A copy with new entries at distinct places of the first axis."""
    if not isinstance(places, np.ndarray):
        return numbers.map(lambda x, y: x.at[places].set(y, unique_indices=True, **DROPPED), new)
    order = np.arange(numbers.shape[0], dtype=np.int32)
    order[places] = len(order) + np.arange(len(places))
    return get(numbers.concatenate([numbers, new]), order)


def _add(numbers: Number, places: Any, more: Number) -> Number:
    return put(numbers, places, (get(numbers, places) + more).rescaled())


def _detoured(slots: Number, step: Step, inflow: Number, jumps: Number) -> Number:
    detours = inflow.spread(step.detour_in) * jumps.spread(step.detour_out)
    return _add(slots, step.targets, detours.sum(step.detour_target))


def _from_neighbours(vector: Number, step: Step, by_link: Number) -> Number:
    return (get(vector, step.neighbours).spread(step.link_neighbour) * by_link).sum(step.link_state)
