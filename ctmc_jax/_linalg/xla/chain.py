"""Where a batch of chains settles, and what it earns on the way to some targets.

Both take and give wide numbers, with the batch last, and may compute in `Floored` floats. Those
shift a rate by a tiny absolute amount, for as long as the chain runs. The shift is harmless if it
is small beside every state's flow to the states that outlast it, as no cut carries less.
"""

from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from ctmc_jax._linalg.graph import graph_of
from ctmc_jax._linalg.plan import Pattern
from ctmc_jax._linalg.xla import core, rounds
from ctmc_jax._linalg.xla.arithmetic import Floored, Number, floor, plain_dtype, raised
from ctmc_jax._linalg.xla.pivot import Border
from ctmc_jax._linalg.xla.steps import count_updates, tables_of
from ctmc_jax._linalg.xla.wide import Sloped, Wide


class Limit(NamedTuple):
    """Where a chain settles."""

    occupancy: Wide  # [n, batch]; times `time`, it is the distribution
    roots: Bool[Array, "n batch"]  # one state of each closed class
    sound: Bool[Array, " batch"]  # false where plain floats came too near underflow


class Stopped(NamedTuple):
    """What a chain does until it enters a target, from each state."""

    times: Wide  # [n, batch]
    chances: Wide  # [n, sets, batch], of stopping in each set
    trapped: Bool[Array, "n batch"]  # whether it may never stop
    sound: Bool[Array, " batch"]


def limit(pattern: Pattern | None, rates: Wide, start: Wide, time: Wide, plain: bool) -> Limit:
    """Finds the limit of each chain from `start`.

    A derivative by a tiny rate cancels unless the state that goes last is a likely one. So for
    `Sloped` numbers a first solve finds the likeliest state. A second makes that state a root, by
    moving its rates to a source, from which the occupancy is that of an excursion from the state.

    Args:
        pattern: The transitions, or `None` for a dense chain.
        rates: `[transitions, batch]`, or `[n, n, batch]`, of the kernel's `method.number`. Any
            loops are 0.
        start: `[n, batch]`, which sums to 1.
        time: `[n, batch]`, 1 for each state, or 0 if its visits take no time.
        plain: The kernel's `method.plain`. The kernel returns `sound` beside its outputs.
    """
    number, dtype, graph = type(rates), rates.dtype, graph_of(pattern, start.shape[0])
    given: list[Number] = [rates, start, time]
    if plain:
        given = [_floored(x) for x in (rates.times_each(rates.unit()), start, time)]

    def occupy(rates: Number, time: Number, *sources: Number) -> tuple[Number, Number]:
        stacked = rates.concatenate([source[:, None] for source in sources], 1)
        border = Border(stacked, time[:, None], rates.full(0, graph.size, 1))
        return _solve(pattern, rates, border, occupy=True)

    q, mass, clock = given
    if number is Sloped:
        q, mass, clock = (x.constant() for x in given)
    found, outflow = occupy(q, clock, mass)
    roots, occupancy = outflow.is_zero(), found[:, 1]
    sound = jnp.ones(roots.shape[1], bool)
    if plain:
        flows = found.value() * jnp.where(roots, 1, outflow.value())[:, None]
        least = _least_sound(dtype) * jnp.maximum(found.value().sum(0, keepdims=True), 1)
        sound = (found.is_zero() | ((flows >= least) & (least < jnp.inf))).all((0, 1))

    if number is Sloped:
        shares = occupancy * clock
        likeliest = (shares.value() if plain else cast(Wide, shares).log()).argmax(0)
        is_likeliest = jnp.arange(graph.size)[:, None] == likeliest[None]
        q, mass, clock = given
        moved = graph.at_source(is_likeliest)
        found, _ = occupy(q.where(~moved), clock, mass, q.where(moved).sum(graph.by_target))
        excursion = found[:, 1].where(~is_likeliest, 1)
        share = found[:, 0].where(is_likeliest).sum() * (excursion * clock).sum().reciprocal()
        occupancy = found[:, 2].where(~is_likeliest) + excursion * share[None]
    return Limit(_widened(occupancy, rates), roots, sound)


def until_stopped(
    pattern: Pattern | None,
    rates: Wide,
    target: Bool[Array, "n batch"],
    sets: Bool[Array, "n sets batch"],
    plain: bool,
) -> Stopped:
    """Runs each chain until it enters a target, or else the root of a closed class.

    These equations are the transpose of the balance equations, so the same factors solve them. A
    target leaves the chain at a unit rate, and so earns its sets' rewards just once.
    """
    rates = rates.where(~graph_of(pattern, len(target)).at_source(target))
    unit = rates.unit()
    q: Number = _floored(rates.times_each(unit)) if plain else rates
    rewards = q.indicator(jnp.concatenate([~target[:, None], sets], 1), q.dtype)
    exits = q.indicator(jnp.stack([target, jnp.zeros_like(target)], 1), q.dtype)
    found, _ = _solve(pattern, q, Border(q.full(0, len(target), 0), rewards, exits), occupy=False)
    times, chances, sound = found[:, 0], found[:, 1:-2], jnp.ones(target.shape[1], bool)
    if plain:
        least = _least_sound(rates.dtype) * (1 + lax.stop_gradient(times.value()))
        sound = (least < 1).all(0)
        sound &= (chances.is_zero() | (chances.value() >= least[:, None])).all((0, 1))
    wide_times = _widened(times, rates).times_each(unit) if plain else _widened(times, rates)
    return Stopped(wide_times, _widened(chances, rates), ~found[:, -1].is_zero(), sound)


def footprint(pattern: Pattern | None, size: int) -> int:
    """Roughly how many numbers the elimination of one chain holds."""
    if pattern is None:
        return 6 * size**2
    plan = pattern.plan
    return 2 * count_updates(plan.rounds) + 4 * len(pattern.sources) + 6 * len(plan.core) ** 2


def _solve(
    pattern: Pattern | None, rates: Number, border: Border, occupy: bool
) -> tuple[Number, Number]:
    """What `core.solve` gives, for a chain that may have rounds before its core."""
    if pattern is None:
        return core.solve(rates, border, occupy)
    tables, states = tables_of(pattern), pattern.plan.core.astype(np.int32)
    slots = rates.sum(tables.slots)
    if tables.steps:
        slots, border, factors = rounds.eliminate(tables, slots, border)
    matrix = slots[: len(states) ** 2].reshape(len(states), len(states))
    in_core = core.solve(matrix, Border(*(rounds.get(x, states) for x in border)), occupy)
    found, outflow = (
        rounds.put(x.full(0, pattern.size, *x.shape[1:-1]), states, x) for x in in_core
    )
    if tables.steps:
        found = rounds.substitute(tables, found, factors, occupy)
        outflow = rounds.outflow(tables, outflow, factors)
    return found, outflow


def _floored(numbers: Wide) -> Floored:
    return Floored(raised(numbers.astype(plain_dtype()).value(), ~numbers.is_zero()))


def _widened(numbers: Number, like: Wide) -> Wide:
    return numbers if isinstance(numbers, Wide) else like.of(numbers.value()).astype(like.dtype)


def _least_sound(dtype: jnp.dtype) -> float:
    """Beside a flow of this size, a thousand shifts together are lost in a result's rounding."""
    return 2**10 * floor(plain_dtype()) / float(jnp.finfo(dtype).eps)
