"""The kernel's routine for the transients of a chain that is held as a matrix."""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array

from ctmc_jax._linalg.derivative import Field, Mode
from ctmc_jax._linalg.executor import MOST_TRANSIENT_STATES_IN_LANES
from ctmc_jax._linalg.graph import Graph
from ctmc_jax._linalg.jets import Jet, Smooth
from ctmc_jax._linalg.native import call, tables
from ctmc_jax._linalg.native.call import INITIAL, RATES, Role
from ctmc_jax._linalg.plan import IndexTable
from ctmc_jax._linalg.scaled import Scaled

_OUTPUTS = Role(Field.PROBS), Role(Field.LOG_PROBS), Role(Field.STATUS)


def from_starts(graph: Graph, rates: Scaled, initial: Scaled, time: Array) -> list[Array]:
    """For `[starts, n]` masses and a `[1]` time: probabilities, logarithms, and one status."""
    inputs = rates, initial, time
    roles = call.roles_of(inputs, (RATES, INITIAL, Role(Field.TIMES)))
    by_state = jax.ShapeDtypeStruct(initial.shape, time.dtype)
    shapes = [by_state, by_state, jax.ShapeDtypeStruct((len(time),), np.int32)]
    run = functools.partial(_run, _plan(graph, initial.shape[1]), roles, shapes)
    return Smooth(run, shapes[:2], shapes[2:])(jax.tree.leaves(inputs))


def _run(
    plan: IndexTable, roles: Sequence[Role], shapes: Sequence, jet: Jet, cotangents: Sequence[Array]
) -> list[Array]:
    """A direction lies in its input's field, after the input and the earlier directions."""
    held = [
        Role(role.field, index * math.prod(array.shape[1:]))
        for index, arrays in enumerate(jet)
        for role, array in zip(roles, arrays, strict=True)
    ]
    operands = [*itertools.chain(*jet), *cotangents]
    if cotangents:
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jet[0]]
        mode, others = Mode.VJP, [*_OUTPUTS[:2], *roles]
    else:
        shapes = shapes[:2] if jet[1:] else shapes
        mode, others = Mode.VALUE, list(_OUTPUTS[: len(shapes)])
    return call.kernel("chain", plan, mode, (held, others), operands, shapes)


def _plan(graph: Graph, starts: int) -> IndexTable:
    """A `ChainPlan` whose core is the whole chain."""
    core, pattern = graph.size + 1, graph.pattern
    edges = [0 * pattern.sources, pattern.sources + 1, pattern.targets + 1] if pattern else [[]] * 3
    options = [graph.size <= MOST_TRANSIENT_STATES_IN_LANES, False, False, starts]
    return tables.packed([options, [not pattern, core, core], [0], range(1, core), [], [], *edges])
