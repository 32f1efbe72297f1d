"""Turns the rounds of a plan into tables of indices, in NumPy.

A single round becomes one step, whose tables are constants. Several become steps of even size,
padded and stacked, so that one loop runs them all. No table adds into one place twice, as a GPU
would do that in no fixed order.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ctmc_jax._linalg.executor import MAX_XLA_UPDATES
from ctmc_jax._linalg.groups import Groups, offsets, padded_tables, pairs
from ctmc_jax._linalg.plan import IndexTable, Pattern, Plan

# Padding is −1, which reads as 0 and is never written.
DROPPED: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PaddedGroups:
    """`Groups` whose tables may be traced. Padded items belong to no group."""

    ids: Any  # each item's group
    members: list[Any]  # tables with a group in each line, one table for each range of sizes
    lines: Any  # each group's line, through all the tables

    def max(self, array: Array) -> Array:
        parts = [gather(array, table, -np.inf).max(1) for table in self.members]
        return gather(jnp.concatenate(parts), self.lines)

    def spread(self, array: Array) -> Array:
        return gather(array, self.ids)

    def sum(self, array: Array) -> Array:
        parts = [gather(array, table).sum(1) for table in self.members]
        return gather(jnp.concatenate(parts), self.lines)


Grouping = Groups | PaddedGroups


class Step(NamedTuple):
    """Eliminates some states at once. Each is joined to each of its neighbours by a link."""

    states: Any
    neighbours: Any  # each only once
    slots_in: Any  # of each link's rate from the neighbour
    slots_out: Any  # of its rate to the neighbour
    targets: Any  # the slots that the detours add to
    link_state: Any  # groups, like the rest
    link_neighbour: Any
    detour_in: Any  # a detour enters a state by one link and leaves by another
    detour_out: Any
    detour_target: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Tables:
    """What XLA makes of a plan. State 0 is the sink, and the pattern's states follow it."""

    slots: Groups  # of each transition, then of each state's to the sink, then of those from it
    core: IndexTable
    steps: Step | None
    stacked: bool


def check_size(pattern: Pattern) -> None:
    """Raises `ValueError` if the tables would make too large a program."""
    if (updates := pattern.plan.updates) > MAX_XLA_UPDATES:
        raise ValueError(
            f"Eliminating this chain takes {updates:,} updates, past the limit of "
            f"{MAX_XLA_UPDATES:,} for an XLA program, though not for backend='native'."
        )


@functools.lru_cache(maxsize=16)
def tables_of(pattern: Pattern) -> Tables:
    """The tables of a pattern's plan."""
    check_size(pattern)
    plan, core = pattern.plan, pattern.plan.core
    slot = functools.partial(plan.slot, stride=core)
    state_at = np.argsort(np.r_[0, plan.position]).astype(np.int32)

    def step(begin: int, end: int) -> Step:
        own, ends = pattern.size - np.arange(begin, end), slice(*plan.first_link[[begin, end]])
        link_state, far = Groups.of_sizes(plan.links[begin:end]), plan.neighbour[ends]
        near, (into, out) = own[link_state.ids], pairs(link_state.ids)
        neighbours, link_neighbour = _numbered(far)
        targets, detour_target = _numbered(slot(far[into], far[out]))
        places = state_at[own], state_at[neighbours], slot(far, near), slot(near, far), targets
        detours = Groups(into, len(far)), Groups(out, len(far)), detour_target
        indices = (x.astype(np.int32) for x in places)
        return Step._make([*indices, link_state, link_neighbour, *detours])

    position, sink = plan.position, np.zeros_like(plan.position)
    given = slot(
        np.r_[position[pattern.sources], position, sink],
        np.r_[position[pattern.targets], sink, position],
    )
    slots = Groups(given.astype(np.int32), core**2 + 2 * len(plan.neighbour))
    if len(plan.rounds) <= 1:
        only = step(0, len(plan.links)) if len(plan.rounds) else None
        return Tables(slots, state_at[:core], only, stacked=False)
    columns = zip(*itertools.starmap(step, itertools.pairwise(_even_cuts(plan))), strict=True)
    return Tables(slots, state_at[:core], Step._make(map(_stack, columns)), stacked=True)


def gather(array: Array, indices: Array, padding: float = 0) -> Array:
    """The entries at some padded places of the first axis."""
    return array.at[indices].get(fill_value=padding, **DROPPED)


def _even_cuts(plan: Plan) -> IndexTable:
    """Splits the large rounds, because every step is padded to the size of the largest."""
    firsts, cost = offsets(plan.rounds), offsets(np.square(plan.links + 1))
    capacity = max(128, cost[-1] // len(plan.rounds))
    part = (cost[1:] - np.repeat(cost[firsts[:-1]], plan.rounds) - 1) // capacity
    return np.union1d(firsts, np.flatnonzero(np.diff(part)) + 1)


def _numbered(keys: IndexTable) -> tuple[IndexTable, Groups]:
    distinct, ids = np.unique(keys, return_inverse=True)
    return distinct, Groups(ids.astype(np.int32), len(distinct))


def _stack(tables: Sequence[Any]) -> IndexTable | PaddedGroups:
    if isinstance(tables[0], Groups):
        return PaddedGroups(_stack([groups.ids for groups in tables]), *padded_tables(tables))
    stacked = np.full((len(tables), max(1, *map(len, tables))), -1, np.int32)
    for line, table in zip(stacked, tables, strict=True):
        line[: len(table)] = table
    return stacked
