"""`hitting_times` and `absorption_probabilities`, as XLA runs them. The batch is last.

Each target leads only to the sink, and the answer h is what the chain earns until it gets there.
Every other state leaves at the rate ε too, so a time of the order of 1/ε is infinite.
csrc/dense/hitting.h has the derivative, and defines the state and the forcing.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ctmc_jax._base.status import Status
from ctmc_jax._linalg import forcing, masks
from ctmc_jax._linalg.derivative import Arrays, Field, Mode, System, solve
from ctmc_jax._linalg.executor import Executor
from ctmc_jax._linalg.graph import Graph, first_axis_last, last_axis_first, total
from ctmc_jax._linalg.legal import is_zero, kept, valid_rates
from ctmc_jax._linalg.scaled import Scaled
from ctmc_jax._linalg.xla.arithmetic import Number
from ctmc_jax._linalg.xla.factors import Factors
from ctmc_jax._linalg.xla.reading import Numbers, Rates, shown, status, value_and_log


class _Solved(NamedTuple):
    """What the tangents need."""

    factors: Factors
    rates: Number
    rate_units: Number
    moves: Array  # the states whose answers depend on their own rates
    rewards: Number  # by set and state, like the answers
    answers: Number


def until_stopped(
    executor: Executor, graph: Graph, given: Scaled, sets: Array, timed: bool
) -> tuple[tuple[Array, ...], Array | bool]:
    """As in solve.py, and which rows are sound."""
    given, sets = first_axis_last((given, sets))
    valid = valid_rates(graph, given) & ~jnp.isnan(sets).any((0, 1))
    target, numbers = (sets > 0).any(0), Numbers.of(executor, given)
    rates = Rates.of(graph, kept(given, ~graph.at_source(target)), valid)
    q = numbers.read(rates.given)
    exits = q.epsilon()[None, None].where(~target, 1)
    factors = Factors.of(executor, graph, q, exits, q.full(0, graph.size))

    waiting = q.indicator(~target, q.dtype)
    times = factors.totals(waiting)
    trapped = times.reciprocal().vanishes() & ~target
    rewards = waiting[None] if timed else q.indicator(sets > 0, q.dtype)
    answers = times[None] if timed else jax.vmap(factors.totals)(rewards)
    sound = _is_sound(graph, rates.given, q, times, answers) if executor.plain else True

    moves = ~target & ~(trapped if timed else factors.outflow()[1:].vanishes())
    solved = _Solved(factors, q, numbers.units(rates.given), moves, rewards, answers)
    arrays, structure = jax.tree.flatten(solved)
    coefficient = rates.given.coefficient()
    by_state = jax.ShapeDtypeStruct(sets.shape, numbers.dtype)
    by_edge = jax.ShapeDtypeStruct((len(sets), *coefficient.shape), numbers.dtype)
    system = System(
        run=functools.partial(_run, numbers, structure),
        shapes={Field.PROBS: by_state, Field.FORCING: by_state, Field.STATE: by_edge},
        kinds=[Field.FORCING, *[None] * len(arrays)],
        coefficients=lambda inputs: {Field.FORCING: inputs[0]},
        forcing=functools.partial(forcing.of_hitting, graph),
    )
    [relative] = solve(system, [coefficient, *arrays], [Field.PROBS])
    unit = numbers.split(answers.unit_of())
    if timed:
        unit_logs = jnp.where(target[None], 0, unit.log - rates.log_unit[None, None])
        found = value_and_log(Scaled(unit.factor * relative, unit_logs))
        values, logs = (jnp.where(trapped[None], jnp.inf, x) for x in found)
    else:
        values, logs = value_and_log(Scaled(unit.factor * relative, unit.log))
        logs = masks.finite(logs, rates.largest_mask[None, None])
    log_slowest = times.where(~trapped).sum().log().astype(numbers.dtype)
    codes = status(valid, Status.NOT_UNIQUE, masks.could_matter(rates.largest_mask, log_slowest))
    return last_axis_first(
        (*(shown(x, valid).swapaxes(0, 1) for x in (values, logs)), codes)
    ), sound


def _run(
    numbers: Numbers, structure: Any, mode: Mode, inputs: Sequence, linear: Arrays, wanted: dict
) -> list[Array]:
    factors, rates, rate_units, moves, rewards, answers = jax.tree.unflatten(structure, inputs[1:])
    graph = factors.graph

    def of_set(reward: Number, answer: Number, arrays: list[Array]) -> list[Array]:
        given = {key: numbers.read(Scaled(x)) for key, x in zip(linear, arrays, strict=True)}
        differences, _ = factors.solve_transposed(reward)
        unit = abs(rates * differences).sum(graph.by_source)
        unit = unit.where(~unit.vanishes(), 1).where(moves)
        state_units = rate_units / graph.at_source(unit)
        if mode == Mode.VALUE:
            relative = answer.indicator(~answer.is_zero(), answer.dtype)
            found = {Field.PROBS: relative, Field.STATE: differences * state_units}
        elif mode == Mode.JVP:
            reward = given[Field.FORCING] * unit
            found = {
                Field.PROBS: factors.totals(reward) / answer.unit_of(),
                Field.STATE: factors.solve_transposed(reward)[0] * state_units,
            }
        else:
            flows = given.get(Field.STATE, rates.full(0, *graph.shape)) * state_units
            start = given.get(Field.PROBS, answer.full(0, graph.size)) / answer.unit_of()
            found = {Field.FORCING: factors.solve(flows, start)[1:] * unit}
        return [numbers.tangent(found[key]) for key in wanted]

    return jax.vmap(of_set)(rewards, answers, list(linear.values()))


def _is_sound(
    graph: Graph, rates: Scaled, q: Number, times: Number, answers: Number
) -> Bool[Array, " batch"]:
    """Whether each answer is far above what ε and underflow add over time, or is truly 0."""
    growth = q.value().max(range(graph.ndim), initial=1) * (1 + times.value().max(0))

    def of_set(answer: Number) -> Array:
        linked = graph.at_target(~answer.is_zero()) & ~is_zero(rates)
        leads_on = total(linked.astype(jnp.float32), graph.by_source) > 0
        clear = ~q.of(answer.value() / growth[None]).vanishes()
        return jnp.where(answer.is_zero(), ~leads_on, clear).all(0)

    return jax.vmap(of_set)(answers).all(0) & ~q.of(1 / growth).vanishes() & jnp.isfinite(growth)
