"""The forcing z·dc of derivative.py, for each kind of solve on a graph. Any batch is last."""

import jax
from jaxtyping import Array, Float

from ctmc_jax._linalg.derivative import Arrays, Field
from ctmc_jax._linalg.graph import Graph, total


def of_limit(graph: Graph, state: Float[Array, "1+n batch"], d: Arrays) -> Arrays:
    """A flow along each edge. The start is the edges from the sink, which is the first state."""
    sources = {Field.FORCING: graph.at_source(state[1:]), Field.START_FORCING: state[:1]}
    return {kind: sources[kind] * dc for kind, dc in d.items()}


def of_hitting(graph: Graph, state: Float[Array, "sets *edges batch"], d: Arrays) -> Arrays:
    """A rate of reward in each state, for each set of targets."""
    rewards = jax.vmap(lambda z, dc: total(z * dc, graph.by_source), (0, None))
    return {kind: rewards(state, dc) for kind, dc in d.items()}
