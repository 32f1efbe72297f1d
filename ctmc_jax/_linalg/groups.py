"""Sums, maxima and copies within groups of entries along one axis.

A GPU runs a scatter in no fixed order, so its sums differ from run to run. Groups that are known
while tracing need no scatter, because each can gather its members. But JAX would transpose that
gather into a scatter. So these operations are a primitive, whose rule makes summing and spreading
each other's transposes.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Int, Shaped

from ctmc_jax._linalg.caches import held_weakly

_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}

# Groups of different sizes share a padded table if it has at most this many entries per member,
# and this many more. It never has over four entries per member.
_MOST_PADDING, _FREE_PADDING = 1.25, 4096


@held_weakly
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Groups:
    """Assigns item i to group `ids[i]`, out of `count` groups."""

    ids: Int[np.ndarray, " items"]
    count: int

    @classmethod
    def of_sizes(cls, sizes: Int[np.ndarray, " count"]) -> "Groups":
        """Consecutive groups of those sizes."""
        return cls(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes), len(sizes))

    def spread(self, array: Shaped[Array, "..."], axis: int = 0) -> Shaped[Array, "..."]:
        """Gives each item its group's entry."""
        return self._apply("spread", array, axis)

    def sum(self, array: Shaped[Array, "..."], axis: int = 0) -> Shaped[Array, "..."]:
        """Each group's sum."""
        return self._apply("sum", array, axis)

    def max(self, array: Shaped[Array, "..."], axis: int = 0) -> Shaped[Array, "..."]:
        """Each group's largest entry, or the type's lowest if it is empty. It has no derivative."""
        return self._apply("max", lax.stop_gradient(array), axis)

    def any(self, mask: Shaped[Array, "..."], axis: int = 0) -> Shaped[Array, "..."]:
        """Whether the mask holds anywhere in each group."""
        return self._apply("max", mask, axis)

    def __repr__(self) -> str:
        return f"Groups({len(self.ids)} items in {self.count})"

    def _apply(self, operation: str, array: Array, axis: int) -> Array:
        if self._run == 1:
            return jnp.asarray(array)
        return _grouped.bind(array, groups=self, operation=operation, axis=axis % array.ndim)

    @functools.cached_property
    def _run(self) -> int:
        """The size of the groups if they are consecutive and all alike, and otherwise 0."""
        size = len(self.ids) // max(self.count, 1)
        regular = size and np.array_equal(self.ids, np.arange(self.count * size) // size)
        return size if regular else 0

    @functools.cached_property
    def _tables(self) -> tuple[list[np.ndarray], np.ndarray]:
        tables, [lines] = padded_tables([self])
        return [table for [table] in tables], lines


def padded_tables(several: Sequence[Groups]) -> tuple[list[np.ndarray], np.ndarray]:
    """Tables of members with a line for each group, padded with −1, and each group's line.

    Each table is for a range of sizes. The first axis of every array is by grouping.
    """
    count = max(groups.count for groups in several)
    sizes = np.stack([np.bincount(groups.ids, minlength=count) for groups in several])
    members = np.concatenate([np.argsort(groups.ids, kind="stable") for groups in several])
    starts, left = offsets(sizes)[:-1].reshape(sizes.shape), np.argsort(-sizes, kind="stable")
    tables, order = [], []
    while left.size:
        longest = np.take_along_axis(sizes, left, 1).max(0, initial=1)
        room = np.minimum(_MOST_PADDING * longest.cumsum() + _FREE_PADDING, 4 * longest.cumsum())
        fitting = np.sum(longest[0] * np.arange(1, len(longest) + 1) <= room)
        chosen, left, place = np.sort(left[:, :fitting]), left[:, fitting:], np.arange(longest[0])
        start, size = (np.take_along_axis(x, chosen, 1)[..., None] for x in (starts, sizes))
        found = members.take(start + place, mode="clip")
        tables.append(np.where(place < size, found, -1).astype(np.int32))
        order.append(chosen)
    return tables, np.argsort(np.concatenate(order, 1)).astype(np.int32)


def offsets(sizes: Int[np.ndarray, "..."]) -> Int[np.ndarray, " _"]:
    """Where each of some consecutive groups starts, and then their total size."""
    return np.concatenate([[0], np.cumsum(sizes)])


def ranks(sizes: Int[np.ndarray, " count"]) -> Int[np.ndarray, " items"]:
    """Each item's place in its group, for consecutive groups of those sizes."""
    return np.arange(sizes.sum()) - np.repeat(offsets(sizes)[:-1], sizes)


def pairs(ids: Int[np.ndarray, " items"]) -> tuple[np.ndarray, np.ndarray]:
    """Every ordered pair of two different items that share a group."""
    order, sizes = np.argsort(ids, kind="stable"), np.bincount(ids)
    partners = np.repeat(sizes, sizes)
    first = np.repeat(np.arange(len(ids)), partners)
    second = np.repeat(offsets(sizes)[:-1], sizes)[first] + ranks(partners)
    distinct = first != second
    return order[first[distinct]].astype(np.int32), order[second[distinct]].astype(np.int32)


def _compute(array: Array, *, groups: Groups, operation: str, axis: int) -> Array:
    before, after = array.shape[:axis], array.shape[axis + 1 :]
    runs = (*before, groups.count, groups._run, *after)
    if not len(groups.ids):
        size = 0 if operation == "spread" else groups.count
        return jnp.full((*before, size, *after), _neutral(operation, array))
    if operation == "spread":
        if not groups._run:
            return _gather(array, groups.ids.astype(np.int32), axis)
        copies = jnp.broadcast_to(jnp.expand_dims(array, axis + 1), runs)
        return copies.reshape(*before, len(groups.ids), *after)

    def reduce(members: Array) -> Array:
        return members.sum(axis + 1, array.dtype) if operation == "sum" else members.max(axis + 1)

    def padded(table: np.ndarray) -> Array:
        members = _gather(array, table.clip(0), axis)
        if table.min() >= 0:
            return members
        present = lax.broadcast_in_dim(table >= 0, members.shape, (axis, axis + 1))
        return jnp.where(present, members, _neutral(operation, array))

    if groups._run:
        return reduce(array.reshape(runs))
    tables, lines = groups._tables
    parts = [reduce(padded(table)) for table in tables]
    return parts[0] if len(parts) == 1 else _gather(jnp.concatenate(parts, axis), lines, axis)


def _gather(array: Array, indices: np.ndarray, axis: int) -> Array:
    return array.at[*[slice(None)] * axis, indices].get(**_IN_BOUNDS)


def _neutral(operation: str, like: Array) -> np.ndarray:
    if operation != "max" or like.dtype == bool:
        return np.zeros((), like.dtype)
    whole = jnp.issubdtype(like.dtype, jnp.integer)
    return np.array(jnp.iinfo(like.dtype).min if whole else -np.inf, like.dtype)


def _abstract(aval: ShapedArray, *, groups: Groups, operation: str, axis: int) -> ShapedArray:
    size = len(groups.ids) if operation == "spread" else groups.count
    return aval.update(shape=(*aval.shape[:axis], size, *aval.shape[axis + 1 :]), weak_type=False)


def _lower(context: Any, value: Any, **params: Any) -> Any:
    # Each shard does the same to its own rows, so the tables need not be told of any mesh.
    ins, outs = (
        [ShapedArray(aval.shape, aval.dtype) for aval in avals]
        for avals in (context.avals_in, context.avals_out)
    )
    plain = context.replace(avals_in=ins, avals_out=outs)
    return mlir.lower_fun(_compute, multiple_results=False)(plain, value, **params)


def _evaluate(array: Array, **params: Any) -> Array:
    with jax.disable_jit(False):
        return _compiled(array, **params)


def _batch(arrays: Sequence[Array], axes: Sequence[int], *, axis: int, **params: Any) -> tuple:
    return _grouped.bind(arrays[0], axis=axis + (axes[0] <= axis), **params), axes[0]


def _transpose(cotangent: Array, _: Any, *, operation: str, **params: Any) -> list[Array]:
    opposite = {"sum": "spread", "spread": "sum"}[operation]
    return [_grouped.bind(cotangent, operation=opposite, **params)]


_grouped = Primitive("grouped")
_compiled = jax.jit(_grouped.bind, static_argnames=("groups", "operation", "axis"))
_grouped.def_impl(_evaluate)
_grouped.def_abstract_eval(_abstract)
mlir.register_lowering(_grouped, _lower)
batching.primitive_batchers[_grouped] = _batch
ad.deflinear2(_grouped, _transpose)
