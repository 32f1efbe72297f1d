"""Learns each classifier's weight, temperature and biases from validation outputs."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from ctmc_jax._ensemble.combine import Outputs
from ctmc_jax._ensemble.coverage import Coverage
from ctmc_jax._ensemble.fitted import Fit, combine_fitted
from ctmc_jax._ensemble.indices import read_labels
from ctmc_jax._ensemble.inputs import Inputs, plain_arguments, read_columns, read_inputs
from ctmc_jax._ensemble.layouts import split_columns
from ctmc_jax._ensemble.offsets import shifted
from ctmc_jax._ensemble.rules import RULES

_MAX_STEPS = 500
# Bounds on the unknowns. They keep the line search, and an unregularised fit, within float32.
_LOG_WEIGHT_BOUND = 30.0
_LOG_TEMPERATURE_BOUND = 10.0
_BIAS_BOUND = 100.0


def fit(
    coverage: Coverage,
    labels: Any,
    *,
    logits: Outputs | None = None,
    probs: Outputs | None = None,
    rule: str = "ctmc",
    weights: ArrayLike | None = None,
    initial: ArrayLike | None = None,
    regularisation: float = 1.0,
    covered: Outputs | None = None,
    bias: bool | Outputs | None = None,
) -> Fit:
    """Learns a weight and a temperature for each classifier from labelled validation rows.

    With π the merged distribution, L-BFGS adjusts the weights w and the temperatures T to
    minimise::

        −Σ_rows log π(label) + regularisation · Σ_k (log² w_k + log² T_k) / 2

    The penalty pulls towards the plain rule, w = T = 1, and matters less as the rows grow in
    number. The result is a local minimum, and is never worse than the plain rule on these rows.
    With `bias`, each column's bias b is learnt too, and (b − start)² joins the sum in the penalty.

    A row is left out if its label is −1, if it is invalid, or if the rule gives its label a
    probability of exactly 0, which no weight or temperature can change. So is a row whose label no
    classifier knows.

    This function cannot be called under `jit`. Calls with the same coverage, rule and shapes share
    one compilation.

    Args:
        coverage: The classes of each classifier.
        labels: Each validation row's class, as for `score`.
        logits: The classifiers' outputs, as for `combine`, on rows that they were not trained on.
        probs: Their probabilities, instead.
        rule: Any rule but `"vote"` and `"trace"`, which see only hard labels.
        weights: Fixed `[..., K]` factors of the fitted weights: 0 where a classifier lacks a row.
        initial: As for `combine`.
        regularisation: The strength of the penalty, 0 or more.
        covered: As for `combine`.
        bias: `True` learns a bias for each column, from a start of 0. For another start, such as
            `-log(class counts)`, give values laid out like one row of `logits`. The plain rule
            then includes that start.

    Returns:
        A `Fit`, whose `combine` applies it to new outputs.

    Example:
        A classifier always says "cat" with odds of 9 to 1, but is right only 3 times in 4. A
        temperature of 2 takes the square root of its odds.

        >>> import numpy as np
        >>> import ctmc_jax as cj
        >>> coverage = cj.Coverage([["cat", "dog"]])
        >>> logits = [np.log([[9, 1]] * 4)]
        >>> labels = ["cat", "cat", "cat", "dog"]
        >>> fitted = cj.fit(coverage, labels, logits=logits, regularisation=0)
        >>> print(fitted.temperature.round(1), fitted.combine(logits=logits).probs[0].round(2))
        [2.] [0.75 0.25]
    """
    if logits is None and probs is None:
        raise TypeError("Give logits or probs. For hard labels, weigh by `reliability` instead.")
    if rule in RULES and RULES[rule].hard:
        raise ValueError(
            f"The {rule} rule sees only hard labels, so it has no log loss to fit. Fit another "
            "rule, or weigh by `reliability`."
        )
    if not 0 <= regularisation < np.inf:
        raise ValueError(f"regularisation must be finite and 0 or more, but is {regularisation}.")
    given: dict[str, Any] = {
        "logits": logits,
        "probs": probs,
        "weights": weights,
        "initial": initial,
        "covered": covered,
    }
    flag = bias is None or isinstance(bias, bool | np.bool_)
    given = plain_arguments(coverage, given | {"labels": labels, "bias": None if flag else bias})
    labels, start = given.pop("labels"), given.pop("bias")
    if flag and bias:
        start = np.zeros(sum(map(len, coverage.domains)))
    inputs = read_inputs(coverage, **given)
    labels = read_labels(labels, inputs.batch, coverage.num_classes, coverage.classes)
    given, start = jax.tree.map(_on_device, given), _read_start(coverage, start)
    # The unknowns are log w, log T and the biases' departures from their start, if they have one.
    count, biases = coverage.num_classifiers, 0 if start is None else len(start)

    def parameters(unknowns: np.ndarray) -> tuple[Any, ...]:
        factors, temperature = np.exp(unknowns[: 2 * count]).reshape(2, count).astype(inputs.dtype)
        bias = None if start is None else (start + unknowns[2 * count :]).astype(inputs.dtype)
        return factors, temperature, bias

    # Not under `jit`, which would narrow float64 probabilities. `combine` compiles what is costly.
    @functools.partial(jax.grad, has_aux=True)
    def differentiate(values: tuple[Array, Array, Array | None]) -> tuple[Array, Array]:
        return _losses(combine_fitted(coverage, rule, *values, **given).log_probs, labels)

    def measure(unknowns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = parameters(unknowns)
        by_value, losses = differentiate(values)
        gradient = np.concatenate(jax.tree.leaves(by_value), dtype=np.float64)
        gradient[: 2 * count] *= np.concatenate(values[:2])
        # In float64, so that the line search sees small gains in their sum.
        return np.asarray(losses, np.float64), gradient

    plain = np.zeros(2 * count + biases)
    plain_losses, _ = measure(plain)
    used = np.isfinite(plain_losses) & (np.asarray(labels) >= 0)
    if not used.any():
        raise ValueError(
            "No row can be fitted: each is unlabelled or invalid, or gives its label a probability "
            "of 0. Call combine(...).check() on these outputs to see why."
        )

    def objective(unknowns: np.ndarray) -> tuple[float, np.ndarray]:
        losses, gradient = measure(unknowns)
        penalty = regularisation * unknowns @ unknowns / 2
        return losses[used].sum() + penalty, gradient + regularisation * unknowns

    bounds = _LOG_WEIGHT_BOUND, _LOG_TEMPERATURE_BOUND, _BIAS_BOUND
    bound = np.repeat(bounds, [count, count, biases])
    # A saturated softmax has no gradient by its temperature. So each temperature starts at its
    # classifier's typical gap between logits, where the softmax is not saturated.
    lowest, best = _minimise(objective, np.pad(_log_margins(inputs), (count, biases)), bound)
    if not lowest <= plain_losses[used].sum():
        _, best = _minimise(objective, plain, bound)
    fitted_weights, temperature, fitted_bias = jax.tree.map(jnp.asarray, parameters(best))
    return Fit(
        coverage=coverage,
        rule=rule,
        weights=fitted_weights,
        temperature=temperature,
        rows=int(used.sum()),
        log_loss=float(measure(best)[0][used].mean()),
        plain_log_loss=float(plain_losses[used].mean()),
        bias=fitted_bias,
    )


def _read_start(coverage: Coverage, bias: Any) -> Float[np.ndarray, " columns"] | None:
    """The biases from which a fit starts, or `None` if it learns none."""
    if not (parts := read_columns(coverage, "bias", bias)):
        return None
    if batched := [part.shape for part in parts if part.ndim > 1]:
        raise ValueError(
            f"bias has shape {batched[0]}, but a fit learns one bias for each column, which all "
            "the rows share. Give one row of values, or True."
        )
    start = np.concatenate(parts, dtype=np.float64)
    if (stray := start[~(start < np.inf)]).size:
        raise ValueError(
            f"bias holds {stray[0]}, but must be finite, or −inf to rule a class out. If it is "
            "-log(class counts), add 1 to the counts."
        )
    return shifted(start, list(map(len, coverage.domains)))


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


def _minimise(
    objective: Callable, start: np.ndarray, bound: np.ndarray
) -> tuple[float, np.ndarray]:
    # SciPy's optimisers are slow to import.
    from scipy.optimize import Bounds, minimize

    found = minimize(
        objective,
        start.clip(-bound, bound),
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(-bound, bound),
        options={"maxiter": _MAX_STEPS, "ftol": 1e-7},
    )
    if found.nit >= _MAX_STEPS:
        warnings.warn(f"fit was still improving after {_MAX_STEPS} steps.", stacklevel=3)
    return found.fun, found.x


@jax.jit
def _losses(log_probs: Array, labels: Array) -> tuple[Float[Array, ""], Float[Array, "*batch"]]:
    """The sum of the finite losses, and each row's."""
    chosen = jax.nn.one_hot(labels, log_probs.shape[-1], dtype=bool)
    losses = -jnp.where(chosen, log_probs, 0).sum(-1)
    return jnp.where(jnp.isfinite(losses), losses, 0).sum(), losses


def _on_device(leaf: Any) -> Any:
    movable = isinstance(leaf, np.ndarray) and leaf.dtype != np.float64
    return jnp.asarray(leaf) if movable else leaf
