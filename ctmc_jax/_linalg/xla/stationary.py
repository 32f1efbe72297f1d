"""`stationary` by elimination, as XLA runs it."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ctmc_jax._base.status import Status
from ctmc_jax._linalg import masks
from ctmc_jax._linalg.executor import Executor
from ctmc_jax._linalg.graph import Graph, first_axis_last, last_axis_first, total
from ctmc_jax._linalg.legal import kept, valid_rates, valid_start
from ctmc_jax._linalg.scaled import Scaled
from ctmc_jax._linalg.xla.limit import limit
from ctmc_jax._linalg.xla.reading import Rates, shown, status, value_and_log
from ctmc_jax._linalg.xla.wide import Wide


def stationary(
    executor: Executor, graph: Graph, given: Scaled, initial: Scaled | None
) -> tuple[tuple[Array, ...], Array | bool]:
    """The fields of a `Solution`, and which rows are sound."""
    given, initial = first_axis_last((given, initial))
    valid = valid_rates(graph, given) & (valid_start(initial) if initial else True)
    rates, timed = Rates.of(graph, given, valid), jnp.ones((graph.size, 1), bool)
    start = kept(initial, valid[None]) if initial else Scaled(timed.astype(given.dtype))
    found = limit(executor, graph, rates.given, start, timed)
    probs, logs = value_and_log(found.occupancy)
    unresolved = found.several | masks.could_matter(rates.largest_mask, found.log_slowest)
    outputs = (
        shown(probs, valid),
        shown(masks.finite(logs, rates.largest_mask[None]), valid),
        status(valid, Status.NOT_UNIQUE, unresolved),
        shown(_residual(graph, *lax.stop_gradient((rates.given, found.occupancy))), valid),
    )
    return last_axis_first(outputs), found.sound


def _residual(graph: Graph, rates: Scaled, probs: Scaled) -> Float[Array, " batch"]:
    flows = graph.at_source(Wide.of_scaled(probs)) * Wide.of_scaled(rates)
    top = flows.exponent.max(range(graph.ndim), keepdims=True, initial=-1e30)
    shares = flows.halved(top).value()
    inflow, outflow = total(shares, graph.by_target), total(shares, graph.by_source)
    return jnp.abs(inflow - outflow).sum(0) / jnp.maximum(outflow.sum(0), 1e-3)
