"""Runs a kernel over one device's rows.

Every row is first solved in plain floats. Those that came too near underflow, and only those, are
then gathered and solved again in wide numbers, so no row depends on its neighbours.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from ctmc_jax._linalg.xla.steps import DROPPED
from ctmc_jax._linalg.xla.wide import Wide

# A batch that would hold more numbers than this at once goes in blocks.
_DEVICE_MEMORY, _CPU_CACHE = 2**28, 2**19

# A hard row costs many ordinary ones, so a block of them is a small share of the batch. A batch of
# unknown length has blocks of a fixed size.
_HARD_SHARE, _HARD_ROWS = 16, 32


class Method(NamedTuple):
    """How a kernel is to compute.

    Attributes:
        number: `Wide`, or `Sloped` if the kernel is being differentiated by a linear-scale factor.
        plain: Whether to try plain floats, and say for which rows that is sound.
    """

    number: type[Wide]
    plain: bool


# Gives the outputs of some rows, and whether each is sound. The batch is first.
BlockSolver = Callable[[Method, Sequence[Array]], tuple[list[Array], Bool[Array, " rows"]]]


def block_size(footprint: int, in_cache: bool) -> int:
    """How many rows to solve at once, if each holds about so many numbers."""
    rows = (_CPU_CACHE if in_cache else _DEVICE_MEMORY) // footprint
    # So few rows fill no vector, and only keep a matrix from lying in one piece.
    return rows if rows >= 8 else 1


def map_blocks(run: BlockSolver, method: Method, arrays: Sequence[Array], most: int) -> list[Array]:
    """The outputs for every row, of which at most so many are solved at once."""
    rows = arrays[0].shape[0]
    if isinstance(rows, int) and rows > most:
        outputs, sound = _in_blocks(lambda block: run(method, block), arrays, most)
    else:
        outputs, sound = run(method, arrays)
    if not method.plain:
        return outputs
    size = max(1, min(rows, most) // _HARD_SHARE) if isinstance(rows, int) else _HARD_ROWS

    def solve_hard_rows(carry: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        outputs, sound = carry
        hard, picked = lax.top_k(jnp.pad(~sound, (0, size)).astype(jnp.float32), size)
        chosen = [x.at[picked].get(mode="clip") for x in arrays]
        block, _ = run(method._replace(plain=False), chosen)
        # Sound rows that fill up the block are dropped, so that none depends on its neighbours.
        place = jnp.where(hard > 0, picked, -1 - picked)

        def paste(old: Array, new: Array | bool) -> Array:
            return old.at[place].set(new, unique_indices=True, **DROPPED)

        return list(map(paste, outputs, block)), paste(sound, True)

    return lax.while_loop(lambda carry: ~carry[1].all(), solve_hard_rows, (outputs, sound))[0]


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
