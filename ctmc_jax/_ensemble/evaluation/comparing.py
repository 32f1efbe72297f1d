"""Scores several rules on the same rows, with intervals from a paired bootstrap."""

import dataclasses
import functools
import numbers
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from ctmc_jax._base.status import Status
from ctmc_jax._ensemble.combine import Outputs, combine
from ctmc_jax._ensemble.coverage import Coverage
from ctmc_jax._ensemble.evaluation.scoring import RowScores, Scores, score_rows, summarise
from ctmc_jax._ensemble.fits.fitted import Fit
from ctmc_jax._ensemble.indices import LEFT_OUT, read_labels
from ctmc_jax._ensemble.inputs import plain_arguments, read_inputs
from ctmc_jax._ensemble.rules import RULES

MAX_RESAMPLES = 1_000_000


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of `compare`, which has an example. `comparison_table` shows it as a table.

    Each dictionary is keyed by the name of a rule.

    Attributes:
        rules: The names of the rules, in order. The first is the baseline.
        rows: How many rows were scored.
        level: The confidence level of the intervals.
        scores: Each rule's `Scores`.
        intervals: A pair of `Scores` for each rule: the low and the high ends of the intervals.
        differences: Such a pair for the rule's scores minus the baseline's, on the same resamples.
            Where both losses are infinite, their difference is NaN.
        statuses: For each rule, how many rows had each status, indexed by `Status`.
    """

    rules: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    rows: int = dataclasses.field(metadata={"static": True})
    level: float = dataclasses.field(metadata={"static": True})
    scores: dict[str, Scores]
    intervals: dict[str, tuple[Scores, Scores]]
    differences: dict[str, tuple[Scores, Scores]]
    statuses: dict[str, Int[np.ndarray, " statuses"]]


def compare(
    coverage: Coverage,
    labels: Any,
    *,
    logits: Outputs | None = None,
    probs: Outputs | None = None,
    choices: Outputs | None = None,
    rules: Iterable[str] | None = None,
    weights: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    initial: ArrayLike | None = None,
    fitted: Fit | None = None,
    resamples: int = 1000,
    level: float = 0.95,
    seed: int = 0,
    covered: Outputs | None = None,
    bias: Outputs | None = None,
) -> Comparison:
    """Scores several rules on the same labelled rows, with bootstrap confidence intervals.

    It runs `combine` and `score` for each rule. Then it draws resamples of the rows, with
    replacement, and takes each interval from the percentiles of their scores.

    Every rule is scored on the same resamples. So the interval of a difference is often far
    narrower than those of the two scores, and it is the one that says whether two rules differ.
    This function cannot be called under `jit`.

    Args:
        coverage: The classes of each classifier.
        labels: Each row's class, as for `score`. One that no classifier knows counts as wrong.
        logits: The classifiers' outputs, as for `combine`.
        probs: Their probabilities, instead.
        choices: Their hard labels, instead.
        rules: By default all of them, with `"ctmc"` first. The first is the baseline.
        weights: As for `combine`, and the same for every rule.
        temperature: As for `combine`, and the same for every rule.
        initial: As for `combine`, and the same for every rule.
        fitted: A fit for this coverage, made on other rows. It is scored last, as `"fitted ctmc"`
            or the like, at its own temperature and bias, with its weights multiplied by `weights`.
        resamples: How many resamples to draw, up to a million.
        level: The share of the resamples that an interval holds.
        seed: Chooses the resamples.
        covered: As for `combine`, and the same for every rule and for the fit.
        bias: As for `combine`, and the same for every rule.

    Returns:
        A `Comparison`.

    Example:
        `ctmc` has the lower loss on these two rows, but the interval of the difference holds 0.

        >>> import ctmc_jax as cj
        >>> coverage = cj.Coverage([["cat", "dog", "fox"], ["dog", "fox", "owl"]])
        >>> probs = [[[0.7, 0.1, 0.2], [0.1, 0.1, 0.8]], [[0.2, 0.4, 0.4], [0.1, 0.8, 0.1]]]
        >>> labels = ["cat", "fox"]
        >>> comparison = cj.compare(coverage, labels, probs=probs, rules=["ctmc", "mean"])
        >>> [f"{comparison.scores[rule].log_loss:.2f}" for rule in comparison.rules]
        ['0.43', '0.64']
        >>> low, high = comparison.differences["mean"]
        >>> print(f"{low.log_loss:+.2f} to {high.log_loss:+.2f}")
        -0.10 to +0.51
    """
    rules = _read_rules(rules)
    if not isinstance(resamples, numbers.Integral) or not 1 <= int(resamples) <= MAX_RESAMPLES:
        raise ValueError(f"resamples must be a count of 1 to {MAX_RESAMPLES:,}, not {resamples!r}.")
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, but is {level}.")
    given: dict[str, Any] = {"logits": logits, "probs": probs, "choices": choices}
    given |= {"weights": weights, "temperature": temperature, "initial": initial}
    given = plain_arguments(coverage, given | {"covered": covered, "bias": bias, "labels": labels})
    labels = given.pop("labels")
    batch = read_inputs(coverage, **given).batch
    labels = read_labels(labels, batch, coverage.num_classes, coverage.classes)
    rows = np.flatnonzero(np.asarray(labels) != LEFT_OUT)
    if not len(rows):
        raise ValueError("There is no labelled row to compare the rules on.")

    methods = {rule: functools.partial(combine, coverage, rule=rule, **given) for rule in rules}
    if fitted is not None:
        _check_fitted(fitted, coverage, choices)
        shared = {
            name: given[name] for name in ("logits", "probs", "weights", "initial", "covered")
        }
        methods[f"fitted {fitted.rule}"] = functools.partial(fitted.combine, **shared)

    scores, intervals, differences, statuses = {}, {}, {}, {}
    samples: dict[str, Scores] = {}
    for rule, method in methods.items():
        result = method()
        measured = jax.tree.map(lambda x: np.asarray(x)[rows], score_rows(result, labels))
        statuses[rule] = np.bincount(np.ravel(result.status)[rows], minlength=len(Status))
        del result
        drawn = _bootstrap(measured, seed, int(resamples), coverage.num_classes)
        scores[rule], samples[rule] = jax.device_get(drawn)
        intervals[rule] = _interval(samples[rule], level)
        with np.errstate(invalid="ignore"):
            gaps = jax.tree.map(np.subtract, samples[rule], samples[rules[0]])
        differences[rule] = _interval(gaps, level)
    return Comparison(tuple(methods), len(rows), level, scores, intervals, differences, statuses)


def _read_rules(given: Iterable[str] | None) -> tuple[str, ...]:
    if isinstance(given, str):
        raise TypeError(f"rules must list the rules, such as [{given!r}], but is one string.")
    rules = tuple(dict.fromkeys(RULES if given is None else given))
    if unknown := [rule for rule in rules if rule not in RULES]:
        raise ValueError(f"Unknown rule {unknown[0]!r}. Use some of {', '.join(RULES)}.")
    if not rules:
        raise ValueError(f"rules is empty. Use some of {', '.join(RULES)}.")
    return rules


def _check_fitted(fitted: Fit, coverage: Coverage, choices: Outputs | None) -> None:
    if choices is not None:
        raise TypeError("A fit applies to logits or probs, but got choices. Leave out `fitted`.")
    if fitted.coverage != coverage:
        raise ValueError(
            f"The fit is for {fitted.coverage}, which differs from the {coverage} to compare. "
            "Fit these classifiers."
        )


@functools.partial(jax.jit, static_argnames=("resamples", "num_classes"))
def _bootstrap(
    measured: RowScores, seed: int, resamples: int, num_classes: int
) -> tuple[Scores, Scores]:
    """The scores of the rows, and those of each resample."""
    rows = len(measured.label)

    def resample(key: Array) -> Scores:
        drawn = jax.random.randint(key, (rows,), 0, rows)
        return summarise(measured, jnp.bincount(drawn, length=rows), num_classes)

    keys = jax.random.split(jax.random.key(seed), resamples)
    return summarise(measured, jnp.ones(rows, int), num_classes), jax.lax.map(resample, keys)


def _interval(samples: Scores, level: float) -> tuple[Scores, Scores]:
    def end(values: Float[np.ndarray, " resamples"], quantile: float) -> Any:
        # Interpolating beside an infinite loss would give NaN.
        return np.quantile(values, quantile, method="nearest")

    low = jax.tree.map(lambda values: end(values, (1 - level) / 2), samples)
    return low, jax.tree.map(lambda values: end(values, (1 + level) / 2), samples)
