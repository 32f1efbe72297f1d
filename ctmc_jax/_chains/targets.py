"""Reads the `targets` of hitting times and absorption probabilities."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ctmc_jax._base.arguments import as_array, is_concrete
from ctmc_jax._base.labels import abridged, text_of
from ctmc_jax._chains.inputs import Chains


def read_targets(given: Any, chains: Chains, mask_axes: int) -> Array | np.ndarray:
    """The targets as positions of states, or as boolean masks with `mask_axes` axes each."""
    size, given = chains.graph.size, sorted(given) if isinstance(given, set) else given
    named = is_concrete(given) and _has_names(given)
    if not named and _is_mask(as_array(given, "targets"), size, mask_axes):
        targets = as_array(chains.by_state(given, "targets"), "targets") != 0
        fits = targets.ndim >= mask_axes and targets.shape[-1] == size
    else:
        targets = as_array(_positions(given, chains.labels) if chains.labels else given, "targets")
        fits = targets.ndim <= 1 and jnp.issubdtype(targets.dtype, jnp.integer)
    if not fits:
        raise ValueError(
            f"targets has dtype {targets.dtype} and shape {targets.shape}, but must be a list of "
            f"states, or booleans of shape [..., {'k, ' * (mask_axes - 1)}{size}]."
        )
    listed = isinstance(targets, np.ndarray) and targets.dtype != bool
    if listed and len(out := targets[(targets < -size) | (targets >= size)]):
        raise ValueError(f"targets names state {out[0]}, but states are 0 to {size - 1}.")
    return targets


def _has_names(given: Any) -> bool:
    arrays = (np.asarray(leaf) for leaf in jax.tree.leaves(given))
    return any(array.dtype.kind in "UO" for array in arrays)


def _is_mask(targets: Any, size: int, mask_axes: int) -> bool:
    """Whether the targets are booleans, or 0 and 1 for each state. Raises if that is unclear."""
    if targets.dtype == bool:
        return True
    if targets.shape[-1:] != (size,):
        return False
    may_list = targets.ndim == 1 and jnp.issubdtype(targets.dtype, jnp.integer)
    if may_list and (size == 1 or (size == 2 and mask_axes == 2)):
        return False
    if is_concrete(targets):
        values = np.asarray(targets)
        if not np.isin(values, (0, 1)).all():
            return False
        # As a list, these would name a state twice.
        may_list &= len(np.unique(values)) == size
    if may_list:
        raise ValueError(
            f"targets has an integer for each of the {size} states, so it may list states or be a "
            "mask of 0 and 1. Pass a boolean mask, such as `mask != 0`."
        )
    return True


def _positions(given: Any, labels: list) -> Any:
    """The targets, with positions in place of labels. Raises if a number could be either."""
    texts = list(map(text_of, labels))
    place = {text: i for i, text in enumerate(texts)}
    if not is_concrete(given):
        if any(text.lstrip("-").isdigit() and int(text) != i for text, i in place.items()):
            raise _unclear(labels)
        return given
    named = np.asarray(given, object)
    targets = list(named.flat)
    if not _has_names(given):
        found = [place.get(text_of(target)) for target in targets]
        if all(position in (None, target) for position, target in zip(found, targets, strict=True)):
            return given
        if all(
            isinstance(target, int) and -len(labels) <= target < len(labels) for target in targets
        ):
            raise _unclear(labels)
    for target in targets:
        if texts.count(text_of(target)) != 1:
            raise ValueError(f"targets names {target!r}, which is not the label of one state.")
    return np.reshape([place[text_of(target)] for target in targets], named.shape)


def _unclear(labels: list) -> ValueError:
    return ValueError(
        f"targets has numbers, which may be the states' labels {abridged(labels)} or their "
        "positions, and the two differ. Give labels as strings, such as '1', or pass a mask."
    )
