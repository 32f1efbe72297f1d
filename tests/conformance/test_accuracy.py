"""The solve against the dense definition, from timid classifiers to wildly overconfident ones."""

import functools

import jax
import mpmath
import numpy as np
import pytest
import reference
from reference import assert_log_close

import ctmc_jax as cj

COVERAGES = {
    "ring": cj.Coverage.ring(100, 30, 20),
    "long thin ring": cj.Coverage.ring(120, 5, 40),
    "nested": reference.nested(),
    "scattered and shuffled": reference.scattered(60, 40, 12),
    "one-vs-one": cj.Coverage.one_vs_one(12),
    "long runs": cj.Coverage.ring(250, 150, 5),
    "single": cj.Coverage([[3, 0, 2, 1]]),
}
SCALES = np.repeat([1, 3, 10, 30, 100], 8)


def gaussian(*shape, scales=SCALES):
    noise = np.random.default_rng(0).normal(size=(*shape, len(scales)))
    return np.moveaxis(noise * scales, -1, 0).astype(np.float32)


def assert_accurate(log_probs, expected, scales=SCALES):
    assert_log_close(log_probs[scales <= 30], expected[scales <= 30])
    assert_log_close(log_probs, expected, slack=2)


def test_the_reference_agrees_with_a_linear_solve_in_500_digits():
    log_rates = gaussian(6, 6)[-1].astype(float)
    with mpmath.workdps(500):
        q = mpmath.matrix(log_rates.tolist()).apply(mpmath.exp)
        for i in range(6):
            q[i, i] -= sum(q[i, :])
        q[:, 0] = mpmath.ones(6, 1)
        expected = [float(mpmath.log(x)) for x in mpmath.lu_solve(q.T, mpmath.unitvector(6, 1))]
    np.testing.assert_allclose(reference.log_stationary(log_rates), expected, atol=1e-12)


@functools.cache
def solved(coverage):
    logits = gaussian(reference.width(coverage))
    return logits, reference.log_ctmc(coverage, logits)


@pytest.mark.parametrize("name", COVERAGES)
@pytest.mark.long_program
def test_float32_is_accurate_on_every_kind_of_coverage(name):
    coverage = COVERAGES[name]
    logits, expected = solved(coverage)
    result = cj.combine(coverage, logits=logits).check()
    assert result.log_probs.dtype == np.float32
    assert_accurate(np.asarray(result.log_probs), expected)
    np.testing.assert_allclose(result.probs, np.exp(expected), atol=1e-4)
    assert_log_close(expected[np.arange(len(expected)), result.prediction], expected.max(1))
    relevance = [np.exp(expected)[:, list(domain)].sum(1) for domain in coverage.domains]
    np.testing.assert_allclose(result.relevance, np.transpose(relevance), atol=1e-4)


@pytest.mark.parametrize("name", ["nested", "one-vs-one"])
@pytest.mark.long_program
def test_float64_is_accurate_with_weights(name):
    coverage, scales = COVERAGES[name], np.repeat([1, 30, 100, 1000], 3)
    logits = gaussian(reference.width(coverage), scales=scales).astype(float)
    weights = np.exp(np.random.default_rng(1).normal(0, 5, (12, coverage.num_classifiers)))
    with jax.enable_x64():
        result = cj.combine(coverage, logits=logits, weights=weights).check()
    expected = reference.log_ctmc(coverage, logits, weights)
    np.testing.assert_allclose(result.log_probs, expected, rtol=0, atol=1e-10)


@pytest.mark.long_program
def test_a_large_batch_of_mixed_rows_is_right_in_every_row():
    # Enough rows for many blocks, a ragged last one, and each kind of number in one chunk.
    coverage, scales = cj.Coverage.ring(12, 6, 4), np.resize([1, 1, 30, 1, 100, 1000, 1], 44021)
    logits = gaussian(24, scales=scales)
    result = cj.combine(coverage, logits=np.split(logits, 4, axis=1)).check()
    assert_accurate(np.asarray(result.log_probs), reference.log_ctmc(coverage, logits), scales)


@pytest.mark.parametrize("states", [1, 2, 5, 45, 67, 170])
@pytest.mark.long_program
def test_dense_chains_are_accurate_in_every_size_of_panel(states):
    scales = np.array([1, 3, 30, 100])
    log_rates = gaussian(states, states, scales=scales)
    solution = cj.stationary(log_rates=log_rates).check()
    assert_accurate(np.asarray(solution.log_probs), reference.log_stationary(log_rates), scales)


@pytest.mark.parametrize("rows", [pytest.param(1, marks=pytest.mark.kernel_only), 11])
def test_many_equal_terms_add_up_without_drift(rows):
    coverage = cj.Coverage([range(20_000), range(19_000, 21_841)])
    result = cj.combine(coverage, logits=np.full((rows, 22_841), 0.3, np.float32))
    np.testing.assert_allclose(result.probs, 1 / 21_841, rtol=2e-5)


@pytest.mark.long_program
def test_the_widest_panels_hold_detailed_balance():
    rng = np.random.default_rng(0)
    log_probs, flows = rng.normal(0, 5, 420), rng.random((420, 420))
    rates = (flows + flows.T) / np.exp(log_probs)[:, None]
    expected = log_probs - np.logaddexp.reduce(log_probs)
    assert_log_close(cj.stationary(rates).check().log_probs, expected)


@pytest.mark.long_program
def test_the_unit_of_time_does_not_matter():
    log_rates = gaussian(45, 45, scales=np.full(4, 3))
    units = np.array([1e-30, 1e-12, 1e12, 1e32])[:, None, None]
    solution = cj.stationary(log_rates=np.float32(log_rates + np.log(units))).check()
    assert_log_close(solution.log_probs, reference.log_stationary(log_rates))


@pytest.mark.long_program
def test_a_million_repeats_of_an_edge_add_up():
    sources = np.r_[np.zeros(10**6, int), 1]
    edges = cj.EdgeList(sources, 1 - sources, np.float32(np.r_[np.full(10**6, 0.1), 10**5]))
    np.testing.assert_allclose(cj.stationary(edges).probs, 0.5, rtol=1e-5)
