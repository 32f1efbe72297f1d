"""The log loss of an ensemble by its classifiers' weights, temperatures and biases."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ctmc_jax._ensemble.combine import Combination, combine_inputs
from ctmc_jax._ensemble.fits.fit_objective import Measured, Objective, Rows, log_losses
from ctmc_jax._ensemble.inputs import Inputs
from ctmc_jax._ensemble.layouts import split_columns
from ctmc_jax._linalg import Scaled

# Bounds on the unknowns. They keep the line search, and an unregularised fit, within float32.
_LOG_WEIGHT_BOUND = 30.0
_LOG_TEMPERATURE_BOUND = 10.0
_BIAS_BOUND = 100.0
# The most that one row adds. An outlier would otherwise shrink an unknown's steps to nothing.
_LARGEST_CURVATURE = 25.0


def settings_objective(inputs: Inputs, rule: str, labels: Int[np.ndarray, "*batch"]) -> Objective:
    """The loss by log w, log T and, if `inputs` have biases, the departures from those."""
    count, biases = inputs.coverage.num_classifiers, sum(x.shape[-1] for x in inputs.bias)
    bounds = _LOG_WEIGHT_BOUND, _LOG_TEMPERATURE_BOUND, _BIAS_BOUND
    bound = np.repeat(bounds, [count, count, biases])
    # A saturated softmax has no gradient by its temperature. So each temperature is guessed to be
    # its classifier's typical gap between logits, where the softmax is not saturated.
    guess = np.pad(_log_margins(inputs), (count, biases)).clip(-bound, bound)
    measure = functools.partial(_measure, jax.device_put(inputs), rule, labels)
    curvature = np.array(measure(guess, np.asarray(labels >= 0))[1], float)
    # The loss ignores what the log-weights share, and what one classifier's biases share. Steps of
    # one scale keep that at 0, where the penalty wants it but would be slow to bring it back.
    by_bias = split_columns(inputs.coverage, curvature[2 * count :]) if biases else []
    for group in curvature[:count], *by_bias:
        group[:] = group.mean()
    return Objective(lambda *given: measure(*given)[0], labels.shape, guess, bound, curvature)


def split_settings(inputs: Inputs, unknowns: Any) -> tuple[Array, Array, Array]:
    """The weights, the temperatures and the biases' departures, along the last axis."""
    count = inputs.coverage.num_classifiers
    parts = jnp.split(jnp.asarray(unknowns, inputs.dtype), [count, 2 * count], -1)
    return jnp.exp(parts[0]), jnp.exp(parts[1]), parts[2]


@functools.partial(jax.jit, static_argnames="rule")
def merge_under(inputs: Inputs, rule: str, unknowns: Any) -> tuple[Inputs, Combination]:
    """The inputs under those settings, and their result. Their own weights stay, as factors."""

    def whole(array: Any) -> Array:
        return jnp.broadcast_to(array, (*batch, array.shape[-1]))

    batch = inputs.batch
    weights, temperature, departure = split_settings(inputs, whole(unknowns))
    fixed = inputs.weights.broadcast(batch, inputs.dtype) if inputs.weights else Scaled(1)
    inputs = dataclasses.replace(
        inputs,
        weights=Scaled(fixed.factor * weights, fixed.log),
        temperature=temperature,
        bias=[whole(start) + departure for start in inputs.bias],
    )
    return inputs, combine_inputs(inputs, rule)


@functools.partial(jax.jit, static_argnames="rule")
def _measure(
    inputs: Inputs, rule: str, labels: Array, unknowns: Array, rows: Rows
) -> tuple[Measured, Float[Array, " unknowns"]]:
    """Also gives the mean square of the rows' gradients, which estimates the curvature."""

    def total(by_row: Array) -> tuple[Array, Array]:
        _, result = merge_under(inputs, rule, by_row)
        return log_losses(result.log_probs, labels, rows)

    by_row = jnp.broadcast_to(unknowns, (*labels.shape, len(unknowns)))
    gradients, losses = jax.grad(total, has_aux=True)(by_row)
    gradients = gradients.reshape(-1, len(unknowns))
    return Measured(losses, gradients.sum(0)), jnp.square(gradients).clip(
        max=_LARGEST_CURVATURE
    ).mean(0)


def _log_margins(inputs: Inputs) -> Float[np.ndarray, " classifiers"]:
    """For each classifier, the median logarithm of the gap between its two top logits."""

    def joined(parts: list[Any]) -> np.ndarray:
        batch = inputs.batch
        return np.concatenate([np.broadcast_to(x, (*batch, x.shape[-1])) for x in parts], -1)

    outputs, coverage = inputs.outputs, inputs.coverage
    logits = np.zeros(sum(map(len, coverage.domains)), inputs.dtype)
    medians = np.zeros(coverage.num_classifiers)
    with np.errstate(all="ignore"):
        if outputs[0].factor is not None:
            logits = np.log(joined([np.asarray(part.factor, float) for part in outputs]))
        if outputs[0].log is not None:
            logits = logits + joined([np.asarray(part.log, float) for part in outputs])
        if inputs.covered:
            logits = np.where(joined(inputs.covered), logits, -np.inf)
        for k, own in enumerate(split_columns(coverage, logits)):
            margins = np.log(np.diff(np.sort(own)[..., -2:]))
            if (finite := margins[np.isfinite(margins)]).size:
                medians[k] = np.median(finite)
    return medians
