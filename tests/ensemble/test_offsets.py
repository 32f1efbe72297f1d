"""NumPy's float64 logarithms keep the digits that they differ in, whatever they share."""

import jax
import numpy as np
import pandas as pd
import pytest

import ctmc_jax as cj
from ctmc_jax import nn

COVERAGE = cj.Coverage([["cat", "dog", "fox"], ["dog", "fox", "owl"]])
PETS, WILD = np.log([0.7, 0.1, 0.2]), np.log([0.2, 0.4, 0.4])
PAPER = np.array([7, 1, 2, 2]) / 12

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def assert_merged(expected, **arguments):
    result = cj.combine(COVERAGE, **arguments).check()
    np.testing.assert_allclose(result.probs, expected, atol=1e-6)


@pytest.mark.parametrize("offset", [-1e7, -1e8, 1e8])
def test_logits_and_biases_are_shifted_before_they_are_rounded(offset):
    parts = [PETS + offset, WILD - offset / 3]
    series = [pd.Series(x, own)[::-1] for x, own in zip(parts, COVERAGE.domains, strict=True)]
    for given in parts, np.concatenate(parts), series, [parts[0].tolist(), np.float32(WILD)]:
        assert_merged(PAPER, logits=given)
        assert_merged(PAPER, logits=np.full(6, offset), bias=given)
    assert_merged(PAPER, probs=np.full(6, 1 / 3), bias=parts)
    assert nn.cross_entropy(parts[0], 0) == pytest.approx(-np.log(0.7))


def test_a_scalar_temperature_is_every_classifiers():
    assert_merged(PAPER, logits=[2 * PETS - 1e8, 2 * WILD], temperature=2.0)
    traced = jax.jit(lambda t: cj.combine(COVERAGE, logits=[2 * PETS, 2 * WILD], temperature=t))
    np.testing.assert_allclose(traced(2.0).probs, PAPER, atol=1e-6)


def test_an_entry_that_does_not_count_does_not_set_the_shift():
    logits = np.r_[0, PETS[1:] - 1e8, WILD]
    for option in (
        {"covered": np.arange(6) > 0},
        {"bias": np.r_[-np.inf, np.zeros(5)]},
        {"bias": np.r_[-1e300, np.zeros(5)]},
    ):
        assert_merged([0, 0.2, 0.4, 0.4], logits=logits, **option)
    garbage = np.r_[1e30, PETS[1:], WILD]
    traced = jax.jit(lambda mask: cj.combine(COVERAGE, logits=garbage, covered=mask).probs)
    np.testing.assert_allclose(traced(np.arange(6) > 0), [0, 0.2, 0.4, 0.4], atol=1e-6)


def test_a_mask_too_large_for_float32_stays_finite():
    result = cj.combine(COVERAGE, logits=np.r_[-1e300, PETS[1:] + 1e8, WILD]).check()
    np.testing.assert_allclose(result.probs, [0, 0.2, 0.4, 0.4], atol=1e-6)
    assert np.isfinite(result.log_probs).all()


@pytest.mark.parametrize("top", [31, 42])
def test_the_shift_does_not_move_a_mask_on_the_only_link(top):
    logits = np.array([top, -1e9, -1e9, -1e9, -1e9, top + 2])
    result = cj.combine(COVERAGE, logits=logits)
    ratio = result.probs[3] / result.probs[0]
    assert result.status == cj.Status.NOT_UNIQUE or ratio == pytest.approx(np.exp(2), rel=1e-5)


@pytest.mark.parametrize("mask", [-1e5, -1e9])
def test_a_mask_that_is_added_to_the_only_link_keeps_its_logit(mask):
    coverage = cj.Coverage([[0, 1, 2], [2, 3, 4]])
    logits = np.array([2, 0, mask + 3.3, mask, 1, -1])
    odds = np.exp([2 - 3.3, -3.3, -np.inf, 1, -1])  # each class against the link
    for given in (
        {"logits": logits},
        {"logits": np.split(logits, 2), "bias": np.zeros(6, "f4")},
        {"logits": 2 * logits, "temperature": 2.0},
        {"logits": np.zeros(6), "bias": logits},
    ):
        result = cj.combine(coverage, **given).check()
        np.testing.assert_allclose(result.probs, odds / odds.sum(), atol=1e-6)


def test_log_weights_keep_their_ratios_and_the_generator_their_size():
    same, log_weights = cj.Coverage([[0, 1]] * 2), np.log([3, 1])
    probs = [[1, 0], [0, 1]]
    got = cj.combine(same, probs=probs, log_weights=log_weights - 1e8).probs
    np.testing.assert_allclose(got, [0.75, 0.25], rtol=1e-6)
    rates = cj.generator(same, probs=probs, log_weights=log_weights + 40)
    np.testing.assert_allclose(rates[0, 1], np.exp(40), rtol=1e-5)


def test_a_fit_keeps_the_digits_of_its_bias():
    bias = np.r_[PETS, WILD] - 1e8
    fitted = cj.Fit(COVERAGE, "ctmc", *np.ones((2, 2), "f4"), 1, 0, 0, np.zeros(6, "f4"))
    got = fitted.combine(logits=np.zeros(6), bias=bias).probs
    np.testing.assert_allclose(got, PAPER, atol=1e-6)
    fitted = cj.fit(COVERAGE, "cat", logits=np.full(6, 1e8), bias=bias)
    assert fitted.plain_log_loss == pytest.approx(-np.log(PAPER[0]))
