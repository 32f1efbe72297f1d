"""Which classifier knows which classes."""

import collections
import dataclasses
import functools
import itertools
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from ctmc_jax._base.labels import abridged, is_frame, labels_of
from ctmc_jax._base.rows import keeping_rows
from ctmc_jax._ensemble.columns import REST, ClassSet, Column, clashing_catch_all, listed_classes
from ctmc_jax._ensemble.indices import LEFT_OUT, UNKNOWN, Label, class_index
from ctmc_jax._ensemble.names import as_indices

MAX_CLASSIFIERS = 50_000
MAX_COLUMNS = 10_000_000


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Coverage:
    """Says which classes each classifier of an ensemble knows.

    The classes of one classifier are its *domain*. A coverage is immutable and hashable, and passes
    through `jax.jit` as an argument. It holds at most 50,000 classifiers, with 10 million output
    columns between them, counting each class of a set.

    A column may stand for a `set` of classes, or be `REST`: every class that the classifier's other
    columns leave out. A classifier's columns never overlap. A name such as `"other"` or `"O"` is
    refused if two classifiers have it beside different columns. Write `REST` for it, or `{"other"}`
    if it is one class.

    Args:
        domains: For each classifier, its classes (integers or strings) in the order of its
            output columns. A whole float counts as an integer. A mapping from class to column or
            from column to class, such as a model's `label2id` or `id2label`, serves too.
        classes: The order of the combined output. By default, the sorted union of the domains. It
            may add classes that only a `REST` covers.

    Example:
        >>> import ctmc_jax as cj
        >>> coverage = cj.Coverage([["cat", "dog", "fox"], ["dog", "fox", "owl"]])
        >>> coverage.classes
        ('cat', 'dog', 'fox', 'owl')
        >>> coverage.num_classifiers, coverage.num_classes
        (2, 4)
        >>> cj.Coverage([["cat", {"pug", "collie"}], ["pug", cj.REST]]).classes
        ('cat', 'collie', 'pug')
    """

    domains: tuple[tuple[Any, ...], ...]
    classes: tuple[Label, ...]

    def __init__(
        self, domains: Iterable[Iterable[Any]], classes: Iterable[Label] | None = None
    ) -> None:
        known = _read_domains(domains)
        listed = list(map(listed_classes, known))
        covered = dict.fromkeys(itertools.chain.from_iterable(listed))
        ordered = () if classes is None else _read_labels(classes, "classes")
        rests = [k for k, domain in enumerate(known) if REST in domain]
        if len({type(label) for label in itertools.chain(covered, ordered if rests else ())}) > 1:
            raise TypeError("The domains mix integers and strings. Use one kind of class label.")
        ordered = ordered or tuple(sorted(covered))
        if not rests and (uncovered := [label for label in ordered if label not in covered]):
            raise ValueError(f"No classifier covers class {uncovered[0]!r}.")
        if unlisted := covered.keys() - set(ordered):
            label = min(unlisted)
            owner = next(k for k, own in enumerate(listed) if label in own)
            raise ValueError(f"Classifier {owner} covers {label!r}, which is not in classes.")
        if full := [k for k in rests if len(listed[k]) == len(ordered)]:
            raise ValueError(
                f"The REST of classifier {full[0]} is empty, since its other columns hold every "
                "class. Add a class for it to `classes`."
            )
        _check_size(0, sum(map(len, listed)) + sum(len(ordered) - len(listed[k]) for k in rests))
        if clash := clashing_catch_all(known):
            name, first, second = clash
            raise ValueError(
                f"Classifiers {first} and {second} both have a column {name!r}, beside different "
                'classes. If it means "none of my other columns", write cj.REST in its place, and '
                f"list {name!r} in `classes` if a sample may be of no named class. If it is one "
                f"class, the same in both, write {{{name!r}}}."
            )
        object.__setattr__(self, "domains", known)
        object.__setattr__(self, "classes", ordered)

    @classmethod
    def ring(cls, num_classes: int, size: int, count: int) -> "Coverage":
        """Builds a coverage whose classifiers each know a run of consecutive classes.

        The classes 0 to `num_classes - 1` form a ring, and the runs are evenly spaced round it.

        Args:
            num_classes: The number of classes.
            size: How many classes each classifier knows.
            count: The number of classifiers.

        Example:
            >>> import ctmc_jax as cj
            >>> cj.Coverage.ring(6, size=3, count=3).domains
            ((0, 1, 2), (2, 3, 4), (4, 5, 0))
        """
        if not 1 <= size <= num_classes or count < 1:
            raise ValueError(
                f"A ring needs 1 <= size <= num_classes and count >= 1, but got size={size}, "
                f"num_classes={num_classes} and count={count}."
            )
        if size * count < num_classes:
            raise ValueError(f"{count} classifiers of {size} cannot cover {num_classes} classes.")
        _check_size(count, size * count)
        starts = (k * num_classes // count for k in range(count))
        return cls(np.arange(start, start + size) % num_classes for start in starts)

    @classmethod
    def one_vs_one(cls, classes: int | Iterable[Label]) -> "Coverage":
        """Builds a coverage with one classifier for each pair of classes.

        Args:
            classes: The classes, or how many there are. The pairs follow in the order of
                `itertools.combinations`.

        Example:
            >>> import ctmc_jax as cj
            >>> cj.Coverage.one_vs_one(3).domains
            ((0, 1), (0, 2), (1, 2))
        """
        if isinstance(classes, numbers.Integral):
            _check_size(int(classes) * (int(classes) - 1) // 2, 0)
            classes = range(classes)
        labels = _read_labels(classes, "classes")
        pairs: list[tuple[Column, ...]] = list(itertools.combinations(labels, 2))
        while clash := clashing_catch_all(pairs):
            pairs = [tuple(ClassSet([x]) if x == clash[0] else x for x in pair) for pair in pairs]
        return cls(pairs, labels)

    @property
    def num_classes(self) -> int:
        """The number of classes, M, which is the width of the combined output."""
        return len(self.classes)

    @property
    def num_classifiers(self) -> int:
        """The number of classifiers, K."""
        return len(self.domains)

    @functools.cached_property
    def components(self) -> tuple[tuple[Label, ...], ...]:
        """The groups of classes that overlapping classifiers link together.

        The `ctmc` rule needs a single group, or else `initial`.

        Example:
            >>> import ctmc_jax as cj
            >>> cj.Coverage([[0, 1], [1, 2], [3, 4]]).components
            ((0, 1, 2), (3, 4))
        """
        # SciPy's sparse graphs would take longer to import than the first solve takes.
        classes = np.concatenate(self._indices)
        firsts = np.concatenate([np.full_like(indices, indices[0]) for indices in self._indices])
        membership = np.arange(self.num_classes)
        while np.diff(ends := np.sort([membership[classes], membership[firsts]], 0), axis=0).any():
            np.minimum.at(membership, ends[1], ends[0])
            while (membership != (roots := membership[membership])).any():
                membership = roots
        parts = collections.defaultdict(list)
        for label, part in zip(self.classes, membership.tolist(), strict=True):
            parts[part].append(label)
        return tuple(map(tuple, parts.values()))

    def subset(self, ks: Iterable[int]) -> "Coverage":
        """Returns a coverage of some of the classifiers, over the same classes.

        Args:
            ks: The indices of the classifiers to keep. Together they must cover every class.

        Example:
            >>> import ctmc_jax as cj
            >>> cj.Coverage([[0, 1], [0, 2], [1, 2]]).subset([0, 2]).domains
            ((0, 1), (1, 2))
        """
        return Coverage((self.domains[self._classifier(k)] for k in ks), self.classes)

    def extend(self, domains: Iterable[Iterable[Any]]) -> "Coverage":
        """Returns a coverage with more classifiers.

        Args:
            domains: The classes of each added classifier. New classes go last, so the old classes
                keep their indices. They join each `REST`.

        Example:
            >>> import ctmc_jax as cj
            >>> cj.Coverage([["dog", "fox"]]).extend([["cat", "dog"]]).classes
            ('dog', 'fox', 'cat')
        """
        both = _read_domains([*self.domains, *domains])
        added = {x for domain in both for x in listed_classes(domain)} - self._index.keys()
        return Coverage(both, [*self.classes, *sorted(added, key=lambda x: (type(x) is str, x))])

    def encode(self, labels: Any, classifier: int | None = None) -> Int[np.ndarray, "..."]:
        """Converts class labels to indices into `classes`. It cannot be called under `jit`.

        A missing label (`None`, NaN, or −1 or −100 if that is no class) gives −1, which leaves its
        row out of a score. A label that no classifier knows gives −2, which counts as wrong. It
        raises if no label is known, or if one differs from a class only in case or spacing.

        The indices are int32. But if the classes are numbers other than their own indices, such as
        1 to 10, they are uint32, in which −1 and −2 wrap round. Keep that dtype: it is how `score`
        and the others tell indices from classes, even under `jit`.

        Args:
            labels: A label, or an array or list of them. The indices of a series are still matched
                to frames by its row labels, until they are sliced or enter `jit`.
            classifier: If given, the indices are that classifier's columns instead, with −1 for a
                class that it does not know. A class in a set or the rest gives that column.

        Example:
            >>> import ctmc_jax as cj
            >>> coverage = cj.Coverage([["cat", "dog", "fox"], ["dog", "fox", "owl"]])
            >>> print(coverage.encode(["fox", "cat"]))
            [2 0]
            >>> print(coverage.encode(["fox", "cat"], classifier=1))
            [ 1 -1]
        """
        index = class_index(self.classes)
        indices = index.encode(labels)
        if classifier is None:
            return keeping_rows(indices.astype(index.dtype), labels)
        own, places = self._entries[self._classifier(classifier)]
        columns = np.full(self.num_classes + 2, LEFT_OUT, np.int32)  # with places for −1 and −2
        columns[own] = places
        return keeping_rows(np.asarray(columns[indices]), labels)

    def decode(self, indices: Any, classifier: int | None = None) -> Any:
        """Converts indices back to class labels, in nested lists of the same shape.

        Args:
            indices: Indices into `classes`, such as a `prediction`. −1 and −2 give `None`.
            classifier: If given, the indices are that classifier's columns instead.

        Example:
            >>> import ctmc_jax as cj
            >>> cj.Coverage([["cat", "dog"], ["dog", "fox"]]).decode([2, 0, -1])
            ['fox', 'cat', None]
        """
        labels = self.classes if classifier is None else self.domains[self._classifier(classifier)]
        indices = as_indices(indices, "indices")
        if indices.size and not np.issubdtype(indices.dtype, np.integer):
            raise TypeError(f"decode takes integer indices, but got {indices.dtype}.")
        indices = indices.astype(np.int32 if indices.dtype == np.uint32 else int)
        if (stray := indices[(indices < UNKNOWN) | (indices >= len(labels))]).size:
            raise ValueError(f"Index {stray[0]} is outside the range −2 to {len(labels) - 1}.")
        table = np.array([*labels, None, None], dtype=object)
        return table[indices.ravel()].reshape(indices.shape).tolist()

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Coverage)
            and (self.domains, self.classes) == (other.domains, other.classes)
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        # Drops the cached hash: another process hashes strings differently.
        return Coverage, (self.domains, self.classes)

    def __repr__(self) -> str:
        return f"Coverage({self.num_classifiers} classifiers over {abridged(self.classes)})"

    @functools.cached_property
    def _hash(self) -> int:
        # Every jitted call hashes its coverage.
        return hash((self.domains, self.classes))

    @functools.cached_property
    def _index(self) -> dict[Label, int]:
        return {label: i for i, label in enumerate(self.classes)}

    @functools.cached_property
    def _entries(self) -> tuple[tuple[Int[np.ndarray, " _"], Int[np.ndarray, " _"]], ...]:
        """For each classifier, the indices of its classes and their columns, column by column."""

        def entries(domain: tuple[Column, ...]) -> tuple[np.ndarray, np.ndarray]:
            indices = np.array([self._index[x] for x in listed_classes(domain)], np.int32)
            sizes = [len(x) if isinstance(x, ClassSet) else int(x is not REST) for x in domain]
            if REST in domain:
                rest, column = np.setdiff1d(range(self.num_classes), indices), domain.index(REST)
                indices, sizes[column] = np.insert(indices, sum(sizes[:column]), rest), len(rest)
            return indices, np.repeat(np.arange(len(domain), dtype=np.int32), sizes)

        return tuple(map(entries, self.domains))

    @functools.cached_property
    def _indices(self) -> tuple[Int[np.ndarray, " _"], ...]:
        """Each classifier's classes, as indices of `classes`."""
        return tuple(indices for indices, _ in self._entries)

    @functools.cached_property
    def _has_sets(self) -> bool:
        """Whether any column stands for several classes."""
        return sum(map(len, self._indices)) > sum(map(len, self.domains))

    def _classifier(self, k: int) -> int:
        if isinstance(k, bool | np.bool_) or not 0 <= k < self.num_classifiers:
            raise ValueError(
                f"There is no classifier {k}: they are numbered 0 to {self.num_classifiers - 1}."
            )
        return k


def _read_domains(domains: Iterable[Iterable[Any]]) -> tuple[tuple[Column, ...], ...]:
    known, columns = [], 0
    for k, domain in enumerate(domains):
        known.append(_read_list(domain, f"domains[{k}]", _read_column))
        _check_distinct(listed_classes(known[-1]), f"domains[{k}]")
        columns += len(known[-1])
        _check_size(len(known), columns)
    if not known:
        raise ValueError("A coverage needs at least one classifier.")
    return tuple(known)


def _read_labels(given: Any, name: str) -> tuple[Label, ...]:
    return _read_list(given, name, _read_label)


def _read_list(given: Any, name: str, read: Callable[[Any, str], Any]) -> tuple:
    if (keys := labels_of(given)) and not is_frame(given):
        given = _read_series(list(keys), given.tolist(), name)
    if isinstance(given, Mapping):
        given = _read_mapping(given, name)
    if hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, str | bytes | set | frozenset) or not isinstance(given, Iterable):
        raise TypeError(f"{name} must list classes in order, but is a {type(given).__name__}.")
    labels = tuple(read(label, name) for label in itertools.islice(given, MAX_COLUMNS + 1))
    if not labels:
        raise ValueError(f"{name} is empty, but must hold at least one class.")
    _check_distinct(labels, name)
    return labels


