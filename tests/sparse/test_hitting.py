"""Hitting times and absorption in large sparse chains."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from large_chains import COPIES, beside_queues, generator, tangle

import ctmc_jax as cj


def test_times_and_their_derivatives_are_those_of_a_dense_solve(x64, assert_same_derivatives):
    edges = tangle()

    def ours(x):
        return cj.hitting_times(log_rates=edges.with_values(x), targets=[0, 1]).times[2:]

    def dense(x):
        return jnp.linalg.solve(-generator(edges, jnp.exp(x))[2:, 2:], jnp.ones(1098))

    assert_same_derivatives(ours, dense, np.log(edges.values) + 5)


def test_chances_and_their_derivatives_are_those_of_a_dense_solve(x64, assert_same_derivatives):
    edges = tangle(seed=1)

    def ours(x):
        return cj.absorption_probabilities(edges.with_values(x), targets=[0, 1, 2]).probs[3:]

    def dense(x):
        matrix = generator(edges, x)
        return jnp.linalg.solve(-matrix[3:, 3:], matrix[3:, :3])

    assert_same_derivatives(ours, dense, edges.values)


@pytest.mark.parametrize("against", [1.25, 4.0])
def test_a_gamblers_tiny_chances_and_vast_times_are_right_in_logarithms(against):
    walk = scipy.sparse.diags_array([1.0, against], offsets=[1, -1], shape=(1201, 1201))
    log_growth = np.arange(1, 1201) * np.log(against)
    log_odds = log_growth + np.log1p(-np.exp(-log_growth))
    chances = cj.absorption_probabilities(walk, targets=[0, 1200]).check()
    np.testing.assert_allclose(chances.log_probs[1:, 1], log_odds - log_odds[-1], 2e-7, 1e-6)
    # The step up from k takes (against^(k+1) − 1) / (against − 1).
    log_steps = log_odds - np.log(against - 1)
    times = cj.hitting_times(walk, targets=1200).check()
    np.testing.assert_allclose(
        times.log_times[:-1], np.logaddexp.accumulate(log_steps[::-1])[::-1], 2e-7
    )
    assert (times.times[0], times.times[-1]) == (np.inf, 0)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_a_trap_makes_times_infinite_and_takes_its_share_of_the_chances(mode):
    def answers(x):
        edges = beside_queues(jnp.array([[0, 0, 0, 0], [x, 0, 0, 0], [0, x, 0, 3], [0, 0, 0, 0]]))
        target = np.arange(4 * COPIES) < COPIES
        times = cj.hitting_times(edges, targets=target).times
        chances = cj.absorption_probabilities(edges, targets=target[None]).probs[:, 0]
        return jnp.stack([times, chances])[:, ::COPIES]

    values, slopes = jax.jit(lambda x: (answers(x), mode(answers)(x)))(1.0)
    np.testing.assert_allclose(values, [[0, 1, np.inf, np.inf], [1, 1, 0.25, 0]], 1e-6)
    np.testing.assert_allclose(slopes, [[0, -1, 0, 0], [0, 0, 3 / 16, 0]], 1e-6, 1e-7)


def test_bad_rates_a_transposed_generator_and_a_missing_target_are_invalid():
    matrix = np.asarray(generator(tangle()), float)
    sources, targets = np.nonzero(abs(matrix) + abs(matrix.T))
    values = np.stack([each[sources, targets] for each in (matrix, -matrix, matrix.T, matrix)])
    edges = cj.EdgeList(sources, targets, values)
    result = jax.vmap(lambda e, t: cj.hitting_times(e, targets=t))(edges, np.array([0, 0, 0, 1100]))
    assert result.status.tolist() == [0, 3, 3, 3]
    assert np.isfinite(result.times[0]).all() and np.isnan(result.times[1:]).all()
