"""Reads the arguments that every function of chains takes, and checks their shapes and sizes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

from ctmc_jax._base import labels
from ctmc_jax._base.arguments import as_array, exactly_one, working_dtype
from ctmc_jax._chains.conventions import warn_if_ambiguous
from ctmc_jax._chains.edges import EdgeList, is_sparse_matrix
from ctmc_jax._linalg import Dense, Graph, Scaled, legal

# An array `[..., n, n]`, an `EdgeList`, a SciPy sparse matrix or a `BCOO`.
Rates = Any

# Up to this size, float32 holds a logarithm to within 2e-6.
_LARGEST_UNSHIFTED = 64


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["rates"],
    meta_fields=["graph", "dtype"],
    drop_fields=["labels"],
)
@dataclasses.dataclass(frozen=True)
class Chains:
    """A batch of chains, with the batch first."""

    rates: Scaled
    graph: Graph
    dtype: jnp.dtype
    labels: list | None = None  # of the states, if a frame gave them; they do not enter `jit`

    @classmethod
    def of(
        cls,
        rates: Rates,
        log_rates: Rates,
        *,
        check_size: Callable[[Graph], None] | None = None,
        advice: str = "",
        timed: bool = False,
    ) -> Self:
        """Reads `rates` or `log_rates`, whichever was given.

        Args:
            rates: The user's argument.
            log_rates: The user's argument.
            check_size: Raises `ValueError` for a chain that is too large.
            advice: What to tell the user whose chain is too large.
            timed: Whether the answer differs between continuous time and discrete steps. If so, a
                table that may be a one-step transition matrix gets a warning.
        """
        name, given = exactly_one(rates=rates, log_rates=log_rates)
        given, states = labels.square(given, name)
        graph, values = _graph_and_values(given, name)
        if check_size:
            try:
                check_size(graph)
            except ValueError as error:
                raise ValueError(f"{error} {advice}") from None
        if name == "rates":
            warn_if_ambiguous(graph, values, timed)
            values = _widened(values)
        dtype = working_dtype(values)
        return cls(Scaled.of(values, dtype, log=name == "log_rates"), graph, dtype, states)

    def by_state(self, given: Any, name: str) -> Any:
        """Puts an argument with an entry for each state in the states' order, if it has labels."""
        return labels.aligned(given, self.labels or range(self.graph.size), name, "the states")

    def initial(self, given: ArrayLike | None) -> Scaled | None:
        """Reads a start distribution."""
        if given is None:
            return None
        mass, size = as_array(self.by_state(given, "initial"), "initial"), self.graph.size
        if mass.shape[-1:] != (size,):
            raise ValueError(
                f"initial has shape {mass.shape}, but there are {size} states. To start in state "
                f"i, give jax.nn.one_hot(i, {size})."
            )
        return Scaled.of(mass, self.dtype)

    def rescaled(self) -> tuple[Self, np.ndarray]:
        """The same chains on faster or slower clocks, and the `[...]` log of each one's slowdown.

        It takes a large common term out of NumPy's float64 log-rates, before they are rounded.
        """
        logs, axes = self.rates.log, tuple(range(-self.graph.ndim, 0))
        rounded = isinstance(logs, np.ndarray) and logs.dtype.itemsize > self.dtype.itemsize
        if self.rates.factor is not None or not rounded:
            return self, np.zeros(())
        edges = self.graph.pattern
        loops = edges.sources == edges.targets if edges else np.eye(self.graph.size, dtype=bool)
        between = np.where(loops, -np.inf, logs)
        top = between.max(axes, keepdims=True, initial=-np.inf)
        top = np.where(np.isfinite(top) & (np.abs(top) > _LARGEST_UNSHIFTED), top, 0)
        if not top.any():
            return self, np.zeros(())
        rates = Scaled.of(np.where(top == 0, logs, between - top), self.dtype, log=True)
        return dataclasses.replace(self, rates=rates), top.squeeze(axes)

    def is_one_step(self) -> Bool[Array, "*batch"]:
        """Marks the one-step transition matrices, which do not say how long a step takes."""
        if not legal.has_loops(self.graph):
            return jnp.zeros((1,) * len(self.batch), bool)
        return legal.Sums.of(self.graph, self._batch_last()).is_one_step()

    def is_valid(self) -> Bool[Array, "*batch"]:
        """Marks the chains whose rates a solve would accept."""
        return legal.valid_rates(self.graph, self._batch_last())

    def keeping(self, mask: Bool[Array, "..."] | bool = True) -> Self:
        """The chains with no loops, and with only the rates where the mask holds."""
        between = jnp.expand_dims(self.graph.between, range(len(self.batch)))
        rates = legal.kept(self.broadcast(self.batch), between & mask)
        return dataclasses.replace(self, rates=rates)

    def _batch_last(self) -> Scaled:
        axes = range(self.graph.ndim)
        last = [axis - self.graph.ndim for axis in axes]
        return jax.tree.map(lambda x: jnp.moveaxis(x, last, axes), self.broadcast(self.batch))

    @property
    def batch(self) -> tuple[int, ...]:
        return self.rates.shape[: -self.graph.ndim]

    def broadcast(self, batch: tuple[int, ...]) -> Scaled:
        """The rates in the working type, broadcast to the batch shape."""
        return self.rates.broadcast(batch, self.dtype, self.graph.ndim)


def _widened(rates: Any) -> Any:
    """Half-precision rates in float32, where a diagonal's rounding must not pass for a leak."""
    if rates.dtype not in (jnp.bfloat16, jnp.float16):
        return rates
    wide, eps = jnp.asarray(rates, jnp.float32), float(jnp.finfo(rates.dtype).eps)
    return jnp.where(wide < 0, wide * (1 - 2 * eps), wide)


def _graph_and_values(given: Rates, name: str) -> tuple[Graph, Any]:
    if isinstance(given, list | tuple) and any(map(is_sparse_matrix, given)):
        raise TypeError(
            f"{name} lists sparse matrices. For a batch, give one EdgeList of them all."
        )
    if is_sparse_matrix(given):
        if name == "log_rates":
            raise TypeError(
                "A sparse matrix cannot hold log_rates: it drops the 0 that stands for a rate of "
                "1. Give an EdgeList."
            )
        given = EdgeList.from_matrix(given)
    if isinstance(given, EdgeList):
        return given._graph, given.with_values(given.values).values
    matrix = as_array(given, name)
    if matrix.ndim < 2 or not 0 < matrix.shape[-1] == matrix.shape[-2]:
        raise ValueError(f"{name} has shape {matrix.shape}, but must be [..., n, n] with n >= 1.")
    return Dense(matrix.shape[-1]), matrix
