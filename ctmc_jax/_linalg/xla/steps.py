"""Turns the rounds of a plan into tables of indices, in NumPy.

Every rate that the elimination will need has a slot in one flat array, which begins with the core's
matrix. A single round becomes one step, whose tables are constants. Several become steps of even
size, padded and stacked, so that one loop runs them all. No table adds into one place twice, as a
GPU would do that in no fixed order.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ctmc_jax._linalg.executor import MAX_XLA_UPDATES
from ctmc_jax._linalg.groups import Groups, pairs, ranks
from ctmc_jax._linalg.plan import IndexTable, Pattern, Round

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
        parts = [_gather(array, table, -np.inf).max(1) for table in self.members]
        return _gather(jnp.concatenate(parts), self.lines, -np.inf)

    def spread(self, array: Array) -> Array:
        return _gather(array, self.ids, 0)

    def sum(self, array: Array) -> Array:
        parts = [_gather(array, table, 0).sum(1) for table in self.members]
        return _gather(jnp.concatenate(parts), self.lines, 0)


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
    if (updates := count_updates(pattern.plan.rounds)) > MAX_XLA_UPDATES:
        raise ValueError(
            f"Eliminating this chain takes {updates:,} updates, past the limit of "
            f"{MAX_XLA_UPDATES:,} for an XLA program, though not for backend='native'."
        )


@functools.lru_cache(maxsize=16)
def tables_of(pattern: Pattern) -> Tables:
    """The tables of a pattern's plan."""
    check_size(pattern)
    rounds = [_with_sink(each) for each in pattern.plan.rounds]
    core, size = np.r_[0, pattern.plan.core + 1].astype(np.int32), pattern.size + 1
    nothing = np.zeros(0, np.int64)
    owners = np.concatenate([nothing, *(np.repeat(each.states, each.degrees) for each in rounds)])
    keys = np.sort(owners * size + np.concatenate([nothing, *(each.neighbours for each in rounds)]))
    turn, place = np.full(size, len(rounds)), np.zeros(size, np.int64)
    place[core] = np.arange(len(core))
    for index, each in enumerate(rounds):
        turn[each.states] = index

    def slot(source: IndexTable, target: IndexTable) -> IndexTable:
        """A link belongs to the state that goes first. A loop goes on the core's diagonal."""
        inward = turn[target] < turn[source]
        first, second = np.where(inward, target, source), np.where(inward, source, target)
        link = np.searchsorted(keys, first.astype(np.int64) * size + second)
        dense = np.where(source == target, 0, place[source] * len(core) + place[target])
        return np.where(turn[source] == turn[target], dense, len(core) ** 2 + 2 * link + inward)

    def step(states: IndexTable, degrees: IndexTable, ends: IndexTable) -> Step:
        link_state = Groups.of_sizes(degrees)
        owner, (into, out) = states[link_state.ids], pairs(np.asarray(link_state.ids))
        neighbours, link_neighbour = _numbered(ends)
        targets, detour_target = _numbered(slot(ends[into], ends[out]))
        places = states, neighbours, slot(ends, owner), slot(owner, ends), targets
        detours = Groups(into, len(ends)), Groups(out, len(ends)), detour_target
        indices = (x.astype(np.int32) for x in places)
        return Step._make([*indices, link_state, link_neighbour, *detours])

    states, sink = np.arange(1, size), np.zeros(size - 1, np.int64)
    ends = np.r_[pattern.sources + 1, states, sink], np.r_[pattern.targets + 1, sink, states]
    given = slot(*ends).astype(np.int32)
    slots = Groups(given, len(core) ** 2 + 2 * len(keys))
    if len(rounds) <= 1:
        return Tables(slots, core, step(*rounds[0]) if rounds else None, stacked=False)
    columns = zip(*(step(*each) for each in _even_parts(rounds)), strict=True)
    steps = [_stack_groups(x) if isinstance(x[0], Groups) else _stack(x) for x in columns]
    return Tables(slots, core, Step(*steps), stacked=True)


def count_updates(rounds: Sequence[Round]) -> int:
    """How many products the rounds take."""
    return sum(int(each.degrees @ each.degrees) for each in rounds)


def _with_sink(each: Round) -> Round:
    firsts = each.degrees.cumsum() - each.degrees
    return Round(each.states + 1, each.degrees + 1, np.insert(each.neighbours + 1, firsts, 0))


def _even_parts(rounds: Sequence[Round]) -> Iterator[Round]:
    """Splits the large rounds, because every step is padded to the size of the largest."""
    costs = [np.square(each.degrees + 1).cumsum() for each in rounds]
    capacity = max(128, sum(cost[-1] for cost in costs) // len(rounds))
    for (states, degrees, neighbours), cost in zip(rounds, costs, strict=True):
        cuts = np.flatnonzero(np.diff((cost - 1) // capacity)) + 1
        links = np.split(neighbours, degrees.cumsum()[cuts - 1])
        parts = zip(np.split(states, cuts), np.split(degrees, cuts), links, strict=True)
        yield from itertools.starmap(Round, parts)


def _numbered(keys: IndexTable) -> tuple[IndexTable, Groups]:
    distinct, ids = np.unique(keys, return_inverse=True)
    return distinct, Groups(ids.astype(np.int32), len(distinct))


def _stack(tables: Sequence[Any]) -> IndexTable:
    stacked = np.full((len(tables), max(1, *map(len, tables))), -1, np.int32)
    for line, table in zip(stacked, tables, strict=True):
        line[: len(table)] = table
    return stacked


def _stack_groups(steps: Sequence[Groups]) -> PaddedGroups:
    ids, count = _stack([groups.ids for groups in steps]), max(1, *(x.count for x in steps))
    sizes = np.stack([np.bincount(groups.ids, minlength=count) for groups in steps])
    # The fewest ranges of sizes that leave little padding.
    for ratio in (np.inf, 16, 4, 2):
        kinds = np.where(sizes > 0, np.log(sizes.clip(1)) // np.log(ratio), -1)
        masks = [kinds == kind for kind in np.unique(kinds[kinds >= 0])] or [sizes > 0]
        shapes = [(max(1, mask.sum(1).max()), sizes[mask].max(initial=1)) for mask in masks]
        if sum(height * width for height, width in shapes) <= 4 * ids.shape[1] + 256:
            break
    members, lines, above = [], np.full(sizes.shape, -1, np.int32), 0
    for mask, shape in zip(masks, shapes, strict=True):
        table, line = np.full((len(steps), *shape), -1, np.int32), mask.cumsum(1) - 1
        for index, groups in enumerate(steps):
            items = np.argsort(groups.ids, kind="stable")
            group, rank = groups.ids[items], ranks(sizes[index])
            here = mask[index, group]
            table[index, line[index, group[here]], rank[here]] = items[here]
        members.append(table)
        lines[mask], above = above + line[mask], above + shape[0]
    return PaddedGroups(ids, members, lines)


def _gather(array: Array, indices: Array, padding: float) -> Array:
    return array.at[indices].get(fill_value=padding, **DROPPED)
