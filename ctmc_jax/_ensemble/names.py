"""Reads class names and indices that are whole numbers written as floats, such as `3.0`."""

import decimal
import re
from typing import Any

import numpy as np

from ctmc_jax._base.arguments import refuse_coordinates

_FLOAT = re.compile(r"-?(0|[1-9][0-9]{0,17})\.[0-9]+([eE][-+]?[0-9]{1,2})?")


def without_point(name: str) -> str:
    """`3` for a whole float such as `3.0` or np.savetxt's `3.00e+00`, and any other name as is."""
    if _FLOAT.fullmatch(name) and (number := decimal.Decimal(name)) == int(number):
        return str(int(number))
    return name


def as_indices(given: Any, name: str) -> np.ndarray:
    """Converts to a NumPy array, and casts floats to integers if they are all whole numbers."""
    refuse_coordinates([given], name)
    if np.ma.is_masked(given):
        raise TypeError(
            f"{name} is a masked array, and its mask would be lost. Leave those entries out, or "
            "for indices pass array.filled(-1)."
        )
    array = np.asarray(given)
    if array.dtype.kind == "U" and isinstance(given, list | tuple):
        return np.asarray(given, object)  # Or else a NaN among strings would become one.
    whole = array.dtype.kind == "f" and np.all((array == array.round()) & (np.abs(array) < 2**53))
    return array.astype(np.int64) if whole else array
