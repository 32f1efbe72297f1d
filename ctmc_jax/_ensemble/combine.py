"""Merges the outputs of classifiers that each know only some of the classes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar

import jax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from ctmc_jax._base.status import HasStatus, register_result, with_causes
from ctmc_jax._ensemble import diagnosis
from ctmc_jax._ensemble.coverage import Coverage
from ctmc_jax._ensemble.frames import with_rows
from ctmc_jax._ensemble.inputs import Inputs, read_inputs
from ctmc_jax._ensemble.rules import RULES, Rule
from ctmc_jax._ensemble.sets.sharing import merge_sets
from ctmc_jax._linalg import read_backend

Outputs = ArrayLike | Sequence[ArrayLike]


@register_result
@dataclasses.dataclass(frozen=True)
class Combination(HasStatus):
    """The result of `combine`: a distribution over the M classes for each row.

    The classes are in the order of `coverage.classes`.

    Attributes:
        probs: `[..., M]`, the probability of each class.
        log_probs: The logarithms of `probs`. They stay accurate where `probs` underflows to 0, so
            use them in a loss.
        prediction: `[...]`, the index of the top class, or −1 for an invalid row. A tie, to within
            rounding, goes to the smaller index.
        relevance: `[..., K]`, the sum of `probs` over each classifier's classes. It is the
            probability that the sample is of a class which that classifier knows.
        status: `[...]`, a `Status` for each row.
        classes: `coverage.classes`, by which `score` reads labels. It is static under `jit`.

    Example:
        >>> import ctmc_jax as cj
        >>> coverage = cj.Coverage([["cat", "dog", "fox"], ["dog", "fox", "owl"]])
        >>> result = cj.combine(coverage, probs=[[0.7, 0.1, 0.2], [0.2, 0.4, 0.4]]).check()
        >>> print(coverage.decode(result.prediction), result.relevance.round(2))
        cat [0.83 0.42]
    """

    probs: Float[Array, "*batch classes"]
    log_probs: Float[Array, "*batch classes"]
    prediction: Int[Array, "*batch"]
    relevance: Float[Array, "*batch classifiers"]
    status: Int[Array, "*batch"]
    classes: tuple[int | str, ...] | None = dataclasses.field(
        default=None, repr=False, metadata={"static": True}
    )
    # Whether the rows had labels. As static data, the labels would recompile for every batch.
    _had_rows: bool = dataclasses.field(default=False, repr=False, metadata={"static": True})

    _invalid: ClassVar[str] = (
        "NaN, +inf, a classifier whose logits are all -inf, a negative weight or probability, "
        "probabilities far from summing to 1, a temperature that is not positive, a choice out of "
        "range, no active classifier, or no start mass"
    )


def combine(
    coverage: Coverage,
    *,
    logits: Outputs | None = None,
    probs: Outputs | None = None,
    choices: Outputs | None = None,
    rule: str = "ctmc",
    weights: ArrayLike | None = None,
    log_weights: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    initial: ArrayLike | None = None,
    backend: str = "auto",
    covered: Outputs | None = None,
    bias: Outputs | None = None,
) -> Combination:
    """Merges the outputs of K classifiers into one distribution over all M classes.

    Classifier k has a weight w_k, and gives probabilities p_k over its own classes I_k. The default
    rule, `ctmc` (Li and Lin, IJCAI 2017), returns the stationary distribution of a chain on the
    classes, whose rate from i to j is::

        q_ij = Σ_k w_k p_k(j)        over the classifiers k that cover both i and j

    The other rules give class i a score, and normalise the scores. Below, d_i is the total weight
    of the classifiers that cover i, and sums and products run over those classifiers::

        trace           ctmc, with all of each classifier's probability on its top class
        vote            the total weight of the classifiers whose top class is i
        mean            Σ_k w_k p_k(i)
        m-mean          Σ_k w_k p_k(i) / d_i
        prod            Π_k p_k(i)^(w_k / W), where W is the weight of all the classifiers
        m-prod          Π_k p_k(i)^(w_k / d_i)
        cross-entropy   u_i, for the u that maximises Σ_i Σ_k w_k p_k(i) log(u_i / u(I_k))
        least-squares   exp(θ_i), where θ and s minimise Σ_i Σ_k w_k (θ_i − s_k − log p_k(i))²

    The last two follow Vongkulbhisal et al. (CVPR 2019). Like `ctmc` and `trace`, they need a
    connected coverage, or else `initial`. Where a row's classes fall into unlinked parts, all four
    report `NOT_UNIQUE`, and share the mass among the parts by `initial`.

    `cross-entropy` solves the chain repeatedly. It reports `NOT_CONVERGED` after 200 steps, or with
    the limit where zeros leave some u(I_k) at 0, so that there is no optimum. `least-squares` gives
    0 to a class that any active classifier rules out, as the products do, and fits the other
    classes without it. In float32, a logit 8,192 below its classifier's top rules its class out.

    A column that stands for a set of classes, or for `REST`, is first shared among its classes in
    the proportions that the other columns imply. Every rule then sees those shares, so `vote` and
    `trace` take the top class after sharing. What no classifier splits is shared by `initial`, and
    is `NOT_UNIQUE`. A column that is not `covered` is left out whole, and does not join the rest.

    Give exactly one of `logits`, `probs` and `choices`, as a list with an array for each classifier
    or as one array that joins them on the last axis. Leading axes are the batch, and broadcast, but
    to no more rows than the largest output has. A pandas frame's rows and columns are matched by
    label. The mask of a NumPy masked array acts as `covered`.

    Args:
        coverage: The classes of each classifier.
        logits: The classifiers' logits. A logit of −∞ rules its class out.
        probs: Probabilities. Each classifier's must sum to within 2% of 1, and are renormalised.
        choices: Hard labels: the column that each classifier picked, or its class as a string.
        rule: `"ctmc"`, or another of the rules above.
        weights: `[..., K]`, non-negative. A weight of 0 switches that classifier off for that row,
            whatever its outputs hold.
        log_weights: The logarithms of the weights, instead.
        temperature: `[..., K]` or a scalar, positive. It divides each classifier's logits.
        initial: `[..., M]`, the start distribution, uniform by default. It matters only where the
            chain has several closed classes, or nothing splits a set.
        backend: What solves the chain: `"native"`, a compiled kernel for CPUs, or `"xla"`, which
            runs anywhere. `"auto"` is the kernel where it can run. A named one never falls back,
            except that XLA always differentiates the vote, the means and the products.
        covered: A boolean mask, laid out like `logits`. Where it is false the classifier does not
            know that class in that row, and its output and bias there are ignored, NaN included.
            Each row gets the answer of its own smaller coverage, and a new mask compiles nothing.
        bias: Laid out like `logits`, and added to them after the temperature. It multiplies `probs`
            by its exponential. `-log(class counts)` undoes a classifier's label skew.

    Returns:
        A `Combination`.

    Example:
        The first classifier does not know owls, and the second does not know cats.

        >>> import ctmc_jax as cj
        >>> coverage = cj.Coverage([["cat", "dog", "fox"], ["dog", "fox", "owl"]])
        >>> result = cj.combine(coverage, probs=[[0.7, 0.1, 0.2], [0.2, 0.4, 0.4]])
        >>> print(*(f"{p:.3f}" for p in result.probs))  # (7, 1, 2, 2) / 12
        0.583 0.083 0.167 0.167
        >>> coverage.decode(result.prediction)
        'cat'
    """
    inputs = read_inputs(
        coverage,
        logits=logits,
        probs=probs,
        choices=choices,
        weights=weights,
        log_weights=log_weights,
        temperature=temperature,
        initial=initial,
        covered=covered,
        bias=bias,
    )
    result = combine_inputs(inputs, rule, backend)
    return with_rows(result, logits=logits, probs=probs, choices=choices)


def combine_inputs(inputs: Inputs, rule: str, backend: str = "auto") -> Combination:
    """`combine`, for arguments that `read_inputs` has read."""
    if rule not in RULES:
        raise ValueError(f"Unknown rule {rule!r}. Use one of {', '.join(RULES)}.")
    backend = read_backend(backend)
    if RULES[rule].chain and not inputs.initial and len(parts := inputs.coverage.components) > 1:
        raise ValueError(
            f"The coverage falls into {len(parts)} parts: no chain of classifiers links class "
            f"{parts[0][0]!r} to class {parts[1][0]!r}, so the {rule} rule cannot weigh them. Add "
            "a classifier that overlaps both. A coarse one will do: write a column that stands for "
            'several classes as a set, such as {"pug", "collie"}, and an "other" column as cj.REST.'
        )
    result = _combine(inputs, RULES[rule], backend)
    return with_causes(result, inputs, functools.partial(diagnosis.cause_of, inputs, rule))


@functools.partial(jax.jit, static_argnames=("rule", "backend"))
def _combine(inputs: Inputs, rule: Rule, backend: str) -> Combination:
    if inputs.coverage._has_sets:
        merged = merge_sets(inputs, rule, backend)
    else:
        merged = rule.merge(inputs.layout, inputs.evidence(), rule.hard, backend)
    return Combination(*merged, classes=inputs.coverage.classes)
