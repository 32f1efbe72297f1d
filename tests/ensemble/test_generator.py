import numpy as np

import ctmc_jax as cj


def test_the_rates_add_the_weighted_probabilities_and_a_negative_weight_gives_nan():
    coverage = cj.Coverage([[0, 1, 2], [1, 2, 3], [0, 3]])
    probs = [[0.6, 0.3, 0.1], [0.2, 0.5, 0.3], [0.25, 0.75]]
    rates = [[0, 0.3, 0.1, 0.75], [0.6, 0, 0.6, 0.3], [0.6, 0.5, 0, 0.3], [0.25, 0.2, 0.5, 0]]
    expected = rates - np.diag(np.sum(rates, axis=1))
    np.testing.assert_allclose(cj.generator(coverage, probs=probs), expected, atol=1e-6)
    doubled = np.asarray(cj.generator(coverage, probs=probs, weights=[[2, 2, 2], [1, -1, 1]]))
    np.testing.assert_allclose(doubled[0], 2 * expected, atol=1e-6)
    assert np.isnan(doubled[1]).all()
