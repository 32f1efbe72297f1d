"""The arrays that an ensemble's rule merges: the classifiers' outputs, and their options."""

import dataclasses
from typing import Any

import jax

from ctmc_jax._linalg import Scaled


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Evidence:
    """Arrays with one float type and the same batch axes, which come first.

    A classifier's probabilities are in proportion to `probs · e^bias`, or else to
    `e^(logits / temperature + bias)`, over the columns that are `covered`.

    Attributes:
        logits: `[..., columns]`, in consecutive parts, so that a list need not be copied into one.
        probs: Probabilities in such parts, instead of logits. They never come with a temperature.
        temperature: `[..., classifiers]`.
        bias: `[..., columns]`.
        covered: `[..., columns]`, boolean. It needs a `masked` layout.
        weights: `[..., classifiers]`.
        initial: `[..., classes]`.
    """

    logits: list[Any] | None = None
    probs: list[Any] | None = None
    temperature: Any = None
    bias: Any = None
    covered: Any = None
    weights: Scaled | None = None
    initial: Scaled | None = None
