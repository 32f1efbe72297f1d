"""Keeps a map over rows within each shard of a sharded batch.

Left to the compiler, the loop over blocks would gather the batch, and the choice of arithmetic
would need every device to agree.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from jaxtyping import Array


def aligned(arrays: Sequence[Array], batch_axes: int) -> list[Array]:
    """Shards every array's batch like that of the first sharded array, and no other axis."""
    types = [jax.typeof(x) for x in arrays]
    varying = frozenset().union(*(t.manual_axis_type.varying for t in types))
    leader = next((t for t in types if any(t.sharding.spec[:batch_axes])), None)
    spec = leader.sharding.spec[:batch_axes] if leader else (None,) * batch_axes

    def align(x: Array, t: ShapedArray) -> Array:
        wanted = PartitionSpec(*spec, *(None,) * (t.ndim - batch_axes))
        if t.sharding.spec != wanted:
            x = jax.sharding.reshard(x, NamedSharding((leader or t).sharding.mesh, wanted))
        missing = tuple(varying - t.manual_axis_type.varying)
        return lax.pcast(x, missing, to="varying") if missing else x

    return [align(x, t) for x, t in zip(arrays, types, strict=True)]


def output_type(
    inputs: Sequence[ShapedArray], batch_axes: int, row: jax.ShapeDtypeStruct
) -> ShapedArray:
    """The type of an output with the given row, whose batch is sharded as the inputs' is."""
    model = next((t for t in inputs if not t.sharding.mesh.empty), inputs[0])
    spec = PartitionSpec(*model.sharding.spec[:batch_axes], *(None,) * row.ndim)
    return model.update(
        shape=(*model.shape[:batch_axes], *row.shape),
        dtype=row.dtype,
        weak_type=False,
        sharding=model.sharding.update(spec=spec),
    )


def lower(function: Callable, context: Any, values: Sequence[Any], batch_axes: int) -> Any:
    """Lowers a function of one shard's rows for the whole batch."""
    model = context.avals_out[0]
    mesh = model.sharding.mesh
    if mesh.empty:
        # `jit(..., in_shardings=...)` shards arrays whose types know nothing of a mesh.
        devices = getattr(context.module_context.axis_context, "num_devices", 1)
        mesh = AbstractMesh((devices,), ("rows",), (AxisType.Auto,)) if devices > 1 else mesh
    if free := set(mesh.axis_names) - set(mesh.manual_axes):
        spec = _batch_spec(model, mesh, batch_axes)
        function = jax.shard_map(
            function, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=free, check_vma=False
        )
    # The function's constants are the same on every device, and its inputs need not say otherwise.
    invariant = ShapedArray((), bool).manual_axis_type
    avals = [aval.update(manual_axis_type=invariant) for aval in context.avals_in]
    return mlir.lower_fun(function)(context.replace(avals_in=avals), *values)


def _batch_spec(model: ShapedArray, mesh: AbstractMesh, batch_axes: int) -> PartitionSpec:
    """How the batch is sharded.

    An array's type records this for explicit mesh axes. Each automatic mesh axis is assumed to
    split the first batch axis that it divides. If it splits another, data moves between devices,
    but the answer is still right.
    """
    entries = model.sharding.spec[:batch_axes]
    names = [[entry] if isinstance(entry, str) else list(entry or ()) for entry in entries]
    sizes = list(
        model.sharding.shard_shape(model.shape)[:batch_axes] if any(names) else model.shape
    )
    for name in mesh.auto_axes:
        parts = mesh.shape[name]
        axis = next((i for i in range(batch_axes) if sizes[i] % parts == 0), None)
        if axis is not None:
            names[axis].append(name)
            sizes[axis] //= parts
    return PartitionSpec(*(tuple(each) or None for each in names))
