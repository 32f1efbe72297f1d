"""Each row's status, and what every kind of result shares."""

import dataclasses
import enum
import json
from typing import ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import linear_call
from jaxtyping import Array, Bool, Int

_Result = TypeVar("_Result", bound=type)


class Status(enum.IntEnum):
    """Says whether a row of a result can be trusted.

    A bad value in the input raises no error, since it cannot be seen under `jit`. Each result has
    an integer array `status` instead, with one of these values for each row.

    Attributes:
        OK: There is one answer, and the row holds it.
        NOT_UNIQUE: There are several answers, as when a chain has several closed classes. The row
            holds the limit from `initial`.
        NOT_CONVERGED: An iteration ran out of steps or broke down. The row holds its last estimate.
        INVALID_INPUT: The row's input is not legal, as with a NaN or a negative rate. The row holds
            NaN.

    Example:
        >>> import ctmc_jax as cj
        >>> linked, unlinked, negative = [[0, 1], [3, 0]], [[0, 0], [0, 0]], [[0, -1], [3, 0]]
        >>> solution = cj.stationary([linked, unlinked, negative])
        >>> [cj.Status(code).name for code in solution.status.tolist()]
        ['OK', 'NOT_UNIQUE', 'INVALID_INPUT']
    """

    OK = 0
    NOT_UNIQUE = 1
    NOT_CONVERGED = 2
    INVALID_INPUT = 3


_CAUSES = {
    Status.NOT_CONVERGED: "the solver ran out of steps, or could not vouch for its answer",
    Status.NOT_UNIQUE: (
        "zeros in the outputs, rates or weights leave several answers, such as one for each "
        "closed class"
    ),
}


def register_result(cls: _Result) -> _Result:
    """Makes a dataclass of arrays a pytree, which an exported function can return."""
    static = [field.name for field in dataclasses.fields(cls) if field.metadata.get("static")]
    names = [field.name for field in dataclasses.fields(cls) if field.name not in static]

    def read_static(data: bytes) -> tuple:
        values = json.loads(data) if data else [None] * len(static)
        return tuple(tuple(value) if isinstance(value, list) else value for value in values)

    jax.tree_util.register_dataclass(cls)
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"ctmc_jax.{cls.__name__}",
        serialize_auxdata=lambda values: json.dumps(values).encode(),
        deserialize_auxdata=read_static,
        from_children=lambda values, children: cls(
            **dict(zip([*static, *names], [*values, *children], strict=True))
        ),
    )
    return cls


@jax.custom_jvp
def without_derivative(values: Array, mask: Bool[Array, "..."]) -> Array:
    """Returns `values`, but makes any non-zero tangent or cotangent NaN where the mask holds.

    It is for the rows that did not converge. Use it only in a kernel: it has no rule for `vmap`.
    """
    return values


@without_derivative.defjvp
def _without_derivative_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    def spoiled(mask: Array, slope: Array) -> Array:
        return jnp.where(mask & (slope != 0), jnp.nan, slope)

    return without_derivative(*primals), linear_call(spoiled, spoiled, primals[1], tangents[0])


class HasStatus:
    """A result with a status for each row."""

    status: Int[Array, "..."]
    _invalid: ClassVar[str] = (
        "NaN, +inf, a negative rate or time, no start mass, a state out of range, or a transposed "
        "generator"
    )

    def check(self) -> Self:
        """Returns this result if every row is `OK`. It cannot be called under `jit`.

        Raises:
            ValueError: If any row is not `OK`. The message names the first such rows and the cause.
        """
        if isinstance(self.status, jax.core.Tracer):
            raise TypeError(
                "check() needs the statuses' values, which are not known under jit or vmap. Return "
                "the result and check it outside, or mask rows by `status`."
            )
        status = np.asarray(self.status)
        problems = []
        for code, cause in ({Status.INVALID_INPUT: self._invalid} | _CAUSES).items():
            if len(rows := np.argwhere(status == code)):
                first = ", ".join(str(r[0] if len(r) == 1 else tuple(r)) for r in rows[:5].tolist())
                place = (
                    f" in {len(rows)} of {status.size} rows, first {first}" if status.ndim else ""
                )
                cause = self._cause(code, tuple(rows[0].tolist())) or cause
                problems.append(f"{code.name}{place}: {cause}.")
        if problems:
            raise ValueError("\n".join(problems))
        return self

    def _cause(self, status: Status, row: tuple[int, ...]) -> str | None:
        """The exact cause of that row's status, or `None` if it is not known."""
        return None
