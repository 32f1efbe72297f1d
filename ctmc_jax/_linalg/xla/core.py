"""The second stage: a dense matrix, eliminated from its last state to its first.

The border's sources are its first rows, and the rewards and exits its first columns. It goes in a
loop over panels, which masks the states that have gone, since it cannot shrink its arrays.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ctmc_jax._linalg.xla.arithmetic import Number, Plain
from ctmc_jax._linalg.xla.pivot import Border, pivot, spread_from_roots

# The derivative of a loop keeps the scale of every term of every sum, unless they are recomputed.
_recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


class Panel(NamedTuple):
    """What some consecutive states were left with when their turn came."""

    inflow: Number  # [rows, width, batch], from the rows before the panel
    leaving: Number  # [width, columns, batch], to the columns before the panel
    sojourn: Number  # [width, width, batch], the time in j from i until the panel is left
    outflow: Number  # [width, batch]


def solve(rates: Number, border: Border, occupy: bool) -> tuple[Number, Number]:
    """Eliminates every state, and substitutes back.

    Returns:
        `[n, vectors, batch]`. With `occupy`, these are the occupancy from each source until the
        chain is left, and then the limit from the first source. Otherwise they are the total of
        each reward until it is left, and then the chance of each exit. Also each state's outflow.
    """
    size, sources = border.sources.shape[:2]
    rewards, columns = border.rewards.shape[1], border.rewards.shape[1] + border.exits.shape[1]
    join = rates.concatenate
    top = join([rates.full(0, sources, columns), border.sources.transposed()], 1)
    matrix = join([top, join([border.rewards, border.exits, rates], 1)])
    given = np.eye(sources + 1, sources, dtype=bool) if occupy else np.eye(columns, dtype=bool)
    known = rates.full(1, *given.shape).where(given[..., None])
    found, outflow = _looped(matrix, size, rewards, known, occupy)
    return found[:, given.shape[1] :][:, :size].transposed(), outflow[:size]


def _substitute(known: Number, panel: Panel, occupy: bool) -> Number:
    """The panel's `[vectors, width, batch]`, given the vectors on everything before it."""
    inflow, leaving, sojourn, outflow = panel
    if not occupy:
        return known[:, : leaving.shape[1]] @ leaving.transposed() @ sojourn.transposed()
    found = known[:, : inflow.shape[0]] @ inflow @ sojourn
    return found + spread_from_roots(found, outflow, (sojourn @ leaving[:, :1])[:, 0]) @ sojourn


def _looped(
    matrix: Number, size: int, rewards: int, known: Number, occupy: bool
) -> tuple[Number, Number]:
    sources, columns = matrix.shape[0] - size, matrix.shape[1] - size
    widest = 32 if size <= 32 or size > 160 else 16
    count = -(-size // widest)
    width = -(-size // count)
    # Spare states, which are joined to nothing, fill up the last panel.
    spare = count * width - size
    matrix = matrix.concatenate([matrix, matrix.full(0, spare, matrix.shape[1])])
    matrix = matrix.concatenate([matrix, matrix.full(0, matrix.shape[0], spare)], 1)
    row, column = (jnp.arange(length, dtype=jnp.int32)[:, None] for length in matrix.shape[:2])

    def eliminate_panel(matrix: Number, start: Array) -> tuple[Number, Panel]:
        rows = matrix.window(sources + start, width)
        inflow = matrix.window(columns + start, width, 1).where((row < sources + start)[:, None])
        leaving = rows.where((column < columns + start)[None])
        within = rows.window(columns + start, width, 1)
        sojourn, outflow = _sojourn(within, leaving[:, rewards:].sum(1))
        leaving, _ = pivot(leaving, outflow[:, None], (column == columns - 1)[None])
        return matrix + inflow @ (sojourn @ leaving), Panel(inflow, leaving, sojourn, outflow)

    def substitute_panel(known: Number, each: tuple[Array, Panel]) -> tuple[Number, None]:
        start, found = (
            each[0] + (sources if occupy else columns),
            _substitute(known, each[1], occupy),
        )
        paste = lambda old, new: lax.dynamic_update_slice_in_dim(old, new, start, 1)  # noqa: E731
        return known.map(paste, found), None

    if count > 1 and not isinstance(matrix, Plain):
        eliminate_panel = _recomputed(eliminate_panel)
    starts = width * jnp.arange(count, dtype=jnp.int32)
    _, panels = lax.scan(eliminate_panel, matrix, starts, reverse=True)
    known = known.concatenate([known, known.full(0, known.shape[0], count * width)], 1)
    return lax.scan(_recomputed(substitute_panel), known, (starts, panels))[
        0
    ], panels.outflow.reshape(-1)


def _sojourn(within: Number, exits: Number) -> tuple[Number, Number]:
    """Inverts a panel's negated generator by Gauss–Jordan steps, and gives each state's outflow.

    `within` holds the rates inside the panel, and `exits` each state's rate of leaving it.
    """
    width = within.shape[0]
    # Column 0 is the exit. The column of a state that has gone holds that column of the inverse.
    column = jnp.arange(-1, width, dtype=jnp.int32)[None, :, None]
    row = jnp.arange(width, dtype=jnp.int32)[:, None, None]

    def eliminate_state(table: Number, state: Array) -> tuple[Number, Number]:
        leaving = table.window(state, 1)
        outflow = leaving.where(column < state).sum(1)
        leaving, holding = pivot(leaving.where(column != state, 1), outflow[None], column < 0)
        # Without the barrier, XLA divides afresh for every entry of the table.
        inflow, jumps = lax.optimization_barrier((table.window(state + 1, 1, 1), leaving * holding))
        rerouted = table.where(column != state) + inflow * jumps
        return rerouted.where(row != state, jumps), outflow[0]

    table = within.concatenate([exits[:, None], within], axis=1)
    table, outflow = lax.scan(_recomputed(eliminate_state), table, row.ravel(), reverse=True)
    return table[:, 1:], outflow
