"""Reads the arguments that choose a solver."""

import numbers
from collections.abc import Sequence

from ctmc_jax._linalg import Iteration


def read_solver(
    solver: str, choices: Sequence[str], tolerance: float, max_steps: int
) -> Iteration | None:
    """What an iteration must prove and may spend, or `None` if the solver never iterates."""
    if solver not in choices:
        raise ValueError(f"Unknown solver {solver!r}. Use one of {', '.join(choices)}.")
    if not (isinstance(tolerance, numbers.Real) and 0 < float(tolerance) < 1):
        raise ValueError(f"tolerance is {tolerance!r}, but must be a fixed number between 0 and 1.")
    if not (isinstance(max_steps, numbers.Integral) and 0 < int(max_steps) <= 2**30):
        raise ValueError(
            f"max_steps is {max_steps!r}, but must be a fixed integer from 1 to 2**30."
        )
    return None if solver == "elimination" else Iteration(float(tolerance), int(max_steps))
