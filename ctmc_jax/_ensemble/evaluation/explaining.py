"""Splits the `ctmc` rule's answer into what each classifier gave to each class."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from ctmc_jax._ensemble.combine import Combination, Outputs, combine
from ctmc_jax._ensemble.coverage import Coverage
from ctmc_jax._ensemble.frames import with_rows
from ctmc_jax._ensemble.inputs import Inputs, plain_arguments, read_inputs
from ctmc_jax._ensemble.layouts import tabulated
from ctmc_jax._ensemble.sets.sharing import shared_outputs
from ctmc_jax._linalg import first_axis_last

MAX_CONTRIBUTIONS = 1_000_000_000


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Explanation:
    """The result of `explain`, which has an example. `plot_explanation` draws one row of it.

    Attributes:
        coverage: The classes of each classifier.
        result: What `combine` returns for these outputs.
        contributions: `[..., K, M]`, the probability that each classifier gave to each class.
            Summed over the classifiers, they are `result.probs`. An invalid row holds NaN.
        influence: `[..., K]`, the sum of each classifier's contributions. The influences sum to 1.
    """

    coverage: Coverage
    result: Combination
    contributions: Float[Array, "*batch classifiers classes"]
    influence: Float[Array, "*batch classifiers"]


def explain(
    coverage: Coverage,
    *,
    logits: Outputs | None = None,
    probs: Outputs | None = None,
    choices: Outputs | None = None,
    weights: ArrayLike | None = None,
    log_weights: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    initial: ArrayLike | None = None,
    covered: Outputs | None = None,
    bias: Outputs | None = None,
) -> Explanation:
    """Splits the answer of the `ctmc` rule into each classifier's contribution to each class.

    The contributions are the terms of this sum (Li and Lin, IJCAI 2017, Proposition 2)::

        π_i = Σ_k w_k ω_k p_k(i) / d_i

    Here w_k is the weight of classifier k, p_k its probabilities, and ω_k its relevance: the sum of
    π over its classes. d_i is the total weight of the classifiers that cover class i. A
    column that stands for several classes counts with the shares that `combine` gives them.

    The arguments are those of `combine`. The result has rows × K × M contributions, and may have a
    billion at most.

    Returns:
        An `Explanation`.

    Example:
        Only the first classifier knows cats, so it supplies all their probability.

        >>> import ctmc_jax as cj
        >>> coverage = cj.Coverage([["cat", "dog", "fox"], ["dog", "fox", "owl"]])
        >>> explanation = cj.explain(coverage, probs=[[0.7, 0.1, 0.2], [0.2, 0.4, 0.4]])
        >>> for contributions in explanation.contributions:
        ...     print(*(f"{p:.3f}" for p in contributions))
        0.583 0.042 0.083 0.000
        0.000 0.042 0.083 0.167
        >>> print(*(f"{p:.3f}" for p in explanation.influence))
        0.708 0.292
    """
    given: dict[str, Any] = {"logits": logits, "probs": probs, "choices": choices}
    given |= {"weights": weights, "log_weights": log_weights}
    given |= {"temperature": temperature, "initial": initial, "covered": covered, "bias": bias}
    given = plain_arguments(coverage, given)
    inputs = read_inputs(coverage, **given)
    count = math.prod(inputs.batch) * coverage.num_classifiers * coverage.num_classes
    if isinstance(count, int) and count > MAX_CONTRIBUTIONS:
        raise ValueError(
            f"These rows have {count:,} contributions, past the limit of {MAX_CONTRIBUTIONS:,}. "
            "Explain fewer rows at a time."
        )
    result = with_rows(combine(coverage, **given), logits=logits, probs=probs, choices=choices)
    return Explanation(coverage, result, *_explain(inputs, result))


@jax.jit
def _explain(inputs: Inputs, result: Combination) -> tuple[Array, Array]:
    outputs = shared_outputs(inputs)
    layout = outputs.layout
    relevance = jnp.where(outputs.valid[..., None], result.relevance, 0)
    shares = first_axis_last((outputs.probs * outputs.shares.spread(layout.column_cell)).value())
    terms = tabulated(layout, shares * layout.column_classifier.spread(relevance, -1))
    contributions = jnp.where(outputs.valid[..., None, None], terms, jnp.nan)
    return contributions, contributions.sum(-1)
