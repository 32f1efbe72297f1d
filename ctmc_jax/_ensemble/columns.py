"""What a classifier's output column may stand for: a class, a set of classes, or the rest."""

import collections
import enum
from collections.abc import Sequence

from ctmc_jax._base.labels import key_of
from ctmc_jax._ensemble.indices import Label

# Names that usually mean "none of my other columns".
_CATCH_ALLS = frozenset({"other", "others", "rest", "unknown", "none", "background", "o"})


class Rest(enum.Enum):
    """The type of `REST`."""

    REST = enum.auto()

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


REST = Rest.REST


class ClassSet(frozenset[Label]):
    """A set of classes whose text, which stored files hold, is the same in every process."""

    def __repr__(self) -> str:
        return "{" + ", ".join(sorted(map(repr, self))) + "}"

    def __str__(self) -> str:
        names = ", ".join(sorted(map(str, self)))
        return names if len(self) == 1 else f"{{{names}}}"


Column = Label | ClassSet | Rest


def listed_classes(domain: Sequence[Column]) -> list[Label]:
    """The classes that the columns name, alone or in a set."""
    classes: list[Label] = []
    for column in domain:
        if isinstance(column, ClassSet):
            classes += sorted(column, key=str)
        elif column is not REST:
            classes.append(column)
    return classes


def clashing_catch_all(domains: Sequence[Sequence[Column]]) -> tuple[str, int, int] | None:
    """A name such as "other", and two classifiers in which it lies beside different columns."""
    names = {x for domain in domains for x in domain if isinstance(x, str)}
    suspects = {name for name in names if key_of(name) in _CATCH_ALLS}
    if any(len(name) == 1 for name in names - suspects):  # Among letters, O is a letter.
        suspects -= {"O", "o"}
    owners: dict[str, dict[frozenset[Column], int]] = collections.defaultdict(dict)
    for k, domain in enumerate(domains if suspects else ()):
        for name in sorted(suspects.intersection(domain)):
            owners[name].setdefault(frozenset(domain), k)
            if len(owners[name]) > 1:
                return name, min(owners[name].values()), k
    return None
