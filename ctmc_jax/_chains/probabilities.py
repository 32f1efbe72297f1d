"""What `transient` and `absorption_probabilities` return."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ctmc_jax._elimination.arithmetic import Number
from ctmc_jax._elimination.status import HasStatus, Status


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Probabilities(HasStatus):
    """Probabilities for each chain in a batch.

    Attributes:
        probs: The probabilities.
        log_probs: Their logarithms, which stay accurate where `probs` underflows.
        status: A `Status` for each chain.
    """

    probs: Float[Array, "..."]
    log_probs: Float[Array, "..."]
    status: Int[Array, "*batch"]


def probabilities_of(probs: Number, status: Array | Status, valid: Array) -> Probabilities:
    """A kernel's result, with the batch last."""
    zero, shown = probs.is_zero(), jnp.broadcast_to(valid, probs.shape)
    logs = jnp.where(zero, -jnp.inf, probs.where(~zero, 1).log())
    return Probabilities(
        probs=jnp.where(shown, probs.value(), jnp.nan),
        log_probs=jnp.where(shown, logs, jnp.nan),
        status=jnp.where(valid, status, Status.INVALID_INPUT).astype(jnp.int32),
    )
