"""A penalised log loss over some of the validation rows, and its minimisation by L-BFGS."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

Rows = Bool[np.ndarray, "*batch"]
Unknowns = Float[np.ndarray, " unknowns"]

_MAX_STEPS = 500


class Measured(NamedTuple):
    """Each row's log loss, and the gradient of their sum over the chosen rows."""

    losses: Float[Any, "*batch"]
    gradient: Float[Any, " unknowns"]


@dataclasses.dataclass(frozen=True)
class Objective:
    """Σ_rows loss(x) + penalty · |x|² / 2, for unknowns x that change nothing where they are 0.

    Attributes:
        function: Gives `Measured` for the unknowns and a mask of the rows.
        batch: The shape of the rows.
        guess: Where to start, besides 0.
        bound: The largest size of each unknown.
        curvature: Roughly a row's second derivative by each unknown. It only sets the steps' scale.
    """

    function: Callable[[Unknowns, Rows], Measured]
    batch: tuple[int, ...]
    guess: Unknowns
    bound: Unknowns
    curvature: Unknowns

    @property
    def zeros(self) -> Unknowns:
        """The unknowns that change nothing."""
        return np.zeros_like(self.guess)

    def losses(self, unknowns: Unknowns) -> Float[np.ndarray, "*batch"]:
        """Every row's loss."""
        return self._measure(unknowns, np.zeros(self.batch, bool)).losses

    def minimise(
        self, rows: Rows, penalty: float, start: Unknowns, tolerance: float
    ) -> tuple[Unknowns, Float[np.ndarray, "*batch"]]:
        """A local minimum, and every row's loss there. `tolerance` is on a step's relative gain."""
        # SciPy's optimisers are slow to import.
        from scipy.optimize import Bounds, minimize

        scale = np.sqrt(np.maximum(rows.sum() * self.curvature + penalty, 1))
        lowest = np.inf, start, np.full(rows.shape, np.inf)

        def scaled(point: Unknowns) -> tuple[float, Unknowns]:
            nonlocal lowest
            unknowns = point / scale
            losses, gradient = self._measure(unknowns, rows)
            value = penalised(unknowns, losses[rows], penalty)
            if value < lowest[0]:
                lowest = value, unknowns, losses
            return value, (gradient + penalty * unknowns) / scale

        found = minimize(
            scaled,
            scale * start,
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(-scale * self.bound, scale * self.bound),
            options={"maxiter": _MAX_STEPS, "ftol": tolerance},
        )
        if found.nit >= _MAX_STEPS:
            warnings.warn(f"fit was still improving after {_MAX_STEPS} steps.", stacklevel=4)
        return lowest[1:]

    def _measure(self, unknowns: Unknowns, rows: Rows) -> Measured:
        # In float64, so that the line search sees small gains in the sum.
        return Measured(*(np.asarray(x, np.float64) for x in self.function(unknowns, rows)))


def penalised(unknowns: Unknowns, losses: Float[np.ndarray, " rows"], penalty: float) -> float:
    """The value of the objective."""
    return losses.sum() + penalty * np.square(unknowns).sum() / 2


def log_losses(
    log_probs: Float[Array, "*batch classes"], labels: Int[Array, "*batch"], rows: Rows
) -> tuple[Float[Array, ""], Float[Array, "*batch"]]:
    """The sum of the finite losses of the chosen rows, and every row's loss."""
    chosen = jax.nn.one_hot(labels, log_probs.shape[-1], dtype=bool)
    losses = -jnp.where(chosen, log_probs, 0).sum(-1)
    return jnp.where(rows & jnp.isfinite(losses), losses, 0).sum(), losses
