"""The kernel's routines for chains, of any size. The arrays have one batch axis, which is first."""

import functools

import jax
import numpy as np
from jaxtyping import Array

from ctmc_jax._linalg import forcing
from ctmc_jax._linalg.derivative import Arrays, Field
from ctmc_jax._linalg.executor import MOST_STATES_WITHOUT_FRONTS
from ctmc_jax._linalg.graph import Graph
from ctmc_jax._linalg.native import fronts, tables
from ctmc_jax._linalg.native.call import INITIAL, RATES, Role, Routine
from ctmc_jax._linalg.plan import IndexTable
from ctmc_jax._linalg.scaled import Scaled

_ANSWERS = Field.PROBS, Field.LOG_PROBS, Field.STATUS


def has_fronts(graph: Graph) -> bool:
    """Whether the chain is large and sparse."""
    return bool(graph.pattern) and graph.size > MOST_STATES_WITHOUT_FRONTS


def stationary(
    graph: Graph, rates: Scaled, initial: Scaled | None, iteration: fronts.Iteration | None
) -> list[Array]:
    """The fields of a `Solution`."""
    rows = _answers(graph.size) | {
        Field.RESIDUAL: (),
        Field.STATE: (1 + graph.size,),
        Field.FORCING: graph.shape,
        Field.START_FORCING: (graph.size,),
    }
    by_edge = jax.vmap(functools.partial(forcing.of_limit, graph))
    routine = Routine(*_plan(graph, iteration=iteration), rows, _coefficients, by_edge)
    return routine((rates, initial), (RATES, INITIAL), [*_ANSWERS, Field.RESIDUAL])


def until_stopped(
    graph: Graph, rates: Scaled, masks: Array, timed: bool, iteration: fronts.Iteration | None
) -> list[Array]:
    """The `[n, sets]` times or chances for `[sets, n]` masks, their logarithms, and the status."""
    sets = masks.shape[1]
    rows = _answers(graph.size, sets)
    rows |= {Field.STATE: (sets, *graph.shape), Field.FORCING: (sets, graph.size)}
    by_state = jax.vmap(functools.partial(forcing.of_hitting, graph))
    routine = Routine(
        *_plan(graph, sets, timed, iteration=iteration), rows, _coefficients, by_state
    )
    return routine((rates, None, masks), (RATES, None, Role(Field.TARGETS)), _ANSWERS)


def transient(
    graph: Graph, rates: Scaled, initial: Scaled, times: Array, strict_steps: int
) -> list[Array]:
    """A sparse chain's `[T, n]` distributions at `[T]` times, their logarithms, and one status."""
    count = times.shape[1]
    routine = Routine(*_plan(graph, count, strict_steps=strict_steps), _answers(count, graph.size))
    return routine((rates, initial, times), (RATES, INITIAL, Role(Field.TIMES)), _ANSWERS)


def _answers(*shape: int) -> dict[Field, tuple[int, ...]]:
    return {Field.PROBS: shape, Field.LOG_PROBS: shape, Field.STATUS: ()}


def _plan(
    graph: Graph,
    answers: int = 1,
    timed: bool = False,
    strict_steps: int | None = None,
    iteration: fronts.Iteration | None = None,
) -> tuple[str, IndexTable]:
    if graph.pattern and (strict_steps is not None or has_fronts(graph)):
        name, layout = "fronts", (False, True)
        plan = fronts.tables(graph.pattern, iteration, strict_steps or 0)
    else:
        name, (layout, plan) = "chain", tables.of_chain(graph.pattern, graph.size)
    return name, np.concatenate([tables.packed([[*layout, timed, answers]]), plan])


def _coefficients(inputs: tuple) -> Arrays:
    given = zip((Field.FORCING, Field.START_FORCING), inputs, strict=False)
    return {kind: each.coefficient() for kind, each in given if each}
