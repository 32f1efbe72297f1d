"""What `transient` and `absorption_probabilities` return."""

import dataclasses

from jaxtyping import Array, Float, Int

from ctmc_jax._base.status import HasStatus, register_result


@register_result
@dataclasses.dataclass(frozen=True)
class Probabilities(HasStatus):
    """The result of `transient` and of `absorption_probabilities`, which both have an example.

    Attributes:
        probs: `[..., n]` or `[..., n, n]` from `transient`, and `[..., n, k]` from
            `absorption_probabilities`.
        log_probs: The logarithms of `probs`. They stay accurate where `probs` underflows to 0.
        status: `[...]`, a `Status` for each row of the batch.
    """

    probs: Float[Array, "..."]
    log_probs: Float[Array, "..."]
    status: Int[Array, "*batch"]
