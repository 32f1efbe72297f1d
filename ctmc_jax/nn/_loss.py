"""The loss of an ensemble, and of a specialist on its own classes."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from ctmc_jax import Combination, Status
from ctmc_jax._base.arguments import read_where


def cross_entropy(
    result: Combination | Float[ArrayLike, "*batch classes"],
    targets: Int[ArrayLike, "*batch"] | Float[ArrayLike, "*batch classes"],
    where: Bool[ArrayLike, "*#batch"] | None = None,
) -> Float[Array, ""]:
    """Computes the mean cross-entropy loss of an ensemble's result, or of one network's logits.

    With p the predicted distribution and t the target, the loss of a row is::

        −Σ_i t_i log p_i

    A row is left out, and adds exactly nothing to the gradient, if `where` is false, if its target
    is −1, or if its status is `INVALID_INPUT`. The mean of no rows is 0. But if there are rows to
    score and all are invalid, it is NaN, so that a broken model never looks perfect.

    A target that no classifier covers in its row has an infinite loss, so leave such a row out with
    `where`.

    Args:
        result: A `Combination`, or one network's logits.
        targets: Class indices, as from `Coverage.encode`, or a distribution over the classes for
            each row. An index out of range gives NaN.
        where: A boolean mask of the rows that count.

    Returns:
        A scalar, in float32 or a wider type.

    Example:
        A specialist in classes 1 and 2 ignores the row of class 0.

        >>> import jax.numpy as jnp
        >>> import ctmc_jax as cj
        >>> from ctmc_jax import nn
        >>> columns = cj.Coverage([[0, 1], [1, 2]]).encode([2, 0], classifier=1)
        >>> print(f"{nn.cross_entropy(jnp.zeros((2, 2)), columns):.4f}")  # log 2
        0.6931
    """
    scores = result.log_probs if isinstance(result, Combination) else jnp.asarray(result)
    scores = scores.astype(jnp.promote_types(scores.dtype, jnp.float32))
    targets, wanted = _read_targets(_as_numbers(targets), scores)
    if where is not None:
        wanted &= read_where(where, wanted.shape)
    counted = wanted
    if isinstance(result, Combination):
        counted &= result.status != Status.INVALID_INPUT

    # Masked before any arithmetic: a NaN that is masked afterwards still reaches the gradient.
    scores, targets = (jnp.where(counted[..., None], x, 0) for x in (scores, targets))
    log_probs = scores if isinstance(result, Combination) else jax.nn.log_softmax(scores)
    log_probs = jnp.where((targets == 0) & jnp.isneginf(log_probs), 0, log_probs)
    loss = jnp.sum(targets * -log_probs) / jnp.maximum(counted.sum(), 1).astype(scores.dtype)
    return jnp.where(wanted.any() & ~counted.any(), jnp.nan, loss)


def _as_numbers(targets: ArrayLike) -> Array:
    if np.ma.isMaskedArray(targets):
        raise TypeError("targets is a masked array. Pass its data, and its rows' mask in `where`.")
    try:
        return jnp.asarray(targets)
    except (TypeError, ValueError) as error:
        raise TypeError(
            "targets must be an array of numbers. Coverage.encode turns labels into indices."
        ) from error


def _read_targets(
    targets: Array, scores: Float[Array, "*batch classes"]
) -> tuple[Float[Array, "*batch classes"], Bool[Array, "*batch"]]:
    """The targets as distributions, and which rows have one."""
    batch, classes = scores.shape[:-1], scores.shape[-1]
    if targets.shape == scores.shape:
        return targets.astype(scores.dtype), jnp.ones(batch, bool)
    if targets.shape != batch:
        raise ValueError(
            f"targets has shape {targets.shape}, but must be {batch} for class indices or "
            f"{scores.shape} for distributions."
        )
    # Under `jit` no value can be seen, and a fraction is then out of range.
    whole = targets == jnp.round(targets) if jnp.issubdtype(targets.dtype, jnp.floating) else True
    if targets.dtype == bool or not (isinstance(whole, jax.core.Tracer) or np.all(whole)):
        raise TypeError(
            f"Class indices must be integers or whole floats, but targets is {targets.dtype}. "
            "Coverage.encode turns labels into indices."
        )
    indices = jnp.where(whole, targets.astype(int), classes)
    known = (indices >= 0) & (indices < classes)
    one_hot = jax.nn.one_hot(indices, classes, dtype=scores.dtype)
    return jnp.where(known[..., None], one_hot, jnp.nan), indices != -1
