"""Where a batch of chains settles, with derivatives of any order. The batch is last.

The chain restarts, through the sink, at the rate ε. That leaves one closed class as it is, and
gives each of several the mass that reaches it from the start. A state whose outflow at its turn is
of the order of ε is the *root* of a closed class.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ctmc_jax._linalg import forcing
from ctmc_jax._linalg.derivative import Arrays, Field, Mode, System, solve
from ctmc_jax._linalg.executor import Executor
from ctmc_jax._linalg.graph import Graph, total
from ctmc_jax._linalg.legal import is_zero
from ctmc_jax._linalg.scaled import Scaled
from ctmc_jax._linalg.xla.arithmetic import Number
from ctmc_jax._linalg.xla.factors import Factors
from ctmc_jax._linalg.xla.reading import Numbers


class Limit(NamedTuple):
    """Where a chain settles."""

    occupancy: Scaled  # [n, batch], with a moderate factor; it sums to 1 over the timed states
    several: Bool[Array, " batch"]  # whether there are several closed classes
    log_slowest: Float[Array, " batch"]  # bounds the time in which a new rate could move it
    sound: Bool[Array, " batch"] | bool


class _Solved(NamedTuple):
    """What the tangents need. Its vectors begin with the sink."""

    factors: Factors
    occupancy: Number
    rate_units: Number
    start_units: Number
    timed: Array
    fixed: Array  # a state whose tangent is held at 0 until it is normalised


def limit(
    executor: Executor, graph: Graph, rates: Scaled, start: Scaled, timed: Bool[Array, "n batch"]
) -> Limit:
    """Finds the limit of each chain.

    Args:
        executor: From `map_rows`.
        graph: The edges.
        rates: By edge. They are legal, are 0 on loops, and have logarithms that are no masks.
        start: `[n, batch]`, likewise. If it is constant its batch may be 1, as may that of `timed`.
        timed: The states in which time passes. No other is ever counted as a closed class alone.
    """
    numbers = Numbers.of(executor, rates)
    q, mass = numbers.read(rates), numbers.read(start)
    per_mass = mass.sum().reciprocal()[None]
    # The barrier keeps XLA from folding these constants for every row.
    mass, restarts = jax.tree.map(
        lambda x: jnp.broadcast_to(x, (graph.size, q.shape[-1])),
        lax.optimization_barrier((mass * per_mass, q.epsilon()[None, None].where(timed))),
    )
    factors = Factors.of(executor, graph, q, restarts, mass)
    timed = jnp.pad(timed, ((1, 0), (0, 0)))
    x, outflow = factors.occupancy(), factors.outflow()
    x /= x.where(timed).sum()[None]
    roots = outflow.vanishes() & ~outflow.is_zero()
    several = roots.sum(0) > 1
    sound = _is_sound(graph, rates, start, q, x, outflow, roots) if executor.plain else True

    # No cut carries less than a state's flow at its turn. A transient state has x / ε of time.
    holding = outflow.reciprocal()
    transient = holding + x / q.epsilon()[None, None]
    slowest = transient.where(x.vanishes(), holding / x).where(~roots).sum()

    x, fixed = x.where(several[None] | ~x.vanishes()), jnp.zeros_like(timed)
    if executor.by_factors:
        # With a rare root, the rewards of all the likely states cancel, and what rounding leaves is
        # divided by the flow to that root. So the likeliest state is made to lead only to the sink.
        likeliest = x.where(timed).value().argmax(0)
        fixed = (jnp.arange(len(timed))[:, None] == likeliest[None]) & ~several[None] & timed
        cut = q.where(~graph.at_source(fixed[1:]))
        factors = Factors.of(executor, graph, cut, restarts.where(~fixed[1:], 1), mass)

    solved = _Solved(
        factors, x, numbers.units(rates), numbers.units(start) * per_mass, timed, fixed
    )
    arrays, structure = jax.tree.flatten(solved)
    coefficients = {Field.FORCING: rates.coefficient(), Field.START_FORCING: start.coefficient()}
    system = System(
        run=functools.partial(_run, numbers, structure),
        shapes={**coefficients, Field.STATE: jax.ShapeDtypeStruct(x.shape, numbers.dtype)},
        kinds=[*coefficients, *[None] * len(arrays)],
        coefficients=lambda inputs: dict(zip(coefficients, inputs, strict=False)),
        forcing=functools.partial(forcing.of_limit, graph),
    )
    [state] = solve(system, [*coefficients.values(), *arrays], [Field.STATE])
    unit = numbers.split(x.unit_of()[1:])
    logs = jnp.where((x.vanishes() & ~x.is_zero())[1:], -jnp.inf, unit.log)
    log_slowest = slowest.log().astype(numbers.dtype)
    return Limit(Scaled(unit.factor * state[1:], logs), several, log_slowest, sound)


def _run(
    numbers: Numbers, structure: Any, mode: Mode, inputs: Sequence, linear: Arrays, wanted: dict
) -> list[Array]:
    factors, x, rate_units, start_units, timed, fixed = jax.tree.unflatten(structure, inputs[2:])
    if mode == Mode.VALUE:
        return [(~x.is_zero()).astype(numbers.dtype)]
    unit, given = x.unit_of(), {key: numbers.read(Scaled(array)) for key, array in linear.items()}
    flows = {
        Field.FORCING: factors.graph.at_source(unit[1:]) * rate_units,
        Field.START_FORCING: x[:1] * start_units,
    }
    if mode == Mode.JVP:
        forced = (
            flow * given[kind] if kind in given else flow.full(0, *flow.shape[:-1])
            for kind, flow in flows.items()
        )
        dx = factors.solve(*forced).where(~fixed)
        return [numbers.tangent((dx - x * dx.where(timed).sum()[None]) / unit)]
    reward = given[Field.STATE] / unit
    reward -= (reward * x).sum()[None].where(timed)
    differences = dict(zip(flows, factors.solve_transposed(reward.where(~fixed)[1:]), strict=True))
    return [numbers.tangent(flows[kind] * differences[kind]) for kind in wanted]


def _is_sound(
    graph: Graph, rates: Scaled, start: Scaled, q: Number, x: Number, outflow: Number, roots: Array
) -> Bool[Array, " batch"]:
    """Whether there is one root, and each flow is far above ε and underflow, or is truly 0."""
    fastest = q.value().max(range(graph.ndim), initial=1)[None]
    flows = q.of(x.value() * jnp.where(roots, 1, outflow.value() / fastest))[1:]
    linked = graph.at_source(~x.is_zero()[1:]) & ~is_zero(rates)
    fed = (total(linked.astype(jnp.float32), graph.by_target) > 0) | ~is_zero(start)
    clear = ~flows.vanishes() & jnp.isfinite(flows.value())
    return jnp.where(fed, clear, x.is_zero()[1:]).all(0) & (roots.sum(0) == 1)
