"""A solve as a primitive, with the one rule that gives its derivatives of every order.

Each rate is its present size times a *coefficient* c, and a solve has a *state* z. For a stationary
distribution, z is each state's occupancy, in units of its present size. For hitting times, it is
their differences along the edges. Either way, the tangent of the solution is a linear solve S,
whose right-hand side is the *forcing* z·dc. And S differentiates into itself::

    dz = S(z·dc)        d S(φ) = S(dφ + S(φ)·dc)

So an executor needs only the value, S and the transpose of S. Holding the units fixed keeps every
array here of moderate size, however small a probability is, and gives a rate of 0 its derivative.
"""

import dataclasses
import enum
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, mlir, partial_eval
from jaxtyping import Array

from ctmc_jax._linalg.caches import held_weakly


class Field(enum.Enum):
    """The inputs, the forcings and the outputs, in the order of `Name` in csrc/batch/job.h."""

    VALUES, LOGS, TEMPERATURE, BIAS, COVERED, WEIGHTS, LOG_WEIGHTS, INITIAL, LOG_INITIAL = range(9)
    TARGETS, TIMES, FORCING, WEIGHT_FORCING, START_FORCING = range(9, 14)
    PROBS, LOG_PROBS, RELEVANCE, STATE, PREDICTION, STATUS, RESIDUAL = range(14, 21)

    def __lt__(self, other: "Field") -> bool:
        """JAX sorts the keys of a dictionary."""
        return self.value < other.value


class Mode(enum.IntEnum):
    """What a call finds: the outputs, their tangents, or the transpose of those."""

    VALUE, JVP, VJP = range(3)


# Names an output or a forcing, or by its index the tangent of an input.
Key = Field | int
Arrays = dict[Any, Array]

_SMOOTH = Field.PROBS, Field.LOG_PROBS, Field.RELEVANCE, Field.STATE


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class System:
    """A batch of linear systems, as one executor solves them.

    Attributes:
        run: `run(mode, inputs, linear, wanted)` gives an array for each key of `wanted`, which maps
            it to its shape. `linear` is the forcing for `JVP`, and the cotangents for `VJP`.
        shapes: Of each output and each kind of forcing.
        kinds: The kind of forcing that each input acts through, if it has a derivative.
        coefficients: From the inputs to c, by kind.
        forcing: From z and dc, by kind, to z·dc.
        fused: Whether `run` also takes the inputs' tangents in place of a forcing.
    """

    run: Callable[[Mode, Sequence[Array], Arrays, dict[Key, Any]], Sequence[Array]]
    shapes: Mapping[Field, jax.ShapeDtypeStruct | Array]
    kinds: Sequence[Field | None]
    coefficients: Callable[[Sequence[Array]], Arrays]
    forcing: Callable[[Array, Arrays], Arrays]
    fused: bool = False


def solve(system: System, inputs: Sequence[Array], wanted: Iterable[Field]) -> list[Array]:
    """Some outputs of the system. Call it within `map_rows`, which does the batching."""
    return list(_apply(system, Mode.VALUE, inputs, {}, wanted).values())


def _tangent(system: System, inputs: Sequence[Array], moving: Arrays, wanted: Iterable) -> Arrays:
    """The outputs' tangents, given those of some inputs."""
    if not system.fused:
        [state] = solve(system, inputs, [Field.STATE])
        moving = system.forcing(state, _coefficient_tangents(system, moving, inputs))
    return _apply(system, Mode.JVP, inputs, moving, wanted)


def _curvature(
    system: System, inputs: Sequence[Array], moving: Arrays, linear: Arrays, wanted: Sequence
) -> Arrays:
    """How the tangent for `linear` changes, as the inputs move and it does not."""
    needed = [Field.STATE, *({Field.LOG_PROBS} & {*wanted})]
    first = _apply(system, Mode.JVP, inputs, linear, needed)
    forcings = [system.forcing(first[Field.STATE], _coefficient_tangents(system, moving, inputs))]
    second = _tangent(system, inputs, moving, needed)
    if not isinstance(next(iter(linear)), Field):  # It stands for the forcing z·dc, which moves.
        dc, ddc = _jvp_by(functools.partial(_coefficient_tangents, system, linear), inputs, moving)
        [state] = solve(system, inputs, [Field.STATE])
        forcings += [
            system.forcing(second[Field.STATE], dc),
            system.forcing(state, _touched(system, moving, ddc)),
        ]
    found = _apply(system, Mode.JVP, inputs, _added(forcings), wanted)
    if Field.LOG_PROBS in found:
        found[Field.LOG_PROBS] -= first[Field.LOG_PROBS] * second[Field.LOG_PROBS]
    return found


def _coefficient_tangents(system: System, moving: Arrays, inputs: Sequence[Array]) -> Arrays:
    return _touched(system, moving, _jvp_by(system.coefficients, inputs, moving)[1])


def _touched(system: System, moving: Arrays, by_kind: Arrays) -> Arrays:
    kinds = {system.kinds[index] for index in moving}
    return {kind: array for kind, array in by_kind.items() if kind in kinds}


