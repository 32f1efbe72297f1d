"""The index tables of a coverage with sets.

An *entry* is one class of one column. A column *names* its class if it has only one. An *atom* is
the classes that lie in the same sets and are named by the same classifiers. A *lump* is a set, or
the columns by which one classifier names an atom. A *cell* is one atom of one lump.
"""

import dataclasses
import functools

import numpy as np

from ctmc_jax._ensemble.coverage import Coverage
from ctmc_jax._ensemble.layout import Layout, atoms_of, numbered
from ctmc_jax._ensemble.layouts import layout_of
from ctmc_jax._linalg import Groups, IndexTable


@dataclasses.dataclass(frozen=True, eq=False)
class SetTables:
    """A field named `x_y` says which y each x belongs to.

    Attributes:
        column_layout: That of the given columns.
        entry_layout: That of a coverage whose columns are the entries.
        cell_layout: That of a coverage whose columns are the cells, and its classes the atoms.
        entry_source: Its column if that names it, and else its cell, counted after the columns.
        entry_share: Its class, or one past the last class if its column names it.
        name_column: The columns that name a class.
        naming_lump: The lumps of those columns.
        cell_is_set: Whether its lump is a set.
    """

    column_layout: Layout
    entry_layout: Layout
    cell_layout: Layout
    entry_column: Groups
    entry_source: Groups
    entry_share: Groups
    name_column: Groups
    name_class: Groups
    naming_lump: Groups
    naming_atom: Groups
    class_atom: Groups
    column_lump: Groups
    lump_classifier: Groups
    cell_lump: Groups
    cell_atom: Groups
    cell_is_set: np.ndarray
    masked: bool

    @functools.cached_property
    def lump_atoms(self) -> list[frozenset[int]]:
        """The atoms of each lump."""
        ends = np.bincount(self.cell_lump.ids).cumsum()[:-1]
        return [frozenset(own.tolist()) for own in np.split(np.asarray(self.cell_atom.ids), ends)]


@functools.lru_cache(maxsize=64)
def set_tables(coverage: Coverage, masked: bool) -> SetTables:
    """With `masked`, any column may be left out of a row, so each named class is an atom."""
    classes, widths = coverage.num_classes, np.array(list(map(len, coverage.domains)))
    columns, owner = int(widths.sum()), np.repeat(np.arange(len(widths)), widths)
    firsts = widths.cumsum() - widths
    target = np.concatenate(coverage._indices)
    column = np.concatenate(
        [x + own for x, (_, own) in zip(firsts, coverage._entries, strict=True)]
    )
    in_set = np.bincount(column)[column] > 1

    part = np.where(in_set | masked, len(widths) + column, owner[column])
    sizes = np.unique(part, return_counts=True)[1]
    class_atom = numbered(atoms_of(sizes, target[np.argsort(part, kind="stable")], classes))[1]
    atoms, atom = class_atom.count, np.asarray(class_atom.ids)[target]
    lump = np.asarray(numbered(np.where(in_set, -1 - column, owner[column] * atoms + atom))[1].ids)
    cells, cell = np.unique(lump.astype(np.int64) * atoms + atom, return_inverse=True)
    lumps = int(lump.max()) + 1

    def by(ids: IndexTable, values: np.ndarray) -> np.ndarray:
        return values[np.unique(ids, return_index=True)[1]]

    def groups(ids: IndexTable, count: int) -> Groups:
        return Groups(ids.astype(np.int32), count)

    order = np.lexsort([target, owner[column]])  # The kernel is quickest on runs of classes.
    counts = np.bincount(owner[column]).astype(np.int32)
    cell_counts = np.bincount(by(cell, owner[column])).astype(np.int32)
    cell_atom, cell_is_set = (cells % atoms).astype(np.int32), by(cell, in_set)
    return SetTables(
        column_layout=layout_of(coverage, masked),
        entry_layout=Layout.of(counts, target[order], masked),
        cell_layout=Layout.of(cell_counts, cell_atom, masked),
        entry_column=groups(column[order], columns),
        entry_source=groups(np.where(in_set, columns + cell, column)[order], columns + len(cells)),
        entry_share=groups(np.where(in_set, target, classes)[order], classes + 1),
        name_column=groups(column[~in_set], columns),
        name_class=groups(target[~in_set], classes),
        naming_lump=groups(cells[~cell_is_set] // atoms, lumps),
        naming_atom=groups(cell_atom[~cell_is_set], atoms),
        class_atom=class_atom,
        column_lump=groups(by(column, lump), lumps),
        lump_classifier=groups(by(lump, owner[column]), len(widths)),
        cell_lump=groups(cells // atoms, lumps),
        cell_atom=groups(cell_atom, atoms),
        cell_is_set=cell_is_set,
        masked=masked,
    )
