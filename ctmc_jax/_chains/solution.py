"""What `stationary` returns, whichever solver found it."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ctmc_jax._chains.graph import Graph
from ctmc_jax._elimination.arithmetic import Number
from ctmc_jax._elimination.status import HasStatus, Status


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Solution(HasStatus):
    """The stationary distribution of each chain.

    Attributes:
        probs: The probabilities.
        log_probs: Their logarithms, which stay accurate where `probs` underflows.
        status: A `Status` for each chain.
        residual: ‖πQ‖₁ as a share of the total flow Σπᵢ|qᵢᵢ|. It can be tiny for a wrong answer, so
            judge by `status`. It has no derivative.
    """

    probs: Float[Array, "*batch n"]
    log_probs: Float[Array, "*batch n"]
    status: Int[Array, "*batch"]
    residual: Float[Array, "*batch"]


def solution_of(
    graph: Graph, rates: Number, probs: Number, status: Array, valid: Array
) -> Solution:
    """A kernel's result, with the batch last."""
    return Solution(
        probs=jnp.where(valid[None], probs.value(), jnp.nan),
        log_probs=jnp.where(valid[None], probs.log(), jnp.nan),
        status=jnp.where(valid, status, Status.INVALID_INPUT).astype(jnp.int32),
        residual=jnp.where(valid, _residual(graph, *lax.stop_gradient((rates, probs))), jnp.nan),
    )


def _residual(graph: Graph, rates: Number, probs: Number) -> Float[Array, " batch"]:
    flows = graph.at_source(probs) * rates
    inflow, outflow = flows.sum(graph.by_target), flows.sum(graph.by_source)
    total = outflow.sum()[None]
    share = total.where(~total.is_zero(), 1).reciprocal()
    return jnp.abs((inflow * share).value() - (outflow * share).value()).sum(0)
