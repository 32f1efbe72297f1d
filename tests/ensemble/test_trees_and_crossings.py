"""A tree of sets gives the chain rule, and sets that cross need a subtraction."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from scipy.special import log_softmax, softmax

import ctmc_jax as cj
from ctmc_jax import Status

# Sets between named classes, a rest, and a root that is not the first classifier.
TREE = cj.Coverage([[4, 3], [5, cj.REST, 0, {3, 4}], [{1, 6}, 2], [6, 1]], range(7))
LOGITS, BIAS = np.random.default_rng(0).normal(size=(2, 8, 10)).astype("f4")


def chain_rule(logits):
    """The logarithms of the classes' probabilities, and of the relevances."""
    a, root, b, c = (log_softmax(x.astype(float), 1).T for x in np.split(logits, [2, 6, 8], 1))
    under = root[1] + b[0]
    classes = root[2], under + c[1], root[1] + b[1], *(root[3] + a[::-1]), root[0], under + c[0]
    return np.transpose(classes), np.transpose([root[3], np.zeros_like(under), root[1], under])


@pytest.mark.parametrize("scale", [1, 100])
def test_a_tree_takes_temperatures_and_biases(scale):
    temperature = np.array([1, 2, 0.5, 4])
    result = cj.combine(TREE, logits=scale * LOGITS, temperature=temperature, bias=BIAS).check()
    log_probs, relevances = chain_rule(scale * LOGITS / temperature.repeat([2, 4, 2, 2]) + BIAS)
    reference.assert_log_close(result.log_probs, log_probs)
    np.testing.assert_allclose(result.relevance, np.exp(relevances), atol=1e-5)
    np.testing.assert_array_equal(result.prediction, log_probs.argmax(1))


def test_a_tree_takes_zeros_and_keeps_an_invalid_row_to_itself():
    logits = LOGITS.copy()
    logits[0, 3] = logits[1, [2, 4]] = logits[2, 8] = -np.inf
    probs = np.hstack([softmax(x, 1) for x in np.split(logits, [2, 6, 8], 1)])
    probs[6, 8:], probs[7, 0] = 0.2, np.nan

    def loss(probs):
        result = cj.combine(TREE, probs=probs)
        return jnp.nansum(result.probs[:, 5]) + jnp.nansum(result.relevance), result

    gradient, result = jax.jit(jax.grad(loss, has_aux=True))(probs)
    np.testing.assert_allclose(result.probs[:6], np.exp(chain_rule(logits[:6])[0]), rtol=1e-5)
    assert result.status.tolist() == [Status.OK] * 6 + [Status.INVALID_INPUT] * 2
    assert np.isnan(result.probs[6:]).all()
    assert np.isnan(result.relevance[6:]).all()
    assert np.isfinite(gradient).all()
    assert not gradient[6:].any()
    assert not gradient[probs == 0].any()


def test_a_weight_matters_in_a_tree_only_if_it_switches_a_classifier_off():
    logits, weights = LOGITS.copy(), np.tile([1, 2, 0.5, 4], (8, 1))
    logits[0, :2], weights[0, 0], weights[1, 2] = np.nan, 0, -1
    result = cj.combine(TREE, logits=logits, weights=weights)
    expected = np.exp(chain_rule(LOGITS)[0])
    expected[0, 3:5], expected[1] = expected[0, 3:5].mean(), np.nan
    np.testing.assert_allclose(result.probs, expected, rtol=1e-5)
    assert result.status.tolist() == [Status.NOT_UNIQUE, Status.INVALID_INPUT] + [Status.OK] * 6


def test_a_tree_keeps_vast_logarithms_and_ignores_the_start():
    logits = 1e4 * LOGITS
    logits[0, 2] = -np.inf
    result = cj.combine(TREE, logits=logits, initial=np.eye(7)[5]).check()
    np.testing.assert_allclose(result.log_probs, chain_rule(logits)[0], rtol=1e-5, atol=1e-5)


def merge_agreeing(domains, masses):
    """The result for classifiers that agree with those masses."""
    sums = [np.stack([masses[:, list(own)].sum(1) for own in domain], 1) for domain in domains]
    logits = [np.log(x / x.sum(1, keepdims=True), dtype="f4") for x in sums]
    return cj.combine(cj.Coverage(domains, range(masses.shape[1])), logits=logits)


def test_a_nearly_singular_subtraction_is_right_or_not_unique():
    # Class 3 is a difference, and is all that weighs classes 0 to 2 against 4 and 5.
    domains = [[{0}, {1}], [{0}, {1, 3}], [{2}, {1}], [{3}, {4}], [{4}, {5}]]
    scales = np.repeat([1, 3, 10], 1000)[:, None]
    masses = softmax(scales * np.random.default_rng(0).normal(size=(3000, 6)), 1)
    masses[-1] = 0.2, 0.3, 0.1, 2e-4, 1e-5, 0.39979
    result = merge_agreeing(domains, masses)
    ok = np.asarray(result.status == Status.OK)
    np.testing.assert_allclose(result.probs[ok], masses[ok], atol=1e-3)
    assert ok[:1000].mean() > 0.99
    assert (result.status[~ok] == Status.NOT_UNIQUE).all()


def test_many_empty_classes_that_none_names_take_little_from_the_others():
    domains = [[{0, i}, set(range(1, 12)) - {i}] for i in range(1, 11)] + [[{0}, set(range(1, 12))]]
    masses = np.array([[0.5, *[1e-9] * 10, 0.5]])
    np.testing.assert_allclose(merge_agreeing(domains, masses).check().probs, masses, atol=1e-3)
