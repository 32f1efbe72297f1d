"""Reads the `targets` of hitting times and absorption probabilities."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ctmc_jax._base.arguments import as_array, warn
from ctmc_jax._chains.inputs import Chains


def read_targets(given: Any, chains: Chains, mask_axes: int) -> Array | np.ndarray:
    """The targets as positions of states, or as boolean masks with `mask_axes` axes each."""
    size, given = chains.graph.size, sorted(given) if isinstance(given, set) else given
    if chains.labels:
        given = _positions(given, chains.labels)
    targets = as_array(given, "targets")
    if targets.dtype == bool:
        targets = as_array(chains.by_state(given, "targets"), "targets")
    if targets.dtype == bool:
        fits = targets.ndim >= mask_axes and targets.shape[-1] == size
    else:
        fits = targets.ndim <= 1 and jnp.issubdtype(targets.dtype, jnp.integer)
    if not fits:
        raise ValueError(
            f"targets has dtype {targets.dtype} and shape {targets.shape}, but must be a list of "
            f"states, or booleans of shape [..., {'k, ' * (mask_axes - 1)}{size}]."
        )
    if isinstance(targets, np.ndarray) and len(
        out := targets[(targets < -size) | (targets >= size)]
    ):
        raise ValueError(f"targets names state {out[0]}, but states are 0 to {size - 1}.")
    return targets


def _positions(given: Any, labels: list) -> Any:
    """The targets, with positions in place of any labels that are not numbers."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(given)):
        return given
    named, place = np.asarray(given, object), {label: i for i, label in enumerate(labels)}
    if named.ndim > 1 or any(isinstance(each, bool | np.bool) for each in named.flat):
        return given

    def position(target: Any) -> Any:
        if isinstance(target, numbers.Number):
            if place.get(target, target) != target:
                warn(
                    f"targets has {target}, which is read as a position. The state with that label "
                    f"is at position {place[target]}. For labels, pass rates.index.isin(labels)."
                )
            return target
        if labels.count(target) != 1:
            raise ValueError(f"targets names {target!r}, which is not the label of one state.")
        return place[target]

    return np.reshape([position(each) for each in named.flat], named.shape)
