"""Calls a routine of the kernel, as a `System`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from ctmc_jax._linalg.derivative import Arrays, Field, Key, Mode, System, solve
from ctmc_jax._linalg.native import library
from ctmc_jax._linalg.plan import IndexTable
from ctmc_jax._linalg.scaled import Scaled

_KINDS = {
    **dict.fromkeys([Field.VALUES, Field.LOGS, Field.TEMPERATURE, Field.BIAS], Field.FORCING),
    **dict.fromkeys([Field.WEIGHTS, Field.LOG_WEIGHTS], Field.WEIGHT_FORCING),
    **dict.fromkeys([Field.INITIAL, Field.LOG_INITIAL], Field.START_FORCING),
}
_INTEGERS = Field.PREDICTION, Field.STATUS


@dataclasses.dataclass(frozen=True)
class Role:
    """What an array holds: a field's columns from `first` on."""

    field: Field
    first: int = 0


RATES, WEIGHTS, INITIAL = (
    Scaled(Role(Field[factor]), Role(Field[log]))
    for factor, log in [("VALUES", "LOGS"), ("WEIGHTS", "LOG_WEIGHTS"), ("INITIAL", "LOG_INITIAL")]
)


@dataclasses.dataclass(frozen=True, eq=False)
class Routine:
    """A routine of the kernel with its plan. Its arrays have one batch axis, which is first.

    Attributes:
        name: One of those in library.py.
        plan: Its tables.
        rows: The shape of one row of each output and each kind of forcing.
        coefficients: As in `System`, but from the inputs as they are given to the routine.
        forcing: As in `System`. Neither is needed for a first derivative.
    """

    name: str
    plan: IndexTable
    rows: Mapping[Field, tuple[int, ...]]
    coefficients: Callable[[Any], Arrays] = dict
    forcing: Callable[[Array, Arrays], Arrays] = lambda state, d: d

    def __call__(self, inputs: PyTree, roles: PyTree, wanted: Sequence[Field]) -> list[Array]:
        """Some outputs. `roles` has the structure of the inputs, even where one is `None`."""
        arrays, structure = jax.tree.flatten(inputs)
        given = jax.tree.map(
            lambda x, role: None if x is None else role, inputs, roles, is_leaf=lambda x: x is None
        )
        held = jax.tree.leaves(given)
        rows, dtype = len(arrays[0]), arrays[0].dtype
        system = System(
            run=lambda *arguments: self.run(held, *arguments),
            shapes={
                field: jax.ShapeDtypeStruct((rows, *row), np.int32 if field in _INTEGERS else dtype)
                for field, row in self.rows.items()
            },
            kinds=[_KINDS.get(role.field) for role in held],
            coefficients=lambda arrays: self.coefficients(jax.tree.unflatten(structure, arrays)),
            forcing=self.forcing,
            fused=True,
        )
        return solve(system, arrays, wanted)

    def run(
        self,
        roles: Sequence[Role],
        mode: Mode,
        inputs: Sequence[Array],
        linear: Arrays,
        wanted: dict[Key, jax.ShapeDtypeStruct],
    ) -> list[Array]:
        """One call of the kernel, as `System.run`. See handlers.cc."""
        others = [Role(key) if isinstance(key, Field) else roles[key] for key in (*linear, *wanted)]
        described = [(role.field.value, False, role.first) for role in roles]
        described += [(role.field.value, mode != Mode.VALUE, role.first) for role in others]
        call = jax.ffi.ffi_call(library.target(self.name), list(wanted.values()))
        attributes = {"mode": np.int64(mode), "roles": np.array(described, np.int64).ravel()}
        return list(call(self.plan, *inputs, *linear.values(), **attributes))