def _check_distinct(labels: list | tuple, name: str) -> None:
    if len(set(labels)) < len(labels):
        [(repeated, _)] = collections.Counter(labels).most_common(1)
        raise ValueError(f"{name} lists class {repeated!r} more than once.")


def _read_series(keys: list, values: list, name: str) -> list | dict:
    """A series as a mapping if its index names the classes, and else as a list."""
    if all(isinstance(key, str) for key in keys) and not isinstance(values[0], str):
        return dict(zip(keys, values, strict=True))
    if set(keys) == set(range(len(keys))) and keys != sorted(keys):
        raise ValueError(
            f"{name} is a series whose index may number the columns in another order. Pass "
            ".to_dict() if it does, and .tolist() if not."
        )
    return values


def _read_mapping(given: Mapping, name: str) -> list[Column]:
    """The classes in the order of their columns, whichever side of the mapping numbers those."""
    keys, values = ([_read_column(x, name) for x in side] for side in (given, given.values()))
    # In JSON the keys of `id2label` are strings, so numerals are tried where no side has integers.
    positions = range(len(keys))
    for columns in positions, list(map(str, positions)):
        readings = [
            list(map(dict(zip(numbers, labels, strict=True)).__getitem__, columns))
            for numbers, labels in ((keys, values), (values, keys))
            if set(numbers) == set(columns)
        ]
        if readings and readings[0] != readings[-1]:
            raise ValueError(
                f"{name} may map columns to classes or classes to columns, and the two differ. "
                "List the classes in the order of their columns."
            )
        if readings:
            return readings[0]
    raise ValueError(
        f"{name} is a mapping, so its keys or its values must number the columns 0 to "
        f"{len(keys) - 1}, but it maps {abridged(keys)} to {abridged(values)}."
    )


def _read_column(column: Any, name: str) -> Column:
    if isinstance(column, set | frozenset):
        if not column:
            raise ValueError(f"{name} holds an empty set, but a column needs at least one class.")
        return ClassSet(_read_label(label, f"a set in {name}") for label in column)
    if isinstance(column, list | tuple | range):
        raise TypeError(
            f"{name} holds {column!r}, but a class must be a whole number or a string. For a "
            "column that stands for several classes, give a set."
        )
    return REST if column is REST else _read_label(column, name)


def _read_label(label: Any, name: str) -> Label:
    if hasattr(label, "tolist"):
        label = label.tolist()
    if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        return int(label)
    if isinstance(label, str):
        return str(label)
    raise TypeError(f"{name} holds {label!r}, but a class must be a whole number or a string.")


def _check_size(classifiers: int, columns: int) -> None:
    if classifiers > MAX_CLASSIFIERS or columns > MAX_COLUMNS:
        raise ValueError(
            f"The coverage is past the limit of {MAX_CLASSIFIERS:,} classifiers and "
            f"{MAX_COLUMNS:,} output columns."
        )
