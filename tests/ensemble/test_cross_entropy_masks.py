"""`cross-entropy` where zeros or finite masks leave a classifier little or no relevance."""

import numpy as np
import pytest
from scipy.special import softmax

import ctmc_jax as cj

MASKS = np.float32([-1e4, -1e8, -1e9, -1e17, -1e30, np.finfo(np.float32).min, -np.inf])
PAIRS = cj.Coverage([[0, 1], [1, 2]])
OK, NOT_UNIQUE, NOT_CONVERGED, _ = cj.Status


def masked(*pattern):
    """A row for each mask, with that mask in place of `None`."""
    return np.float32([[mask if x is None else x for x in pattern] for mask in MASKS])


@pytest.fixture(params=["native", pytest.param("xla", marks=pytest.mark.slow)])
def combine(request):
    def merged(coverage, **given):
        return cj.combine(coverage, rule="cross-entropy", backend=request.param, **given)

    return merged


@pytest.mark.parametrize("through_bias", [False, True])
def test_a_classifier_with_no_relevance_leaves_a_limit_but_no_optimum(combine, through_bias):
    logits = masked(0, 0, None, 0)
    given = {"logits": np.zeros(4), "bias": logits} if through_bias else {"logits": logits}
    result = combine(PAIRS, **given)
    np.testing.assert_allclose(result.probs, [[0, 0, 1]] * len(MASKS), atol=1e-6)
    assert result.status.tolist() == [OK] + [NOT_CONVERGED] * 6
    assert np.isfinite(result.log_probs[:-1]).all()
    with pytest.raises(ValueError, match=r"in row 1, .* no optimum.* any class of classifier 0"):
        result.check()


def test_a_masked_link_gives_the_optimum_or_the_answer_of_minus_infinity(combine):
    result = combine(cj.Coverage([[0, 1, 2], [2, 3, 4]]), logits=masked(2, 0, None, None, 1, -1))
    assert result.status[0] == OK and result.status[-1] == NOT_UNIQUE
    for probs, status in zip(result.probs, result.status, strict=True):
        assert status in (OK, NOT_UNIQUE)
        expected = softmax([2, 0, -np.inf, 1, -1]) if status == OK else result.probs[-1]
        np.testing.assert_allclose(probs, expected, atol=2e-5)


def test_a_masked_weight_switches_its_classifier_off(combine):
    result = combine(PAIRS, logits=np.float32([0, 1, 2, 3]), log_weights=masked(0, None)).check()
    np.testing.assert_allclose(result.probs[0], softmax([0, 1, 2]), atol=1e-4)
    np.testing.assert_allclose(result.probs[1:], [softmax([0, 1, -np.inf])] * 6, atol=1e-6)
    assert np.isfinite(result.log_probs[:-1]).all()


def test_masks_that_compound_spoil_no_likely_class(combine):
    """Two classifiers disagree on the likely classes, and the last lies two masks below them."""
    coverage = cj.Coverage([[0, 1], [0, 1], [1, 2], [2, 3], [3, 4]])
    logits = masked(*np.log([0.9, 0.1, 0.5, 0.5]), 0, None, 0, None, 0, 0)
    result = combine(coverage, logits=logits)
    np.testing.assert_allclose(result.probs, [[0.7, 0.3, 0, 0, 0]] * len(MASKS), atol=1e-5)
    assert (result.status == NOT_CONVERGED).all()
