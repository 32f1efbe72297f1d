"""The distributions of a batch of chains at given times. The arguments are as in solve.py."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ctmc_jax._base.status import Status
from ctmc_jax._linalg.executor import Executor, may_use_kernel
from ctmc_jax._linalg.graph import Graph
from ctmc_jax._linalg.legal import is_legal
from ctmc_jax._linalg.native import chains as native
from ctmc_jax._linalg.rows import map_rows
from ctmc_jax._linalg.scaled import Scaled
from ctmc_jax._linalg.solve import check_dense, suggesting_kernel
from ctmc_jax._linalg.xla import transient as xla
from ctmc_jax._linalg.xla.blocks import Cost


def stays_sparse(graph: Graph) -> bool:
    """Whether the kernel, if it runs, will solve the chain without making it dense."""
    return native.has_fronts(graph) and may_use_kernel()


def check_transient(graph: Graph) -> None:
    """Raises `ValueError` if the chain must be made dense, and is too large for that."""
    if not graph.pattern:
        check_dense(graph)
    elif not stays_sparse(graph):
        suggesting_kernel()(check_dense)(graph)


def from_starts(graph: Graph, rates: Scaled, initial: Scaled, times: Scaled) -> Sequence[Array]:
    """The distributions from `[..., starts, n]` masses at a `[..., 1]` time, each with a status."""
    starts, size = initial.shape[-2:]
    by_state = jax.ShapeDtypeStruct((starts, size), rates.dtype)
    return map_rows(
        functools.partial(xla.kernel, graph),
        (rates, initial, times),
        batch_axes=len(times.shape) - 1,
        outputs=(by_state, by_state, jax.ShapeDtypeStruct((starts,), jnp.int32)),
        cost=lambda: Cost((24 * size + 4 * starts) * size, plain_first=True),
        factors=(rates.factor, initial.factor, times.factor),
    )


def at_times(graph: Graph, rates: Scaled, initial: Scaled, times: Scaled) -> Sequence[Array]:
    """The `[..., T, n]` distributions from `[..., n]` masses at `[..., T]` times, and statuses.

    It is for a chain that `stays_sparse`. An export or a second derivative still makes it dense.
    """

    def solve(executor: Executor, inputs: tuple) -> tuple[Sequence[Array], Any]:
        if executor.native:
            return native.transient(graph, *inputs), True
        suggesting_kernel()(check_dense)(graph)
        rates, starts = inputs[0], jax.tree.map(lambda x: x[:, None], inputs[1])
        (probs, logs, status), sound = jax.lax.map(
            lambda time: xla.kernel(graph, executor, (rates, starts, Scaled(time[:, None]))),
            inputs[2].T,
        )
        by_row = (x[:, :, 0].swapaxes(0, 1) for x in (probs, logs))
        return (*by_row, status.max((0, 2))), sound.all(0)

    moments = times.factor if times.log is None else times.factor * jnp.exp(times.log)
    legal = is_legal(Scaled(moments))
    moments = jnp.where(legal, moments, 0)
    by_state = jax.ShapeDtypeStruct((times.shape[-1], graph.size), rates.dtype)
    *values, status = map_rows(
        solve,
        (rates, initial, moments),
        batch_axes=moments.ndim - 1,
        outputs=(by_state, by_state, jax.ShapeDtypeStruct((), jnp.int32)),
        cost=lambda: Cost(2**30, plain_first=True),
        kernel_orders=2,
        factors=(rates.factor, initial.factor, moments),
    )
    status = jnp.where(legal, status[..., None], int(Status.INVALID_INPUT))
    return [*(jnp.where(legal[..., None], x, jnp.nan) for x in values), status]
