"""What `stationary` returns, whichever solver found it."""

import dataclasses

from jaxtyping import Array, Float, Int

from ctmc_jax._base.status import HasStatus, register_result


@register_result
@dataclasses.dataclass(frozen=True)
class Solution(HasStatus):
    """The result of `stationary`: the stationary distribution π of each chain.

    Attributes:
        probs: `[..., n]`, the probability of each state.
        log_probs: The logarithms of `probs`. They stay accurate where `probs` underflows to 0.
        status: `[...]`, a `Status` for each chain.
        residual: `[...]`, the share of the flow that is out of balance: ‖πQ‖₁ / Σ_i π_i q_i, where
            q_i is the total rate out of state i. It can be tiny for a wrong answer, so judge by
            `status`. It has no derivative.

    Example:
        A probability of e^−200 is too small for float32, but its logarithm is exact.

        >>> import ctmc_jax as cj
        >>> solution = cj.stationary(log_rates=[[0.0, -200.0], [0.0, 0.0]])
        >>> print(solution.probs, f"{solution.log_probs[1]:.1f}")
        [1. 0.] -200.0
    """

    probs: Float[Array, "*batch n"]
    log_probs: Float[Array, "*batch n"]
    status: Int[Array, "*batch"]
    residual: Float[Array, "*batch"]
