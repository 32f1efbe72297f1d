"""Turns evidence into each classifier's probabilities and weight, and finds the invalid rows."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ctmc_jax._ensemble.evidence import Evidence
from ctmc_jax._ensemble.layout import Layout
from ctmc_jax._ensemble.masses import Masses
from ctmc_jax._linalg import Groups, Scaled, accurate, last_axis_first, masks

# Within 2% of 1, with a little to spare for the rounding of the sum.
SUM_TOLERANCE = 0.02001
# A tempered logit below this is a mask on every executor, so it has no derivative.
_LOWEST_TEMPERED = -(2.0**33)


@dataclasses.dataclass(frozen=True)
class ClassifierOutputs:
    """Each classifier's probabilities and weight in each row, after the checks of its values.

    The batch axes come last, and have size 1 in an array that is the same for every row. Nothing
    here is NaN: an illegal output or weight is replaced by a constant, and marked in `legal`.

    In the formulas, classifier k has the weight w_k and the probabilities p_k. a_ki is 1 if it
    covers class i and else 0, and d_i = Σ_k w_k a_ki.
    """

    layout: Layout
    odds: Masses  # p_k(i) by column, not yet normalised; 0 for a classifier with illegal outputs
    weights: Masses  # w_k / e^weight_unit, so that the largest is of moderate size
    weight_unit: Float[Array, "1 *batch"]
    covered: Bool[Array, "columns *batch"] | None
    initial: Masses | None  # by class
    legal: Bool[Array, "*batch"]
    largest_mask: Float[Array, "*batch"]  # see masks.py

    @functools.cached_property
    def probs(self) -> Masses:
        """p_k(i), by column."""
        return self.odds * self.per_total

    @functools.cached_property
    def per_total(self) -> Masses:
        """What normalises the odds, by column."""
        owner = self.layout.column_classifier
        totals = owner.sum(self.odds.value())
        log_totals = accurate.log(jnp.where(totals > 0, totals, 1))
        return Masses(None, -log_totals).spread(owner)

    @functools.cached_property
    def covered_cells(self) -> Bool[Array, "cells *batch"] | None:
        """The `covered` mask by cell. With a mask, each cell has exactly one column."""
        return None if self.covered is None else self.layout.column_cell.any(self.covered)

    @functools.cached_property
    def cell_weights(self) -> Masses:
        """w_k a_ki, by cell."""
        return self.weights.spread(self.layout.cell_classifier).only(self.covered_cells)

    @functools.cached_property
    def shares(self) -> Masses:
        """w_k a_ki / d_i, by cell."""
        atom = self.layout.cell_atom
        return self.cell_weights * self.cell_weights.sum(atom).reciprocal().spread(atom)

    @functools.cached_property
    def known(self) -> Bool[Array, "atoms *batch"]:
        """The atoms that an active classifier covers."""
        return self.layout.cell_atom.any(self.cell_weights.positive)

    @functools.cached_property
    def start(self) -> Masses:
        """The start distribution over the known atoms, up to a factor."""
        atom = self.layout.class_atom
        if self.initial is not None:
            return self.initial.sum(atom).only(self.known)
        sizes = constant(np.bincount(atom.ids), self.odds.log)
        return Masses(sizes, jnp.zeros_like(sizes)).only(self.known)

    @functools.cached_property
    def valid(self) -> Bool[Array, "*batch"]:
        """The rows that are not `INVALID_INPUT`."""
        return self.legal & self.start.positive.any(0)


def read_outputs(
    layout: Layout, evidence: Evidence, hard: bool = False, resolution: float | None = None
) -> ClassifierOutputs:
    """Reads the evidence. With `hard`, each classifier gives all its mass to its top class."""
    evidence = last_axis_first(tempered(layout, evidence, hard))
    owner, legal = layout.column_classifier, jnp.array(True)
    given, usable = _odds(owner, evidence)
    if hard:
        odds = _top_class(layout, given, evidence.bias is not None)
        largest_mask = jnp.full_like(odds.log[0], -jnp.inf)
    else:
        logs, largest_mask = masks.unmasked(given.log, 0, resolution)
        odds = Masses.of(Scaled(given.factor, logs))

    weights = Masses(None, constant(np.zeros(owner.count), odds.log))
    if evidence.weights is not None:
        weights, legal_weights = _replace_illegal(evidence.weights)
        legal &= legal_weights
    if evidence.covered is not None:
        weights = weights.only(owner.any(evidence.covered))
    unit = weights.top()
    if evidence.weights is not None:
        logs = masks.gaps(weights.log, unit)
        logs, largest = masks.unmasked(logs, 0, masks.RESOLUTION_OF_WEIGHTS)
        weights, largest_mask = Masses(weights.factor, logs), jnp.maximum(largest_mask, largest)
    legal &= (usable | ~weights.positive).all(0)
    if evidence.weights is not None:
        weights = weights.only(usable)

    initial = None
    if evidence.initial is not None:
        initial, legal_initial = _replace_illegal(evidence.initial)
        legal &= legal_initial
    return ClassifierOutputs(
        layout, odds, weights, unit, evidence.covered, initial, legal, largest_mask
    )


def tempered(layout: Layout, evidence: Evidence, hard: bool = False) -> Evidence:
    """The same evidence with no temperature. An illegal one makes the row's logits NaN."""
    if evidence.temperature is None:
        return evidence
    owner, logits = layout.column_classifier, jnp.concatenate(evidence.logits or [], -1)
    legal = ((evidence.temperature > 0) & (evidence.temperature < jnp.inf)).all(-1, keepdims=True)
    if evidence.covered is not None:
        logits = jnp.where(evidence.covered, logits, -jnp.inf)
    if evidence.bias is not None:  # A class that is ruled out must not set the shift.
        logits += jnp.where(evidence.bias == -jnp.inf, lax.stop_gradient(evidence.bias), 0)
    # The temperature alone cannot move the top class, and its rounding could make a tie.
    if not hard or evidence.bias is not None:
        logits = _over_temperature(owner, logits, owner.spread(evidence.temperature, -1))
    return dataclasses.replace(
        evidence, logits=[jnp.where(legal, logits, jnp.nan)], temperature=None
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _over_temperature(owner: Groups, logits: Array, temperature: Array) -> Array:
    """The logits less their classifier's largest, over the temperature. A finite one stays so."""
    gaps = masks.gaps(logits, owner.spread(owner.max(logits, -1), -1))
    return jnp.where(gaps == -jnp.inf, gaps, (gaps / temperature).clip(jnp.finfo(gaps.dtype).min))


@_over_temperature.defjvp
def _over_temperature_jvp(owner: Groups, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """A mask and a sole top are left out, or a tiny temperature would magnify their rounding."""
    found, (d_logits, d_temperature) = _over_temperature(owner, *primals), tangents
    top = found == 0
    ties = owner.spread(owner.sum(top.astype(found.dtype), -1), -1)
    moves = (found > _LOWEST_TEMPERED) & ~(top & (ties == 1))
    d_top = owner.spread(owner.sum(jnp.where(top, d_logits, 0), -1), -1) / ties.clip(1)
    change = d_logits - d_top - jnp.where(moves, found, 0) * d_temperature
    return found, jnp.where(moves, change, 0) / jnp.where(moves, primals[1], 1)


def constant(values: np.ndarray | Array, like: Array) -> Array:
    """The same values for every row, in the type and rank of `like`."""
    return jnp.asarray(values.reshape(-1, *[1] * (like.ndim - 1)), like.dtype)


def _odds(owner: Groups, evidence: Evidence) -> tuple[Scaled, Array]:
    """Each column's unnormalised probability, and which classifiers' outputs are legal."""

    def covered(array: Array, otherwise: float) -> Array:
        return array if evidence.covered is None else jnp.where(evidence.covered, array, otherwise)

    bias = None if evidence.bias is None else covered(evidence.bias, 0)
    if evidence.logits is None:
        probs = covered(jnp.concatenate(evidence.probs or []), 0)
        # A GPU keeps subnormal numbers, whose reciprocals overflow. A CPU reads them as 0.
        subnormal = jnp.abs(probs) < jnp.finfo(probs.dtype).tiny
        probs -= lax.stop_gradient(jnp.where(subnormal, probs, 0))
        totals = owner.sum(lax.stop_gradient(jnp.where(probs >= 0, probs, jnp.inf)))
        usable = jnp.abs(totals - 1) <= SUM_TOLERANCE
        kept = owner.spread(usable)
        probs = jnp.where(kept, probs, 0)
        logits = covered(jnp.where(kept, jnp.zeros_like(probs), -jnp.inf), -jnp.inf)
    else:
        probs, logits = None, covered(jnp.concatenate(evidence.logits), -jnp.inf)
        if bias is None:
            logits, usable = _shifted(owner, logits)
    if bias is not None:
        biased = logits + bias if probs is not None else _sum_less_top(owner, logits, bias)
        logits, usable = _shifted(owner, biased, probs)
    return Scaled(probs, logits), usable


def _sum_less_top(owner: Groups, logits: Array, bias: Array) -> Array:
    """`logits + bias`, less about its largest.

    The rounding error of each sum is added back after the shift (Knuth's two-sum), since a mask in
    either would swamp the other. Halves cannot overflow.
    """
    a, b = lax.stop_gradient((logits / 2, bias / 2))
    total = a + b
    finite, b_part = jnp.isfinite(total), total - a
    error = (a - (total - b_part)) + (b - b_part)
    top = owner.spread(jnp.trunc(owner.max(jnp.where(finite, total, -jnp.inf))))
    shifted = jnp.maximum(2 * ((total - top) + error), jnp.finfo(total.dtype).min)
    moved = (logits - lax.stop_gradient(logits)) + (bias - lax.stop_gradient(bias))
    return jnp.where(finite, shifted + moved, total)


def _shifted(owner: Groups, logits: Array, probs: Array | None = None) -> tuple[Array, Array]:
    """Subtracts each classifier's top logit, and says if it was finite. If not, all become −∞.

    Subtracting only its whole part rounds none of the large logits.
    """
    counted = logits if probs is None else logits + jnp.log(lax.stop_gradient(probs))
    top = owner.max(jnp.where(counted < jnp.inf, counted, jnp.inf))
    usable = jnp.isfinite(top)
    top = jnp.where(usable, jnp.trunc(top), jnp.inf)
    logits = masks.gaps(logits, owner.spread(top))
    if probs is not None:  # Only the bias of a probability of 0 can be above the top.
        logits = jnp.where(logits > masks.resolution(logits.dtype), -jnp.inf, logits)
    return jnp.where(logits > -jnp.inf, logits, -jnp.inf), usable


def _top_class(layout: Layout, odds: Scaled, biased: bool) -> Masses:
    """1 for each classifier's largest output. A tie goes to the smaller class index."""
    owner, values = layout.column_classifier, odds.log
    if odds.factor is not None:
        values = values + (jnp.log(odds.factor) if biased else odds.factor)
    tied = (values == owner.spread(owner.max(values))) & (values > -jnp.inf)
    rank = jnp.where(tied, constant(-layout.column_class.ids, values), -jnp.inf)
    picked = tied & (rank == owner.spread(owner.max(rank)))
    return Masses(None, jnp.zeros_like(values)).only(picked)


def _replace_illegal(given: Scaled) -> tuple[Masses, Bool[Array, "*batch"]]:
    """Replaces negative, NaN and infinite numbers by 1, and says which rows had none."""
    legal = True if given.log is None else given.log < jnp.inf
    if given.factor is not None:
        legal &= (given.factor >= 0) & (given.factor < jnp.inf)
    factor = None if given.factor is None else jnp.where(legal, given.factor, 1)
    log = None if given.log is None else jnp.where(legal, given.log, 0)
    return Masses.of(Scaled(factor, log)), jnp.all(legal, 0)
