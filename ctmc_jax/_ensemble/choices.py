"""Tells hard labels that are classes from those that are a classifier's columns."""

from typing import Any

import jax
import numpy as np

from ctmc_jax._ensemble.columns import listed_classes
from ctmc_jax._ensemble.coverage import Coverage


def columns_of_names(coverage: Coverage, given: Any) -> Any:
    """`choices`, with each classifier's columns in place of any names of classes."""
    if not any(map(_has_names, jax.tree.leaves(given))):
        return given
    parts = given if isinstance(given, list | tuple) else list(np.moveaxis(given, -1, 0))
    if len(parts) != coverage.num_classifiers:
        raise ValueError(
            f"choices are for {len(parts)} classifiers, but the coverage has "
            f"{coverage.num_classifiers}."
        )
    return [
        coverage.encode(part, k) if any(map(_has_names, jax.tree.leaves(part))) else part
        for k, part in enumerate(parts)
    ]


def check_columns(coverage: Coverage, parts: list[Any]) -> None:
    """Refuses NumPy choices that are all classes of their classifier, and not all its columns."""
    if not all(isinstance(part, np.ndarray) for part in parts):
        return
    each = [part[..., i] for part in parts for i in range(part.shape[-1])]
    for k, (picks, domain) in enumerate(zip(each, coverage.domains, strict=True)):
        strays = picks[(picks < 0) | (picks >= len(domain))]
        if strays.size and np.isin(picks, listed_classes(domain)).all():
            raise ValueError(
                f"choices[{k}] holds {strays[0]}, which is a class of classifier {k} and not one "
                f"of its columns. Pass coverage.encode(labels, classifier={k})."
            )


def _has_names(leaf: Any) -> bool:
    return isinstance(leaf, str) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "UO")
