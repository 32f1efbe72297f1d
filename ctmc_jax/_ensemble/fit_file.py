"""The JSON format of a saved `Fit`."""

from typing import Any, NamedTuple

import numpy as np

from ctmc_jax._base.storage import Format, PathLike
from ctmc_jax._ensemble.coverage import Coverage
from ctmc_jax._ensemble.layouts import split_columns
from ctmc_jax._ensemble.names import without_point

# Version 1 lacks only the biases, which are optional.
FORMAT = Format("ctmc_jax.fit", 2, upgrades={1: lambda content: content})

_ADVICE = "Give the same classifiers in the same order, or fit again."


class Saved(NamedTuple):
    """The classifiers of a file, each with its classes in the file's own order."""

    classes: list[list[str]]
    weights: np.ndarray
    temperature: np.ndarray
    bias: np.ndarray | None


def write_classifiers(coverage: Coverage, weights: Any, temperature: Any, bias: Any) -> list[dict]:
    """The JSON entry of each classifier: its classes, weight, temperature and any biases."""
    entries: list[dict[str, Any]] = [
        {"weight": float(weight), "temperature": float(heat), "classes": domain}
        for domain, weight, heat in zip(coverage.domains, weights, temperature, strict=True)
    ]
    if bias is not None:
        for entry, own in zip(entries, split_columns(coverage, bias), strict=True):
            entry["bias"] = [None if x == -np.inf else x for x in own.tolist()]  # JSON has no −∞.
    return entries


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
        now = list(map(str, domain))
        if set(then) != set(now) and all(len(set(map(_plain, x))) == len(x) for x in (then, now)):
            then, now = list(map(_plain, then)), list(map(_plain, now))
        if differing := set(then) ^ set(now):
            label = min(differing)
            raise ValueError(
                f"{path} was fitted for a classifier {k} {'with' if label in then else 'without'} "
                f"class {label!r}, unlike this one. {_ADVICE}"
            )
        place = {name: len(columns) + i for i, name in enumerate(then)}
        columns += [place[name] for name in now]
    return columns


def _plain(name: str) -> str:
    """A class name without the `.0` or the quotes that older releases kept from a header."""
    return without_point(name.strip('"').strip())
