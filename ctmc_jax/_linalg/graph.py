"""The two ways to store a chain's rates: as a full matrix, or along a list of edges.

Either may hold loops, which are the matrix's diagonal and are always ignored. The methods take
arrays, or pytrees of them, whose batch axes come last.
"""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from ctmc_jax._linalg.groups import Groups
from ctmc_jax._linalg.plan import Pattern


@dataclasses.dataclass(frozen=True)
class Dense:
    """Rates of shape `[n, n, ...]`."""

    size: int

    ndim: ClassVar = 2
    pattern: ClassVar = None
    # What to sum over, for the rates out of each state and for those into it.
    by_source: ClassVar = 1
    by_target: ClassVar = 0

    @property
    def entries(self) -> int:
        return self.size**2

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size, self.size

    @property
    def between(self) -> Bool[Array, "n n"]:
        """Marks the rates between two different states."""
        return ~jnp.eye(self.size, dtype=bool)

    def at_source(self, by_state: Any) -> Any:
        """For each rate, the entry of the state that it leaves."""
        return by_state[:, None]

    def at_target(self, by_state: Any) -> Any:
        """For each rate, the entry of the state that it enters."""
        return by_state[None]

    def as_matrix(self, rates: Array) -> Array:
        """The rates as a dense `[n, n, ...]` matrix."""
        return rates


@dataclasses.dataclass(frozen=True, eq=False)
class Sparse:
    """Rates of shape `[edges, ...]`, with the methods of `Dense`. It is compared by its edges."""

    pattern: Pattern

    ndim: ClassVar = 1

    @functools.cached_property
    def by_source(self) -> Groups:
        return Groups(self.pattern.sources, self.size)

    @functools.cached_property
    def by_target(self) -> Groups:
        return Groups(self.pattern.targets, self.size)

    @functools.cached_property
    def by_cell(self) -> Groups:
        """Groups the edges by their place in the flattened matrix."""
        return Groups(self.pattern.sources * self.size + self.pattern.targets, self.size**2)

    @property
    def size(self) -> int:
        return self.pattern.size

    @property
    def entries(self) -> int:
        return len(self.pattern.sources)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.entries,)

    @property
    def between(self) -> Bool[Array, " edges"]:
        return jnp.asarray(self.pattern.sources != self.pattern.targets)

    def at_source(self, by_state: Any) -> Any:
        return jax.tree.map(self.by_source.spread, by_state)

    def at_target(self, by_state: Any) -> Any:
        return jax.tree.map(self.by_target.spread, by_state)

    def as_matrix(self, rates: Array) -> Array:
        return self.by_cell.sum(rates).reshape(self.size, self.size, *rates.shape[1:])

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Sparse) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def _key(self) -> tuple[int, bytes, bytes]:
        return self.size, self.pattern.sources.tobytes(), self.pattern.targets.tobytes()

    def __repr__(self) -> str:
        return f"<{self.entries:,} edges on {self.size:,} states>"


Graph = Dense | Sparse


def total(rates: Array, over: int | Groups) -> Array:
    """Each state's sum, over a graph's `by_source` or `by_target`."""
    return rates.sum(over) if isinstance(over, int) else over.sum(rates)


def largest(rates: Array, over: int | Groups) -> Array:
    """Each state's largest entry, over `by_source` or `by_target`. It has no derivative."""
    return jax.lax.stop_gradient(rates).max(over) if isinstance(over, int) else over.max(rates)


def first_axis_last(tree: Any) -> Any:
    """Moves the first axis of every array to the end."""
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), tree)


def last_axis_first(tree: Any) -> Any:
    """Moves the last axis of every array to the front."""
    return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), tree)
