"""The stack: a linear map from the classifiers' outputs, added to the merged log-probabilities."""

import copy
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ctmc_jax._ensemble.combine import Combination
from ctmc_jax._ensemble.coverage import Coverage
from ctmc_jax._ensemble.fits.fit_objective import Measured, Objective, Rows, log_losses
from ctmc_jax._ensemble.inputs import Inputs
from ctmc_jax._ensemble.masses import Masses
from ctmc_jax._ensemble.rules import pooling
from ctmc_jax._ensemble.sets.sharing import shared_outputs
from ctmc_jax._linalg import first_axis_last, last_axis_first

Stack = Float[Array, "2 columns classes"]

# Stored fits depend on these two. The floor keeps a probability of 0 finite, and the unit brings
# the logarithms to the size of the probabilities, with which they share one penalty.
_LOWEST_LOG = -20.0
_LOG_UNIT = 10.0
# L-BFGS and the folds keep some 60 copies of the stack, in float64.
_MOST_ENTRIES = 10_000_000


def check_stack_size(coverage: Coverage) -> None:
    """Refuses a stack that would not fit in memory."""
    columns, classes = sum(map(len, coverage.domains)), coverage.num_classes
    if (entries := 2 * columns * classes) > _MOST_ENTRIES:
        raise ValueError(
            f"A stack from {columns:,} columns to {classes:,} classes has {entries:,} entries, "
            f"past the limit of {_MOST_ENTRIES:,}. Fit without it."
        )


def stacked(inputs: Inputs, result: Combination, stack: Stack) -> Combination:
    """The result of merging `inputs`, with the stack added. The statuses stay as they are."""
    merged = _add_stack(inputs, result.log_probs, result.status, stack)
    result = copy.copy(result)  # Unlike `dataclasses.replace`, this keeps the statuses' causes.
    vars(result).update(merged._asdict())
    return result


def stack_objective(
    inputs: Inputs, result: Combination, labels: Int[np.ndarray, "*batch"]
) -> Objective:
    """The loss by the flattened stack. It is convex, and needs no further solve."""
    features = _features(inputs)
    zeros = np.zeros(2 * features.shape[-1] * result.log_probs.shape[-1])
    function = functools.partial(_measure, result.log_probs, features, labels)
    return Objective(function, labels.shape, guess=zeros, bound=zeros + np.inf, curvature=zeros)


@jax.jit
def _add_stack(inputs: Inputs, log_probs: Array, status: Array, stack: Stack) -> Any:
    scores = last_axis_first(_scores(log_probs, _features(inputs), stack))
    outputs = shared_outputs(inputs)
    return pooling.normalised(outputs, Masses(None, scores), status)


@jax.jit
def _features(inputs: Inputs) -> Float[Array, "*batch 2 columns"]:
    """Each column's probability and centred logarithm, or 0 where it takes no part in the row."""
    outputs, owner = inputs.classifier_outputs(), inputs.layout.column_classifier
    active = outputs.weights.spread(owner).only(outputs.covered).positive
    probs = jnp.where(active, outputs.probs.value(), 0)
    active = jnp.broadcast_to(active, probs.shape)
    logs = jnp.where(active, jnp.maximum(outputs.probs.logarithm(), _LOWEST_LOG), 0)
    means = owner.sum(logs) / jnp.maximum(owner.sum(active.astype(logs.dtype)), 1)
    centred = jnp.where(active, logs - owner.spread(means), 0) / _LOG_UNIT
    return jnp.stack(first_axis_last([probs, centred]), -2)


def _scores(log_probs: Array, features: Array, stack: Stack) -> Float[Array, "*batch classes"]:
    added = jnp.tensordot(features, stack.astype(features.dtype), 2, precision="highest")
    return jnp.where(jnp.isnan(log_probs), 0, log_probs) + added


@jax.jit
def _measure(
    log_probs: Array, features: Array, labels: Array, unknowns: Array, rows: Rows
) -> Measured:
    def total(unknowns: Array) -> tuple[Array, Array]:
        scores = _scores(log_probs, features, unknowns.reshape(*features.shape[-2:], -1))
        return log_losses(jax.nn.log_softmax(scores), labels, rows)

    gradient, losses = jax.grad(total, has_aux=True)(unknowns)
    return Measured(losses, gradient)
