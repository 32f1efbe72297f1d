"""Runs a function of rows on XLA, a block at a time.

Rows may first be solved in plain floats. Those that came too near underflow, and only those, are
then gathered and solved again in wide numbers, so no row depends on its neighbours.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from ctmc_jax._linalg.executor import RETRIED_ROWS, RETRIED_SHARE, Executor
from ctmc_jax._linalg.xla.steps import DROPPED

# Gives the outputs of some rows, and whether each is sound. The batch is first.
RowFunction = Callable[[Executor, Sequence[Array]], tuple[list[Array], Bool[Array, " rows"]]]


class Cost(NamedTuple):
    """What a row costs."""

    footprint: int  # roughly how many numbers it holds at once
    plain_first: bool = False  # whether plain floats are worth a try


def map_blocks(
    run: RowFunction, executor: Executor, arrays: Sequence[Array], cost: Cost
) -> list[Array]:
    """The outputs for every row."""
    rows, most = arrays[0].shape[0], executor.block_size(cost.footprint)
    first = dataclasses.replace(executor, plain=cost.plain_first)
    if isinstance(rows, int) and rows > most:
        outputs, sound = _in_blocks(lambda block: run(first, block), arrays, most)
    else:
        outputs, sound = run(first, arrays)
    if not cost.plain_first:
        return outputs
    size = max(1, min(rows, most) // RETRIED_SHARE) if isinstance(rows, int) else RETRIED_ROWS

    def retry(carry: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        outputs, sound = carry
        unsound, picked = lax.top_k(jnp.pad(~sound, (0, size)).astype(jnp.float32), size)
        chosen = [x.at[picked].get(mode="clip") for x in arrays]
        block, _ = run(executor, chosen)
        # Sound rows that fill up the block are dropped, so that none depends on its neighbours.
        place = jnp.where(unsound > 0, picked, -1 - picked)

        def paste(old: Array, new: Array | bool) -> Array:
            return old.at[place].set(new, unique_indices=True, **DROPPED)

        return list(map(paste, outputs, block)), paste(sound, True)

    return lax.while_loop(lambda carry: ~carry[1].all(), retry, (outputs, sound))[0]


def _in_blocks(run: Callable, arrays: Sequence[Array], most: int) -> tuple[list[Array], Array]:
    rows = len(arrays[0])
    blocks = -(-rows // most)
    size = -(-rows // blocks)
    run = jax.jit(run)
    shapes = jax.eval_shape(run, [x[:size] for x in arrays])

    def solve_block(index: Array, results: tuple) -> tuple:
        # The last block overlaps the one before it, which saves padding a copy of the input.
        start = jnp.minimum(index * size, rows - size)
        block = run([lax.dynamic_slice_in_dim(x, start, size) for x in arrays])
        paste = lambda old, new: lax.dynamic_update_slice_in_dim(old, new, start, 0)  # noqa: E731
        return jax.tree.map(paste, results, block)

    blank = jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), shapes)
    return lax.fori_loop(0, blocks, solve_block, blank)
