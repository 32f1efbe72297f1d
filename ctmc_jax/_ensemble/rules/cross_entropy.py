"""The distribution whose restrictions are nearest to the classifiers' outputs in cross-entropy.

The q that maximises Σ_k w_k Σ_i p_k(i) log(q_i / q(I_k)) (Vongkulbhisal et al., CVPR 2019) is the
stationary distribution of the ensemble's chain under the weights w_k / q(I_k). So it is found by
solving that chain again and again, which keeps the relative accuracy of every probability. The
unknowns are the log relevances r_k = log q(I_k), and only the last solve needs more than the atoms.

If the walk leaves a classifier's classes for good, its term is 0/0 at the limit, and no q attains
the supremum. Such a row holds that limit, and is `NOT_CONVERGED`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ctmc_jax._base.status import Status
from ctmc_jax._ensemble.evidence import Evidence
from ctmc_jax._ensemble.layout import Layout
from ctmc_jax._ensemble.masses import Masses
from ctmc_jax._ensemble.rules.atoms import atom_evidence, atom_layout
from ctmc_jax._ensemble.rules.ctmc import merge
from ctmc_jax._ensemble.rules.outcome import Merged
from ctmc_jax._ensemble.softmax import read_outputs
from ctmc_jax._linalg import Cost, Scaled, first_axis_last, last_axis_first, map_rows, masks

MAX_STEPS = 200

# Near the answer, a full step has eigenvalues up to the unit circle, so it may oscillate for ever.
_STEP_SIZE = 0.7

# The chain's log-weights stay this close together, or else the least would count as a mask.
_WIDEST_SPREAD = masks.RESOLUTION_OF_WEIGHTS - 64

Logs = Float[Array, "*batch classifiers"]


def cross_entropy(layout: Layout, evidence: Evidence, hard: bool, backend: str) -> Merged:
    """The `cross-entropy` rule."""
    outputs = read_outputs(layout, evidence, hard)
    cells, valid = outputs.probs.sum(layout.column_cell), outputs.valid
    cells = Masses(None, cells.logarithm()) if outputs.odds.factor is None else cells
    atoms = atom_evidence(outputs, cells, outputs.weights, outputs.start)
    reduced = atom_layout(layout, atoms.covered is not None)
    relevances = functools.partial(_log_relevances, reduced, backend)
    row = jax.ShapeDtypeStruct(layout.widths.shape, outputs.odds.log.dtype)
    # Under `map_rows`, each shard's loop ends without waiting for the rows of other shards.
    logs, converged = map_rows(
        lambda _, rows: _iterate(relevances, rows),
        lax.stop_gradient(atoms),
        batch_axes=valid.ndim,
        outputs=(row, jax.ShapeDtypeStruct((), bool)),
        cost=lambda: Cost(16 * layout.column_cell.count),
    )
    lost = (logs <= _least_log_relevance(atoms)) & first_axis_last(outputs.weights.positive)
    root = _root(functools.partial(_residual, relevances), _or_zero(logs), atoms)
    weights = _chain_weights(atoms, jnp.where(valid[..., None], root, jnp.nan))
    merged = merge(layout, dataclasses.replace(evidence, weights=weights), hard, backend)
    failed = (~converged & valid) | (lost.any(-1) & (merged.status == int(Status.OK)))
    return merged._replace(
        log_probs=masks.finite(merged.log_probs, outputs.largest_mask[..., None]),
        status=jnp.where(failed, int(Status.NOT_CONVERGED), merged.status),
    )


def _chain_weights(atoms: Evidence, logs: Logs) -> Scaled:
    """The chain's weights, w_k / e^r_k, for the log relevances r."""
    assert atoms.weights is not None
    return Scaled(atoms.weights.factor, atoms.weights.log - logs)


def _least_log_relevance(atoms: Evidence) -> Float[Array, "*batch 1"]:
    assert atoms.weights is not None
    weights = Masses(atoms.weights.factor, lax.stop_gradient(atoms.weights.log))
    spread = -jnp.where(weights.positive, weights.log, 0).min(-1, keepdims=True)
    return jnp.minimum(spread - _WIDEST_SPREAD, -1)


