"""Turns a block of raw inputs into probabilities and weights, and finds the invalid rows."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ctmc_jax._elimination.amounts import Amounts
from ctmc_jax._elimination.arithmetic import Number, Plain
from ctmc_jax._elimination.groups import ranks
from ctmc_jax._elimination.wide import LARGEST_LOG
from ctmc_jax._ensemble.inputs import Inputs
from ctmc_jax._ensemble.layout import Layout

# Within 2% of 1, with a little to spare for the rounding of the sum.
_SUM_TOLERANCE = 0.02001


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What the classifiers say about a block of rows. The batch is the last axis throughout.

    In wide numbers an invalid row holds harmless constants, so that it has no derivative.
    """

    layout: Layout
    probs: Number  # p_k(i), by column
    cell_probs: Number  # the same, summed by cell
    weights: Number  # w_k, scaled to sum to 1
    weight_total: Number  # [1, batch], their sum as given
    degree: Number  # d_i = Σ_k w_k a_ki, by atom
    weighted: bool  # False if the weights are known to be equal
    start: Number  # by atom, up to a factor, and 0 where no active classifier covers it
    valid: Bool[Array, " batch"]
    headroom: Float[Array, " batch"]

    def reweighted(self, weights: Number) -> "Evidence":
        """The same outputs under other weights, which are 0 where these are."""
        weights = weights.normalised()
        degree = _degree(self.layout, weights)
        return dataclasses.replace(self, weights=weights, degree=degree, weighted=True)

    def mixture(self, coefficients: Number) -> Number:
        """Σ_k c_k p_k(i), by class."""
        layout = self.layout
        terms = self.probs * coefficients.spread(layout.column_classifier)
        return terms.sum(layout.column_class)

    def per_degree(self, scores: Number) -> Number:
        """Each class's score divided by its d_i."""
        return scores * self.degree.reciprocal().spread(self.layout.class_atom)


def relevance(layout: Layout, atom_probs: Number) -> Number:
    """ω_k, the probability of each classifier's classes."""
    return atom_probs.spread(layout.cell_atom).sum(layout.cell_classifier)


def read_evidence(number: type[Number], layout: Layout, inputs: Inputs, hard: bool) -> Evidence:
    """Reads one block. With `hard`, each classifier gives all its mass to its top class."""
    outputs, count = inputs.outputs[0], len(layout.widths)
    batch, dtype = outputs.values.shape[-1], outputs.values.dtype
    valid = jnp.ones(batch, bool)

    def legal_or_ones(given: Amounts, legal: Array) -> Amounts:
        nonlocal valid
        valid &= legal
        return given.where(legal[None])

    temperature = None
    if given := inputs.temperature:
        legal = (given.rounded() > 0) & (given.rounded() < jnp.inf)
        temperature = legal_or_ones(given, legal.all(0)).rounded()
    odds, usable = _odds(number, layout, inputs, temperature, hard)
    odds = odds.stored()

    def constant(values: np.ndarray) -> Number:
        numbers = number.of(jnp.asarray(values, dtype))
        return numbers.map(lambda x: jnp.broadcast_to(x[:, None], (len(x), batch)))

    if given := inputs.weights:
        valid &= (usable | given.is_zero()).all(0)
        legal = given.legal().all(0) & ~given.is_zero().all(0)
        weights = legal_or_ones(given, legal).to(number).where(usable)
        weight_total = weights.sum()[None]
        weights *= weight_total.reciprocal()
        degree = _degree(layout, weights)
    else:
        valid &= usable.all(0)
        weights, weight_total = constant(np.full(count, 1 / count)), constant(np.array([count]))
        degree = constant(np.bincount(layout.cell_atom.ids) / count)

    if given := inputs.initial:
        start = legal_or_ones(given, given.legal().all(0)).to(number).sum(layout.class_atom)
        valid &= (~start.is_zero() & ~degree.is_zero()).any(0)
    else:
        start = constant(np.bincount(layout.class_atom.ids))

    cell_odds = odds.sum(layout.column_cell)
    totals = cell_odds.sum(layout.cell_classifier)
    scale = totals.reciprocal()
    headroom = totals.headroom() * weight_total.headroom() * degree.headroom()
    return Evidence(
        layout=layout,
        probs=odds * scale.spread(layout.column_classifier),
        cell_probs=cell_odds * scale.spread(layout.cell_classifier),
        weights=weights,
        weight_total=weight_total,
        degree=degree,
        weighted=inputs.weights is not None,
        start=start.where(~degree.is_zero()),
        valid=valid,
        headroom=jnp.where(valid & usable.all(0), headroom, 0),
    )


def _degree(layout: Layout, weights: Number) -> Number:
    return weights.spread(layout.cell_classifier).sum(layout.cell_atom)


def _odds(
    number: type[Number], layout: Layout, inputs: Inputs, temperature: Array | None, hard: bool
) -> tuple[Number, Bool[Array, "classifiers batch"]]:
    """Each column's unnormalised probability, and which classifiers' outputs are legal."""
    given, owner = inputs.joined, layout.column_classifier
    dtype = given.values.dtype
    if inputs.kind == "choices":
        usable = (given.values >= 0) & (given.values < layout.widths[:, None].astype(dtype))
        column = ranks(layout.widths)[:, None].astype(dtype)
        picked = column == owner.spread(jnp.where(usable, given.values, 0))
        return number.indicator(picked, dtype), usable

    if inputs.kind == "probs":
        totals = owner.sum(jnp.where(given.legal(), given.rounded(), jnp.inf))
        usable = jnp.abs(totals - 1) <= _SUM_TOLERANCE
    elif number is Plain:
        # Ordinary logits need no shift. Large or illegal ones show in the headroom of their sums.
        usable = jnp.ones((owner.count, given.values.shape[-1]), bool)
    else:
        top = owner.max(lax.stop_gradient(jnp.where(given.legal(), given.values, jnp.inf)))
        usable = jnp.isfinite(top)
        given = Amounts(given.values - owner.spread(jnp.where(usable, top, 0)), log=True)
    if number is not Plain:
        given = given.where(owner.spread(usable))

    if hard:
        values = given.values if given.log else given.rounded()
        return number.indicator(_is_top(layout, lax.stop_gradient(values)), dtype), usable
    if temperature is None:
        return given.to(number), usable
    logits = given.values if given.log else given.to(number).log()
    masked = logits == -jnp.inf
    tempered = jnp.maximum(logits, -LARGEST_LOG) * owner.spread(1 / temperature)
    return number.exp(jnp.where(masked, -jnp.inf, tempered)), usable


def _is_top(layout: Layout, values: Float[Array, "columns batch"]) -> Bool[Array, "columns batch"]:
    """Marks each classifier's largest output. A tie goes to the smaller class index."""
    owner = layout.column_classifier
    precedence = -layout.column_class.ids[:, None].astype(values.dtype)
    precedence = jnp.where(values == owner.spread(owner.max(values)), precedence, -jnp.inf)
    return precedence == owner.spread(owner.max(precedence))
