"""The first stage: steps, each of which eliminates many sparsely linked states."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ctmc_jax._linalg.groups import Groups
from ctmc_jax._linalg.xla.arithmetic import Number
from ctmc_jax._linalg.xla.pivot import Border, pivot, spread_from_roots
from ctmc_jax._linalg.xla.steps import DROPPED, Step, Tables


class Factors(NamedTuple):
    """What a step's states were left with when their turn came."""

    inflow: Number  # [links, batch]
    leaving: Number  # [links, batch]
    border: Number  # [states, sources + rewards + exits, batch]
    holding: Number  # [states, batch]
    outflow: Number  # [states, batch]


def eliminate(tables: Tables, slots: Number, border: Border) -> tuple[Number, Border, Factors]:
    """Reroutes the slots and the border round every step's states."""
    sources, rewards, exits = np.cumsum([part.shape[1] for part in border]).tolist()
    column = np.arange(exits)[None, :, None]

    def eliminate_step(carry: tuple[Number, Number], step: Step) -> tuple[tuple, Factors]:
        slots, edge = carry
        inflow, leaving = get(slots, step.slots_in), get(slots, step.slots_out)
        own = get(edge, step.states)
        outflow = leaving.sum(step.link_state) + own[:, rewards:].sum(1)
        own, holding = pivot(own, outflow[:, None], column == exits - 1)
        by_link = holding[:, 0].spread(step.link_state)
        stays, jumps = inflow * by_link, leaving * by_link

        detours = inflow.spread(step.detour_in) * jumps.spread(step.detour_out)
        slots = _add(slots, step.targets, detours.sum(step.detour_target))
        shares = jumps[:, None].where(column < sources, stays[:, None])
        credits = (shares * own.spread(step.link_state)).sum(step.link_neighbour)
        factors = Factors(inflow, leaving, own, holding[:, 0], outflow)
        return (slots, _add(edge, step.neighbours, credits)), factors

    # There are far more detours than links, so a loop does not keep them for the derivative.
    body = jax.checkpoint(eliminate_step) if tables.stacked else eliminate_step
    (slots, edge), factors = _over_steps(tables, body, (slots, slots.concatenate(border, 1)))
    return slots, Border(edge[:, :sources], edge[:, sources:rewards], edge[:, rewards:]), factors


def outflow(tables: Tables, by_state: Number, factors: Factors) -> Number:
    """Fills in the outflow that each of the steps' states had at its turn."""
    assert tables.steps
    return put(
        by_state,
        jnp.ravel(tables.steps.states) if tables.stacked else tables.steps.states,
        factors.outflow.reshape(-1),
    )


def substitute(tables: Tables, known: Number, factors: Factors, occupy: bool) -> Number:
    """Extends the core's `[n, vectors, batch]` occupancies or totals to the steps' states."""
    vectors = known.shape[1]

    def substitute_step(known: Number, step: Step, factors: Factors) -> tuple[Number, None]:
        if occupy:
            time, weights = factors.border[:, vectors - 1], factors.inflow
            own = factors.border[:, :vectors].where(np.arange(vectors)[None, :, None] < vectors - 1)
        else:
            own, weights = factors.border[:, -vectors:], factors.leaving
        around = get(known, step.neighbours).spread(step.link_neighbour) * weights[:, None]
        found = (own + around.sum(step.link_state)) * factors.holding[:, None]
        if occupy:
            found += spread_from_roots(found.transposed(), factors.outflow, time).transposed()
        return put(known, step.states, found), None

    return _over_steps(tables, substitute_step, known, factors, reverse=True)[0]


def get(numbers: Number, places: Any) -> Number:
    """The entries at distinct places of the first axis."""
    if isinstance(places, np.ndarray):
        return numbers.spread(Groups(places, numbers.shape[0]))
    return numbers.map(lambda x: x.at[places].get(unique_indices=True, fill_value=0, **DROPPED))


def put(numbers: Number, places: Any, new: Number) -> Number:
    """A copy with new entries at distinct places of the first axis."""
    if not isinstance(places, np.ndarray):
        return numbers.map(lambda x, y: x.at[places].set(y, unique_indices=True, **DROPPED), new)
    order = np.arange(numbers.shape[0], dtype=np.int32)
    order[places] = len(order) + np.arange(len(places))
    return get(numbers.concatenate([numbers, new]), order)


def _add(numbers: Number, places: Any, more: Number) -> Number:
    return put(numbers, places, get(numbers, places) + more)


def _over_steps(
    tables: Tables, body: Callable, carry: Any, *each: Any, reverse: bool = False
) -> tuple[Any, Any]:
    if not tables.stacked:
        return body(carry, tables.steps, *each)
    stacked = jax.tree.map(jnp.asarray, tables.steps), *each
    return lax.scan(lambda carry, one: body(carry, *one), carry, stacked, reverse=reverse)
