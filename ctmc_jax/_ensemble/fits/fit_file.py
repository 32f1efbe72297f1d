"""The JSON format of a saved `Fit`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ctmc_jax._base.storage import Format, PathLike
from ctmc_jax._ensemble.coverage import Coverage
from ctmc_jax._ensemble.layouts import split_columns
from ctmc_jax._ensemble.names import without_point

# Version 2 added the biases and version 3 the stack, which are optional.
FORMAT = Format(
    "ctmc_jax.fit",
    3,
    upgrades={1: lambda content: content, 2: lambda content: content | {"held_out_log_loss": None}},
)

_MATRICES = "probs", "log_probs"
_ADVICE = "Give the same classifiers in the same order, or fit again."


class Saved(NamedTuple):
    """The classifiers of a file, each with its classes in the file's own order."""

    classes: list[list[str]]
    weights: np.ndarray
    temperature: np.ndarray
    bias: np.ndarray | None


class SavedStack(NamedTuple):
    """The stack of a file, with its columns and classes in the file's own order."""

    classes: list[str]
    matrices: np.ndarray


def write_classifiers(coverage: Coverage, weights: Any, temperature: Any, bias: Any) -> list[dict]:
    """The JSON entry of each classifier: its classes, weight, temperature and any biases."""
    entries: list[dict[str, Any]] = [
        {"weight": float(weight), "temperature": float(heat), "classes": _written(domain)}
        for domain, weight, heat in zip(coverage.domains, weights, temperature, strict=True)
    ]
    if bias is not None:
        for entry, own in zip(entries, split_columns(coverage, bias), strict=True):
            entry["bias"] = [None if x == -np.inf else x for x in own.tolist()]  # JSON has no −∞.
    return entries


def _written(domain: Iterable[Any]) -> list[int | str]:
    """A set or the rest is written as its text."""
    return [column if isinstance(column, int) else str(column) for column in domain]


def read_classifiers(entries: list[dict[str, Any]]) -> Saved:
    """Reads the entries. Raises `KeyError`, `TypeError` or `ValueError` if they are damaged."""
    classes = [list(map(str, entry["classes"])) for entry in entries]
    values = np.array([[entry["weight"], entry["temperature"]] for entry in entries], float).T
    if not np.all((values > 0) & (values < np.inf)):
        raise ValueError("weights and temperatures must be positive and finite")
    bias = None
    if any("bias" in entry for entry in entries):
        if any(len(entry["bias"]) != len(entry["classes"]) for entry in entries):
            raise ValueError("each class must have one bias")
        bias = np.array([-np.inf if x is None else float(x) for e in entries for x in e["bias"]])
        if not np.all(bias < np.inf):
            raise ValueError("a bias must be finite or null")
    return Saved(classes, values[0], values[1], bias)


def saved_columns(path: PathLike, saved: Saved, coverage: Coverage) -> list[int]:
    """Where the file has each column of `coverage`. Raises if it is for other classifiers."""
    if len(saved.classes) != coverage.num_classifiers:
        raise ValueError(
            f"{path} was fitted for {len(saved.classes)} classifiers, but there are "
            f"{coverage.num_classifiers}. {_ADVICE}"
        )
    columns: list[int] = []
    for k, (then, domain) in enumerate(zip(saved.classes, coverage.domains, strict=True)):
        columns += [len(columns) + i for i in _places(path, f"a classifier {k}", then, domain)]
    return columns


def write_stack(coverage: Coverage, stack: Any) -> dict[str, Any]:
    """The JSON entry of a stack, whose matrices have a row for each of the joined columns."""
    return {"classes": coverage.classes} | dict(zip(_MATRICES, stack.tolist(), strict=True))


def read_stack(entry: dict[str, Any], saved: Saved) -> SavedStack:
    """Reads the entry. Raises as `read_classifiers` does."""
    classes = list(map(str, entry["classes"]))
    matrices = np.array([entry[name] for name in _MATRICES], float)
    if matrices.shape[1:] != (sum(map(len, saved.classes)), len(classes)):
        raise ValueError("the stack must have an entry for each column and class")
    if not np.isfinite(matrices).all():
        raise ValueError("the stack must be finite")
    return SavedStack(classes, matrices)


def ordered_stack(
    path: PathLike, stack: SavedStack, columns: list[int], coverage: Coverage
) -> np.ndarray:
    """The matrices in the order of `coverage`, given its `saved_columns`."""
    classes = _places(path, "an ensemble", stack.classes, coverage.classes)
    return stack.matrices[:, columns][..., classes]


def _places(path: PathLike, owner: str, then: list[str], classes: Iterable[Any]) -> list[int]:
    """Where each of the classes is among the saved ones."""
    now = list(map(str, classes))
    if set(then) != set(now) and all(len(set(map(_plain, x))) == len(x) for x in (then, now)):
        then, now = list(map(_plain, then)), list(map(_plain, now))
    if differing := set(then) ^ set(now):
        label = min(differing)
        raise ValueError(
            f"{path} was fitted for {owner} {'with' if label in then else 'without'} "
            f"class {label!r}, unlike this one. {_ADVICE}"
        )
    place = {name: i for i, name in enumerate(then)}
    return [place[name] for name in now]


def _plain(name: str) -> str:
    """A class name without the `.0` or the quotes that older releases kept from a header."""
    return without_point(name.strip('"').strip())
