"""Puts the columns of a frame, or a series, in the wanted order, without importing pandas."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


def is_labelled(given: Any) -> bool:
    """Whether it is a frame or a series."""
    return _columns(given) is not None


def is_frame(given: Any) -> bool:
    """Whether it is a frame. A series has an attribute for each label, so ask its type."""
    return hasattr(type(given), "columns") and hasattr(given, "__array__")


def values_of(given: Any) -> np.ndarray:
    """A frame or series as an array. pandas' nullable floats come as floats, with NaN for NA."""
    array = np.asarray(given)
    if array.dtype == object and is_frame(given) and hasattr(given, "iloc"):
        kinds = {dtype.kind for dtype in given.dtypes}
        if "f" in kinds and kinds <= set("fiu"):
            return given.to_numpy(float, na_value=np.nan)
    return array


def labels_of(given: Any) -> Sequence | None:
    """A series' index or a frame's columns, as a `range` if they are pandas' default numbers."""
    index = _columns(given)
    return None if index is None else _listed(index)


def is_default(index: Any) -> bool:
    """Whether an index is the 0, 1, 2, … that pandas puts in place of labels."""
    return (getattr(index, "start", None), getattr(index, "step", None)) == (0, 1)


def aligned(given: Any, wanted: Sequence, name: str, what: str) -> Any:
    """Turns each frame or series in `given` into an array whose last axis follows `wanted`.

    Args:
        given: An argument of any type.
        wanted: The labels that the positions stand for.
        name: The argument's name, for an error.
        what: Words for `wanted`, such as "the classes of classifier 2".

    Raises:
        ValueError: If there are labels, and they are not the wanted ones.
    """

    def in_order(part: Any) -> Any:
        if (labels := labels_of(part)) is None:
            return part
        order = order_of(labels, wanted, name, what)
        return values_of(part) if order is None else values_of(part)[..., order]

    return jax.tree.map(in_order, given) if any(map(is_labelled, jax.tree.leaves(given))) else given


def square(given: Any, name: str) -> tuple[Any, list | None]:
    """Aligns the rows and columns of a square frame, or of those in a list, by their labels.

    Returns the arrays and the states' labels, which are in the order of the first frame's rows.
    Without a frame, the labels are `None`.
    """
    labelled = list(filter(is_labelled, jax.tree.leaves(given)))
    if not (frames := list(filter(is_frame, labelled))):
        if labelled:  # Series are the rows of a matrix whose states have only numbers.
            given = aligned(given, range(len(labelled[0])), name, "the states")
        return given, None

    def axes(frame: Any) -> tuple[Sequence, Sequence]:
        columns = _listed(_columns(frame))
        rows = _listed(frame.index) if hasattr(frame, "index") else columns
        # An axis with pandas' default numbers takes the other's labels, unless those are the same
        # numbers.
        if set(map(text_of, rows)) == set(map(text_of, columns)):
            return (rows, columns) if rows == columns else (list(rows), list(columns))
        if is_default(rows):
            return columns, columns
        return rows, rows if is_default(columns) else columns

    def in_order(frame: Any) -> Any:
        if not is_frame(frame):
            return aligned(frame, states, name, "its states")
        array = values_of(frame)
        if array.shape[0] != array.shape[1]:
            return array
        for axis, labels in enumerate(axes(frame)):
            place = f"the {('rows', 'columns')[axis]} of {name}"
            if order := order_of(labels, states, place, "its states"):
                array = array.take(order, axis)
        return array

    states = list(axes(frames[0])[0])
    return jax.tree.map(in_order, given), states


def order_of(labels: Sequence, wanted: Sequence, name: str, what: str) -> list[int] | None:
    """Where each wanted label lies, or `None` if they are in order or are only positions."""
    have, want = (list(map(text_of, each)) for each in (labels, wanted))
    if have == want:
        return None
    if is_default(labels):
        if set(have) != set(want):
            return None
        raise ValueError(
            f"The labels of {name} are {what} in another order, but may only be the numbers that "
            "pandas gives by default. Pass .to_numpy(), after reordering it if that was meant."
        )
    for spell in text_of, key_of:
        place = {spell(label): i for i, label in enumerate(labels)}
        if len(place) == len(have) == len(want) and place.keys() == set(map(spell, wanted)):
            return [place[spell(label)] for label in wanted]
    # The default numbers are a plain list once they have been through a file or `pd.concat`.
    if have == list(map(str, range(len(have)))) and set(have).isdisjoint(want):
        return None
    missing, extra = ([x for x in a if x not in b] for a, b in ((want, {*have}), (have, {*want})))
    faults = [f"{verb} {abridged(x)}" for verb, x in (("lacks", missing), ("has", extra)) if x]
    raise ValueError(
        f"The labels of {name} are not {what}: it {' and '.join(faults) or 'repeats a label'}. "
        "Make the labels the same, or pass .to_numpy() to read it by position."
    )


def text_of(label: Any) -> str:
    """A label as text, since a header that was read from a file holds "3" where rows hold 3."""
    number = isinstance(label, float | np.floating | bool | np.bool_)
    return str(int(label) if number and float(label).is_integer() else label)


def key_of(label: Any) -> str:
    """What is left of a label without its case, the marks between its words, and a final `.0`."""
    key = re.sub(r"[\s_]|(?<=[^\W\d])[.-](?=\w)|(?<=\d)\.0+$", "", text_of(label).casefold())
    return {"false": "0", "true": "1"}.get(key, key)


def abridged(labels: Sequence) -> str:
    """The first few labels, for a message."""
    shown = ", ".join(map(repr, labels[:6]))
    return f"[{shown}]" if len(labels) <= 6 else f"[{shown}, … {len(labels)} in all]"


def _columns(given: Any) -> Any:
    if is_frame(given):  # The `columns` of PyArrow's tables are their values.
        return given.column_names if hasattr(type(given), "column_names") else given.columns
    index = getattr(given, "index", None) if hasattr(given, "to_numpy") else None
    return None if callable(index) else index  # In PyArrow's arrays, `index` is a method.


def _listed(index: Any) -> Sequence:
    return range(len(index)) if is_default(index) else list(index)
