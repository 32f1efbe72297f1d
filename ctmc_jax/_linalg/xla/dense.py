"""The factors of a dense matrix of rates, and the sweeps that solve with them.

To eliminate state k is to reroute what flows into it straight to where it would go next::

    s_k = Σ_j q_kj,    P_kj = q_kj / s_k,    q_ij += q_ik P_kj,

over the states before k. The outflow s_k is summed from the row, never read from a diagonal, so
nothing is subtracted (Grassmann, Taksar and Heyman, 1985). The column of a state that has gone is
reused for the time spent there, as in Gauss–Jordan elimination, so that a triangular solve is one
product. States go one by one within a panel, and a product then updates the other rows.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from ctmc_jax._linalg.executor import Executor
from ctmc_jax._linalg.xla.arithmetic import Number


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Core:
    """Factors by panel. Spare states, which are joined to nothing, fill up the last."""

    # `[panels, width, n, batch]`. Row k has P_kj for j < k. From k on, it has the time spent in j
    # from a start in k, until a state before k is reached.
    rows: Number
    exits: Number  # the same, but until a state before k's panel is reached
    outflow: Number  # [panels, width, batch]
    unrolled: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, executor: Executor, rates: Number) -> Self:
        """Eliminates the states of `[n, n, batch]` rates, from the last to the first."""
        widest, unrolled = executor.panels(rates.shape[0])
        count = -(-rates.shape[0] // widest)
        width = -(-rates.shape[0] // count)
        table, column = _padded(rates, count * width, 2), _indices(count * width)

        def eliminate_panel(table: Number, index: Any) -> tuple[Number, tuple]:
            start = index * width
            eliminate = functools.partial(_eliminate_state, start)
            strip = lax.optimization_barrier(table.window(start, width).rescaled())
            strip, (rows, outflow) = _each(unrolled, eliminate, strip, width, True)
            table = table[:start] if unrolled else table
            outside = (column < start) | (column >= start + width)
            inflow = lax.optimization_barrier(table.window(start, width, 1).rescaled())
            table = table.where(outside[None]) + inflow @ strip
            return table, (rows, strip, outflow)

        _, (rows, exits, outflow) = _each(unrolled, eliminate_panel, table, count, True)
        return cls(rows, exits, outflow, unrolled)

    def from_first(self) -> Number:
        """The time spent in each state on an excursion from the first, which counts as 1."""
        return self.exits[0, 0]

    def totals(self, reward: Number) -> Number:
        """Turns rates of reward into what each state earns before it reaches the first."""
        count, width = self.outflow.shape[:2]

        def substitute(known: Number, index: Array) -> tuple[Number, None]:
            return known.pasted((self.exits.at(index) * known[None]).sum(1), index * width), None

        return _each(False, substitute, self._fitted(reward), count)[0]

    def differences(self, reward: Number) -> Number:
        """For the h with Qh = −reward, the matrix of h_k − h_i, with i as its row.

        h itself is vast where the chain mixes slowly, and would lose them to rounding. So they are
        found from each other, and from what k earns before it reaches an earlier state:
        h_k − h_i = earned_k + Σ_j P_kj (h_j − h_i).
        """
        earned = (self._times() @ self._fitted(reward)[:, None])[:, 0]
        (count, width, size), column = self.rows.shape[:3], _indices(self.rows.shape[2])

        def add_panel(lower: Number, index: Array) -> tuple[Number, None]:
            start, (jumps, before) = index * width, self._jumps(index)
            own = earned.window(start, width)

            def add_state(strip: Number, k: Array) -> tuple[Number, None]:
                [k] = _hidden(k)
                row = strip.at(k).where(column < start + k)
                to_state = own - (jumps * row[None]).sum(1)
                onward = strip + jumps.at(start + k, 1)[:, None] * row[None]
                return onward.where((column != start + k)[None], to_state[:, None]), None

            first = own[:, None] + (
                jumps @ _antisymmetric(lower) if count > 1 else jumps.full(0, 1, size)
            )
            first = first.map(lambda x: jnp.broadcast_to(x, jumps.shape))
            return lower.pasted(
                _each(self.unrolled, add_state, first, width)[0].where(before), start
            ), None

        return -_antisymmetric(_each(False, add_panel, earned.full(0, size, size), count)[0])

    def solve(self, flows: Number) -> Number:
        """The transpose: the x with xQ = −div f, by way of each state's net inflow at its turn."""
        (count, width, size), column = self.rows.shape[:3], _indices(self.rows.shape[2])
        flows = _padded(flows, size, 2)

        def reroute_panel(flows: Number, index: Array) -> tuple[Number, Number]:
            start, (jumps, before) = index * width, self._jumps(index)

            def reroute_state(net: Number, k: Array) -> tuple[Number, None]:
                state = start + k
                passed = jumps.at(state, 1)[:, None] * net - net.at(state, 1)[:, None] * jumps
                return net.pasted((net.at(k) + passed.sum()).where(column < state)[None], k), None

            net = flows.window(start, width, 1).transposed() - flows.window(start, width)
            net = _each(self.unrolled, reroute_state, net.where(before), width, True)[0]
            return flows + net.transposed() @ jumps, net.sum(1)

        inflow = _each(False, reroute_panel, flows, count, True)[1].reshape(size)
        return (self._fitted(inflow)[None] @ self._times())[0]

    def _times(self) -> Number:
        size = self.rows.shape[2]
        return self.rows.reshape(size, size).where(_indices(size)[:, None] <= _indices(size)[None])

    def _jumps(self, index: Array) -> tuple[Number, Any]:
        """A panel's P_kj, and where j is before k."""
        width, size = self.rows.shape[1:3]
        before = _indices(size)[None] < (index * width + _indices(width))[:, None]
        return self.rows.at(index).where(before), before

    def _fitted(self, vector: Number) -> Number:
        """With the spare states, and 0 in the first state."""
        return _padded(vector, self.rows.shape[2], 1).where(_indices(self.rows.shape[2]) > 0)


