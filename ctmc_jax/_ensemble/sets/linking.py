"""Weighs the atoms of each set by a chain in which sets are states too. It never subtracts.

Each classifier also gives the probability 1 to the set of all its classes. So a specialist links to
the column that stands for its classes, and classifiers that have a rest are linked to each other.
If the classifiers agree with a distribution, they are all restrictions of its masses on these
states, and the chain gives those back wherever it is connected. A set whose atoms one chain links
is shared out for the next, though one chain is enough for any tree, and for rests.
"""

import collections
import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ctmc_jax._ensemble.coverage import Coverage
from ctmc_jax._ensemble.evidence import Evidence
from ctmc_jax._ensemble.layout import Layout
from ctmc_jax._ensemble.rules.ctmc import merge
from ctmc_jax._ensemble.sets.lumps import Logs, Lumps, batch_first, joined
from ctmc_jax._ensemble.sets.tables import SetTables
from ctmc_jax._linalg import Groups, Scaled, last_axis_first

# A start mass that is negligible, but not 0.
LOG_TRACE = -40.0


class Stage(NamedTuple):
    """One chain.

    Attributes:
        layout: Its classes are the states.
        column_source: Among the cells, then the lumps, and then the classifiers' whole domains.
        state_atom: One past the last atom for a set.
    """

    layout: Layout
    column_source: Groups
    state_atom: Groups


@functools.lru_cache(maxsize=64)
def stages(tables: SetTables) -> tuple[Stage, ...] | None:
    """The chains that weigh the atoms of every set, or `None` if that needs a subtraction."""
    found: list[Stage] = []
    shared = [len(atoms) == 1 for atoms in tables.lump_atoms]
    while not all(shared):
        stage, part = _stage(tables, shared)
        before, shared = shared, [len({part[a] for a in own}) == 1 for own in tables.lump_atoms]
        if shared == before:
            return None
        found.append(stage)
    return tuple(found)


def _stage(tables: SetTables, shared: list[bool]) -> tuple[Stage, list[int]]:
    """The chain in which those lumps are shared out, and each atom's connected part of it."""
    atoms, cells, lumps = tables.cell_atom.count, len(tables.cell_atom.ids), tables.lump_atoms
    owners = np.asarray(tables.lump_classifier.ids).tolist()
    sources: list[dict[frozenset[int], int]] = [{} for _ in range(tables.lump_classifier.count)]
    pairs = np.column_stack([tables.cell_lump.ids, tables.cell_atom.ids]).tolist()
    for cell, (lump, atom) in enumerate(pairs):
        state, source = (frozenset([atom]), cell) if shared[lump] else (lumps[lump], cells + lump)
        sources[owners[lump]][state] = source
    wholes = [frozenset[int]().union(*own) for own in sources]
    uses = collections.Counter([*wholes, *(state for own in sources for state in own)])
    for k, whole in enumerate(wholes):
        if uses[whole] > 1:
            sources[k].setdefault(whole, cells + len(lumps) + k)

    index = {state: i for i, state in enumerate(uses)}
    chain = Coverage([index[state] for state in own] for own in sources)
    states = list(index)
    state_atom = [min(states[int(i)]) if len(states[int(i)]) == 1 else atoms for i in chain.classes]
    atom_of, part = dict(zip(chain.classes, state_atom, strict=True)), list(range(-atoms - 1, 0))
    for number, component in enumerate(chain.components):
        for state_number in component:
            part[atom_of[state_number]] = number
    widths = np.array(list(map(len, sources)), np.int32)
    column_source = np.array([source for own in sources for source in own.values()], np.int32)
    stage = Stage(
        Layout.of(widths, np.concatenate(chain._indices), tables.masked),
        Groups(column_source, cells + len(lumps) + len(sources)),
        Groups(np.array(state_atom, np.int32), atoms + 1),
    )
    return stage, part


def linked_masses(lumps: Lumps, start: Logs, backend: str) -> Logs:
    """The atoms' masses, up to a factor for each part that the chains do not link in that row."""
    tables, guide = lumps.tables, start
    whole = ~tables.lump_classifier.any(~lumps.covered)
    covered = joined(tables.cell_lump.spread(lumps.covered), lumps.covered, whole)
    padded = joined(start, jnp.full_like(start[:1], LOG_TRACE))
    for layout, source, state_atom in stages(tables) or ():
        odds = lumps.by_cell(guide, start), lumps.log_odds, lumps.log_totals
        evidence = Evidence(
            logits=[source.spread(joined(*odds))],
            covered=source.spread(covered) if tables.masked else None,
            weights=Scaled(log=lumps.log_weights),
            initial=Scaled(log=state_atom.spread(padded)),
        )
        found = last_axis_first(merge(layout, batch_first(evidence), False, backend).log_probs)
        known = layout.column_class.any(source.spread(covered)) & ~jnp.isnan(found)
        masses = state_atom.sum(jnp.where(known, found, 0))
        guide = jnp.where(state_atom.any(known)[:-1], masses[:-1], guide)
    return guide
