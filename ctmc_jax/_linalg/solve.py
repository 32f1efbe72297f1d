"""The functions that the rest of the package calls to solve chains and ensembles.

In each call, all the arrays have one float type and the same batch axes, which come first.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from ctmc_jax._linalg import large
from ctmc_jax._linalg.evidence import Evidence
from ctmc_jax._linalg.graph import Graph
from ctmc_jax._linalg.layout import Layout
from ctmc_jax._linalg.native import call
from ctmc_jax._linalg.outcome import row_shapes
from ctmc_jax._linalg.plan import Pattern
from ctmc_jax._linalg.rows import map_rows
from ctmc_jax._linalg.scaled import Scaled
from ctmc_jax._linalg.xla import chain, steps
from ctmc_jax._linalg.xla import ensemble as xla_ensemble
from ctmc_jax._linalg.xla import hitting as xla_hitting
from ctmc_jax._linalg.xla import stationary as xla_stationary
from ctmc_jax._linalg.xla import transient as xla_transient

# Values, their logarithms, and the status.
WithLogs = tuple[Array, Array, Array]

_STATUS = jax.ShapeDtypeStruct((), jnp.int32)


class Merged(NamedTuple):
    """The fields of a `Combination`."""

    probs: Float[Array, "*batch classes"]
    log_probs: Float[Array, "*batch classes"]
    prediction: Int[Array, "*batch"]
    relevance: Float[Array, "*batch classifiers"]
    status: Int[Array, "*batch"]


def stationary(
    graph: Graph, rates: Scaled, initial: Scaled | None, backend: str
) -> Sequence[Array]:
    """Each chain's limit from the `[..., n]` start, as the fields of a `Solution`."""
    if large.applies_to(graph, backend):
        return large.stationary(graph, rates, initial, backend)
    _refuse_early(graph.pattern, backend)
    by_state = _row(rates, graph.size)
    return map_rows(
        functools.partial(xla_stationary.kernel, graph),
        (rates, initial),
        batch_axes=len(rates.shape) - graph.ndim,
        outputs=(by_state, by_state, _STATUS, _row(rates)),
        factors=(rates.factor, initial and initial.factor),
        footprint=chain.footprint(graph.pattern, graph.size),
        plain_first=not xla_stationary.is_small(graph),
        native=call.stationary(graph.pattern, graph.size, rates, initial),
        backend=backend,
    )


def merge(layout: Layout, evidence: Evidence, hard: bool, backend: str) -> Merged:
    """The `ctmc` rule. With `hard`, each classifier gives all its mass to its top class."""
    if hard:  # The top class is piecewise constant, so only the weights and the start can move it.
        fixed = jax.lax.stop_gradient(evidence)
        evidence = dataclasses.replace(fixed, weights=evidence.weights, initial=evidence.initial)
    if not xla_ensemble.is_small(layout):
        _refuse_early(layout.pattern, backend)
    first = jax.tree.leaves(evidence)[0]
    outputs = map_rows(
        functools.partial(xla_ensemble.kernel, layout, hard),
        evidence,
        batch_axes=first.ndim - 1,
        outputs=row_shapes(layout, first.dtype),
        factors=(evidence.probs, [x.factor for x in (evidence.weights, evidence.initial) if x]),
        footprint=xla_ensemble.footprint(layout),
        plain_first=not xla_ensemble.is_small(layout),
        native=call.merge(layout, evidence, hard),
        backend=backend,
    )
    return Merged(*outputs)


def hitting_times(graph: Graph, rates: Scaled, mask: Float[Array, "*batch n"]) -> WithLogs:
    """The mean times to the states where the mask is positive. A NaN in it makes a row invalid."""
    return _until_stopped(xla_hitting.times_kernel, graph, rates, mask, (graph.size,))


def absorption(graph: Graph, rates: Scaled, masks: Float[Array, "*batch k n"]) -> WithLogs:
    """The `[..., n, k]` probabilities of entering each of k masked sets before the others."""
    shape = graph.size, masks.shape[-2]
    return _until_stopped(xla_hitting.absorption_kernel, graph, rates, masks, shape)


def transient(graph: Graph, rates: Scaled, initial: Scaled, times: Scaled) -> WithLogs:
    """The distributions from `[..., starts, n]` masses at a `[..., 1]` time, each with a status."""
    starts, size = initial.shape[-2:]
    by_state = _row(rates, starts, size)
    return map_rows(
        functools.partial(xla_transient.kernel, graph),
        (rates, initial, times),
        batch_axes=len(times.shape) - 1,
        outputs=(by_state, by_state, jax.ShapeDtypeStruct((starts,), jnp.int32)),
        factors=(rates.factor, initial.factor, times.factor),
        footprint=(24 * size + 4 * starts) * size,
    )


def with_float64(
    function: Callable, inputs: PyTree, *, batch_axes: int, outputs: PyTree, footprint: int
) -> PyTree:
    """Maps a function of a block of rows, which may use float64 except on a TPU. See `map_rows`."""

    def kernel(_: Any, block: PyTree) -> tuple[PyTree, Array]:
        return function(block), jnp.ones(jax.tree.leaves(block)[0].shape[0], bool)

    return map_rows(
        kernel,
        inputs,
        batch_axes=batch_axes,
        outputs=outputs,
        footprint=footprint,
        plain_first=False,
    )


def _until_stopped(
    kernel: Callable, graph: Graph, rates: Scaled, masks: Array, shape: tuple[int, ...]
) -> WithLogs:
    if large.applies_to(graph):
        return large.until_stopped(graph, rates, masks, timed=len(shape) == 1)
    return map_rows(
        functools.partial(kernel, graph),
        (rates, masks),
        batch_axes=len(rates.shape) - graph.ndim,
        outputs=(_row(rates, *shape), _row(rates, *shape), _STATUS),
        factors=rates.factor,
        footprint=chain.footprint(graph.pattern, graph.size) + 8 * math.prod(shape),
    )


def _refuse_early(pattern: Pattern | None, backend: str) -> None:
    """Checks the size of an XLA program while tracing, if it is already clear that one will run."""
    if backend == "xla" or (backend == "auto" and jax.default_backend() != "cpu"):
        steps.check_size(pattern)


def _row(like: Scaled, *shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, like.dtype)
