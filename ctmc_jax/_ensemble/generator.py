"""The ensemble's chain written out in full. `combine` never builds it."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from ctmc_jax._ensemble.combine import Outputs
from ctmc_jax._ensemble.coverage import Coverage
from ctmc_jax._ensemble.inputs import Inputs, read_inputs
from ctmc_jax._ensemble.layouts import tabulated
from ctmc_jax._ensemble.masses import Masses
from ctmc_jax._ensemble.sets.sharing import shared_outputs
from ctmc_jax._linalg import first_axis_last

MAX_CLASSES = 32_768


def generator(
    coverage: Coverage,
    *,
    logits: Outputs | None = None,
    probs: Outputs | None = None,
    choices: Outputs | None = None,
    weights: ArrayLike | None = None,
    log_weights: ArrayLike | None = None,
    temperature: ArrayLike | None = None,
    covered: Outputs | None = None,
    bias: Outputs | None = None,
) -> Float[Array, "*batch classes classes"]:
    """Builds the dense generator matrix Q of the chain that the `ctmc` rule solves.

    With w_k the weight of classifier k and p_k its probabilities (Li and Lin, IJCAI 2017)::

        q_ij = Σ_k w_k p_k(j)        over the classifiers k that cover both i and j
        q_ii = −Σ_{j≠i} q_ij

    Use it to inspect the chain, or to pass it to `transient` or `hitting_times`. `combine` is much
    faster than solving Q, and never builds it. The arguments are those of `combine`, and there may
    be 32,768 classes at most.

    Returns:
        `[..., M, M]`, with NaN for an invalid row.

    Example:
        >>> import ctmc_jax as cj
        >>> print(cj.generator(cj.Coverage([[0, 1]]), probs=[[0.25, 0.75]]))
        [[-0.75  0.75]
         [ 0.25 -0.25]]
    """
    inputs = read_inputs(
        coverage,
        logits=logits,
        probs=probs,
        choices=choices,
        weights=weights,
        log_weights=log_weights,
        temperature=temperature,
        covered=covered,
        bias=bias,
        absolute_weights=True,
    )
    if coverage.num_classes > MAX_CLASSES:
        raise ValueError(
            f"A dense generator for {coverage.num_classes:,} classes is past the limit of "
            f"{MAX_CLASSES:,}. `combine` solves the chain without building it."
        )
    return _generator(inputs)


@jax.jit
def _generator(inputs: Inputs) -> Array:
    outputs = shared_outputs(inputs)
    layout = outputs.layout
    weights = outputs.weights * Masses(None, outputs.weight_unit)
    flows = (outputs.probs * weights.spread(layout.column_classifier)).value()
    covers = jnp.ones_like(flows) if outputs.covered is None else outputs.covered
    covers, flows = (
        tabulated(layout, first_axis_last(x).astype(inputs.dtype)) for x in (covers, flows)
    )
    rates = jnp.einsum("...ki,...kj->...ij", covers, flows, precision="highest")
    diagonal = jnp.broadcast_to(jnp.eye(rates.shape[-1], dtype=bool), rates.shape)
    rates = jnp.where(diagonal, -jnp.where(diagonal, 0, rates).sum(-1, keepdims=True), rates)
    return jnp.where(outputs.valid[..., None, None], rates, jnp.nan)