def _log_relevances(layout: Layout, backend: str, logs: Logs, atoms: Evidence) -> Logs:
    """Those that the chain has under the weights w_k / e^r_k, or −∞ where the walk never stays."""
    reweighted = dataclasses.replace(atoms, weights=_chain_weights(atoms, logs))
    probs = Masses(None, last_axis_first(merge(layout, reweighted, False, backend).log_probs))
    cells = probs.only(probs.positive).spread(layout.column_class)
    found = cells.only(last_axis_first(atoms.covered)).sum(layout.column_classifier)
    found = first_axis_last(found.logarithm())
    # Too small a relevance is held a little below the least, so that it surely passes that.
    return jnp.where(found > -jnp.inf, jnp.maximum(found, _least_log_relevance(atoms) - 1), found)


def _or_zero(logs: Logs) -> Logs:
    """Gives a relevance of 1 to a classifier that has none, so that it keeps its weight."""
    return jnp.where(logs == -jnp.inf, 0, logs)


def _residual(relevances: Callable, logs: Logs, atoms: Evidence) -> Logs:
    return _or_zero(relevances(logs, atoms)) - logs


def _iterate(relevances: Callable, atoms: Any) -> tuple[tuple[Logs, Array], Bool[Array, " rows"]]:
    """The log relevances that give themselves back, and whether each row reached them."""

    def advance(step: Array, last: Logs) -> tuple[Logs, Array]:
        logs = _or_zero(last)
        found = relevances(logs, atoms)
        error = _or_zero(found) - logs
        # A large logarithm is known only to within its rounding. It is held fixed once it is that
        # close, or its noise would keep the others from converging.
        rounding = 2 * float(jnp.finfo(logs.dtype).eps) * jnp.abs(logs)
        wrong = jnp.abs(error) > _tolerance(logs) + rounding
        held = ~wrong & (rounding > _tolerance(logs))
        # The first step is the ctmc rule, and its answer is a better guess than any blend.
        moved = logs + jnp.where(step == 0, error, _STEP_SIZE * error)
        return jnp.where(found == -jnp.inf, found, jnp.where(held, logs, moved)), wrong.any(-1)

    logs, moving = _until_converged(advance, jnp.zeros_like(atoms.weights.log))
    return (logs, ~moving), jnp.ones_like(moving)


def _tolerance(like: Array) -> float:
    return float(jnp.finfo(like.dtype).eps) ** 0.75


def _until_converged(advance: Callable, first: Logs) -> tuple[Logs, Bool[Array, "*batch"]]:
    """Advances each row until it converges, and no further, so that no row depends on another."""

    def body(carry: tuple) -> tuple:
        step, old, moving = carry
        new, unsettled = advance(step, old)
        return step + 1, jnp.where(moving[..., None], new, old), moving & unsettled

    start = 0, first, jnp.ones_like(first[..., 0], bool)
    return lax.while_loop(lambda carry: (carry[0] < MAX_STEPS) & carry[2].any(), body, start)[1:]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _root(residual: Callable, root: Logs, given: Any) -> Logs:
    """Gives a point the derivatives that keep `residual(root, given)` constant, to any order.

    Unlike `lax.custom_root`, it traces nothing until a derivative is asked for.
    """
    return root


@_root.defjvp
def _root_jvp(residual: Callable, primals: tuple, tangents: tuple) -> tuple[Logs, Logs]:
    root, given = _root(residual, *primals), primals[1]
    _, drift = jax.jvp(lambda given: residual(root, given), (given,), (tangents[1],))
    _, jacobian = jax.linearize(lambda root: residual(root, given), root)
    return root, lax.custom_linear_solve(
        jacobian, -drift, _solve_linear, transpose_solve=_solve_linear
    )


def _solve_linear(jacobian: Callable[[Logs], Logs], target: Logs) -> Logs:
    """Solves `jacobian(x) = target` by the same damped steps, which converge at the same rate."""

    def advance(_: Array, last: Logs) -> tuple[Logs, Array]:
        error = jacobian(last) - target
        unsettled = jnp.abs(error).max(-1) > _tolerance(target) * jnp.abs(last).max(-1)
        return last + _STEP_SIZE * error, unsettled

    return _until_converged(advance, -target)[0]
