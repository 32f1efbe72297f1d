"""The JAX primitive that runs a kernel on every row of a batch, under any transformation.

A kernel is fast only if it sees the whole batch, and solves only its hard rows a second time.
`vmap` would prevent both, and `custom_vmap` has no reverse mode. So the map over rows is a
primitive. Its rules for batching, differentiating and transposing each bind the same primitive to a
new kernel.

The executor is chosen when the primitive is lowered, once the platform is known, and only that one
is traced.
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
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxtyping import Array, Bool, PyTree

from ctmc_jax._linalg import shards
from ctmc_jax._linalg.backend import runs_natively
from ctmc_jax._linalg.native.call import Call
from ctmc_jax._linalg.xla.blocks import BlockSolver, Method, block_size, map_blocks
from ctmc_jax._linalg.xla.wide import Sloped, Wide


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """A function of flat lists of arrays, for each executor. See `map_rows`."""

    run: BlockSolver
    outputs: tuple[jax.ShapeDtypeStruct, ...]  # of one row
    method: Method
    factors: frozenset[int]  # the indices of the inputs that are not logarithms
    footprint: int
    native: Call | None
    backend: str

    def __repr__(self) -> str:
        return f"Kernel(backend={self.backend!r})"


def map_rows(
    kernel: Callable[[Method, Any], tuple[PyTree, Bool[Array, " rows"]]],
    inputs: PyTree,
    *,
    batch_axes: int,
    outputs: PyTree,
    factors: PyTree = None,
    footprint: int = 1,
    plain_first: bool = True,
    native: Call | None = None,
    backend: str = "auto",
) -> Any:
    """Maps a kernel over rows.

    Args:
        kernel: The XLA executor's form. It takes a `Method`, and the inputs with one batch axis,
            first, whose length may be symbolic. It gives the outputs likewise, and whether each
            row is sound. No row may depend on another, and it may not close over traced values.
            It is traced only if it is to run, with float64 enabled except on a TPU.
        inputs: Arrays that all begin with the same batch axes, as the outputs will.
        batch_axes: How many axes are the batch.
        outputs: The shapes and types of one row's outputs.
        factors: The inputs that are not logarithms, and so need a derivative at a value of 0.
        footprint: Roughly how many numbers the kernel holds for one row.
        plain_first: Whether to try `Method.plain`, and then solve the unsound rows again.
        native: The native executor's form, if there is one.
        backend: Chooses between them, when the program is lowered.
    """
    arrays, structure = jax.tree.flatten(inputs)
    shapes, out_structure = jax.tree.flatten(outputs)

    def run(method: Method, arrays: Sequence[Array]) -> tuple[list[Array], Array]:
        results, sound = kernel(method, jax.tree.unflatten(structure, arrays))
        leaves = zip(jax.tree.leaves(results), shapes, strict=True)
        return [x.astype(row.dtype) for x, row in leaves], sound

    linear = {id(x) for x in jax.tree.leaves(factors)}
    indices = frozenset(i for i, x in enumerate(arrays) if id(x) in linear)
    method = Method(Wide, plain_first)
    flat = Kernel(run, tuple(shapes), method, indices, footprint, native, backend)
    return jax.tree.unflatten(out_structure, _bind(arrays, flat, batch_axes))


def _bind(arrays: Sequence[Array], kernel: Kernel, batch_axes: int) -> list[Array]:
    return _map_rows.bind(*shards.aligned(arrays, batch_axes), kernel=kernel, batch_axes=batch_axes)


def _evaluate(*arrays: Array, kernel: Kernel, batch_axes: int) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(arrays, kernel, batch_axes)


def _abstract(*avals: ShapedArray, kernel: Kernel, batch_axes: int) -> list[ShapedArray]:
    return [shards.output_type(avals, batch_axes, output) for output in kernel.outputs]


def _lower(context: Any, *values: Any, kernel: Kernel, batch_axes: int, platform: str) -> Any:
    exporting = context.module_context.lowering_parameters.for_export
    natively = kernel.native and runs_natively(kernel.backend, platform == "cpu", exporting)
    # A CPU that is asked for "xla" gets the very program that an accelerator does.
    block = block_size(kernel.footprint, in_cache=platform == "cpu" and kernel.backend != "xla")

    def within_shard(*arrays: Array) -> list[Array]:
        batch = arrays[0].shape[:batch_axes]
        rows = [x.reshape(math.prod(batch), *x.shape[batch_axes:]) for x in arrays]
        if 0 in batch:
            outputs = [jnp.zeros((0, *row.shape), row.dtype) for row in kernel.outputs]
        elif kernel.native and natively:
            outputs = kernel.native(rows, kernel.outputs)
        else:
            outputs = map_blocks(kernel.run, kernel.method, rows, block)
        return [x.reshape(*batch, *x.shape[1:]) for x in outputs]

    if platform == "tpu" and any(aval.dtype == jnp.float64 for aval in context.avals_in):
        raise ValueError("The input is float64, which a TPU does not have. Cast it to float32.")
    outer = jax.config.jax_enable_x64
    with jax.enable_x64(platform != "tpu"):
        if context.dim_var_values and jax.config.jax_enable_x64 != outer:
            context = _with_dimensions_retyped(context)
        return shards.lower(within_shard, context, values, batch_axes)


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
    arrays: Sequence[Array], axes: Sequence[int | None], *, kernel: Kernel, batch_axes: int
) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    arrays = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(arrays, axes, strict=True)
    ]
    return _bind(arrays, kernel, batch_axes + 1), [0] * len(kernel.outputs)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, kernel: Kernel, batch_axes: int
) -> tuple[list[Array], list[Any]]:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    real = [i for i, out in enumerate(kernel.outputs) if jnp.issubdtype(out.dtype, jnp.floating)]
    smooth, count = _with_outputs(kernel, real), len(primals)

    def run(method: Method, arrays: Sequence[Array]) -> tuple[list[Array], Array]:
        function = _varying(smooth, method, arrays[:count], moving)
        at = [arrays[i] for i in moving]
        return _handle_overflow(
            method, *jax.jvp(function, [at], [list(arrays[count:])], has_aux=True)[1:]
        )

    outputs = _bind(primals, kernel, batch_axes)
    operands = [*primals, *(tangents[i] for i in moving)]
    native = smooth.native and smooth.native.pushed(moving)
    method = kernel.method._replace(number=Sloped) if kernel.factors & {*moving} else kernel.method
    pushed = dataclasses.replace(smooth, run=run, method=method, native=native)
    tangents = _bind(operands, pushed, batch_axes)
    zeros = [ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs]
    return outputs, _replaced(zeros, real, tangents)


def _transpose(
    cotangents: Sequence[Any], *operands: Any, kernel: Kernel, batch_axes: int
) -> list[Array | None]:
    linear = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    known = [i for i in range(len(operands)) if i not in linear]
    used = [i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]
    nothing: list[Any] = [None] * len(operands)
    if not used:
        return nothing
    avals = [operands[i].aval for i in linear]
    outputs = tuple(jax.ShapeDtypeStruct(aval.shape[batch_axes:], aval.dtype) for aval in avals)

    def run(method: Method, arrays: Sequence[Array]) -> tuple[list[Array], Array]:
        fixed = _replaced(nothing, known, arrays[: len(known)])
        function = _varying(_with_outputs(kernel, used), method, fixed, linear)
        origin = [jnp.zeros((arrays[0].shape[0], *out.shape), out.dtype) for out in outputs]
        _, pull_back, sound = jax.vjp(function, origin, has_aux=True)
        return _handle_overflow(method, pull_back(list(arrays[len(known) :]))[0], sound)

    arrays = [*(operands[i] for i in known), *(cotangents[i] for i in used)]
    native = kernel.native and kernel.native.transposed(linear, used)
    factors = frozenset(place for place, i in enumerate(known) if i in kernel.factors)
    transposed = dataclasses.replace(
        kernel, run=run, outputs=outputs, factors=factors, native=native
    )
    return _replaced(nothing, linear, _bind(arrays, transposed, batch_axes))


def _handle_overflow(
    method: Method, tangents: list[Array], sound: Array
) -> tuple[list[Array], Array]:
    """Handles derivatives that overflow.

    In plain floats their rows become unsound, to be solved again. In `Sloped` numbers they
    saturate.
    """
    if method.plain:
        tangents = lax.optimization_barrier(tangents)  # Or XLA works them out again for the check.
        for tangent in tangents:
            sound &= jnp.isfinite(tangent).all(range(1, tangent.ndim))
    elif method.number is Sloped:
        bounds = (float(jnp.finfo(tangent.dtype).max) / 256 for tangent in tangents)
        tangents = [
            tangent.clip(-bound, bound) for tangent, bound in zip(tangents, bounds, strict=True)
        ]
    return tangents, sound


def _drop_unused(used: list[bool], *arguments: Any) -> tuple[list[bool], JaxprEqn | None]:
    """The rule for dead code elimination: the kernel stops computing unused outputs."""
    # JAX versions differ in what else they pass to this rule.
    [equation] = [argument for argument in arguments if isinstance(argument, JaxprEqn)]
    kept = [i for i, is_used in enumerate(used) if is_used]
    if not kept:
        return [False] * len(equation.invars), None
    params = equation.params | {"kernel": _with_outputs(equation.params["kernel"], kept)}
    outvars = [equation.outvars[i] for i in kept]
    return [True] * len(equation.invars), equation.replace(outvars=outvars, params=params)


def _with_outputs(kernel: Kernel, kept: list[int]) -> Kernel:
    """A kernel that computes only the outputs whose indices are `kept`."""
    if len(kept) == len(kernel.outputs):
        return kernel

    def some(run: Callable, *arguments: Any) -> tuple[list[Array], Array]:
        outputs, sound = run(*arguments)
        return [outputs[i] for i in kept], sound

    return dataclasses.replace(
        kernel,
        run=functools.partial(some, kernel.run),
        outputs=tuple(kernel.outputs[i] for i in kept),
        native=kernel.native and kernel.native.only(kept),
    )


def _varying(kernel: Kernel, method: Method, arrays: Sequence, free: list[int]) -> Callable:
    """The kernel as a function of the inputs whose indices are `free`, with the others fixed."""
    return lambda values: kernel.run(method, _replaced(arrays, free, values))


def _replaced(items: Sequence, indices: list[int], values: Sequence) -> list:
    replacements = dict(zip(indices, values, strict=True))
    return [replacements.get(i, item) for i, item in enumerate(items)]


_compiled = jax.jit(_bind, static_argnums=(1, 2))

_map_rows = Primitive("map_rows")
_map_rows.multiple_results = True
_map_rows.def_impl(_evaluate)
_map_rows.def_abstract_eval(_abstract)
mlir.register_lowering(_map_rows, functools.partial(_lower, platform="other"))
mlir.register_lowering(_map_rows, functools.partial(_lower, platform="cpu"), platform="cpu")
mlir.register_lowering(_map_rows, functools.partial(_lower, platform="tpu"), platform="tpu")
batching.primitive_batchers[_map_rows] = _batch
ad.primitive_jvps[_map_rows] = _jvp
ad.primitive_transposes[_map_rows] = _transpose
partial_eval.dce_rules[_map_rows] = _drop_unused
