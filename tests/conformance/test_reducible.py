"""Exact zeros, which leave transient states and several closed classes."""

import jax
import numpy as np
import pytest
import reference

import ctmc_jax as cj


def assert_limits(result, rates, starts):
    """Rows with no start mass are invalid, and the others hold their limit."""
    for probs, status, q, start in zip(
        np.asarray(result.probs), np.asarray(result.status), rates, starts, strict=True
    ):
        expected = reference.limit(q, start)
        np.testing.assert_allclose(probs, expected, atol=1e-5)
        assert (probs[expected < 1e-30] == 0).all()
        live = np.ix_(start > 0, start > 0)
        several = reference.count_closed_classes(q[live]) > 1
        assert status == (cj.Status.NOT_UNIQUE if several else cj.Status.OK)
    assert set(np.asarray(result.status)) == {cj.Status.OK, cj.Status.NOT_UNIQUE}


@pytest.mark.parametrize("states", [7, pytest.param(42, marks=pytest.mark.long_program)])
@pytest.mark.unrolled
def test_a_dense_chain_gives_its_limit_from_the_start(states):
    rng = np.random.default_rng(0)
    density = np.linspace(0.5, 6, 60)[:, None, None] / states
    rates = rng.random((60, states, states)) * (rng.random((60, states, states)) < density)
    starts = rng.random((60, states))
    # Beside slow rates, the derivative by a zero is vast.
    units = np.resize([1, 1e-3, 1e-20], 60)[:, None, None]
    assert_limits(cj.stationary(rates * units, initial=starts), rates, starts)


@pytest.mark.parametrize(
    "coverage", [reference.nested(), cj.Coverage.one_vs_one(5)], ids=["classifiers", "atoms"]
)
@pytest.mark.long_program
def test_an_ensemble_with_masks_and_switches_gives_its_limit(coverage):
    rng, rows = np.random.default_rng(0), 60
    sparsity = np.linspace(0, 0.95, rows)[:, None]
    logits = rng.normal(size=(rows, reference.width(coverage)))
    masked = np.where(rng.random(logits.shape) < sparsity, -np.inf, logits)
    for own, kept in zip(*(reference.split(coverage, z) for z in (logits, masked)), strict=True):
        kept[np.arange(rows), own.argmax(1)] = 0
    weights = rng.random((rows, coverage.num_classifiers)) + 0.1
    weights[rng.random(weights.shape) < 0.5] = 0
    weights[:, 2] = 1
    covers = np.array([np.isin(coverage.classes, domain) for domain in coverage.domains])
    initial = rng.random((rows, coverage.num_classes))

    result = cj.combine(coverage, logits=masked, weights=weights, initial=initial)
    rates = np.exp(reference.log_generator(coverage, masked, weights))
    assert_limits(result, rates, initial * (weights @ covers > 0))


def test_a_disconnected_coverage_needs_a_start_and_keeps_its_masses():
    coverage, probs = cj.Coverage([[0, 1], [2, 3], [3, 4]]), [[0.25, 0.75], [0.5, 0.5], [0.5, 0.5]]
    with pytest.raises(ValueError, match=r"2 parts.*class 0 to class 2.*REST"):
        cj.combine(coverage, probs=probs)
    result = cj.combine(coverage, probs=probs, initial=[0.4, 0, 0.6, 0, 0])
    np.testing.assert_allclose(result.probs, [0.1, 0.3, 0.2, 0.2, 0.2], rtol=1e-6)
    assert result.status == cj.Status.NOT_UNIQUE


@pytest.mark.long_program
def test_a_rate_of_zero_into_a_trap_has_no_derivative():
    rates = np.float32([[0, 2, 0], [0, 0, 0], [0, 0, 0]])
    gradient = jax.grad(lambda rates: cj.hitting_times(rates, targets=1).times[0])(rates)
    np.testing.assert_allclose(gradient[0], [0, -1 / 4, 0], rtol=1e-6)
