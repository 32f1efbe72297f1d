"""`stationary` by elimination, as the XLA executor runs it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ctmc_jax._base.status import Status
from ctmc_jax._linalg.graph import Dense, Graph, total
from ctmc_jax._linalg.legal import valid_rates, valid_start
from ctmc_jax._linalg.scaled import Scaled
from ctmc_jax._linalg.xla import chain, straight
from ctmc_jax._linalg.xla.arithmetic import plain_dtype
from ctmc_jax._linalg.xla.blocks import Method
from ctmc_jax._linalg.xla.reading import (
    batch_first,
    batch_last,
    read,
    read_rates,
    shown,
    status,
)
from ctmc_jax._linalg.xla.wide import Sloped, Wide

_MOST_STRAIGHT = 8


def is_small(graph: Graph) -> bool:
    """Whether the chain is solved in a straight line, with no hard rows."""
    return isinstance(graph, Dense) and graph.size <= _MOST_STRAIGHT


def kernel(
    graph: Graph, method: Method, inputs: tuple[Scaled, Scaled | None]
) -> tuple[tuple[Array, ...], Array]:
    """The probabilities, their logarithms, the status and the residual. See `map_rows`."""
    given, initial = batch_last(inputs)
    valid = valid_rates(graph, given) & (valid_start(initial) if initial else True)
    if is_small(graph) and method.number is Sloped:
        # The slope of a mantissa is a rate times its slope, which can pass below float32's range.
        given, initial = jax.tree.map(lambda x: x.astype(plain_dtype()), (given, initial))
    rates = read_rates(method.number, graph, given, valid)
    ones = rates.full(1, graph.size)
    start = read(method.number, initial, valid[None]) if initial else ones
    if is_small(graph):
        limit = chain.Limit(*straight.limit(rates, start.normalised(), ones), jnp.ones_like(valid))
    else:
        limit = chain.limit(graph.pattern, rates, start.normalised(), ones, method.plain)
    probs = limit.occupancy.normalised()
    outputs = (
        shown(probs.value(), valid),
        shown(probs.log(), valid),
        status(valid, Status.NOT_UNIQUE, limit.roots.sum(0) > 1),
        shown(_residual(graph, rates.constant(), probs.constant()), valid),
    )
    return batch_first(outputs), limit.sound


def _residual(graph: Graph, rates: Wide, probs: Wide) -> Float[Array, " batch"]:
    flows = graph.at_source(probs) * rates
    shares = flows.times_each(flows.unit()).value()
    inflow, outflow = total(shares, graph.by_target), total(shares, graph.by_source)
    return jnp.abs(inflow - outflow).sum(0) / jnp.maximum(outflow.sum(0), 1e-3)
