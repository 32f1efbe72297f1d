"""Learns each classifier's weight, temperature and biases, and a stack, from validation outputs."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float

from ctmc_jax._ensemble.combine import Outputs
from ctmc_jax._ensemble.coverage import Coverage
from ctmc_jax._ensemble.fits.cross_validation import Trial, cross_validate, deal_folds
from ctmc_jax._ensemble.fits.fit_objective import Objective, Rows, Unknowns, penalised
from ctmc_jax._ensemble.fits.fit_settings import merge_under, settings_objective, split_settings
from ctmc_jax._ensemble.fits.fitted import Fit
from ctmc_jax._ensemble.fits.stacking import check_stack_size, stack_objective
from ctmc_jax._ensemble.indices import read_labels
from ctmc_jax._ensemble.inputs import plain_arguments, read_columns, read_inputs
from ctmc_jax._ensemble.offsets import shifted
from ctmc_jax._ensemble.rules import RULES
from ctmc_jax._linalg import masks

# Weak first: a strong penalty would draw an overconfident classifier's temperature to where its
# softmax is saturated, and later fits could not leave. The stack's loss is convex, and is quicker
# to minimise the other way round.
_PENALTIES = 1 / 4, 1, 4, 16, 64
_STACK_PENALTIES = 27, 9, 3, 1, 1 / 3, 1 / 9, 1 / 27
_TOLERANCE = 1e-7


def fit(
    coverage: Coverage,
    labels: Any,
    *,
    logits: Outputs | None = None,
    probs: Outputs | None = None,
    rule: str = "ctmc",
    weights: ArrayLike | None = None,
    initial: ArrayLike | None = None,
    regularisation: float | None = None,
    covered: Outputs | None = None,
    bias: bool | Outputs | None = None,
    stack: bool = False,
) -> Fit:
    """Learns a weight and a temperature for each classifier from labelled validation rows.

    With π the merged distribution, L-BFGS finds weights w and temperatures T at a local minimum
    of::

        −Σ_rows log π(label) + regularisation · Σ_k (log² w_k + log² T_k) / 2

    The penalty pulls towards the plain rule, w = T = 1. With `bias`, each column's bias b is learnt
    too, and (b − start)² joins the sum in the penalty.

    Five-fold cross-validation chooses `regularisation`, from 1/4 to 64. The plain rule is kept
    unless the held-out rows' total loss falls by 3 nats more than the standard error of that fall.

    With `stack`, a second step learns matrices A and B, and the fitted distribution is::

        softmax(log π + p A + z B)

    Here p joins the classifiers' probabilities, after their temperatures and biases, and z is
    max(log p, −20) / 10, less its mean over each classifier. Both are 0 where a classifier is off
    or does not cover the class. A and B have their own penalty, chosen in the same way, and stay 0
    unless they clearly gain. w, T and b change only if they clearly gain over a stack alone.

    A row is left out if its label is −1, if it is invalid, or if the rule gives its label a
    probability of exactly 0, which no fit can change. So is a row whose label no classifier knows.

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
        regularisation: The strength of every penalty, 0 or more. If it is given, nothing is
            cross-validated.
        covered: As for `combine`.
        bias: `True` learns a bias for each column, from a start of 0. For another start, such as
            `-log(class counts)`, give values laid out like one row of `logits`. The plain rule
            then includes that start.
        stack: Whether to learn A and B. They can use what a classifier says about classes that it
            does not know, such as that it calls every wolf a dog.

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
    if regularisation is not None and not 0 <= regularisation < np.inf:
        raise ValueError(f"regularisation must be finite and 0 or more, but is {regularisation}.")
    given: dict[str, Any] = {"logits": logits, "probs": probs, "weights": weights}
    given |= {"initial": initial, "covered": covered}
    flag = bias is None or isinstance(bias, bool | np.bool_)
    given = plain_arguments(coverage, given | {"labels": labels, "bias": None if flag else bias})
    labels, start = given.pop("labels"), given.pop("bias")
    if flag and bias:
        start = np.zeros(sum(map(len, coverage.domains)))
    start = _read_start(coverage, start)
    inputs = read_inputs(coverage, **given, bias=start, remainders=False)  # A bias is learnt.
    labels = np.asarray(read_labels(labels, inputs.batch, coverage.num_classes, coverage.classes))
    if stack:
        check_stack_size(coverage)

    objective = settings_objective(inputs, rule, labels)
    plain, guessed = (objective.losses(x) for x in (objective.zeros, objective.guess))
    # A label behind a finite mask has a finite loss, but a probability of 0.
    possible = np.fmin(plain, guessed) < masks.resolution(inputs.dtype)
    used = np.isfinite(plain) & possible & (labels >= 0)
    if not used.any():
        raise ValueError(
            "No row can be fitted: each is unlabelled or invalid, or gives its label a probability "
            "of 0. Call combine(...).check() on these outputs to see why."
        )

    def stacked_on(settings: Unknowns) -> Objective:
        settled, result = merge_under(inputs, rule, settings)
        return stack_objective(settled, result, labels)

    trial = stack_trial = fitted_stack = None
    if regularisation is None:
        folds = deal_folds(labels, used)
        trial = cross_validate([objective] * len(folds), folds, _PENALTIES, plain[used])
        if stack:
            trial, stack_trial = _cross_validate_stack(stacked_on, folds, trial, plain[used])
    settings, losses = _fit_on_all(objective, used, regularisation, trial)
    if stack:
        flat, losses = _fit_on_all(stacked_on(settings), used, regularisation, stack_trial)
        fitted_stack = jnp.asarray(flat.reshape(2, -1, coverage.num_classes), inputs.dtype)

    held_out = stack_trial or trial
    fitted_weights, temperature, departure = split_settings(inputs, settings)
    return Fit(
        coverage=coverage,
        rule=rule,
        weights=fitted_weights,
        temperature=temperature,
        rows=int(used.sum()),
        log_loss=float(losses[used].mean()),
        plain_log_loss=float(plain[used].mean()),
        bias=None if start is None else jnp.asarray(start + np.asarray(departure), inputs.dtype),
        held_out_log_loss=float(held_out.losses.mean()) if held_out else None,
        stack=fitted_stack,
    )


