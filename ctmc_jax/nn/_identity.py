"""What tells one run from another.

A loss and an optimizer are closures, so they are known by what they compute. That also lets a run
resume after its code was tidied, or on other devices.
"""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ctmc_jax.nn._layout import arrays_of, is_key
from ctmc_jax.nn._module import Ensemble

# Accelerators multiply in reduced precision, so a loss moves a little from one to another.
_TOLERANCE = 2e-3


def digest(tree: Any) -> str:
    """A hash of the names, shapes and contents of arrays that rounding does not change."""
    shapes = [
        (jax.tree_util.keystr(path), np.shape(leaf))
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]
    checksums = [int(checksum) for checksum in _checksums(tree)]
    return hashlib.sha256(repr((shapes, checksums)).encode()).hexdigest()


def hyperparameters(model: nnx.Module, optimizer: nnx.Optimizer) -> list[float]:
    """The numbers in the optimizer's update and state: rates, decays and a schedule's turns."""
    params = nnx.as_pure(nnx.state(model, optimizer.wrt))
    update = jax.make_jaxpr(optimizer.tx.update)(params, nnx.as_pure(optimizer.opt_state), params)
    scalars = [x for x in arrays_of(optimizer).values() if np.ndim(x) == 0 and not is_key(x)]
    values = {*_literals(update.jaxpr), *(float(np.real(x)) for x in scalars)}
    # Zeros and ones come and go with the version of JAX.
    return sorted({value for value in values if np.isfinite(value)} - {0, 1, -1})


def domains(model: nnx.Module) -> list[list[str]]:
    """The classes of each member of each ensemble in the model, in the order of its outputs."""
    ensembles = (module for _, module in nnx.iter_modules(model) if isinstance(module, Ensemble))
    return [list(map(str, domain)) for each in ensembles for domain in each.coverage.domains]


def differences(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """The fields in which two runs differ."""

    def same(a: Any, b: Any) -> bool:
        if isinstance(a, float) and isinstance(b, float):
            return bool(np.isclose(a, b, rtol=_TOLERANCE, equal_nan=True))
        return a == b

    return [field for field in given if not same(stored.get(field), given[field])]


@jax.jit
def _checksums(tree: Any) -> list[jax.Array]:
    def checksum(leaf: jax.Array) -> jax.Array:
        if is_key(leaf):
            leaf = jax.random.key_data(leaf)
        elif jnp.issubdtype(leaf.dtype, jnp.inexact):
            leaf = leaf.real > 0
        return leaf.astype(jnp.uint32).sum(dtype=jnp.uint32)

    return [checksum(leaf) for leaf in jax.tree.leaves(tree)]


def _literals(jaxpr: jax.extend.core.Jaxpr) -> Iterator[float]:
    for equation in jaxpr.eqns:
        for operand in equation.invars:
            if isinstance(operand, jax.extend.core.Literal) and np.ndim(operand.val) == 0:
                yield float(np.real(operand.val))
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from _literals(inner)
