"""The distributions of a batch of chains at given times. The arguments are as in solve.py."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ctmc_jax._base.status import Status
from ctmc_jax._linalg.executor import Executor, may_use_kernel, strict_steps, transient_is_dense
from ctmc_jax._linalg.graph import Graph, last_axis_first
from ctmc_jax._linalg.legal import is_legal, valid_start
from ctmc_jax._linalg.native import chains as native_sparse
from ctmc_jax._linalg.native import transient as native
from ctmc_jax._linalg.rows import map_rows
from ctmc_jax._linalg.scaled import Scaled
from ctmc_jax._linalg.solve import check_dense, suggesting_kernel
from ctmc_jax._linalg.xla import transient as xla
from ctmc_jax._linalg.xla.blocks import Cost

# The kernel's sparse method has a value and a first derivative.
_SPARSE_ORDERS = 2


def stays_sparse(graph: Graph, times: int, starts: int, backend: str) -> bool:
    """Whether the kernel is to solve so many times and starts of a chain without a matrix."""
    if not (graph.pattern and may_use_kernel(backend)):
        return False
    known = (count if isinstance(count, int) else 1 for count in (times, starts))
    return not transient_is_dense(graph.size, graph.entries, *known)


def check_transient(graph: Graph, backend: str) -> None:
    """Raises `ValueError` if the chain must be made dense, and is too large for that."""
    if not graph.pattern:
        check_dense(graph)
    elif not may_use_kernel(backend):
        suggesting_kernel()(check_dense)(graph)


def from_starts(
    graph: Graph, rates: Scaled, initial: Scaled, times: Scaled, backend: str
) -> Sequence[Array]:
    """The distributions from `[..., starts, n]` masses at a `[..., 1]` time, each with a status."""
    starts, size = initial.shape[-2:]
    by_state = jax.ShapeDtypeStruct((starts, size), rates.dtype)
    if times.log is not None:  # Only the product of a rate and the time matters.
        logs = jnp.broadcast_to(times.log[..., *[None] * (graph.ndim - 1)], rates.shape)
        rates = Scaled(rates.factor, logs if rates.log is None else rates.log + logs)
    return map_rows(
        functools.partial(_as_matrix, graph),
        (rates, initial, times.factor),
        batch_axes=len(times.shape) - 1,
        outputs=(by_state, by_state, jax.ShapeDtypeStruct((starts,), jnp.int32)),
        cost=functools.partial(_cost, size, starts),
        kernel_orders=math.inf,
        backend=backend,
    )


def at_times(
    graph: Graph, rates: Scaled, initial: Scaled, times: Scaled, backend: str
) -> Sequence[Array]:
    """The `[..., T, n]` distributions from `[..., n]` masses at `[..., T]` times, and statuses.

    It is for a chain that `stays_sparse`. An export or a second derivative still makes it dense,
    and so does a time that the kernel leaves as NaN. See `strict_steps`.
    """

    def solve(executor: Executor, inputs: tuple) -> tuple[Sequence[Array], Any]:
        if executor.native and executor.order < _SPARSE_ORDERS:
            return _sparse_if_sure(graph, executor, *inputs), True
        suggesting_kernel()(check_dense)(graph)
        at_time = functools.partial(_at_time, graph, executor, *inputs[:2])
        found, sound = jax.lax.map(at_time, inputs[2].T)
        return [x.swapaxes(0, 1) for x in found], sound.all(0)

    moments = times.factor if times.log is None else times.factor * jnp.exp(times.log)
    legal = is_legal(Scaled(moments))
    moments = jnp.where(legal, moments, 0)
    by_state = jax.ShapeDtypeStruct((times.shape[-1], graph.size), rates.dtype)
    *values, status = map_rows(
        solve,
        (rates, initial, moments),
        batch_axes=moments.ndim - 1,
        outputs=(by_state, by_state, jax.ShapeDtypeStruct(times.shape[-1:], jnp.int32)),
        cost=functools.partial(_cost, graph.size, times.shape[-1]),
        kernel_orders=math.inf,
        backend=backend,
    )
    status = jnp.where(legal, status, int(Status.INVALID_INPUT))
    return [*(jnp.where(legal[..., None], x, jnp.nan) for x in values), status]


def _sparse_if_sure(
    graph: Graph, executor: Executor, rates: Scaled, initial: Scaled, times: Array
) -> Sequence[Array]:
    """The outputs of `at_times`, by the kernel."""

    def dense(found: list[Array], late: Array, time: Array) -> list[Array]:
        exact, _ = _at_time(graph, executor, rates, initial, jnp.where(late, time, 0))
        return [jnp.where(late, x.T, y.T).T for x, y in zip(exact, found, strict=True)]

    def filled(output: int, found: list[Array], time: Array) -> list[Array]:
        late = jnp.isnan(found[output][:, 0]) & (found[2] == int(Status.OK))
        return jax.lax.cond(late.any(), dense, lambda found, *_: found, found, late, time)

    def at_time(each: tuple[list[Array], Array]) -> list[Array]:
        # The logarithms are filled apart, so that the kernel finds them only if they are read.
        probs, _, status = found = filled(0, *each)
        return [probs, filled(1, found, each[1])[1], status]

    steps = strict_steps(graph.size, graph.entries, times.shape[1])
    *values, status = native_sparse.transient(graph, rates, initial, times, steps)
    status = jnp.broadcast_to(status[:, None], times.shape)
    if not steps:
        return [*values, status]
    status = jnp.where(status == int(Status.NOT_CONVERGED), int(Status.OK), status)
    found = jax.lax.map(at_time, ([x.swapaxes(0, 1) for x in (*values, status)], times.T))
    return [x.swapaxes(0, 1) for x in found]


def _at_time(
    graph: Graph, executor: Executor, rates: Scaled, initial: Scaled, time: Array
) -> tuple[list[Array], Array]:
    """`_as_matrix`, for one start and one time in each row."""
    starts = jax.tree.map(lambda x: x[:, None], initial)
    found, sound = _as_matrix(graph, executor, (rates, starts, time[:, None]))
    return [x[:, 0] for x in found], sound


def _cost(size: int, distributions: int) -> Cost:
    known = distributions if isinstance(distributions, int) else size
    return Cost((24 * size + 4 * known) * size, plain_first=True)


def _as_matrix(
    graph: Graph, executor: Executor, inputs: tuple[Scaled, Scaled, Array]
) -> tuple[Sequence[Array], Array]:
    """The outputs of `from_starts`, and which rows are sound. A bad start spoils no other."""
    rates, initial, time = inputs
    usable = valid_start(last_axis_first(initial))
    initial = jax.tree.map(lambda x: jnp.where(usable[..., None], x, 1), initial)
    if executor.native:
        *values, status = native.from_starts(graph, rates, initial, time)
        sound = jnp.ones(status.shape, bool)
    else:
        *values, status, sound = xla.from_starts(executor, graph, rates, initial, time)
    status = jnp.where(usable, status[:, None], int(Status.INVALID_INPUT))
    return [*(jnp.where(usable[..., None], x, jnp.nan) for x in values), status], sound
