"""Measures each classifier alone, on the rows of its own classes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from ctmc_jax._base.arguments import read_where
from ctmc_jax._ensemble.combine import Outputs
from ctmc_jax._ensemble.coverage import Coverage
from ctmc_jax._ensemble.evaluation.scoring import nan_if_out_of_range, ratio
from ctmc_jax._ensemble.indices import read_labels
from ctmc_jax._ensemble.inputs import Inputs, plain_arguments, read_inputs
from ctmc_jax._ensemble.softmax import constant
from ctmc_jax._linalg import Groups, last_axis_first

_AVERAGES = ("macro", "micro", "weighted")


def reliability(
    coverage: Coverage,
    labels: Any,
    *,
    logits: Outputs | None = None,
    probs: Outputs | None = None,
    choices: Outputs | None = None,
    average: str = "macro",
    where: ArrayLike | None = None,
    covered: Outputs | None = None,
) -> Float[Array, " classifiers"]:
    """Computes each classifier's F1 score on the rows of its own classes, to use as its weight.

    For each class of a classifier, from its true positives, false positives and false negatives::

        F1 = 2 TP / (2 TP + FP + FN)

    With these weights, the `mean` rule is the Self-Weighted Ensemble (Park, Lee and Park, 2021),
    and the `ctmc` rule extends that to specialists. An illegal output, such as NaN, counts as
    wrong. A classifier with no rows of its classes gets 0. A set or a rest counts as one class.

    Args:
        coverage: The classes of each classifier.
        labels: Each validation row's class, as for `score`.
        logits: The classifiers' outputs on those rows, as for `combine`.
        probs: Their probabilities, instead.
        choices: Their hard labels, instead.
        average: `"macro"` weighs alike the classes that occur among a classifier's labels or
            predictions, `"weighted"` weighs them by their rows, and `"micro"` is the accuracy.
        where: `[..., K]`, which rows count for each classifier.
        covered: As for `combine`. A classifier is judged only on rows where it covers the label.

    Returns:
        `[K]`, ready to pass to `combine` as `weights`.

    Example:
        The second classifier is not judged on the row of class 0, and gets one of two right.

        >>> import ctmc_jax as cj
        >>> coverage = cj.Coverage([[0, 1], [1, 2]])
        >>> choices = [[0, 1, 1], [0, 0, 0]]
        >>> print(cj.reliability(coverage, [0, 1, 2], choices=choices, average="micro"))
        [1.  0.5]
    """
    if average not in _AVERAGES:
        raise ValueError(f"Unknown average {average!r}. Use one of {', '.join(_AVERAGES)}.")
    given = {"logits": logits, "probs": probs, "choices": choices, "covered": covered}
    plain = plain_arguments(coverage, given | {"labels": labels, "where": where})
    labels, where = plain.pop("labels"), plain.pop("where")
    inputs = read_inputs(coverage, **plain)
    labels = read_labels(labels, inputs.batch, coverage.num_classes, coverage.classes)
    where = read_where(where, (*inputs.batch, coverage.num_classifiers))
    return _reliability(inputs, labels, where, average)


@functools.partial(jax.jit, static_argnames="average")
def _reliability(inputs: Inputs, labels: Array, where: Array, average: str) -> Array:
    layout, dtype, outputs = inputs.layout, inputs.dtype, inputs.classifier_outputs(hard=True)
    owner = layout.column_classifier
    labels = jnp.where(where, jnp.broadcast_to(labels[..., None], (*inputs.batch, owner.count)), -1)
    coverage, by_classifier = inputs.coverage, last_axis_first(labels)
    entries = Groups.of_sizes(np.array(list(map(len, coverage._indices)))).spread(by_classifier)
    true = entries == constant(np.concatenate(coverage._indices), entries)
    sizes = np.concatenate([np.bincount(columns) for _, columns in coverage._entries])
    true = Groups.of_sizes(sizes).any(true)
    true = true if outputs.covered is None else true & outputs.covered
    picked = outputs.odds.positive & owner.spread(owner.any(true))
    support, picks, hits = (
        x.sum(range(1, x.ndim)).astype(dtype) for x in (true, picked, true & picked)
    )
    if average == "micro":
        f1 = ratio(2 * owner.sum(hits), owner.sum(support + picks))
    else:
        shares = support if average == "weighted" else (support + picks > 0).astype(dtype)
        f1 = ratio(owner.sum(shares * ratio(2 * hits, support + picks)), owner.sum(shares))
    return nan_if_out_of_range(f1, labels, inputs.coverage.num_classes)
