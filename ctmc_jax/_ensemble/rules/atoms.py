"""Reduces an ensemble to a smaller one, whose classes are its atoms and whose columns its cells.

`layout.py` defines atoms and cells.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ctmc_jax._ensemble.evidence import Evidence
from ctmc_jax._ensemble.layout import Layout
from ctmc_jax._ensemble.masses import Masses
from ctmc_jax._ensemble.softmax import ClassifierOutputs
from ctmc_jax._linalg import Scaled, accurate, first_axis_last

# A probability below e^-40 is stored as e^-40 and a bias, so that it does not underflow.
_LOWEST_LOG = -40.0


@functools.lru_cache(maxsize=64)
def atom_layout(layout: Layout, masked: bool) -> Layout:
    """The layout of the reduced ensemble."""
    widths = np.bincount(layout.cell_classifier.ids).astype(np.int32)
    return Layout.of(widths, layout.cell_atom.ids, masked)


def atom_evidence(
    outputs: ClassifierOutputs, cells: Masses, weights: Masses, start: Masses
) -> Evidence:
    """The evidence of the reduced ensemble, whose outputs are `cells`.

    If `cells` has a factor, it is passed as probabilities, and must sum to 1 for each classifier.
    Otherwise it is passed as logits.
    """
    logits = probs = bias = None
    if cells.factor is None:
        logits = [cells.log]
    else:  # A logarithm would lose the derivative by a probability of 0.
        kept = lax.stop_gradient(jnp.maximum(cells.log, _LOWEST_LOG))
        probs, bias = [cells.factor * accurate.exp(kept)], cells.log - kept
    evidence = Evidence(
        logits=logits,
        probs=probs,
        bias=bias,
        covered=outputs.covered_cells,
        weights=Scaled(weights.factor, weights.log),
        initial=Scaled(start.factor, start.log),
    )
    batch = cells.log.shape[1:]
    return first_axis_last(jax.tree.map(lambda x: jnp.broadcast_to(x, (len(x), *batch)), evidence))
