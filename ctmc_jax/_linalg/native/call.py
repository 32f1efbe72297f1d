"""Calls a routine of the kernel, as a `System`."""

import dataclasses
import signal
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
        """Some outputs. `roles` is as in `roles_of`."""
        arrays, structure = jax.tree.flatten(inputs)
        held = roles_of(inputs, roles)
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
        """One call of the kernel, as `System.run`."""
        others = [Role(key) if isinstance(key, Field) else roles[key] for key in (*linear, *wanted)]
        operands = [*inputs, *linear.values()]
        return kernel(self.name, self.plan, mode, (roles, others), operands, list(wanted.values()))


def roles_of(inputs: PyTree, roles: PyTree) -> list[Role]:
    """The role of each array. `roles` has the structure of the inputs, even where one is `None`."""
    given = jax.tree.map(
        lambda x, role: None if x is None else role, inputs, roles, is_leaf=lambda x: x is None
    )
    return jax.tree.leaves(given)


def kernel(
    name: str,
    plan: IndexTable,
    mode: Mode,
    roles: tuple[Sequence[Role], Sequence[Role]],
    operands: Sequence[Array],
    results: Sequence[jax.ShapeDtypeStruct],
) -> list[Array]:
    """Calls a routine, given the roles of its inputs and then of the rest. See handlers.cc."""
    described = [(role.field.value, False, role.first) for role in roles[0]]
    described += [(role.field.value, mode != Mode.VALUE, role.first) for role in roles[1]]
    attributes: dict[str, Any] = {"mode": np.int64(mode)}
    attributes["roles"] = np.array(described, np.int64).ravel()
    # A program with a handler of its own means to go on after Ctrl-C.
    attributes["interruptible"] = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return list(jax.ffi.ffi_call(library.target(name), results)(plan, *operands, **attributes))
