"""Applies pandas' labels and NumPy's masks to an ensemble's arguments."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from ctmc_jax._base.labels import (
    abridged,
    aligned,
    is_frame,
    is_labelled,
    key_of,
    labels_of,
    order_of,
    values_of,
)
from ctmc_jax._base.rows import RowArray, as_series, has_row_labels, in_row_order, row_labels
from ctmc_jax._ensemble.columns import Column
from ctmc_jax._ensemble.coverage import Coverage
from ctmc_jax._ensemble.indices import Label

_Result = TypeVar("_Result")

_OUTPUTS = "logits", "probs", "choices"
_BESIDE_OUTPUTS = "covered", "bias"

# An argument, and which classifier's part of it this is, if it is a list of parts.
_Key = tuple[str, int | None]


def without_labels(coverage: Coverage, given: dict[str, Any]) -> dict[str, Any]:
    """Arguments of `combine`, with each frame or series as an array in the coverage's order.

    The rows follow the first labelled output. `given` may also hold `labels`, which stay a series,
    and a `where` for each classifier.
    """
    leaves = jax.tree.leaves(list(given.values()))
    if not any(is_labelled(leaf) or isinstance(leaf, RowArray) for leaf in leaves):
        return given
    parts = _split(given, coverage.num_classifiers)
    by_row = _matched_rows(parts)
    plain = {key: _matched_columns(coverage, key, part) for key, part in by_row.items()}
    for key, part in parts.items():
        if key[0] in _OUTPUTS and is_labelled(part):
            moved = values_of(by_row[key]).tobytes() != plain[key].tobytes()
            _check_beside(parts, key, rows=by_row[key] is not part, columns=moved)
    joined = {name: part for (name, k), part in plain.items() if k is None}
    for (name, k), part in plain.items():
        if k is not None:
            joined.setdefault(name, []).append(part)
    return given | joined


def with_rows(result: _Result, **outputs: Any) -> _Result:
    """Lets a result remember the labels of its rows, for `beside_result`. `jit` drops them."""
    parts = [part for key, part in _split(outputs).items() if _has_rows(key, part)]
    indexed = [part for part in parts if row_labels(part) is not None]
    if indexed:
        first = next(filter(has_row_labels, indexed), indexed[0])
        vars(result).update(_rows=first.index.to_series(), _had_rows=has_row_labels(first))
    return result


def beside_result(result: Any, **given: Any) -> list[Any]:
    """Arguments with an entry for each row of a result or a frame, in the order of those rows."""
    rows = result if is_frame(result) else getattr(result, "_rows", None)
    given = {name: as_series(part) for name, part in given.items()}
    lost = rows is None and getattr(result, "_had_rows", False)
    if lost and (indexed := [name for name in given if row_labels(given[name]) is not None]):
        raise ValueError(
            f"{indexed[0]} has row labels, but the result has lost its own to jit, device_get or "
            f"the like. Pass the result as it was returned, or put {indexed[0]} in the order of "
            "the first frame's rows and call np.asarray on it."
        )
    return list(in_row_order({"the result": rows} | given, ["the result"]).values())[1:]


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


def _split(given: dict[str, Any], count: int | None = None) -> dict[_Key, Any]:
    """Each argument, or each classifier's part of it, with the outputs first."""
    parts: dict[_Key, Any] = {}
    for name, value in sorted(given.items(), key=lambda item: item[0] not in _OUTPUTS):
        if name in _OUTPUTS + _BESIDE_OUTPUTS and isinstance(value, list | tuple):
            if count in (None, len(value)):  # Or else its length is refused later.
                parts |= {(name, k): as_series(part) for k, part in enumerate(value)}
        elif value is not None:
            parts[name, None] = as_series(value)
    return parts


def _name(key: _Key) -> str:
    return key[0] if key[1] is None else f"{key[0]}[{key[1]}]"


def _is_flat(key: _Key) -> bool:
    """Whether the part has one entry for each row, and no columns."""
    return key[0] == "labels" or (key[0] == "choices" and key[1] is not None)


def _has_rows(key: _Key, part: Any) -> bool:
    return _is_flat(key) or is_frame(part)


def _num_rows(key: _Key, part: Any) -> int:
    shape: tuple[int, ...] = ()
    while isinstance(part, list | tuple) and part:
        shape, part = (*shape, len(part)), part[0]
    shape += np.shape(part)
    batch = shape if _is_flat(key) else shape[:-1]
    return batch[-1] if batch else 1


