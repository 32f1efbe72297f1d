"""Decides whether a directory holds the run that `train` was asked for, so that it may resume.

A loss and an optimizer are closures, which cannot be compared. So they are identified by what they
compute: the first loss, and a trial of the optimizer (`_trial.py`). That also lets a run resume
after its code was tidied, or on other devices.
"""

import functools
import hashlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ctmc_jax import Coverage
from ctmc_jax._base.storage import Format
from ctmc_jax.nn._module import Ensemble
from ctmc_jax.nn._structure import arrays_of, is_key
from ctmc_jax.nn._trial import trial

# Version 1 has no `classes`, and lists the optimizer's numbers where version 2 has its trial.
RUN = Format(
    "ctmc_jax run", 2, {1: lambda run: run | {"hyperparameters": {"set": run["hyperparameters"]}}}
)

# Accelerators multiply in reduced precision, so a loss moves a little from one to another.
_TOLERANCE = 2e-3


class Identity:
    """What identifies the run that `train` was asked for.

    `start` holds digests of its initial state and first batch, its first loss and so on, under
    their names in `run.json`.
    """

    def __init__(
        self, model: nnx.Module, optimizer: nnx.Optimizer, steps: int, start: dict[str, Any]
    ) -> None:
        self.model, self.steps, self._start = model, steps, start
        self._trial = functools.cache(lambda steps: trial(model, optimizer, steps))
        self._numbers = functools.cache(lambda: _numbers(model, optimizer))

    def describe(self) -> dict[str, Any]:
        """The content of `run.json`."""
        return {
            "steps": self.steps,
            **self._start,
            "hyperparameters": self._trial(self.steps) or {"numbers": self._numbers()},
            **_classes(self.model),
        }

    def differences(self, stored: Mapping[str, Any]) -> list[str]:
        """The fields in which a stored run differs from this one, other than its length."""
        changed = [name for name, value in self._start.items() if not _same(stored[name], value)]
        # Optimizers that move other variables cannot be compared.
        if "learnt_variables" not in changed and not self._has_optimizer_of(stored):
            changed.append("hyperparameters")
        return changed

    def _has_optimizer_of(self, stored: Mapping[str, Any]) -> bool:
        was = stored["hyperparameters"]
        if "set" in was:
            return was["set"] == sorted(self._numbers())
        if "numbers" in was:
            return was["numbers"] == self._numbers()
        now = self._trial(stored["steps"])
        return now is not None and all(_same(was[key], now[key], atol=1e-30) for key in now)


def digest(tree: Any) -> str:
    """A hash of the names, shapes and contents of arrays.

    Only the signs of floats count, so that rounding on another device does not change it.
    """
    shapes = [
        (jax.tree_util.keystr(path), np.shape(leaf))
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]
    checksums = [int(checksum) for checksum in _checksums(tree)]
    return hashlib.sha256(repr((shapes, checksums)).encode()).hexdigest()


def moved_class(stored: Mapping[str, Any], model: nnx.Module) -> str | None:
    """Describes the first output whose class differs between the model and the stored run."""
    given = _classes(model)
    for field, owner in (("domains", "member"), ("classes", "ensemble")):
        if not (stored.get(field) and given[field]):
            continue  # The same members may be held by a module that has no coverage.
        for k, pair in enumerate(itertools.zip_longest(stored[field], given[field], fillvalue=())):
            for column, (was, now) in enumerate(itertools.zip_longest(*pair)):
                if was != now:
                    return (
                        f"output {column} of {owner} {k} was trained as class {was!r}, but this "
                        f"model has {now!r} there"
                    )
    return None


def ensembles(model: nnx.Module) -> list[Ensemble]:
    return [module for _, module in nnx.iter_modules(model) if isinstance(module, Ensemble)]


def _classes(model: nnx.Module) -> dict[str, list[list[str]]]:
    """The order of the outputs of each member and each ensemble, as text."""
    coverages = [ensemble.coverage for ensemble in ensembles(model)]
    if not coverages:  # The model may call `combine` itself.
        modules = (module for _, module in nnx.iter_modules(model))
        held = (value for module in modules for _, value in sorted(vars(module).items()))
        coverages = list(dict.fromkeys(value for value in held if isinstance(value, Coverage)))
    return {
        "domains": [list(map(str, domain)) for each in coverages for domain in each.domains],
        "classes": [list(map(str, each.classes)) for each in coverages],
    }


def _same(a: Any, b: Any, atol: float = 1e-8) -> bool:
    if isinstance(a, float | list):
        return np.shape(a) == np.shape(b) and np.allclose(a, b, _TOLERANCE, atol, equal_nan=True)
    return a == b


@jax.jit
def _checksums(tree: Any) -> list[jax.Array]:
    def checksum(leaf: jax.Array) -> jax.Array:
        if is_key(leaf):
            leaf = jax.random.key_data(leaf)
        elif jnp.issubdtype(leaf.dtype, jnp.inexact):
            leaf = leaf.real > 0
        return leaf.astype(jnp.uint32).sum(dtype=jnp.uint32)

    return [checksum(leaf) for leaf in jax.tree.leaves(tree)]


def _numbers(model: nnx.Module, optimizer: nnx.Optimizer) -> list[float]:
    """The scalars of the optimizer's traced update and state, in the order of their first use.

    They identify the optimizer where there is no trial: in version 1, and if the trial fails.
    """

    def literals(jaxpr: jax.extend.core.Jaxpr) -> Iterator[float]:
        for equation in jaxpr.eqns:
            for operand in equation.invars:
                if isinstance(operand, jax.extend.core.Literal) and np.ndim(operand.val) == 0:
                    yield float(np.real(operand.val))
        for inner in jax.extend.core.subjaxprs(jaxpr):
            yield from literals(inner)

    params = nnx.as_pure(nnx.state(model, optimizer.wrt))
    update = jax.make_jaxpr(optimizer.tx.update)(params, nnx.as_pure(optimizer.opt_state), params)
    scalars = [x for x in arrays_of(optimizer).values() if np.ndim(x) == 0 and not is_key(x)]
    values = dict.fromkeys([*literals(update.jaxpr), *(float(np.asarray(x).real) for x in scalars)])
    # Zeros and ones come and go with the version of JAX.
    return [value for value in values if np.isfinite(value) and value not in (0, 1, -1)]