def _jvp_by(function: Callable, inputs: Sequence[Array], moving: Arrays) -> tuple[Arrays, Arrays]:
    """The JVP of a function of the inputs, by those that move."""
    return jax.jvp(
        lambda some: function([some.get(index, x) for index, x in enumerate(inputs)]),
        [{index: inputs[index] for index in moving}],
        [moving],
    )


def _added(terms: Sequence[Arrays]) -> Arrays:
    keys = dict.fromkeys(key for term in terms for key in term)
    return {k: functools.reduce(operator.add, (x[k] for x in terms if k in x)) for k in keys}


@held_weakly
@dataclasses.dataclass(frozen=True)
class _Call:
    """The primitive's parameter. Its operands are the inputs, and then the `given` linear ones."""

    system: System
    mode: Mode
    given: tuple[Key, ...]
    wanted: tuple[Key, ...]

    def split(self, operands: Sequence) -> tuple[Sequence, dict]:
        count = len(self.system.kinds)
        return operands[:count], dict(zip(self.given, operands[count:], strict=True))

    def shapes(self, operands: Sequence) -> dict[Key, jax.ShapeDtypeStruct]:
        models = (
            self.system.shapes[k] if isinstance(k, Field) else operands[k] for k in self.wanted
        )
        return {
            k: jax.ShapeDtypeStruct(x.shape, x.dtype)
            for k, x in zip(self.wanted, models, strict=True)
        }


def _apply(
    system: System, mode: Mode, inputs: Sequence[Array], linear: Arrays, wanted: Iterable[Key]
) -> Arrays:
    call = _Call(system, mode, tuple(linear), tuple(wanted))
    return dict(zip(call.wanted, _solve.bind(*inputs, *linear.values(), call=call), strict=True))


def _run(*operands: Array, call: _Call) -> Sequence[Array]:
    return call.system.run(call.mode, *call.split(operands), call.shapes(operands))


def _abstract(*operands: ShapedArray, call: _Call) -> list[ShapedArray]:
    return result_types(operands[0], call.shapes(operands).values())


def _jvp(operands: Sequence[Array], tangents: Sequence, *, call: _Call) -> tuple[list, list]:
    system = call.system
    (inputs, linear), (d_inputs, d_linear) = call.split(operands), call.split(tangents)
    moving, d_linear = _nonzero(enumerate(d_inputs)), _nonzero(d_linear.items())
    terms = [_apply(system, call.mode, inputs, d_linear, call.wanted)] if d_linear else []
    if moving and call.mode == Mode.VALUE:
        terms.append(_tangent(system, inputs, moving, [k for k in call.wanted if k in _SMOOTH]))
    elif moving and call.mode == Mode.JVP:
        terms.append(_curvature(system, inputs, moving, linear, call.wanted))
    elif moving:
        curvature = functools.partial(_curvature, system, inputs, moving, wanted=call.given)
        terms += jax.linear_transpose(curvature, call.shapes(operands))(linear)
    results, found = _solve.bind(*operands, call=call), _added(terms)
    zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, list(map(found.get, call.wanted, zeros))


def _transpose(cotangents: Sequence, *operands: Any, call: _Call) -> list[Array | None]:
    inputs, linear = call.split(operands)
    given = _nonzero(zip(call.wanted, cotangents, strict=True))
    wanted = [key for key, operand in linear.items() if ad.is_undefined_primal(operand)]
    mode = Mode.VJP if call.mode == Mode.JVP else Mode.JVP
    found = _apply(call.system, mode, inputs, given, wanted) if given else {}
    return [None] * len(inputs) + [found.get(key) for key in call.given]


def _nonzero(items: Iterable[tuple[Any, Any]]) -> Arrays:
    return {key: x for key, x in items if not isinstance(x, ad.Zero)}


def _keeping(params: dict, kept: list[int]) -> dict:
    call = params["call"]
    return {"call": dataclasses.replace(call, wanted=tuple(call.wanted[i] for i in kept))}


def result_types(operand: ShapedArray, shapes: Iterable) -> list[ShapedArray]:
    """The types of a primitive's results within `map_rows`, where nothing is sharded."""
    sharding = operand.sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        operand.update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=sharding)
        for x in shapes
    ]


def drop_unused(
    keeping: Callable[[dict, list[int]], dict], used: list[bool], *arguments: Any
) -> tuple[list[bool], JaxprEqn | None]:
    """A rule for dead code elimination. `keeping` gives the parameters for some of the outputs."""
    # JAX versions differ in what else they pass to this rule.
    [equation] = [argument for argument in arguments if isinstance(argument, JaxprEqn)]
    kept = [i for i, is_used in enumerate(used) if is_used]
    if not kept:
        return [False] * len(equation.invars), None
    params = equation.params | keeping(equation.params, kept)
    outvars = [equation.outvars[i] for i in kept]
    return [True] * len(equation.invars), equation.replace(outvars=outvars, params=params)


_solve = Primitive("solve")
_solve.multiple_results = True
_solve.def_impl(_run)
_solve.def_abstract_eval(_abstract)
mlir.register_lowering(_solve, mlir.lower_fun(_run))
ad.primitive_jvps[_solve] = _jvp
ad.primitive_transposes[_solve] = _transpose
partial_eval.dce_rules[_solve] = functools.partial(drop_unused, _keeping)
