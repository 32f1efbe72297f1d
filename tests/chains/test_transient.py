"""Distributions at a time, against closed forms and SciPy's matrix exponential."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from scipy.linalg import expm
from scipy.special import gammaln
from scipy.stats import poisson

import ctmc_jax as cj


def exponential(rates, times):
    rates = rates * (1 - np.eye(rates.shape[-1]))
    generator = rates - np.eye(rates.shape[-1]) * rates.sum(-1, keepdims=True)
    return expm(generator * np.asarray(times)[..., None, None])


def test_every_chain_at_every_time_from_every_start():
    rates = np.random.default_rng(0).exponential(size=(2, 5, 5)).astype(np.float32)
    times = np.array([0, 1e-3, 1, 1e6, -1])[:, None]
    result = cj.transient(rates, times=times)
    assert result.status.tolist() == [[cj.Status.OK] * 2] * 4 + [[cj.Status.INVALID_INPUT] * 2]
    np.testing.assert_allclose(result.probs[:4], exponential(rates, times[:4]), rtol=1e-5)


def test_as_many_times_as_states_give_a_matrix_each():
    rates, times = np.array([[0, 1.0], [3, 0]]), [0.5, 2]
    got = cj.transient(rates, times=times).check().probs
    np.testing.assert_allclose(got, exponential(rates, times), rtol=1e-5)


def test_the_far_tail_of_a_poisson_process():
    counts, times = np.arange(29), np.array([1e-6, 0.5, 20, 300])
    edges = cj.EdgeList(counts, counts + 1, np.ones(29))
    result = cj.transient(edges, initial=np.eye(30)[0], times=times).check()
    reference.assert_log_close(result.log_probs[:, :-1], poisson.logpmf(counts, times[:, None]))


def test_a_stiff_chain_keeps_its_slow_rate():
    rates = np.array([[0, 1e9, 0], [1e9, 0, 2e-9], [0, 0, 0]], np.float32)
    result = cj.transient(rates, initial=[1, 0, 0], times=[1, 1e9, 1e30])
    assert result.status.tolist() == [0, 0, cj.Status.NOT_CONVERGED]
    np.testing.assert_allclose(result.probs[:2, 2], -np.expm1([-1e-9, -1]), rtol=1e-5)


@pytest.mark.slow
def test_float64_values_and_gradients_by_rates_and_time_down_to_zero():
    rng = np.random.default_rng(0)
    rates, direction = rng.exponential(size=(2, 3, 3, 3))
    rates[:, 0, 1], times = 0, np.array([0, 0.3, 5])

    def total(rates, times):
        return cj.transient(rates, initial=[1, 0, 0], times=times).probs[:, 1].sum()

    def expected(step):
        return exponential(rates + step * direction, times + step)[:, 0, 1].sum()

    with jax.enable_x64():
        both = jax.jit(jax.value_and_grad(total, (0, 1)))
        value, (by_rates, by_times) = jax.device_get(both(rates, times))
    assert value == pytest.approx(expected(0), rel=1e-12)
    slope = (by_rates * direction).sum() + by_times.sum()
    assert slope == pytest.approx(reference.slope(expected, 0, 1), rel=1e-7)


@pytest.mark.slow
def test_a_small_chain_has_two_derivatives_where_its_probabilities_underflow():
    times = np.float32([0.5, 2000, 1e35])

    def log_survival(rates, time):
        """Of the first state, which is left at the sum of two rates."""
        matrix = jnp.zeros((3, 3)).at[0, 1:].set(rates**2 + rates)
        return cj.transient(matrix, initial=[1, 0, 0], times=time).log_probs[0]

    def both(time):
        return jax.jvp(lambda x: jax.grad(log_survival)(x, time), [rates], [jnp.ones(2)])

    rates = jnp.array([1.0, 0.0])
    slopes, curvatures = jax.jit(jax.vmap(both))(times)
    np.testing.assert_allclose(slopes[:2], -times[:2, None] * [3, 1], rtol=1e-4)
    np.testing.assert_allclose(curvatures[0], -2 * times[0], rtol=1e-4)
    assert np.isnan(slopes[2, 0])  # This row is NOT_CONVERGED.


def test_a_small_chain_keeps_probabilities_that_no_float_holds():
    counts, times = np.arange(5), np.array([1e-30, 1, 2000])
    edges = cj.EdgeList(counts, counts + 1, np.full(5, 1.0))
    slow = cj.transient(
        log_rates=edges.with_values(np.full(5, -200.0)), initial=np.eye(6)[0], times=times
    )
    expected = counts * (np.log(times[:, None]) - 200) - gammaln(counts + 1)
    reference.assert_log_close(slow.check().log_probs[:, :-1], expected)
    quick = cj.transient(
        log_rates=edges.with_values(np.zeros(5)), initial=np.eye(6)[0], times=times
    )
    reference.assert_log_close(
        quick.check().log_probs[:, :-1], poisson.logpmf(counts, times[:, None])
    )
