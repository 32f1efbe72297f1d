"""The loss of an ensemble, and of a specialist on its own classes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from ctmc_jax import Combination, Status
from ctmc_jax._base.arguments import as_array, is_concrete, read_where, refuse_coordinates
from ctmc_jax._base.labels import aligned, is_frame, is_labelled, labels_of
from ctmc_jax._ensemble.frames import beside_result
from ctmc_jax._ensemble.indices import IGNORED, LEFT_OUT, UNKNOWN, Label, class_index, read_labels
from ctmc_jax._ensemble.offsets import shifted


def cross_entropy(
    result: Combination | Float[ArrayLike, "*batch classes"],
    targets: Any,
    where: Bool[ArrayLike, "*#batch"] | None = None,
) -> Float[Array, ""]:
    """Computes the mean cross-entropy loss of an ensemble's result, or of one network's logits.

    With p the predicted distribution and t the target, the loss of a row is::

        −Σ_i t_i log p_i

    A row is left out, and adds exactly nothing to the gradient, if `where` is false, if its target
    is −1 or −100 or a class that no classifier knows, or if its status is `INVALID_INPUT`. The mean
    of no rows is 0. But if there are rows to score and all are invalid or of unknown classes, it is
    NaN, so that a broken model never looks perfect.

    A target that no classifier covers in its row has an infinite loss, so leave such a row out with
    `where`.

    Args:
        result: A `Combination`, or one network's logits.
        targets: A distribution over the classes for each row, or each row's class: as for `score`
            with a `Combination`, and its column with logits. An index out of range gives NaN.
        where: A mask of the rows that count.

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
    targets, where = beside_result(result, targets=targets, where=where)
    if isinstance(result, Combination):
        scores, classes = result.log_probs, result.classes
    else:
        logits, columns = as_array(result, "logits"), labels_of(result)
        scores = jnp.asarray(logits if jax.config.jax_enable_x64 else shifted(logits))
        classes = tuple(columns) if isinstance(columns, list) else None
    if is_frame(targets) or (is_labelled(targets) and scores.ndim == 1):
        targets = aligned(targets, classes or range(scores.shape[-1]), "targets", "the classes")
    scores = scores.astype(jnp.promote_types(scores.dtype, jnp.float32))
    targets, indices = _read_targets(targets, scores, classes)
    status = result.status if isinstance(result, Combination) else None
    return _mean_loss(scores, status, targets, indices, read_where(where, indices.shape))


@jax.jit
def _mean_loss(
    scores: Array, status: Array | None, targets: Array, indices: Array, where: Array
) -> Float[Array, ""]:
    """The scores are log-probabilities if they have a status, and logits otherwise."""
    wanted = (indices != LEFT_OUT) & where
    counted = wanted & (indices != UNKNOWN)
    if status is not None:
        counted &= status != Status.INVALID_INPUT

    # Masked before any arithmetic: a NaN that is masked afterwards still reaches the gradient.
    scores, targets = (jnp.where(counted[..., None], x, 0) for x in (scores, targets))
    log_probs = jax.nn.log_softmax(scores) if status is None else scores
    log_probs = jnp.where((targets == 0) & jnp.isneginf(log_probs), 0, log_probs)
    # Divided first, or the losses of finite masks could sum to infinity.
    loss = jnp.sum(targets / jnp.maximum(counted.sum(), 1).astype(scores.dtype) * -log_probs)
    return jnp.where(wanted.any() & ~counted.any(), jnp.nan, loss)


def _read_targets(
    given: Any, scores: Float[Array, "*batch classes"], classes: tuple[Label, ...] | None
) -> tuple[Float[Array, "*batch classes"], Array]:
    """The targets as distributions, and each row's index, which is 0 if it was a distribution."""
    if np.ma.isMaskedArray(given):
        raise TypeError("targets is a masked array. Pass its data, and its rows' mask in `where`.")
    refuse_coordinates([given], "targets")
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(given))
    targets = jnp.asarray(given) if on_device else np.asarray(given)
    batch, size = scores.shape[:-1], scores.shape[-1]
    if targets.shape == scores.shape:
        return jnp.asarray(targets, scores.dtype), jnp.zeros(batch, int)
    if targets.shape != batch:
        raise ValueError(
            f"targets has shape {targets.shape}, but must be {batch} for class indices or "
            f"{scores.shape} for distributions."
        )
    whole: Any = True
    if jnp.issubdtype(targets.dtype, jnp.floating):
        whole = targets == targets.round()
        # Under `jit` no value can be seen, and a fraction is then out of range.
        if not is_concrete(whole) or whole.all():
            given = targets = targets.astype(int)
    is_integer = jnp.issubdtype(targets.dtype, jnp.integer)
    if classes is not None and (not is_integer or class_index(classes).is_ambiguous):
        targets = read_labels(given, batch, size, classes)
    elif not is_integer:
        raise TypeError(
            f"Class indices must be integers or whole floats, but targets is {targets.dtype}. "
            "Coverage.encode turns labels into indices."
        )
    indices = jnp.asarray(targets).astype(jnp.int32)
    if not is_concrete(whole):
        indices = jnp.where(whole, indices, size)
    indices = jnp.where(indices == IGNORED, LEFT_OUT, indices)
    known = (indices >= 0) & (indices < size)
    one_hot = jax.nn.one_hot(indices, size, dtype=scores.dtype)
    return jnp.where(known[..., None], one_hot, jnp.nan), indices
