"""A smooth function as a primitive, whose derivatives of every order are calls of itself.

It is for the matrix exponential, which is no linear solve. The k-th derivative F(x; u₁…u_k) is
linear in each *direction* u, and symmetric in them. So is G(x; u₁…u_k; w), the k-th derivative of
the gradient for the cotangent w. Hence::

    dF(x; u…) = F(x; u…, dx) + Σ_j F(x; …, du_j, …)        and likewise for G

and the transpose of either, by any direction or by w, is one of the two again. An executor finds F
and G by running its value and its gradient over *jets*, the numbers x + Σ ε_j u_j with ε_j² = 0.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jaxtyping import Array

from ctmc_jax._linalg.derivative import result_types

# The inputs, and then each direction as an array for each input.
Jet = Sequence[Sequence[Array]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Smooth:
    """A function of a batch, as one executor runs it. Call it within `map_rows`.

    Attributes:
        run: `run(jet, cotangents)` gives G, or with no cotangents F.
        outputs: The shapes of the outputs that have derivatives.
        flags: The shapes of those that follow them, in the value alone.
    """

    run: Callable[[Jet, Sequence[Array]], Sequence[Array]]
    outputs: Sequence[jax.ShapeDtypeStruct]
    flags: Sequence[jax.ShapeDtypeStruct]

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs and the flags."""
        return _apply(self, [inputs], [])


@dataclasses.dataclass(frozen=True)
class _Call:
    """The primitive's parameter. Its operands are the jet, and then any cotangents."""

    function: Smooth
    inputs: int
    order: int

    def split(self, operands: Sequence) -> tuple[list[Sequence], Sequence]:
        end = (1 + self.order) * self.inputs
        return [operands[i : i + self.inputs] for i in range(0, end, self.inputs)], operands[end:]


def _apply(function: Smooth, jet: Jet, cotangents: Sequence[Array]) -> list[Array]:
    operands = map(ad.instantiate_zeros, itertools.chain(*jet, cotangents))
    return _jets.bind(*operands, call=_Call(function, len(jet[0]), len(jet) - 1))


def _run(*operands: Array, call: _Call) -> Sequence[Array]:
    return call.function.run(*call.split(operands))


def _abstract(*operands: ShapedArray, call: _Call) -> list[ShapedArray]:
    function, (jet, cotangents) = call.function, call.split(operands)
    shapes = jet[0] if cotangents else [*function.outputs, *([] if call.order else function.flags)]
    return result_types(operands[0], shapes)


def _jvp(operands: Sequence[Array], tangents: Sequence, *, call: _Call) -> tuple[list, list]:
    (jet, cotangents), (d_jet, d_cotangents) = call.split(operands), call.split(tangents)
    terms = [_apply(call.function, jet, d_cotangents)] if _moves(d_cotangents) else []
    for index, direction in enumerate(d_jet):
        if _moves(direction):
            others = _without(jet, index) if index else jet
            terms.append(_apply(call.function, [*others, direction], cotangents))
    results = _jets.bind(*operands, call=call)
    found = [functools.reduce(operator.add, each) for each in zip(*terms, strict=True)]
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[len(found) :]]
    return results, found + zeros


def _transpose(given: Sequence, *operands: Any, call: _Call) -> list[Array | None]:
    """The linear operands are one direction, or else the cotangents."""
    jet, cotangents = call.split(operands)
    linear = list(map(ad.is_undefined_primal, operands))
    index = min(linear.index(True) // call.inputs, len(jet))
    others = _without(jet, index)
    if not cotangents:
        found = _apply(call.function, others, given)
    else:
        found = _apply(call.function, [*others, given], cotangents if index < len(jet) else [])
    return [found[i - index * call.inputs] if each else None for i, each in enumerate(linear)]


def _moves(tangents: Sequence) -> bool:
    return not all(isinstance(x, ad.Zero) for x in tangents)


def _without(jet: Jet, index: int) -> Jet:
    return [*jet[:index], *jet[index + 1 :]]


_jets = Primitive("jets")
_jets.multiple_results = True
_jets.def_impl(_run)
_jets.def_abstract_eval(_abstract)
mlir.register_lowering(_jets, mlir.lower_fun(_run))
ad.primitive_jvps[_jets] = _jvp
ad.primitive_transposes[_jets] = _transpose
