"""Finds the stationary flows of one jump chain by iterative refinement, with a proved error bound.

Everything is measured relative to the present estimate x of the flows, so that a small flow counts
as much as a large one. In those units the jump matrix P becomes R, with R_ji = x_i P_ij / x_j. The
true flows are x·u, for the u with (I − R)u = 0. The derivative is the implicit one of that
equation.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ctmc_jax._linalg import Dense, Graph, total

Vector = Float[Array, " n"]
Linear = Callable[[Vector], Vector]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class JumpChain:
    """The probabilities of the jumps within a closed class."""

    graph: Graph = dataclasses.field(metadata={"static": True})
    jumps: Array
    inside: Bool[Array, " n"]

    @property
    def stays(self) -> Bool[Array, " n"]:
        """Marks the state of a class that has only one, since that state has nowhere to jump."""
        return self.inside & (self.inside.sum() == 1)

    def step(self, mass: Vector) -> Vector:
        """Moves a distribution of mass by one jump."""
        if isinstance(self.graph, Dense):
            moved = jnp.matmul(mass, self.jumps, precision="highest")
        else:
            moved = self.graph.by_target.sum(self.graph.at_source(mass) * self.jumps)
        return moved + jnp.where(self.stays, mass, 0)


@dataclasses.dataclass(frozen=True)
class Balance:
    """The map u → (I − R)u + x·u. The last term makes it invertible, and is 0 for a correction."""

    chain: JumpChain
    flows: Vector  # x, which is positive inside the class and 0 outside, and sums to 1

    def __call__(self, u: Vector) -> Vector:
        return u - self.arrivals(u) + self.mean(u)

    def arrivals(self, u: Vector) -> Vector:
        """Ru: the flow that arrives at each state, relative to its estimated flow."""
        return self.chain.step(self.scale * u) / self.scale

    def mean(self, u: Vector) -> Vector:
        """The mean of u under x, repeated for each state of the class."""
        return self.ones * (self.flows * u).sum()

    @property
    def ones(self) -> Vector:
        return self.chain.inside.astype(self.flows.dtype)

    @property
    def scale(self) -> Vector:
        return jnp.where(self.chain.inside, self.flows, 1)


class Inverse(NamedTuple):
    """An approximate inverse of a `Balance` or of its transpose, and the most times to apply it."""

    apply: Callable[[Balance, Vector, bool], Vector]
    rounds: int


def oriented(linear: Linear, transposed: bool) -> Linear:
    """Returns the linear map, or its transpose if `transposed`."""
    return (lambda v: jax.linear_transpose(linear, v)(v)[0]) if transposed else linear


def solve_flows(chain: JumpChain, inverse: Inverse, tolerance: float) -> tuple[Vector, Array]:
    """Returns the flows, and whether every probability is proved to be within the tolerance."""
    fixed = lax.stop_gradient(chain)
    rounding = _rounding(fixed)
    balance = Balance(fixed, _iterate(fixed, inverse, rounding))
    proved = _error_bound(balance, inverse, rounding) <= tolerance

    def solve(transposed: bool, _: Linear, b: Vector) -> Vector:
        def limit(u: Vector) -> Array:
            return 2 * rounding.max() * (jnp.abs(u).max() + jnp.abs(b).max())

        u, residual = _refine(balance, inverse, b, limit, transposed)
        settled = residual <= jnp.maximum(limit(u), tolerance * jnp.abs(b).max())
        # The status covers only the value, so a derivative that did not converge becomes NaN.
        return jnp.where(settled, u, jnp.nan)

    def tangent_solve(linear: Linear, b: Vector) -> Vector:
        both_ways = (functools.partial(solve, transposed) for transposed in (False, True))
        return lax.custom_linear_solve(linear, b, *both_ways)

    def equation(u: Vector) -> Vector:
        return Balance(chain, balance.flows)(u) - balance.ones

    u = lax.custom_root(equation, balance.ones, lambda _, root: root, tangent_solve)
    return balance.flows * u, proved


def _rounding(chain: JumpChain) -> Vector:
    """Bounds the relative rounding error in each entry of Ru, that of P included."""
    graph, dtype = chain.graph, chain.jumps.dtype
    linked = (chain.jumps > 0).astype(dtype)
    terms = total(linked, graph.by_target) + total(linked, graph.by_source).max()
    # Only a TPU works in float32, and its divisions are off by up to 198 units in the last place.
    return (terms + (16 if dtype == jnp.float64 else 800)) * jnp.finfo(dtype).eps / 2


def _iterate(chain: JumpChain, inverse: Inverse, rounding: Vector) -> Vector:
    """Corrects an estimate of the flows until only rounding keeps them from balancing."""
    info = jnp.finfo(rounding.dtype)

    def estimate(mass: Vector) -> tuple[Vector, Vector]:
        # Above this floor, whatever underflows in Ru is lost in its rounding.
        flows = jnp.where(chain.inside, jnp.maximum(mass / mass.sum(), info.tiny / info.eps**2), 0)
        balance = Balance(chain, flows)
        return flows, balance.arrivals(balance.ones) - balance.ones

    def unfinished(carry: tuple) -> Array:
        done, _, excess = carry
        return (done < inverse.rounds) & (jnp.abs(excess) > rounding).any()

    def correct(carry: tuple) -> tuple:
        done, flows, excess = carry
        factor = jnp.abs(1 + inverse.apply(Balance(chain, flows), excess, False))
        mass = flows * jnp.where(jnp.isfinite(factor).all(), jnp.maximum(factor, info.eps), 1)
        return done + 1, *estimate(mass + chain.step(mass))

    return lax.while_loop(unfinished, correct, (0, *estimate(chain.inside.astype(info.dtype))))[1]


def _error_bound(balance: Balance, inverse: Inverse, rounding: Vector) -> Float[Array, ""]:
    """Bounds the relative error of every probability.

    Scale the true u to be 1 at the busiest state. On the other states I − R has a non-negative
    inverse, and maps 1 − u to the residual. So any y ≥ 0 that it maps to more than the residual's
    size bounds |1 − u|. A rough y will do, because it is checked.
    """
    ones, busiest = balance.ones, balance.flows.argmax()
    others = balance.chain.inside & (jnp.arange(len(ones)) != busiest)
    arrivals = balance.arrivals(ones)
    slack = jnp.where(others, jnp.abs(ones - arrivals) + rounding * (1 + arrivals), 0)
    b = slack.at[busiest].set(-(balance.flows * slack).sum() / balance.flows[busiest])
    y, _ = _refine(balance, inverse, b, lambda _: rounding.min() / 2, transposed=False)
    y = jnp.where(others, jnp.maximum(y - y[busiest], 0), 0)
    # The rounding in (I − R)y is at most slack · max y.
    margin = jnp.where(others, (y - balance.arrivals(y)) / slack, 1).min() - y.max()
    error = jnp.where(margin > 0, y.max() / margin, jnp.inf)
    # Normalising can double the error. Last come the rounding of the holding times and of the sum.
    last = 2 * rounding.max() + len(ones) * jnp.finfo(ones.dtype).eps
    return jnp.where(error < 1, 2 * error / (1 - error), jnp.inf) + last


def _refine(
    balance: Balance, inverse: Inverse, b: Vector, limit: Callable, transposed: bool
) -> tuple[Vector, Float[Array, ""]]:
    """Solves balance(u) = b until no residual passes `limit(u)`. Returns u and the largest one."""
    linear = oriented(balance, transposed)

    def unfinished(carry: tuple) -> Array:
        done, u, residual = carry
        return (done < inverse.rounds) & (jnp.abs(residual).max() > limit(u))

    def correct(carry: tuple) -> tuple:
        done, u, residual = carry
        better = u + inverse.apply(balance, residual, transposed)
        u = jnp.where(jnp.isfinite(better).all(), better, u)
        return done + 1, u, b - linear(u)

    _, u, residual = lax.while_loop(unfinished, correct, (0, jnp.zeros_like(b), b))
    return u, jnp.abs(residual).max()
