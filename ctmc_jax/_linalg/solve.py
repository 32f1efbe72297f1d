"""The solves of a batch of chains, on either executor.

In each call, all the arrays have one float type and the same batch axes, which come first. Given
an `iteration`, the kernel solves a large sparse chain by that where it is cheaper.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ctmc_jax._linalg.executor import (
    MAX_DENSE_STATES,
    MAX_FRONT_BYTES,
    MAX_ITERATED_DENSE_STATES,
    Executor,
    may_use_kernel,
)
from ctmc_jax._linalg.graph import Graph
from ctmc_jax._linalg.native import chains as native
from ctmc_jax._linalg.native import fronts, library
from ctmc_jax._linalg.rows import map_rows
from ctmc_jax._linalg.scaled import Scaled
from ctmc_jax._linalg.xla import factors, hitting, steps
from ctmc_jax._linalg.xla import stationary as xla_stationary
from ctmc_jax._linalg.xla.blocks import Cost

_STATUS = jax.ShapeDtypeStruct((), jnp.int32)


def stationary(
    graph: Graph,
    rates: Scaled,
    initial: Scaled | None,
    backend: str,
    iteration: fronts.Iteration | None = None,
) -> Sequence[Array]:
    """Each chain's limit from the `[..., n]` start, as the fields of a `Solution`."""

    def solve(executor: Executor, inputs: tuple) -> tuple[Sequence[Array], Any]:
        if executor.native:
            return native.stationary(graph, inputs[0], inputs[1], iteration), True
        return xla_stationary.stationary(executor, graph, *inputs)

    by_state = jax.ShapeDtypeStruct((graph.size,), rates.dtype)
    return map_rows(
        solve,
        (rates, initial),
        batch_axes=len(rates.shape) - graph.ndim,
        outputs=[by_state, by_state, _STATUS, jax.ShapeDtypeStruct((), rates.dtype)],
        cost=functools.partial(_cost, graph, 1),
        kernel_orders=math.inf,
        backend=backend,
        factors=rates.factor,
    )


def until_stopped(
    graph: Graph,
    rates: Scaled,
    masks: Float[Array, "*batch sets n"],
    timed: bool,
    backend: str,
    iteration: fronts.Iteration | None = None,
) -> Sequence[Array]:
    """The `[..., n, sets]` chances of entering each set first, their logarithms, and the status.

    With `timed` there is one set, and they are the mean times to it instead. A set is where its
    mask is positive, and a NaN in a mask makes the row invalid.
    """

    def solve(executor: Executor, inputs: tuple[Scaled, Array]) -> tuple[Sequence[Array], Any]:
        if executor.native:
            return native.until_stopped(graph, *inputs, timed=timed, iteration=iteration), True
        return hitting.until_stopped(executor, graph, *inputs, timed=timed)

    answers = jax.ShapeDtypeStruct((graph.size, masks.shape[-2]), rates.dtype)
    return map_rows(
        solve,
        (rates, masks),
        batch_axes=masks.ndim - 2,
        outputs=[answers, answers, _STATUS],
        cost=functools.partial(_cost, graph, masks.shape[-2]),
        kernel_orders=math.inf,
        backend=backend,
    )


def check_elimination(
    graph: Graph, backend: str, iteration: fronts.Iteration | None = None
) -> None:
    """Raises `ValueError` if the chain is too large for these solves, as far as tracing tells."""
    if not graph.pattern:
        check_dense(graph)
    elif not may_use_kernel(backend):
        with suggesting_kernel():
            steps.check_size(graph.pattern)
    elif not iteration and native.has_fronts(graph) and not fronts.fits(graph.pattern):
        raise ValueError(
            f"Eliminating this chain of {graph.size:,} states would take at least "
            f"{fronts.least_bytes(graph.pattern) / 1e9:,.1f} GB of memory, past the "
            f"limit of {MAX_FRONT_BYTES / 1e9:g} GB."
        )


def check_dense(graph: Graph, iterated: bool = False) -> None:
    """Raises `ValueError` if the chain is too large to hold as a matrix."""
    if graph.size > (limit := MAX_ITERATED_DENSE_STATES if iterated else MAX_DENSE_STATES):
        raise ValueError(
            f"The chain has {graph.size:,} states, past the limit of {limit:,} for a dense matrix."
        )


@contextlib.contextmanager
def suggesting_kernel() -> Iterator[None]:
    """When XLA refuses a sparse chain, adds that the kernel could solve it, and how."""
    try:
        yield
    except ValueError as error:
        how = library.problem or "Call it under jax.default_device('cpu'), with its arrays there."
        raise ValueError(
            f"{error} Only the native kernel takes larger sparse chains. It runs on a CPU, and "
            f"cannot be exported. {how}"
        ) from None


@suggesting_kernel()
def _cost(graph: Graph, sets: int) -> Cost:
    return factors.cost(graph, 8 * sets * graph.size)
