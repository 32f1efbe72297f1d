"""Turns labels into indices of the classes, and tells the two apart where both are integers.

Where the classes are numbers other than their own indices, such as 1 to 10, an array of integers
may hold either. So there `encode` marks its indices by their dtype, which is the one property of
an array that survives slicing, saving and `jit`. Other integers are never read as indices.
"""

import functools
import numbers
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from ctmc_jax._base.arguments import is_concrete
from ctmc_jax._base.labels import abridged, key_of, text_of
from ctmc_jax._ensemble.names import as_indices, without_point

Label = int | str

LEFT_OUT = -1
UNKNOWN = -2  # a class that no classifier knows
IGNORED = -100  # what PyTorch and Hugging Face write for LEFT_OUT


class ClassIndex:
    """Finds the index of each label among the classes."""

    def __init__(self, classes: Sequence[Label]) -> None:
        self.classes = classes
        names = [without_point(str(label)) for label in classes]
        self._place = {name: i for i, name in enumerate(names)}
        self._place |= {str(label): i for i, label in enumerate(classes)}
        numerals = {i: int(name) for i, name in enumerate(names) if re.fullmatch(r"-?\d+", name)}
        self.is_ambiguous = any(i != number for i, number in numerals.items())
        self.is_range = len(numerals) == len(classes) and not self.is_ambiguous
        # Labels are commonly stored in every signed type, and in uint8 and uint16.
        self.dtype = np.dtype(np.uint32 if self.is_ambiguous else np.int32)

    def encode(self, labels: Any) -> Int[np.ndarray, "..."]:
        """The index of each label, or `LEFT_OUT` or `UNKNOWN`."""
        array = as_indices(labels, "labels")
        flat = array.ravel().tolist()
        found = {label: self.find(label) for label in dict.fromkeys(flat)}
        if unknown := [label for label, index in found.items() if index == UNKNOWN]:
            self._check_unknown(unknown, any_known=max(found.values()) >= 0)
        return np.array([found[label] for label in flat], np.int32).reshape(array.shape)

    def find(self, label: Any) -> int:
        """The index of one label."""
        if isinstance(label, str) or (isinstance(label, numbers.Real) and label % 1 == 0):
            text = text_of(label)
            blank = LEFT_OUT if text in ("", str(LEFT_OUT), str(IGNORED)) else UNKNOWN
            return self._place.get(text, self._place.get(without_point(text), blank))
        if str(label) in ("None", "nan", "<NA>"):
            return LEFT_OUT
        raise TypeError(f"labels must be integers or strings, but one is {label!r}.")

    def _check_unknown(self, unknown: list, any_known: bool) -> None:
        """Refuses labels that are more likely a mistake than a class that nobody knows."""
        alike = {key_of(label): label for label in self.classes}
        for label in unknown:
            if key_of(label) in alike:
                raise ValueError(
                    f"Label {label!r} is not one of the classes, but {alike[key_of(label)]!r} is. "
                    "Spell them the same, or rename the label if they do differ."
                )
        if not any_known:
            raise ValueError(
                f"Label {unknown[0]!r} is not one of the classes, {abridged(self.classes)}, and "
                "nor is any other label. Name them as the coverage does."
            )


class_index = functools.lru_cache(maxsize=64)(ClassIndex)


def read_labels(
    given: Any, batch: tuple[int, ...], num_classes: int, classes: tuple[Label, ...] | None
) -> Any:
    """Reads labels or their indices as int32 indices, `LEFT_OUT` and `UNKNOWN`.

    An index out of range raises if its value is at hand, and else is left for `in_range` to find.
    """
    labels = as_indices(given, "labels") if is_concrete(given) else jnp.asarray(given)
    if labels.shape != batch:
        raise ValueError(f"labels has shape {labels.shape}, but the rows have shape {batch}.")
    index = None if classes is None else class_index(classes)
    is_integer = jnp.issubdtype(labels.dtype, jnp.integer) or not labels.size
    if index and isinstance(labels, np.ndarray) and not is_integer:
        if labels.dtype.kind in "USb" or any(isinstance(x, str) for x in labels.flat):
            return index.encode(labels)
        labels = _without_gaps(labels)
    elif not is_integer:
        raise TypeError(
            f"labels must be integer indices here, but have dtype {labels.dtype}. "
            "Pass coverage.encode(labels)."
        )
    if index and index.is_ambiguous and (encoded := _if_not_indices(labels, index)) is not None:
        return encoded
    return _read_indices(labels, num_classes, open_ended=bool(index and index.is_range))


def in_range(labels: Any, num_classes: int) -> Any:
    """Which of the indices that `read_labels` gave are legal."""
    return (labels >= UNKNOWN) & (labels < num_classes)


def _without_gaps(labels: np.ndarray) -> np.ndarray:
    """Whole numbers among which some are missing, with `IGNORED` for those."""
    flat = [IGNORED if str(x) in ("None", "nan", "<NA>") else x for x in labels.ravel().tolist()]
    whole = as_indices(flat, "labels").reshape(labels.shape)
    if whole.dtype.kind not in "iub":
        raise TypeError(f"labels must be integers or strings, but have dtype {labels.dtype}.")
    return whole.astype(np.int64)


def _read_indices(labels: Any, num_classes: int, open_ended: bool) -> Any:
    module = np if isinstance(labels, np.ndarray) else jnp
    # `encode` may give uint32, in which the negative indices wrap round.
    wide = labels.dtype.itemsize > 4
    labels = labels.astype(module.result_type(int) if wide else np.int32)
    labels = module.where(labels == IGNORED, LEFT_OUT, labels)
    legal = in_range(labels, num_classes)
    if open_ended:
        labels = module.where(legal, labels, UNKNOWN)
    elif module is np and not legal.all():
        raise ValueError(
            f"labels holds {labels[~legal][0]}, but an index into coverage.classes is 0 to "
            f"{num_classes - 1}, or −1 to leave a row out. Pass coverage.encode(labels)."
        )
    return labels.astype(np.int32)


def _if_not_indices(labels: Any, index: ClassIndex) -> np.ndarray | None:
    """Encodes integers that must be classes. `None` if they are indices, and raises if unsure."""
    marked, classes = labels.dtype == index.dtype, index.classes
    if isinstance(labels, jax.Array):
        if marked:
            return None
    else:
        values = np.unique(labels.astype(np.int32) if marked else labels).tolist()
        if not all(in_range(x, len(classes)) or x == IGNORED for x in values):
            return index.encode(labels)
        indices = [LEFT_OUT if x == IGNORED else x for x in values]
        if marked or list(map(index.find, values)) == indices:
            return None
    raise ValueError(
        f"The labels are integers, which may be the classes {abridged(classes)} or indices into "
        "them, and the two differ. If they are classes, pass coverage.encode(labels), called "
        "outside jit, or for a series labels.astype(str). If they are indices, give them the "
        f"dtype that encode does: labels.astype('{index.dtype}')."
    )
