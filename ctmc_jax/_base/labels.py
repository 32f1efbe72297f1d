"""Puts the entries of a labelled frame or series in the wanted order, without importing pandas."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ctmc_jax._base.arguments import warn


def labels_of(given: Any, axis: int = -1) -> list | None:
    """A series' index or a frame's columns, or with `axis=-2` a frame's index. Otherwise `None`."""
    index = _index(given, axis)
    return None if index is None else list(index)


def aligned(given: Any, wanted: Sequence, name: str, what: str) -> Any:
    """Reorders the last axis of a frame or series to match `wanted`, if those are its labels.

    Anything else comes back as it is, to be read by position, with a warning if only some labels
    match. The numbers 0, 1, 2, … that pandas puts in place of labels do not count as labels,
    and neither does a `range` that is wanted.

    Args:
        given: An argument of any type.
        wanted: The labels that the positions stand for.
        name: The argument's name, for the warning.
        what: Words for `wanted`, such as "the classes of classifier 2".
    """
    if isinstance(given, list | tuple) and given and _index(given[0], -1) is not None:
        return [aligned(each, wanted, name, what) for each in given]
    index = _index(given, -1)
    if index is None:
        return given
    if _is_default(index) or isinstance(wanted, range):
        if list(index) != list(wanted) and set(index) == set(wanted):
            warn(
                f"The labels of {name} are {what} in another order, but may only be the numbers "
                "that pandas gives by default, so it is read by position. Pass .to_numpy(), after "
                "reordering it if that was meant."
            )
        return given
    order = order_of(list(index), wanted, name, what)
    return given if order is None else np.asarray(given)[..., order]


def square(given: Any, name: str) -> tuple[Any, list | None]:
    """Aligns the rows and columns of a square frame, or of a list of them, by their labels.

    Returns the arrays and the states' labels, which are in the order of the first frame's rows.
    Anything else is returned as it is, with `None` for the labels.
    """
    frames = given if isinstance(given, list | tuple) else [given]
    if not (frames and all(hasattr(frame, "columns") for frame in frames)):
        return given, None

    def axes(frame: Any) -> tuple[list, list]:
        rows, columns = labels_of(frame, -2), list(frame.columns)
        if rows is None:
            return columns, columns
        # An axis with pandas' default numbers takes the other's labels, unless those are the same
        # numbers.
        if set(map(text_of, rows)) != set(map(text_of, columns)):
            if _is_default(frame.index):
                return columns, columns
            if _is_default(frame.columns):
                return rows, rows
        return rows, columns

    def in_order(frame: Any) -> np.ndarray:
        array = np.asarray(frame)
        for axis, labels in enumerate(axes(frame)):
            place = f"the {('rows', 'columns')[axis]} of {name}"
            if len(labels) == array.shape[axis] and (
                order := order_of(labels, states, place, "its states")
            ):
                array = array.take(order, axis)
        return array

    states = axes(frames[0])[0]
    return (list(map(in_order, given)) if frames is given else in_order(given)), states


def order_of(labels: Sequence, wanted: Sequence, name: str, what: str) -> list[int] | None:
    """Where each wanted label lies, or `None` if they are to be read by position."""
    if len(labels) != len(wanted) or list(labels) == list(wanted):
        return None
    # A header that was read from a file holds "3" where the rows hold 3.
    have, want = (list(map(text_of, each)) for each in (labels, wanted))
    place = {label: index for index, label in enumerate(have)}
    if len(place) == len(have) and place.keys() == set(want):
        return [place[label] for label in want]
    if have != want and not place.keys().isdisjoint(want):
        missing = [label for label in want if label not in place]
        fault = f"It lacks {_some(missing)}" if missing else "A label repeats"
        if strays := sorted(place.keys() - set(want)):
            fault += f", and has {_some(strays)}"
        warn(
            f"The labels of {name} match only some of {what}, so it is read by position. {fault}. "
            "Make the labels the same, or pass .to_numpy()."
        )
    return None


def _index(given: Any, axis: int) -> Any:
    if not hasattr(given, "to_numpy"):
        return None
    is_frame = hasattr(given, "columns")
    if axis == -1 and is_frame:
        return given.columns
    index = getattr(given, "index", None)  # In PyArrow's arrays, that is a method.
    return index if axis == (-2 if is_frame else -1) and not callable(index) else None


def _is_default(index: Any) -> bool:
    return (getattr(index, "start", None), getattr(index, "step", None)) == (0, 1)


def text_of(label: Any) -> str:
    """A label as text, since a header that was read from a file holds "3" where rows hold 3."""
    number = isinstance(label, float | np.floating | bool | np.bool_)
    return str(int(label) if number and float(label).is_integer() else label)


def key_of(label: Any) -> str:
    """What is left of a label without its case, and the marks between its words."""
    key = re.sub(r"[\s_]|(?<=[^\W\d])[.-](?=\w)", "", text_of(label).casefold())
    return {"false": "0", "true": "1"}.get(key, key)


def abridged(labels: Sequence) -> str:
    """The first few labels, for a message."""
    shown = ", ".join(map(repr, labels[:6]))
    return f"[{shown}]" if len(labels) <= 6 else f"[{shown}, … {len(labels)} in all]"


def _some(labels: Sequence[str]) -> str:
    return ", ".join(map(repr, labels[:3])) + (f" and {len(labels) - 3} more" if labels[3:] else "")
