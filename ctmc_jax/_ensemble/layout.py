"""The index tables that a coverage implies, and the small chain that stands for its ensemble.

A *column* is one output of one classifier. An *atom* is a set of classes that the same classifiers
cover. A *cell* is the columns of one classifier that fall in one atom.

The walk over classes alternates two moves: from a class to a classifier that covers it, at the rate
w_k, and from that classifier, in no time, to one of its classes. The classes of an atom behave
alike, so the walk is a chain on the atoms and the classifiers, with two transitions for each cell.
In it, the occupancy of classifier k is F_k = w_k ω_k, and class i gets Σ_k F_k p_k(i) / d_i.
"""

import dataclasses
import functools
from typing import Self

import numpy as np

from ctmc_jax._linalg import Groups, IndexTable, Pattern, executor


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """Index tables of an ensemble. A field named `x_y` says which y each x belongs to.

    Atoms and cells are in the order of their first classes and columns, so that their tables are
    regular for a regular coverage. `widths` counts each classifier's columns.
    """

    widths: IndexTable
    column_classifier: Groups
    column_class: Groups
    column_cell: Groups
    class_atom: Groups
    cell_classifier: Groups
    cell_atom: Groups

    @classmethod
    def of(cls, widths: IndexTable, column_class: IndexTable, masked: bool = False) -> Self:
        """Builds the tables from each classifier's number of columns, and each column's class.

        If the coverage is `masked` row by row, no two classes are sure to behave alike, so each
        class is an atom of its own.
        """
        column_classifier, classes = Groups.of_sizes(widths), int(column_class.max()) + 1
        atom = np.arange(classes) if masked else atoms_of(widths, column_class, classes)
        class_atom = numbered(atom)[1]
        atoms = class_atom.count
        keys = column_classifier.ids.astype(np.int64) * atoms + class_atom.ids[column_class]
        cells, column_cell = numbered(keys)
        return cls(
            widths=widths,
            column_classifier=column_classifier,
            column_class=Groups(column_class, classes),
            column_cell=column_cell,
            class_atom=class_atom,
            cell_classifier=Groups((cells // atoms).astype(np.int32), len(widths)),
            cell_atom=Groups((cells % atoms).astype(np.int32), atoms),
        )

    @functools.cached_property
    def pattern(self) -> Pattern:
        """The chain whose states are the atoms and then the classifiers.

        It has each cell's transition to its classifier, and then each cell's to its atom. Whichever
        kind of state is cheaper to eliminate goes first, and leaves a chain on the other kind.
        """
        atoms, classifiers = self.cell_atom.count, self.cell_classifier.count
        atom, classifier = self.cell_atom.ids, self.cell_classifier.ids
        by_atom, by_classifier = (int(np.square(np.bincount(x)).sum()) for x in (atom, classifier))
        if (overlaps := min(by_atom, by_classifier)) > executor.MAX_TRANSITIONS:
            raise ValueError(
                f"The classifiers overlap in {overlaps:,} ways, past the limit of "
                f"{executor.MAX_TRANSITIONS:,} for the ctmc rule. Use fewer classifiers, or "
                "ones that overlap less."
            )
        atoms_first = _cost(by_atom, classifiers) <= _cost(by_classifier, atoms)
        first = np.arange(atoms) if atoms_first else atoms + np.arange(classifiers)
        ends = np.concatenate([atom, atoms + classifier])
        return Pattern(atoms + classifiers, ends, np.roll(ends, len(atom)), first)


def _cost(updates: int, left: int) -> tuple[bool, bool, float]:
    """A sort key for a first round that takes `updates` updates and leaves `left` states."""
    work = updates + min(left**3, updates**1.5) / 3
    return updates > executor.MAX_TRANSITIONS, left > executor.MAX_DENSE_STATES, work


def atoms_of(widths: IndexTable, column_class: IndexTable, classes: int) -> IndexTable:
    """Labels each class with its atom. Each classifier in turn splits the atoms found so far."""
    atom, fresh = np.zeros(classes, np.int64), 1
    for own in np.split(column_class, widths.cumsum()[:-1]):
        atom[own] = fresh + np.unique(atom[own], return_inverse=True)[1]
        fresh += len(own)
    return atom


def numbered(keys: np.ndarray) -> tuple[np.ndarray, Groups]:
    """The distinct keys in the order in which they first occur, and the items grouped by them."""
    distinct, firsts, ids = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    return distinct[order], Groups(np.argsort(order).astype(np.int32)[ids], len(distinct))
