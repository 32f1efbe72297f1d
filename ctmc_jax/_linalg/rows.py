"""The JAX primitive that runs a function on every row of a batch, under any transformation.

A solve is fast only if it sees the whole batch, and runs on what suits the platform. `vmap` would
prevent the first, and only lowering knows the second. So the map over rows is a primitive. Its
rules for batching, differentiating and transposing each bind it to a new function, which is traced
only when it is lowered, for the one executor that will run it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxtyping import Array, PyTree

from ctmc_jax._linalg import shards
from ctmc_jax._linalg.caches import held_weakly
from ctmc_jax._linalg.derivative import drop_unused
from ctmc_jax._linalg.executor import FLOAT64_PLATFORMS, Executor, choose
from ctmc_jax._linalg.xla.blocks import Cost, RowFunction, map_blocks


@held_weakly
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Program:
    """A function of flat lists of arrays, and the other arguments of `map_rows`."""

    run: RowFunction
    outputs: tuple[jax.ShapeDtypeStruct, ...]
    cost: Callable[[], Cost]
    kernel_orders: float
    backend: str
    factors: frozenset[int]  # as indices
    by_factors: bool = False
    order: int = 0  # of derivative

    def __repr__(self) -> str:
        return f"Program(backend={self.backend!r})"


def map_rows(
    function: Callable[[Executor, Any], tuple[PyTree, Any]],
    inputs: PyTree,
    *,
    batch_axes: int,
    outputs: PyTree,
    cost: Callable[[], Cost],
    kernel_orders: float = 0,
    backend: str = "auto",
    factors: PyTree = None,
) -> Any:
    """Maps a function over rows.

    Args:
        function: Takes an `Executor`, and the inputs with one batch axis, first, whose length may
            be symbolic. It gives the outputs likewise, and which rows are sound, or `True`. No row
            may depend on another, and it may not close over traced values. It is traced with
            float64 enabled, if the platform has it.
        inputs: Arrays that all begin with the same batch axes, as the outputs will.
        batch_axes: How many axes are the batch.
        outputs: The shapes and types of one row's outputs.
        cost: What a row costs XLA. It is called only if XLA is to run.
        kernel_orders: How many orders of derivative the kernel has, counting the value as one.
        backend: Chooses the executor.
        factors: The inputs that are not logarithms, for `Executor.by_factors`.
    """
    arrays, structure = jax.tree.flatten(inputs)
    shapes, out_structure = jax.tree.flatten(outputs)

    def run(executor: Executor, arrays: Sequence[Array]) -> tuple[list[Array], Array]:
        results, sound = function(executor, jax.tree.unflatten(structure, arrays))
        leaves = zip(jax.tree.leaves(results), shapes, strict=True)
        sound = jnp.broadcast_to(sound, arrays[0].shape[:1])
        return [x.astype(row.dtype) for x, row in leaves], sound

    linear = {id(x) for x in jax.tree.leaves(factors)}
    indices = frozenset(i for i, x in enumerate(arrays) if id(x) in linear)
    program = _Program(run, tuple(shapes), cost, kernel_orders, backend, indices)
    return jax.tree.unflatten(out_structure, _bind(arrays, program, batch_axes))


def _bind(arrays: Sequence[Array], program: _Program, batch_axes: int) -> list[Array]:
    return _map_rows.bind(
        *shards.aligned(arrays, batch_axes), program=program, batch_axes=batch_axes
    )


def _evaluate(*arrays: Array, program: _Program, batch_axes: int) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(arrays, program, batch_axes)


def _abstract(*avals: ShapedArray, program: _Program, batch_axes: int) -> list[ShapedArray]:
    return [shards.output_type(avals, batch_axes, output) for output in program.outputs]


def _lower(context: Any, *values: Any, program: _Program, batch_axes: int, platform: str) -> Any:
    exporting = context.module_context.lowering_parameters.for_export
    executor = choose(program.backend, platform, exporting, program.order < program.kernel_orders)
    executor = dataclasses.replace(executor, by_factors=program.by_factors, order=program.order)
    run = functools.partial(_without_dead_code, program.run)

    def within_shard(*arrays: Array) -> list[Array]:
        batch = arrays[0].shape[:batch_axes]
        rows = [x.reshape(math.prod(batch), *x.shape[batch_axes:]) for x in arrays]
        if 0 in batch:
            outputs = [jnp.zeros((0, *row.shape), row.dtype) for row in program.outputs]
        elif executor.native:
            outputs, _ = run(executor, rows)
        else:
            outputs = map_blocks(run, executor, rows, program.cost())
        return [x.reshape(*batch, *x.shape[1:]) for x in outputs]

    has_float64 = platform in FLOAT64_PLATFORMS
    if not has_float64 and any(aval.dtype == jnp.float64 for aval in context.avals_in):
        raise ValueError("The input is float64, which this device lacks. Cast it to float32.")
    outer = jax.config.jax_enable_x64
    with jax.enable_x64(has_float64):
        if context.dim_var_values and jax.config.jax_enable_x64 != outer:
            context = _with_dimensions_retyped(context)
        return shards.lower(within_shard, context, values, batch_axes)


def _without_dead_code(run: RowFunction, executor: Executor, arrays: Sequence[Array]) -> Any:
    """XLA cannot drop the unused results of a call to the kernel, and is slow to drop the rest."""
    traced = jax.make_jaxpr(functools.partial(run, executor))(arrays)
    pruned, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), True)
    *outputs, sound = jaxpr_as_fun(ClosedJaxpr(pruned, traced.consts))(*arrays)
    return outputs, sound


def _with_dimensions_retyped(context: Any) -> Any:
    """Converts an export's symbolic sizes to the present default integer type.

    An export passes its sizes and platform to every function, as integers of the default type. When
    `enable_x64` changes that type, functions that were lowered before no longer fit, so their
    caches are dropped too.
    """
    kind = ir.IntegerType.get_signless(64 if jax.config.jax_enable_x64 else 32)
    scalar = ir.RankedTensorType.get((), kind)
    return context.replace(
        dim_var_values=[stablehlo.convert(scalar, each) for each in context.dim_var_values],
        module_context=context.module_context.replace(
            lowering_cache={}, cached_primitive_lowerings={}
        ),
    )


def _batch(
    arrays: Sequence[Array], axes: Sequence[int | None], *, program: _Program, batch_axes: int
) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    arrays = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(arrays, axes, strict=True)
    ]
    return _bind(arrays, program, batch_axes + 1), [0] * len(program.outputs)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, program: _Program, batch_axes: int
) -> tuple[list[Array], list[Any]]:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    real = [i for i, out in enumerate(program.outputs) if jnp.issubdtype(out.dtype, jnp.floating)]
    smooth, count = _with_outputs(program, real), len(primals)

    def run(executor: Executor, arrays: Sequence[Array]) -> tuple[list[Array], Array]:
        function = _varying(smooth, executor, arrays[:count], moving)
        at = [arrays[i] for i in moving]
        return _unless_overflown(
            executor, *jax.jvp(function, [at], [list(arrays[count:])], has_aux=True)[1:]
        )

    outputs = _bind(primals, program, batch_axes)
    operands = [*primals, *(tangents[i] for i in moving)]
    derivative = dataclasses.replace(
        smooth,
        run=run,
        order=program.order + 1,
        by_factors=program.by_factors or not program.factors.isdisjoint(moving),
    )
    tangents = _bind(operands, derivative, batch_axes)
    zeros = [ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs]
    return outputs, _replaced(zeros, real, tangents)


def _transpose(
    cotangents: Sequence[Any], *operands: Any, program: _Program, batch_axes: int
) -> list[Array | None]:
    linear = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    known = [i for i in range(len(operands)) if i not in linear]
    used = [i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]
    nothing: list[Any] = [None] * len(operands)
    if not used:
        return nothing
    avals = [operands[i].aval for i in linear]
    outputs = tuple(jax.ShapeDtypeStruct(aval.shape[batch_axes:], aval.dtype) for aval in avals)

    def run(executor: Executor, arrays: Sequence[Array]) -> tuple[list[Array], Array]:
        fixed = _replaced(nothing, known, arrays[: len(known)])
        function = _varying(_with_outputs(program, used), executor, fixed, linear)
        origin = [jnp.zeros((arrays[0].shape[0], *out.shape), out.dtype) for out in outputs]
        _, vjp, sound = jax.vjp(function, origin, has_aux=True)
        return _unless_overflown(executor, vjp(list(arrays[len(known) :]))[0], sound)

    arrays = [*(operands[i] for i in known), *(cotangents[i] for i in used)]
    factors = frozenset(place for place, i in enumerate(known) if i in program.factors)
    transposed = dataclasses.replace(program, run=run, outputs=outputs, factors=factors)
    return _replaced(nothing, linear, _bind(arrays, transposed, batch_axes))


def _unless_overflown(
    executor: Executor, tangents: list[Array], sound: Array
) -> tuple[list[Array], Array]:
    """In plain floats, a row whose derivative overflows is unsound."""
    if executor.plain:
        tangents = lax.optimization_barrier(tangents)  # Or XLA works them out again for the check.
        for tangent in tangents:
            sound &= jnp.isfinite(tangent).all(range(1, tangent.ndim))
    elif executor.by_factors and not executor.native:  # It saturates, so that 0 times it is 0.
        bounds = (float(jnp.finfo(tangent.dtype).max) / 256 for tangent in tangents)
        tangents = [x.clip(-bound, bound) for x, bound in zip(tangents, bounds, strict=True)]
    return tangents, sound


def _keeping(params: dict, kept: list[int]) -> dict:
    return {"program": _with_outputs(params["program"], kept)}


def _with_outputs(program: _Program, kept: list[int]) -> _Program:
    """A program that computes only the outputs whose indices are `kept`."""
    if len(kept) == len(program.outputs):
        return program

    def some(run: Callable, *arguments: Any) -> tuple[list[Array], Array]:
        outputs, sound = run(*arguments)
        return [outputs[i] for i in kept], sound

    return dataclasses.replace(
        program,
        run=functools.partial(some, program.run),
        outputs=tuple(program.outputs[i] for i in kept),
    )


def _varying(program: _Program, executor: Executor, arrays: Sequence, free: list[int]) -> Callable:
    """The program as a function of the inputs whose indices are `free`, with the others fixed."""
    return lambda values: program.run(executor, _replaced(arrays, free, values))


def _replaced(items: Sequence, indices: list[int], values: Sequence) -> list:
    replacements = dict(zip(indices, values, strict=True))
    return [replacements.get(i, item) for i, item in enumerate(items)]


_compiled = jax.jit(_bind, static_argnums=(1, 2))

_map_rows = Primitive("map_rows")
_map_rows.multiple_results = True
_map_rows.def_impl(_evaluate)
_map_rows.def_abstract_eval(_abstract)
mlir.register_lowering(_map_rows, functools.partial(_lower, platform="other"))
for _platform in FLOAT64_PLATFORMS:
    mlir.register_lowering(_map_rows, functools.partial(_lower, platform=_platform), _platform)
batching.primitive_batchers[_map_rows] = _batch
ad.primitive_jvps[_map_rows] = _jvp
ad.primitive_transposes[_map_rows] = _transpose
partial_eval.dce_rules[_map_rows] = functools.partial(drop_unused, _keeping)