def _cross_validate_stack(
    stacked_on: Callable[[Unknowns], Objective],
    folds: list[Rows],
    settings: Trial,
    plain: Float[np.ndarray, " used"],
) -> tuple[Trial, Trial]:
    """The trials to keep for the settings and for the stack on them.

    Settings that suit the rule alone may silence a classifier whose mistakes a stack could use. So
    they too must clearly gain over a stack on the plain rule.
    """
    zeros = np.zeros_like(settings.unknowns[0])
    alone = cross_validate([stacked_on(zeros)] * len(folds), folds, _STACK_PENALTIES, plain)
    if settings.penalty < np.inf:
        objectives = list(map(stacked_on, settings.unknowns))
        both = cross_validate(objectives, folds, _STACK_PENALTIES, settings.losses)
        if both.clearly_beats(alone):
            return settings, both
    return Trial(np.inf, [zeros] * len(folds), plain), alone


def _fit_on_all(
    objective: Objective, used: Rows, regularisation: Any, trial: Trial | None
) -> tuple[Unknowns, Float[np.ndarray, "*batch"]]:
    """The unknowns and the rows' losses, under the trial's penalty or else the given one."""
    penalty = trial.penalty if trial else regularisation
    unchanged = objective.losses(objective.zeros)
    if penalty == np.inf:
        return objective.zeros, unchanged
    unknowns, losses = objective.minimise(used, penalty, objective.guess, _TOLERANCE)
    if penalised(unknowns, losses[used], penalty) <= unchanged[used].sum():
        return unknowns, losses
    return objective.minimise(used, penalty, objective.zeros, _TOLERANCE)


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
