"""A call to the kernel, and the calls that are its derivative and its transpose."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np
from jaxtyping import Array

from ctmc_jax._linalg.evidence import Evidence
from ctmc_jax._linalg.layout import Layout
from ctmc_jax._linalg.native import library, tables
from ctmc_jax._linalg.plan import IndexTable, Pattern
from ctmc_jax._linalg.scaled import Scaled


class Field(enum.IntEnum):
    """The inputs and outputs, in the order of `Name` in csrc/batch/job.h."""

    VALUES, LOGS, TEMPERATURE, BIAS, COVERED, WEIGHTS, LOG_WEIGHTS, INITIAL, LOG_INITIAL = range(9)
    TARGETS, TIMES, PROBS, LOG_PROBS, RELEVANCE, PREDICTION, STATUS, RESIDUAL = range(9, 17)


class Mode(enum.IntEnum):
    """What a call finds: the outputs, their tangents, or the inputs' cotangents."""

    VALUE, JVP, VJP = range(3)


@dataclasses.dataclass(frozen=True)
class Role:
    """What an operand or result holds: a field's columns from `first` on, or their derivatives."""

    field: Field
    first: int = 0
    tangent: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """A routine of the kernel with its plan, and the role of each operand and result."""

    routine: str
    plan: Callable[[], IndexTable]  # made only if the call is lowered, since it can be large
    operands: tuple[Role | None, ...]  # `None` for one that is ignored
    results: tuple[Role, ...]
    mode: Mode = Mode.VALUE

    def __call__(
        self, arrays: Sequence[Array], outputs: Sequence[jax.ShapeDtypeStruct]
    ) -> list[Array]:
        """Runs the routine on arrays with one batch axis, first. `outputs` describes one row."""
        rows = arrays[0].shape[0]
        shapes = [jax.ShapeDtypeStruct((rows, *row.shape), row.dtype) for row in outputs]
        arrays = [x for x, role in zip(arrays, self.operands, strict=True) if role]
        roles = [(r.field, r.tangent, r.first) for r in self.operands + self.results if r]
        run = jax.ffi.ffi_call(library.target(self.routine), shapes)
        attributes = {"mode": np.int64(self.mode), "roles": np.array(roles, np.int64).ravel()}
        return list(run(self.plan(), *arrays, **attributes))

    def only(self, kept: Sequence[int]) -> Self:
        """A call that computes only the results whose indices are `kept`."""
        return dataclasses.replace(self, results=tuple(self.results[i] for i in kept))

    def pushed(self, moving: Sequence[int]) -> Self | None:
        """The call for the derivative by the `moving` operands, whose tangents are appended.

        It is `None` for a second derivative, which the kernel does not have.
        """
        if self.mode != Mode.VALUE:
            return None
        operands = self.operands + _tangents(self.operands, moving)
        results = _tangents(self.results, range(len(self.results)))
        return dataclasses.replace(self, operands=operands, results=results, mode=Mode.JVP)

    def transposed(self, linear: Sequence[int], used: Sequence[int]) -> Self | None:
        """The call for the transpose by the `linear` operands, or `None` if the kernel has none.

        The cotangents of the `used` results are appended to the operands.
        """
        tangents = {i for i, role in enumerate(self.operands) if role and role.tangent}
        if not tangents.issuperset(linear):
            return None
        # A tangent that is given as a constant adds nothing to the transpose.
        fixed = tuple(
            None if i in tangents else role
            for i, role in enumerate(self.operands)
            if i not in linear
        )
        return dataclasses.replace(
            self,
            operands=fixed + _tangents(self.results, used),
            results=_tangents(self.operands, linear),
            mode=Mode.VJP if self.mode == Mode.JVP else Mode.JVP,
        )


def stationary(pattern: Pattern | None, size: int, rates: Scaled, initial: Scaled | None) -> Call:
    """The call for `solve.stationary`."""
    inputs = _scaled(rates, Field.VALUES, Field.LOGS), _scaled(initial, *_INITIAL)
    outputs = Field.PROBS, Field.LOG_PROBS, Field.STATUS, Field.RESIDUAL
    return _call("stationary", lambda: tables.of_chain(pattern, size), inputs, outputs)


def merge(layout: Layout, evidence: Evidence, hard: bool) -> Call:
    """The call for `solve.merge`."""
    inputs = Evidence(
        logits=_parts(evidence.logits, Field.LOGS),
        probs=_parts(evidence.probs, Field.VALUES),
        temperature=_role(evidence.temperature, Field.TEMPERATURE),
        bias=_role(evidence.bias, Field.BIAS),
        covered=_role(evidence.covered, Field.COVERED),
        weights=_scaled(evidence.weights, Field.WEIGHTS, Field.LOG_WEIGHTS),
        initial=_scaled(evidence.initial, *_INITIAL),
    )
    outputs = Field.PROBS, Field.LOG_PROBS, Field.PREDICTION, Field.RELEVANCE, Field.STATUS
    return _call("ensemble", lambda: tables.of_ensemble(layout, hard), inputs, outputs)


def by_fronts(
    plan: IndexTable, rates: Scaled, initial: Scaled | None = None, last: Field | None = None
) -> Call:
    """The call for a large chain. It is `stationary`, unless `last` adds targets or times."""
    inputs = _scaled(rates, Field.VALUES, Field.LOGS), _scaled(initial, *_INITIAL)
    outputs = Field.PROBS, Field.LOG_PROBS, Field.STATUS, *([] if last else [Field.RESIDUAL])
    return _call("fronts", lambda: plan, (inputs, last and Role(last)), outputs)


_INITIAL = Field.INITIAL, Field.LOG_INITIAL


def _call(
    routine: str, plan: Callable[[], IndexTable], inputs: Any, outputs: Sequence[Field]
) -> Call:
    return Call(routine, plan, tuple(jax.tree.leaves(inputs)), tuple(map(Role, outputs)))


def _role(array: Array | None, field: Field) -> Role | None:
    return None if array is None else Role(field)


def _scaled(given: Scaled | None, factor: Field, log: Field) -> Scaled | None:
    return given and Scaled(_role(given.factor, factor), _role(given.log, log))


def _parts(arrays: list[Array] | None, field: Field) -> list[Role] | None:
    if arrays is None:
        return None
    firsts = np.cumsum([0, *(array.shape[-1] for array in arrays[:-1])])
    return [Role(field, first) for first in firsts.tolist()]


def _tangents(roles: Sequence[Any], indices: Sequence[int]) -> tuple[Role, ...]:
    return tuple(dataclasses.replace(roles[i], tangent=True) for i in indices)
