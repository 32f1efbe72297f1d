"""Applies pandas' labels and NumPy's masks to an ensemble's arguments."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ctmc_jax._base.arguments import warn
from ctmc_jax._base.labels import aligned, labels_of, order_of
from ctmc_jax._ensemble.coverage import Coverage

_BY_COLUMN = "logits", "probs", "covered", "bias"


def without_labels(coverage: Coverage, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `combine`, with each frame or series as an array in the coverage's order."""
    plain = dict(given)
    for name in _BY_COLUMN:
        if (value := given.get(name)) is not None:
            plain[name] = _columns(coverage, name, value)
    check_rows(**{name: given.get(name) for name in _BY_COLUMN})
    _warn_of_unlabelled_options(given, plain)
    if _is_labelled(initial := given.get("initial")):
        what = "the coverage's classes"
        plain["initial"] = np.asarray(aligned(initial, coverage.classes, "initial", what))
    return plain


def check_rows(**given: Any) -> None:
    """Warns if two frames, or a frame and the series of `labels`, have their rows in two orders."""
    indexed = [
        (name, part.index)
        for name, part in _named_parts(given)
        if labels_of(part, -1 if name == "labels" else -2) is not None
    ]
    for (one, first), (other, second) in itertools.pairwise(indexed):
        if not first.equals(second) and set(first) == set(second):
            warn(
                f"{one} and {other} have the same index in different orders, but rows are matched "
                "by position. Put them in one order, as with frame.loc[other.index]."
            )
            return


def unmasked(given: Any) -> tuple[Any, Any]:
    """Splits masked arrays into their data and a `covered` mask, which is `None` without any."""
    if isinstance(given, np.ma.MaskedArray):
        return given.data, ~np.ma.getmaskarray(given)
    if not isinstance(given, list | tuple) or not any(map(np.ma.isMaskedArray, given)):
        return given, None
    pairs = [
        unmasked(part) if np.ma.isMaskedArray(part) else (part, np.ones(np.shape(part), bool))
        for part in given
    ]
    return [data for data, _ in pairs], [shown for _, shown in pairs]


def _columns(coverage: Coverage, name: str, given: Any) -> Any:
    if not isinstance(given, list | tuple):
        return _joined(coverage, name, given) if _is_labelled(given) else given
    if len(given) != coverage.num_classifiers or not any(map(_has_labels, given)):
        return given
    return [
        np.asarray(aligned(part, domain, f"{name}[{k}]", f"the classes of classifier {k}"))
        if _has_labels(part)
        else part
        for k, (part, domain) in enumerate(zip(given, coverage.domains, strict=True))
    ]


def _joined(coverage: Coverage, name: str, given: Any) -> np.ndarray:
    """Reorders a frame that joins all the classifiers' columns.

    If classifiers share classes, labels repeat, so each classifier's columns are matched
    separately.
    """
    wanted = list(itertools.chain.from_iterable(coverage.domains))
    array, labels = np.asarray(given), labels_of(given) or []
    if len(wanted) == coverage.num_classes and not any(isinstance(x, tuple) for x in labels):
        return np.asarray(aligned(given, wanted, name, "the coverage's classes"))
    if len(labels) != len(wanted) or labels == list(range(len(labels))):
        return array
    # `pd.concat(frames, axis=1, keys=...)` puts each classifier's key before its classes.
    labels = [label[-1] if isinstance(label, tuple) else label for label in labels]
    order: list[int] = []
    for k, domain in enumerate(coverage.domains):
        own, what = labels[len(order) : len(order) + len(domain)], f"the classes of classifier {k}"
        found = order_of(own, domain, f"classifier {k}'s part of {name}", what)
        order += [len(order) + place for place in found or range(len(domain))]
    return array[..., order]


def _named_parts(given: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in given.items():
        if isinstance(value, list | tuple) and name != "labels":
            yield from ((f"{name}[{k}]", part) for k, part in enumerate(value))
        elif value is not None:
            yield name, value


def _warn_of_unlabelled_options(given: dict[str, Any], plain: dict[str, Any]) -> None:
    """Warns if the outputs were reordered by label, but a mask or bias without labels was not."""
    bare = [
        name
        for name, part in _named_parts({name: given.get(name) for name in ("covered", "bias")})
        if not _is_labelled(part)
    ]
    outputs = ({name: x.get(name) for name in ("logits", "probs")} for x in (given, plain))
    for (name, before), (_, after) in zip(*map(_named_parts, outputs), strict=True):
        if bare and _is_labelled(before) and _bytes(before) != _bytes(after):
            warn(
                f"The columns of {name} were reordered by their labels, but {bare[0]} has none, so "
                "it is read in the order of coverage.domains. Give it labels too."
            )
            return


def _bytes(values: Any) -> bytes:
    return np.asarray(values).tobytes()


def _is_labelled(given: Any) -> bool:
    return hasattr(given, "to_numpy")


def _has_labels(part: Any) -> bool:
    """Whether it is a frame or series, or a list of series as its rows."""
    return _is_labelled(part[0] if isinstance(part, list | tuple) and part else part)
