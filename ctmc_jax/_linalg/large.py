"""The functions of solve.py for large sparse chains, which the native executor solves by fronts.

An exported program and a second derivative still go through the XLA executor, if the chain is small
enough for it.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ctmc_jax._base.status import Status
from ctmc_jax._linalg.graph import Graph
from ctmc_jax._linalg.legal import is_legal, valid_rates
from ctmc_jax._linalg.native import call, fronts, library
from ctmc_jax._linalg.plan import MAX_DENSE_STATES
from ctmc_jax._linalg.rows import map_rows
from ctmc_jax._linalg.scaled import Scaled
from ctmc_jax._linalg.xla import hitting as xla_hitting
from ctmc_jax._linalg.xla import stationary as xla_stationary
from ctmc_jax._linalg.xla import transient as xla_transient
from ctmc_jax._linalg.xla.blocks import Method

# Up to this size, the kernel for small chains is faster: it puts a row in each lane of a vector.
_MOST_SMALL_STATES = 1000
# A footprint so large that the XLA executor takes blocks of one row.
_ONE_ROW_AT_A_TIME = 2**30


def applies_to(graph: Graph, backend: str = "auto") -> bool:
    """Whether this module solves the chain: it is large and sparse, and the kernel can run."""
    if not graph.pattern or graph.size <= _MOST_SMALL_STATES or backend == "xla":
        return False
    device = jax.config.jax_default_device or jax.default_backend()
    on_cpu = getattr(device, "platform", device) == "cpu"
    return backend == "native" or (on_cpu and library.is_built_or_warn())


def check_memory(graph: Any) -> None:
    """Raises `ValueError` if eliminating the chain would pass the memory limit."""
    if not fronts.fits(graph.pattern):
        raise ValueError(
            f"Eliminating this chain of {graph.size:,} states would take "
            f"{fronts.tree_of(graph.pattern).bytes / 1e9:,.1f} GB of memory, past the "
            f"limit of {fronts.MAX_BYTES / 1e9:g} GB."
        )


@contextlib.contextmanager
def suggesting_native() -> Iterator[None]:
    """When the XLA executor refuses a sparse chain, adds that the native kernel could solve it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(
            f"{error} Only the native kernel takes larger sparse chains. It runs on a CPU, has no "
            "second derivatives, and cannot be exported."
        ) from None


def stationary(graph: Any, rates: Scaled, initial: Scaled | None, backend: str) -> list[Array]:
    """The fields of a `Solution`."""
    native = call.by_fronts(fronts.tables(graph.pattern), rates, initial)
    kernel = functools.partial(xla_stationary.kernel, graph)
    return _map(kernel, native, (rates, initial), (graph.size,), backend)


def until_stopped(
    graph: Any, rates: Scaled, masks: Array, timed: bool
) -> tuple[Array, Array, Array]:
    """Hitting times to a `[..., n]` mask if `timed`, or else absorption in `[..., k, n]` masks."""
    shape = (graph.size,) if timed else (graph.size, masks.shape[-2])
    plan = fronts.tables(graph.pattern, math.prod(shape[1:]), timed)
    native = call.by_fronts(plan, rates, last=call.Field.TARGETS)
    kernel = xla_hitting.times_kernel if timed else xla_hitting.absorption_kernel
    inputs = rates, _nan_where_invalid(masks, graph, rates)
    values, logs, status = _map(functools.partial(kernel, graph), native, inputs, shape)
    return values, logs, status


def transient(graph: Any, rates: Scaled, initial: Scaled, times: Scaled) -> list[Array]:
    """The `[..., T, n]` distributions from `[..., n]` masses at `[..., T]` times, and statuses."""
    count = times.shape[-1]
    moments = times.factor if times.log is None else times.factor * jnp.exp(times.log)
    legal = is_legal(Scaled(moments))
    inputs = rates, initial, _nan_where_invalid(jnp.where(legal, moments, 0), graph, rates)
    native = call.by_fronts(fronts.tables(graph.pattern, count), rates, initial, call.Field.TIMES)
    *values, status = _map(
        functools.partial(_transient_on_xla, graph), native, inputs, (count, graph.size)
    )
    status = jnp.where(legal, status[..., None], int(Status.INVALID_INPUT))
    return [*(jnp.where(legal[..., None], x, jnp.nan) for x in values), status]


def _map(
    kernel: Callable,
    native: call.Call,
    inputs: tuple,
    shape: tuple[int, ...],
    backend: str = "auto",
) -> list[Array]:
    dtype = inputs[0].dtype
    outputs = (shape, dtype), (shape, dtype), ((), jnp.int32), ((), dtype)
    return map_rows(
        suggesting_native()(kernel),
        inputs,
        batch_axes=len(inputs[0].shape) - 1,
        outputs=[jax.ShapeDtypeStruct(*each) for each in outputs[: len(native.results)]],
        factors=[each.factor if isinstance(each, Scaled) else each for each in inputs],
        footprint=_ONE_ROW_AT_A_TIME,
        native=native,
        backend=backend,
    )


def _nan_where_invalid(array: Array, graph: Graph, rates: Scaled) -> Array:
    """Sets `array` to NaN in the rows whose rates are invalid, so that the kernel reports them."""
    valid = valid_rates(graph, jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), rates))
    return jnp.where(jnp.expand_dims(valid, range(valid.ndim, array.ndim)), array, jnp.nan)


def _transient_on_xla(
    graph: Graph, method: Method, inputs: tuple[Scaled, Scaled, Float[Array, "rows T"]]
) -> tuple[tuple[Array, ...], Array]:
    """`transient` on the XLA executor, which makes the chain dense and solves each time in turn."""
    if graph.size > MAX_DENSE_STATES:
        raise ValueError(
            f"The chain has {graph.size:,} states, past the limit of {MAX_DENSE_STATES:,} for a "
            "dense matrix."
        )
    rates, initial, times = inputs
    starts = jax.tree.map(lambda x: x[:, None], initial)
    (probs, logs, status), sound = jax.lax.map(
        lambda time: xla_transient.kernel(graph, method, (rates, starts, Scaled(time[:, None]))),
        times.T,
    )
    by_row = (x[:, :, 0].swapaxes(0, 1) for x in (probs, logs))
    return (*by_row, status.max((0, 2))), sound.all(0)
