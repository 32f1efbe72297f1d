"""The product of `[i, k, batch]` and `[k, j, batch]`.

Many small products are best written out term by term, as one loop over the batch. JAX would turn
those terms into as many reductions for the gradient. So this is a primitive, whose transposes are
products too.
"""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

_LONGEST_SIDE = 16


def product(
    left: Float[Array, "i k batch"], right: Float[Array, "k j batch"]
) -> Float[Array, "i j batch"]:
    """In full precision."""
    sides = *left.shape[:2], right.shape[1]
    if all(isinstance(side, int) and 0 < side <= _LONGEST_SIDE for side in sides):
        return _small.bind(left, right)
    return jnp.einsum("ikb,kjb->ijb", left, right, precision="highest")


def _term_by_term(left: Array, right: Array) -> Array:
    # Without the barriers, XLA works each factor out afresh for every term.
    left, right = lax.optimization_barrier((left, right))
    terms = (left[:, k, None] * right[None, k] for k in range(len(right)))
    return lax.optimization_barrier(functools.reduce(operator.add, terms))


_small = Primitive("small_product")
_small.def_abstract_eval(lambda left, right: left.update(shape=(left.shape[0], *right.shape[1:])))
mlir.register_lowering(_small, mlir.lower_fun(_term_by_term, multiple_results=False))
batching.primitive_batchers[_small] = lambda sides, axes: (jax.vmap(_term_by_term, axes)(*sides), 0)
ad.defbilinear(
    _small,
    lambda cotangent, _, right: product(cotangent, right.swapaxes(0, 1)),
    lambda cotangent, left, _: product(left.swapaxes(0, 1), cotangent),
)
