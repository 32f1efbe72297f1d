"""Each row's status, and what every kind of result shares."""

import dataclasses
import enum
import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import linear_call
from jaxtyping import Array, Bool, Int

_Result = TypeVar("_Result", bound=type)
_Checked = TypeVar("_Checked", bound="HasStatus")

Row = tuple[int, ...]
# Says why a row has its status, or gives `None` if it cannot tell.
Cause = Callable[..., str | None]


class Status(enum.IntEnum):
    """Says whether a row of a result can be trusted.

    A bad value in the input raises no error, since it cannot be seen under `jit`. Each result has
    an integer array `status` instead, with one of these values for each row.

    Attributes:
        OK: There is one answer, and the row holds it.
        NOT_UNIQUE: There are several answers, as when a chain has several closed classes. The row
            holds the limit from `initial`.
        NOT_CONVERGED: An iteration ran out of steps, broke down, or has no optimum to reach. The
            row holds its last estimate.
        INVALID_INPUT: The row's input is not legal, as with a NaN, a negative rate or a transposed
            matrix. The row holds NaN.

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
        "NaN, +inf, a negative rate or time, no start mass, a state out of range, a generator that "
        "leaks or is transposed, or a stochastic matrix that does not suit"
    )
    # For the first row of each status. They are no part of the pytree, so they do not leave `jit`.
    _causes: Mapping[Status, Cause] = {}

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
                first = ", ".join(map(_shown, rows[:5]))
                place = (
                    f" in {len(rows)} of {status.size} rows, first {first}" if status.ndim else ""
                )
                if code in self._causes and (found := self._causes[code]()):
                    cause = f"in row {_shown(rows[0])}, {found}" if status.ndim else found
                elif code == Status.INVALID_INPUT and code not in self._causes:
                    cause += ". To learn which, make the call outside jit and check its result"
                problems.append(f"{code.name}{place}: {cause}.")
        if problems:
            raise ValueError("\n".join(problems))
        return self


def with_causes(
    result: _Checked, inputs: Any, cause_of: Callable[[Status, Row], Cause]
) -> _Checked:
    """Lets `check()` explain the first row of each status, if the values of `inputs` are known.

    `cause_of` copies out that one row's inputs. So a result keeps no batch alive, and its message
    does not change with what becomes of the arguments.
    """
    if all(map(_is_readable, jax.tree.leaves((result.status, inputs)))):
        status = jax.device_get(result.status)
        if status.any():
            found = {code: np.argwhere(status == code) for code in Status if code != Status.OK}
            vars(result)["_causes"] = {
                code: cause_of(code, tuple(rows[0])) for code, rows in found.items() if len(rows)
            }
    return result


def row_of(arrays: Any, row: Row, ndim: int = 1) -> Any:
    """A copy of one row of each array, whose axes before the last `ndim` broadcast to the batch."""

    def copied(array: Any) -> np.ndarray:
        batch = array.shape[: array.ndim - ndim]
        own = zip(row[len(row) - len(batch) :], batch, strict=True)
        return np.array(jax.device_get(array)[tuple(index % length for index, length in own)])

    return jax.tree.map(copied, arrays)


def figure(value: float) -> str:
    """A number as a cause shows it."""
    return "NaN" if np.isnan(value) else f"{value:.4g}"


def _is_readable(leaf: Any) -> bool:
    return not isinstance(leaf, jax.core.Tracer) and getattr(leaf, "is_fully_addressable", True)


def _shown(row: np.ndarray) -> str:
    return str(row.item() if len(row) == 1 else tuple(row.tolist()))