def _matched_rows(parts: dict[_Key, Any]) -> dict[_Key, Any]:
    rows: dict[str, Any] = {
        _name(key): part if _has_rows(key, part) else None for key, part in parts.items()
    }
    outputs = {_name(key): _num_rows(key, x) for key, x in parts.items() if key[0] in _OUTPUTS}
    several = [name for name, count in outputs.items() if count != 1]
    ordered = in_row_order(rows, several)
    if several and (lone := [n for n, x in rows.items() if has_row_labels(x) and len(x) == 1]):
        raise ValueError(
            f"{lone[0]} has one labelled row, but {several[0]} has {outputs[several[0]]}. To use "
            "that row for them all, pass .iloc[0]."
        )
    return {key: ordered[_name(key)] if _has_rows(key, x) else x for key, x in parts.items()}


def _matched_columns(coverage: Coverage, key: _Key, part: Any) -> Any:
    name, k = key
    if _is_flat(key):
        return np.asarray(part) if name == "choices" and is_labelled(part) else part
    if name == "initial":
        return aligned(part, coverage.classes, name, "the coverage's classes")
    if name not in ("logits", "probs", *_BESIDE_OUTPUTS):
        numbers = range(coverage.num_classifiers)
        return aligned(part, numbers, name, "the classifiers' numbers in the coverage")
    if k is not None:
        wanted = _headers(coverage.domains[k], labels_of(part), _name(key))
        return aligned(part, wanted, _name(key), f"the classes of classifier {k}")
    return _joined(coverage, name, part) if is_labelled(part) else part


def _headers(domain: Sequence[Column], labels: Sequence | None, name: str) -> Sequence:
    """The domain, with the labels that are none of its classes in the places of its sets."""
    keys = [key_of(column) for column in domain]
    have, want = set(map(key_of, labels or ())), set(keys)
    places = [i for i, x in enumerate(domain) if not isinstance(x, Label) and keys[i] not in have]
    spare = [i for i, label in enumerate(labels or ()) if key_of(label) not in want]
    if labels is None or isinstance(labels, range) or not places or len(spare) != len(places):
        return domain
    if spare != places and len(places) > 1:
        raise ValueError(
            f"{name} is not in the order of its domain, and nothing says which set each of "
            f"{abridged([labels[i] for i in spare])} stands for. Put its columns in that order."
        )
    found = {place: labels[i] for place, i in zip(places, spare, strict=True)}
    return [found.get(place, column) for place, column in enumerate(domain)]


def _joined(coverage: Coverage, name: str, given: Any) -> np.ndarray:
    """Reorders a frame that joins all the classifiers' columns.

    If classifiers share classes, labels repeat, so each classifier's columns are matched
    separately.
    """
    wanted = list(itertools.chain.from_iterable(coverage.domains))
    array, labels = values_of(given), labels_of(given) or []
    once_each = len(wanted) == coverage.num_classes and all(isinstance(x, Label) for x in wanted)
    if once_each and not any(isinstance(x, tuple) for x in labels):
        return aligned(given, wanted, name, "the coverage's classes")
    if len(labels) != len(wanted) or list(map(str, labels)) == list(map(str, range(len(labels)))):
        return array
    # `pd.concat(frames, axis=1, keys=...)` puts each classifier's key before its classes.
    labels = [label[-1] if isinstance(label, tuple) else label for label in labels]
    order: list[int] = []
    for k, domain in enumerate(coverage.domains):
        own, what = labels[len(order) : len(order) + len(domain)], f"the classes of classifier {k}"
        part = f"classifier {k}'s part of {name}"
        found = order_of(own, _headers(domain, own, part), part, what)
        order += [len(order) + place for place in found or range(len(domain))]
    return array[..., order]


def _check_beside(parts: dict[_Key, Any], output: _Key, rows: bool, columns: bool) -> None:
    """Refuses a mask or bias that has no labels along an axis on which its output was reordered."""
    for key, part in parts.items() if rows or columns else ():
        if key[0] not in _BESIDE_OUTPUTS or len({key[1], output[1]} - {None}) > 1:
            continue
        first = jax.tree.leaves(part)[0]
        if (columns and isinstance(labels_of(first), range | None)) or (
            rows and _num_rows(key, part) > 1 and not has_row_labels(part)
        ):
            raise ValueError(
                f"{_name(output)} was reordered by its labels, but {_name(key)} has none to say "
                f"which order it follows. Give it labels too, or put {_name(output)} in order."
            )
