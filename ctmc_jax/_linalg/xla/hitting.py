"""`hitting_times` and `absorption_probabilities`. A NaN among the masks marks an invalid row."""

import math

import jax.numpy as jnp
from jaxtyping import Array

from ctmc_jax._linalg.graph import Graph
from ctmc_jax._linalg.legal import valid_rates
from ctmc_jax._linalg.scaled import Scaled
from ctmc_jax._linalg.xla import chain
from ctmc_jax._linalg.xla.blocks import Method
from ctmc_jax._linalg.xla.reading import batch_first, batch_last, read_rates, shown, status


def times_kernel(
    graph: Graph, method: Method, inputs: tuple[Scaled, Array]
) -> tuple[tuple[Array, ...], Array]:
    """The times to a `[n]` mask of targets, their logarithms, and the status. See `map_rows`."""
    given, mask = batch_last(inputs)
    valid, target = valid_rates(graph, given) & ~jnp.isnan(mask).any(0), mask > 0
    rates = read_rates(method.number, graph, given, valid)
    stopped = chain.until_stopped(
        graph.pattern, rates, target, target[:, None][:, :0], method.plain
    )
    times = stopped.times.where(~stopped.trapped & ~target)
    logs = jnp.where(stopped.trapped, jnp.inf, times.log())
    infinite = logs >= math.log(jnp.finfo(logs.dtype).max)
    values = jnp.where(infinite, jnp.inf, times.where(~infinite).value())
    return batch_first((shown(values, valid), shown(logs, valid), status(valid))), stopped.sound


def absorption_kernel(
    graph: Graph, method: Method, inputs: tuple[Scaled, Array]
) -> tuple[tuple[Array, ...], Array]:
    """The chances of `[k, n]` masks of targets, their logarithms, and the status."""
    given, masks = batch_last(inputs)
    valid, sets = (
        valid_rates(graph, given) & ~jnp.isnan(masks).any((0, 1)),
        masks.swapaxes(0, 1) > 0,
    )
    rates = read_rates(method.number, graph, given, valid)
    _, chances, _, sound = chain.until_stopped(
        graph.pattern, rates, sets.any(1), sets, method.plain
    )
    outputs = shown(chances.value(), valid), shown(chances.log(), valid), status(valid)
    return batch_first(outputs), sound
