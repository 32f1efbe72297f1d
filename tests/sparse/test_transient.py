"""Large sparse chains over time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.linalg
import scipy.stats
from large_chains import COPIES, beside_queues, generator, marginal, tangle

import ctmc_jax as cj
from ctmc_jax._linalg.native import fronts


def ring(size):
    return cj.EdgeList(np.arange(size), (np.arange(size) + 1) % size, np.ones(size))


def test_a_counting_process_keeps_the_relative_accuracy_of_its_tails():
    times = np.array([900, 0, 0.5, 30, 2600])
    result = cj.transient(ring(5000), initial=np.arange(5000) == 0, times=times).check()
    laps = np.arange(15_000).reshape(3, 1, 5000)
    expected = np.logaddexp.reduce(scipy.stats.poisson.logpmf(laps, times[:, None]))
    np.testing.assert_allclose(result.log_probs, expected, 2e-7, 1e-6)


@pytest.mark.parametrize("time", [3e4, 2e5, 1e9])
def test_a_pulse_that_circles_a_ring_is_not_smoothed_away(time, x64):
    got = cj.transient(ring(1200), initial=np.arange(1200) == 0, times=time).check().probs
    expected = np.fft.ifft(np.exp(time * np.expm1(-2j * np.pi * np.arange(1200) / 1200))).real
    assert abs(got - expected).sum() < 1e-9


@pytest.mark.parametrize("time", [3e3, 4e4])
def test_derivatives_that_circle_a_ring_at_rest_are_not_smoothed_away(time, x64):
    def probs(rates, start):
        return cj.transient(ring(1200).with_values(rates), initial=start, times=time).probs

    ones, first = np.ones(1200), np.eye(1, 1200)[0]
    walk = np.fft.ifft(np.exp(time * np.expm1(-2j * np.pi * np.arange(1200) / 1200))).real
    by_rate = jax.jvp(lambda rates: probs(rates, ones), [ones], [first])[1]
    by_start = jax.jvp(lambda start: probs(ones, start), [ones], [first])[1]
    of_first = jax.grad(lambda rates: probs(rates, ones)[0])(ones)
    assert abs(1200 * by_rate - (walk - first)).sum() < 1e-7
    assert abs(1200 * by_start - (walk - 1 / 1200)).sum() < 1e-7
    assert abs(1200 * of_first - (walk - first)[-np.arange(1200)]).sum() < 1e-7


def test_an_irregular_chain_agrees_with_scipy(x64):
    edges, start = tangle(), np.arange(1100) == 7
    matrix = scipy.sparse.csr_array(np.asarray(generator(edges)).T)
    expected = scipy.sparse.linalg.expm_multiply(matrix, 1.0 * start, 0, 90, 10)
    got = cj.transient(edges, initial=start, times=np.linspace(0, 90, 10)).check().probs
    assert abs(got - expected).sum(1).max() < 1e-9


def test_values_and_derivatives_are_the_small_chains(x64, assert_same_derivatives):
    def ours(logs, start, times):
        edges = beside_queues(logs, log=True)
        result = cj.transient(log_rates=edges, initial=jnp.repeat(start, COPIES), times=times)
        return marginal(result.probs)

    def dense(logs, start, times):
        matrix = jnp.exp(logs) - jnp.diag(jnp.exp(logs).sum(1))
        # e^A − I, doubled from a step so short that it equals A.
        change = times[:, None, None] * matrix[None] / 2.0**80
        change = jax.lax.fori_loop(0, 80, lambda _, x: 2 * x + x @ x, change)
        return (start[None] + start @ change) / start.sum()

    for quick in 3.0, 1e6:
        logs = np.log([[1, quick, 0.1], [2 * quick, 1, 0.3], [0.2, 0.4, 1]])
        at = logs, np.array([2.0, 1, 4]), np.array([3, 0.01, 0.5, 1])
        assert_same_derivatives(ours, dense, *at, tolerance=1e-7)


def test_a_derivative_does_not_depend_on_the_unit_of_time():
    states, start = np.arange(199), np.eye(1, 200)[0]

    @jax.jit
    @jax.grad
    def by_time(time, rate):
        counting = cj.EdgeList(states, states + 1, jnp.full(199, rate))
        return cj.transient(counting, initial=start, times=time).log_probs[195]

    for rate in 1.0, 1e-36, 1e30:  # A Poisson probability has t·∂log p/∂t = k − λt.
        np.testing.assert_allclose(3 / rate * by_time(3 / rate, rate), 195 - 3, rtol=1e-5)


def test_rates_that_are_1e30_apart_are_both_followed():
    edges = beside_queues(np.array([[0, 1e20, 0], [1e20, 0, 2e-10], [0, 0, 0]], np.float32))
    result = cj.transient(edges, initial=np.arange(3 * COPIES) == 0, times=[0.5e-20, 1e10]).check()
    left = np.exp(-1)
    expected = [[(1 + left) / 2, (1 - left) / 2, 0], [left / 2, left / 2, 1 - left]]
    np.testing.assert_allclose(marginal(result.probs), expected, atol=1e-6)


def test_times_rates_and_starts_broadcast_and_each_has_a_status():
    speeds, times = np.array([1, 2, -1.0])[:, None], np.array([0.5, -1, 2, np.nan])[:, None, None]
    edges = ring(1200).with_values(speeds * np.ones(1200))
    result = cj.transient(edges, initial=np.eye(2, 1200)[:, None], times=times)
    valid = np.broadcast_to((times >= 0) & (speeds.T > 0), (4, 2, 3))
    np.testing.assert_array_equal(result.status, np.where(valid, 0, 3))
    stays = np.where(valid, np.exp(-times * speeds.T), np.nan)
    np.testing.assert_allclose(result.probs[:, 1, :, 1], stays[:, 1], rtol=1e-6)
    assert cj.transient(edges, initial=np.ones(1200), times=np.ones((0, 1))).probs.shape == (
        0,
        3,
        1200,
    )


def test_with_too_much_fill_it_goes_on_by_uniformisation_or_says_that_it_cannot(monkeypatch):
    monkeypatch.setattr(fronts, "MAX_FRONT_BYTES", 0)

    def at(time):
        return cj.transient(ring(4321), initial=np.arange(4321) == 0, times=time)

    laps = 20_000 % 4321 + 4321 * np.arange(9)
    expected = scipy.stats.poisson.pmf(laps, 20_000).sum()
    np.testing.assert_allclose(at(2e4).check().probs[laps[0]], expected, 1e-6)
    assert at(1e9).status == cj.Status.NOT_CONVERGED
    assert np.isnan(jax.grad(lambda time: at(time).probs[0])(1e9))
    assert jax.grad(lambda time: jnp.where(at(time).status == 0, at(time).probs[0], 0))(1e9) == 0


def test_a_slope_that_rounding_would_swamp_is_nan():
    count = np.arange(1200)

    def mean(births, time):
        rates = jnp.concatenate([jnp.full(1199, births), count[1:].astype("f")])
        chain = cj.EdgeList(np.r_[count[:-1], count[1:]], np.r_[count[1:], count[:-1]], rates)
        return cj.transient(chain, initial=count == 0, times=time).probs @ count.astype("f")

    both = jax.jit(jax.vmap(jax.value_and_grad(mean), (None, 0)))
    values, slopes = both(5.0, jnp.array([1e7, 1e17]))
    np.testing.assert_allclose(values, 5, rtol=1e-5)  # Poisson, with the birth rate as its mean
    np.testing.assert_allclose(slopes, [1, np.nan], rtol=1e-4)


def test_a_chain_of_middling_size_keeps_its_tiny_probabilities_at_late_times():
    jobs, times = np.arange(100), np.r_[1:20, 1e5, 1e13]

    def full(logs):  # A queue, and one in which so little happens that only the last time is late.
        logs = jnp.repeat(jnp.stack([logs, logs - 25]), 99, 1)
        queue = cj.EdgeList(np.r_[jobs[:-1], jobs[1:]], np.r_[jobs[1:], jobs[:-1]], logs)
        result = cj.transient(log_rates=queue, initial=jobs == 99, times=times[:, None])
        return result.log_probs[-2, 0, -1], result.log_probs[-2:, :, -1]

    slopes, logs = jax.jit(jax.grad(full, has_aux=True))(jnp.log(jnp.array([0.25, 1])))
    limit = np.log(0.75 * 0.25**99)
    np.testing.assert_allclose(logs[:, 0], limit, 1e-6)
    np.testing.assert_allclose(logs[0, 1], -1e5 * np.exp(-25), 1e-4, 1e-7)
    np.testing.assert_allclose(slopes, np.array([1, -1]) * (99 - 1 / 3), 1e-4)
