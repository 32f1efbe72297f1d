"""Measures a merged result against the true classes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from ctmc_jax._base.arguments import read_where
from ctmc_jax._base.status import Status, register_result
from ctmc_jax._ensemble.combine import Combination
from ctmc_jax._ensemble.frames import beside_result
from ctmc_jax._ensemble.indices import LEFT_OUT, UNKNOWN, in_range, read_labels

_CALIBRATION_BINS = 15


@register_result
@dataclasses.dataclass(frozen=True)
class Scores:
    """The result of `score`, which has an example. Errors are fractions, not percentages.

    Attributes:
        top1_error: The share of rows whose prediction is wrong.
        top5_error: The share of rows whose label is not among the five top classes.
        macro_f1: The mean F1 of the classes that occur among the labels or the predictions.
        log_loss: The mean of −log p(label), in nats. It is infinite if any such p is 0.
        calibration_error: The expected gap between the top probability and the accuracy, over 15
            bins of equal width.
    """

    top1_error: Float[Array, ""]
    top5_error: Float[Array, ""]
    macro_f1: Float[Array, ""]
    log_loss: Float[Array, ""]
    calibration_error: Float[Array, ""]


def score(result: Combination, labels: Any, *, where: ArrayLike | None = None) -> Scores:
    """Measures the error, F1, log loss and calibration of a merged result against its labels.

    `Scores` defines each measure. They are taken over all the rows together, and are NaN if no row
    counts. A tie goes to the smaller class index. An invalid row counts as wrong, with an infinite
    loss. The calibration error leaves it out, since it states no confidence. A label that no
    classifier knows counts as wrong too, with an infinite loss. For F1, all such are one class.

    Args:
        result: What `combine` returned.
        labels: Each row's class, or its index from `Coverage.encode`. `None` or −1 leaves the row
            out. Under `jit`, pass indices. Integers that could be classes or indices, with
            different meanings, are refused: encode them.
        where: A mask of the rows that count.

    Returns:
        `Scores`, with a scalar for each measure.

    Example:
        The first row is right, and the second is wrong.

        >>> import ctmc_jax as cj
        >>> coverage = cj.Coverage([["cat", "dog"]])
        >>> result = cj.combine(coverage, probs=[[[0.8, 0.2], [0.75, 0.25]]])
        >>> scores = cj.score(result, ["cat", "dog"])
        >>> print(f"{scores.top1_error:.2f} {scores.log_loss:.4f}")  # −(log 0.8 + log 0.25) / 2
        0.50 0.8047
    """
    if not isinstance(result, Combination):
        raise TypeError(
            f"score takes the Combination that combine returns, but got a {type(result).__name__}."
        )
    *batch, num_classes = result.log_probs.shape
    labels, where = beside_result(result, labels=labels, where=where)
    labels = read_labels(labels, tuple(batch), num_classes, result.classes)
    unnamed = dataclasses.replace(result, classes=None, _had_rows=False)  # so it compiles by shape
    return _score(unnamed, labels, read_where(where, tuple(batch)))


class RowScores(NamedTuple):
    """The measurements of each row, from which `summarise` computes the scores."""

    label: Int[Array, " rows"]
    prediction: Int[Array, " rows"]
    outside_top5: Bool[Array, " rows"]
    loss: Float[Array, " rows"]
    confidence: Float[Array, " rows"]


@jax.jit
def score_rows(result: Combination, labels: Int[Array, "*batch"]) -> RowScores:
    """Measures each row against its label, and flattens the batch."""
    log_probs, invalid = result.log_probs, result.status == int(Status.INVALID_INPUT)
    classes = jnp.arange(log_probs.shape[-1], dtype=labels.dtype).reshape(*[1] * labels.ndim, -1)
    own = jnp.where(classes == labels[..., None], log_probs, 0).sum(-1, keepdims=True)
    ahead = (log_probs > own) | ((log_probs == own) & (classes < labels[..., None]))
    lost = invalid | (labels == UNKNOWN)
    measured = RowScores(
        label=labels,
        prediction=result.prediction,
        outside_top5=lost | ((ahead.sum(-1) >= 5) & (result.prediction != labels)),
        loss=jnp.where(lost, jnp.inf, -own[..., 0]),
        confidence=jnp.where(invalid, 0, result.probs.max(-1)),
    )
    return jax.tree.map(_flatten_unsharded, measured)


def summarise(measured: RowScores, counts: Int[Array, " rows"], num_classes: int) -> Scores:
    """The scores of a sample that holds each row `counts` times."""
    dtype, right = measured.loss.dtype, measured.prediction == measured.label
    repeats = counts.astype(dtype)

    def mean(values: Array) -> Array:
        return jnp.sum(repeats * jnp.where(counts > 0, values.astype(dtype), 0)) / repeats.sum()

    def per_class(classes: Array, counts: Array) -> Array:
        classes = jnp.where(classes == UNKNOWN, num_classes, classes)
        return jax.ops.segment_sum(counts, classes, num_classes + 1).astype(dtype)  # drops −1

    hits = per_class(measured.label, jnp.where(right, counts, 0))
    mentions = per_class(measured.label, counts) + per_class(measured.prediction, counts)

    stated = jnp.where(measured.prediction >= 0, repeats, 0)
    bins = jnp.ceil(measured.confidence * _CALIBRATION_BINS).clip(1, _CALIBRATION_BINS)
    in_bin = bins[None] == jnp.arange(1, _CALIBRATION_BINS + 1, dtype=dtype)[:, None]
    gaps = jnp.where(in_bin, (stated * (right.astype(dtype) - measured.confidence))[None], 0).sum(1)
    return Scores(
        top1_error=mean(~right),
        top5_error=mean(measured.outside_top5),
        macro_f1=ratio(2 * hits, mentions).sum() / (mentions > 0).sum(dtype=dtype),
        log_loss=mean(measured.loss),
        calibration_error=jnp.abs(gaps).sum() / stated.sum(),
    )


@jax.jit
def _score(result: Combination, labels: Array, where: Array) -> Scores:
    num_classes = result.log_probs.shape[-1]
    measured = score_rows(result, jnp.where(where, labels, LEFT_OUT))
    scores = summarise(measured, (measured.label != LEFT_OUT).astype(jnp.int32), num_classes)
    return nan_if_out_of_range(scores, measured.label, num_classes)


def nan_if_out_of_range(scores: Any, labels: Array, num_classes: int) -> Any:
    """Makes the scores NaN if any label is out of range, which cannot raise under `jit`."""
    known = jnp.all(in_range(labels, num_classes))
    return jax.tree.map(lambda x: jnp.where(known, x, jnp.nan), scores)


def _flatten_unsharded(rows: Array) -> Array:
    # Counting by class is a scatter, which an explicitly sharded array does not allow.
    if any((sharding := jax.typeof(rows).sharding).spec):
        rows = jax.sharding.reshard(rows, sharding.update(spec=PartitionSpec()))
    return rows.ravel()


def ratio(part: Array, whole: Array) -> Array:
    """`part / whole` for a whole that is a count, and 0 if that is 0."""
    return part / jnp.maximum(whole, 1)
