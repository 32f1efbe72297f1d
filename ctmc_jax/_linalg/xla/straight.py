"""Where small dense chains settle, as one straight-line program in wide numbers.

No row is hard for it, so nothing waits for the host, and a state takes about two kernels. The
column of a state that has gone is reused for the time that each remaining row spends there before
it comes back. So a root's row is the distribution on its class, with no substitution back.
"""

import functools
import operator
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from ctmc_jax._linalg.xla.wide import Sloped, Wide

MOST_STATES = 24


def limit(rates: Wide, start: Wide, time: Wide) -> tuple[Wide, Bool[Array, "n batch"]]:
    """The occupancy and the roots, as `chain.limit` has them for `[n, n, batch]` rates."""
    start = start.map(lambda array: jnp.broadcast_to(array, time.shape))
    if not isinstance(rates, Sloped):
        return _limit(rates, start, time)
    # A derivative by a tiny rate cancels unless a likely state goes last, so it trades places.
    occupancy, _ = _limit(rates.constant(), start.constant(), time.constant())
    state = jnp.arange(start.shape[0])[:, None]
    likeliest = state == (occupancy * time.constant()).log().argmax(0)[None]

    def traded(array: Array) -> Array:
        first, other = (x if array.ndim == 2 else x[:, None] for x in (state == 0, likeliest))
        picked = jnp.where(other, array, jnp.zeros_like(array)).sum(0, array.dtype, keepdims=True)
        return jnp.where(first, picked, jnp.where(other, array[:1], array))

    rates = rates.map(traded).transposed().map(traded).transposed()
    occupancy, roots = _limit(rates, start.map(traded), time.map(traded))
    return occupancy.map(traded), traded(roots)


def _limit(rates: Wide, start: Wide, time: Wide) -> tuple[Wide, Bool[Array, "n batch"]]:
    size, join = start.shape[0], rates.concatenate
    own = np.eye(size, dtype=bool)[..., None]
    table, rows = join([start[None], rates]), []
    roots: dict[int, Array] = {}
    for state in reversed(range(size)):
        table, row = table[:-1], table[-1]
        leaving = [row[j] for j in range(state)] + [row[j].where(x) for j, x in roots.items()]
        outflow = _total(leaving or [row.full(0)])
        holding, roots[state] = _stored((outflow.reciprocal(), outflow.is_zero()))
        # Nothing is rerouted round a root, and its column keeps the flow into it.
        root = roots[state][None, None]
        inflow = table[:, state, None].where(~root)
        rerouted = inflow * row.where(~own[state], 1)[None] * holding[None, None]
        table = _stored(table.where(root | ~own[None, state]) + rerouted)
        rows.append(row[None])
    is_root = jnp.stack([roots[state] for state in range(size)])
    excursions = join(rows[::-1]).where(~own, 1)
    shares = table[0].where(is_root) * (excursions * time[None]).sum(1).reciprocal()
    return (shares[:, None] * excursions).sum(), is_root


def _total(terms: Sequence[Wide]) -> Wide:
    """The sum, term by term. Over an axis it would take two kernels, one to find its scale."""
    lead = functools.reduce(jnp.maximum, (term._rank() for term in terms))
    mantissa = functools.reduce(operator.add, (term._term(lead) for term in terms))
    return terms[0]._total(mantissa, lead)


# Left alone, XLA splits a step into more kernels. Storing the table only after every fifth state
# would save a third of the bytes, but XLA then doubles the launches and the compile time.
_stored = lax.optimization_barrier