def _each(
    unrolled: bool, step: Callable, carry: Number, count: int, reverse: bool = False
) -> tuple[Number, Any]:
    """`lax.scan` over the indices below `count`. A loop would cost a GPU many more launches."""
    if not unrolled:
        return lax.scan(step, carry, jnp.arange(count, dtype=jnp.int32), reverse=reverse)
    found = {}
    for index in reversed(range(count)) if reverse else range(count):
        carry, found[index] = step(carry, index)
        carry = lax.optimization_barrier(carry)
    return carry, jax.tree.map(lambda *parts: jnp.stack(parts), *map(found.get, range(count)))


@jax.jit
def _eliminate_state(start: Any, strip: Number, k: Any) -> tuple[Number, tuple[Number, Number]]:
    """Eliminates the state of a panel's row k. Also gives that row, and the state's outflow."""
    k, state = _hidden(k, start + k)
    column, line = _indices(strip.shape[1]), _indices(strip.shape[0])
    outflow = strip.at(k).where(column < state).sum()
    # Without the barrier, XLA divides afresh for every entry of the strip.
    outflow, holding = lax.optimization_barrier((outflow, outflow.unit_of().reciprocal()))
    inflow, row = strip.at(state, 1).where(line != k, 1), strip.at(k).where(column != state, 1)
    rerouted = inflow[:, None] * (row * holding[None])[None]
    strip = (strip.where((line[:, None] != k) & (column[None] != state)) + rerouted).rescaled()
    return strip, (strip.at(k), outflow)


def _hidden(*indices: Any) -> list[Array]:
    """Indices that XLA cannot see, so that unrolled steps compile to the same kernels."""
    return lax.optimization_barrier([jnp.int32(index) for index in indices])


def _indices(size: int) -> np.ndarray:
    return np.arange(size, dtype=np.int32)[:, None]


def _antisymmetric(lower: Number) -> Number:
    indices = _indices(lower.shape[0])
    return lower.where(indices[:, None] > indices[None], -lower.transposed())


def _padded(numbers: Number, size: int, axes: int) -> Number:
    spare = [(0, size - numbers.shape[0], 0)] * axes + [(0, 0, 0)]
    return numbers.map(
        lambda x, zero: lax.pad(x, zero, spare), numbers.indicator(False, numbers.dtype)
    )
