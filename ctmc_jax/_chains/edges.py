"""Sparse chains: a fixed list of edges, with a rate for each."""

import dataclasses
import functools
import operator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ctmc_jax._base.arguments import as_array
from ctmc_jax._base.labels import is_frame
from ctmc_jax._base.rows import in_row_order
from ctmc_jax._linalg import Pattern, Sparse

MAX_STATES = 2**24


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class EdgeList:
    """A sparse chain, or a batch of them, given as a list of edges with a rate for each.

    Pass it as `rates` or as `log_rates` to any function that takes a chain. All the chains of a
    batch have the same edges.

    It is a pytree whose only leaf is `values`, so it passes through `jit`, `vmap` and `grad`. The
    edges are static, and lists with equal edges share one compilation.

    Args:
        sources: The state that each edge leaves, as a NumPy array or a list of whole numbers.
        targets: The state that each edge enters. The rates of repeated edges add up, and a loop is
            ignored, as a matrix's diagonal is.
        values: `[..., edges]`, each edge's rate, or its logarithm.
        num_states: By default, one more than the largest state named.

    Example:
        A cycle spends the most time in the state that it leaves most slowly.

        >>> import ctmc_jax as cj
        >>> cycle = cj.EdgeList(sources=[0, 1, 2], targets=[1, 2, 0], values=[1.0, 2.0, 2.0])
        >>> print(cj.stationary(cycle).probs.round(3))
        [0.5  0.25 0.25]
    """

    values: Any
    _graph: Sparse

    def __init__(
        self, sources: Any, targets: Any, values: Any, num_states: int | None = None
    ) -> None:
        given = {"sources": sources, "targets": targets, "values": values}
        if not is_frame(values):  # A frame has a column, and not a row, for each edge.
            sources, targets, values = in_row_order(given, leading=given).values()
        sources, targets = _states(sources, "sources"), _states(targets, "targets")
        if sources.ndim != 1 or sources.shape != targets.shape:
            raise ValueError(
                f"sources has shape {sources.shape} and targets {targets.shape}, but both must be "
                "[edges]."
            )
        ends = np.stack([sources, targets])
        size = int(ends.max(initial=0)) + 1 if num_states is None else operator.index(num_states)
        if not 0 < size <= MAX_STATES:
            raise ValueError(f"There are {size:,} states, but there must be 1 to {MAX_STATES:,}.")
        if len(strays := ends[(ends < 0) | (ends >= size)]):
            raise ValueError(f"An edge names state {strays[0]}, but states are 0 to {size - 1}.")
        graph = _shared_graph(size, ends.astype(np.int32).tobytes())
        vars(self).update(values=_one_for_each_edge(values, graph), _graph=graph)

    @classmethod
    def from_matrix(cls, matrix: Any) -> Self:
        """Converts a sparse matrix to an `EdgeList`, with an edge for each stored entry.

        Args:
            matrix: A square SciPy sparse matrix or JAX `BCOO`, whose entry `[i, j]` is the rate
                from i to j. A batched `BCOO` must have the same indices for every chain. Convert it
                outside `jit`, where its indices are known.

        Example:
            >>> import ctmc_jax as cj
            >>> from scipy.sparse import csr_array
            >>> edges = cj.EdgeList.from_matrix(csr_array([[0.0, 1.0], [3.0, 0.0]]))
            >>> print(edges.sources, edges.targets, edges.values)
            [0 1] [1 0] [1. 3.]
        """
        if not is_sparse_matrix(matrix):
            raise TypeError(f"Expected a SciPy sparse matrix or a BCOO, but got {type(matrix)}.")
        size = matrix.shape[-1]
        if matrix.shape[getattr(matrix, "n_batch", 0) :] != (size, size):
            raise ValueError(
                f"The matrix has shape {matrix.shape}, but must be [n, n] after a BCOO's n_batch."
            )
        if hasattr(matrix, "tocoo"):
            entries = matrix.tocoo()
            return cls(entries.row, entries.col, entries.data, size)
        if hasattr(matrix, "to_bcoo"):
            with jax.ensure_compile_time_eval():
                matrix = matrix.to_bcoo()
        indices = _states(matrix.indices, "The BCOO's indices")
        first = indices[(0,) * matrix.n_batch]
        if matrix.n_dense or (indices != first).any():
            raise ValueError(
                "The BCOO must have no dense axis, and the same indices for every chain. "
                "Build an EdgeList of all the edges, with a rate of 0 where a chain lacks one."
            )
        stored = np.flatnonzero((first < size).all(1))  # The others are padding.
        values = jnp.broadcast_to(matrix.data, (*matrix.shape[:-2], matrix.nse))
        return cls(first[stored, 0], first[stored, 1], values[..., stored], size)

    def with_values(self, values: ArrayLike) -> Self:
        """Returns an `EdgeList` with the same edges and new `values`, of shape `[..., edges]`."""
        return self._unflatten(self._graph, [_one_for_each_edge(values, self._graph)])

    @property
    def sources(self) -> np.ndarray:
        """The state that each edge leaves."""
        return self._graph.pattern.sources

    @property
    def targets(self) -> np.ndarray:
        """The state that each edge enters."""
        return self._graph.pattern.targets

    @property
    def num_states(self) -> int:
        """The number of states."""
        return self._graph.size

    def _flatten(self) -> tuple[list[Any], Sparse]:
        return [self.values], self._graph

    @classmethod
    def _unflatten(cls, graph: Sparse, leaves: list[Any]) -> Self:
        edges = object.__new__(cls)
        vars(edges).update(values=leaves[0], _graph=graph)
        return edges


jax.tree_util.register_pytree_node(EdgeList, EdgeList._flatten, EdgeList._unflatten)


def is_sparse_matrix(given: Any) -> bool:
    """Whether it is a SciPy or JAX sparse matrix. It avoids their slow imports."""
    return hasattr(given, "tocoo") or type(given).__name__ in ("BCOO", "BCSR")


def _states(given: Any, name: str) -> np.ndarray:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(given)):
        raise TypeError(
            f"{name} are traced, but the edges must be fixed. Build the EdgeList from NumPy "
            "indices, or call EdgeList.from_matrix outside jit and pass its result in."
        )
    states = np.asarray(as_array(given, name))
    if states.size and not np.issubdtype(states.dtype, np.integer):
        whole = (states == np.round(states)) & (np.abs(states) < 2**53) & (states.dtype != bool)
        if not whole.all():
            raise TypeError(f"{name} must be integers, but hold {states[~whole][0]}.")
    return states.astype(np.int64)


def _one_for_each_edge(values: Any, graph: Sparse) -> Any:
    values = as_array(values, "values")
    if values.shape[-1:] != (graph.entries,):
        raise ValueError(f"values has shape {values.shape}, but must be [..., {graph.entries}].")
    return values


@functools.lru_cache(maxsize=16)
def _shared_graph(size: int, ends: bytes) -> Sparse:
    """Returns the same object for equal edges, so that their elimination is planned once."""
    return Sparse(Pattern(size, *np.frombuffer(ends, np.int32).reshape(2, -1)))
