"""The expected time in each state, against closed forms and dense linear algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from scipy.linalg import expm
from scipy.stats import poisson

import ctmc_jax as cj


def integral(rates, start, time):
    """By Van Loan's block exponential. At ∞, it is for a chain that ends in its last state."""
    size, generator = len(rates), rates - np.diag(rates.sum(1))
    if time == np.inf:
        return np.r_[np.linalg.solve(-generator[:-1, :-1].T, start[:-1]), np.inf]
    block = np.block([[generator, np.eye(size)], [np.zeros((size, 2 * size))]])
    return start @ expm(block * time)[:size, size:]


def test_a_decay_at_any_time():
    times = np.array([0.25, 0, 1e-20, 1e20, np.inf, -1])
    result = cj.occupation_times([[0, 4], [0, 0]], initial=[3, 0], times=times)
    assert result.status.tolist() == [0] * 5 + [cj.Status.INVALID_INPUT]
    expected = [[0.158030, 0.091970], [0, 0], [1e-20, 0], [0.25, 1e20], [0.25, np.inf]]
    np.testing.assert_allclose(result.times[:5], expected, rtol=2e-5, atol=1e-37)
    reference.assert_log_close(result.log_times[2, 1], np.log(2e-40))
    with pytest.raises(ValueError, match="the time is -1, but must be 0 or more"):
        result.check()


def test_for_ever_only_a_closed_class_within_reach_is_infinite():
    logs = np.full((4, 5, 5), -np.inf)
    logs[:, [0, 1, 2, 3], [1, 2, 1, 0]] = np.log(2)
    logs[1, 0, 1], logs[2, 1, 0], logs[3, 3, 4] = -200, -1e9, np.nan
    result = cj.occupation_times(log_rates=logs, initial=np.eye(5)[0], times=np.inf)
    assert result.status.tolist() == [0, 0, 0, cj.Status.INVALID_INPUT]
    others = [np.inf, np.inf, -np.inf, -np.inf]
    expected = [[-np.log(2), *others], [200, *others], [-np.log(2), *others], [np.nan] * 5]
    reference.assert_log_close(result.log_times, expected)


@pytest.mark.parametrize("backend", ["auto", pytest.param("xla", marks=pytest.mark.slow)])
def test_gradients_by_rates_start_and_time_down_to_a_rate_of_zero(backend):
    rng = np.random.default_rng(0)
    rates, along = rng.exponential(size=(2, 4, 4)) * [[1], [1], [1], [0]]
    rates[:, 2], times = 0, np.array([0, 2, np.inf])
    rates[2, 3], start, moved = 1, np.array([0.5, 0.5, 0, 0]), np.array([1, -1, 0, 0])

    def ours(rates, start, times):
        result = cj.occupation_times(rates, initial=start, times=times, backend=backend)
        return result.times[:, :3].sum()

    def expected(step):
        at = rates + step * along, start + step * moved
        return sum(integral(*at, time + step)[:3].sum() for time in times)

    value, gradients = jax.jit(jax.value_and_grad(ours, (0, 1, 2)))(rates, start, times)
    assert value == pytest.approx(expected(0), rel=1e-5)
    slope = sum(np.sum(np.array(x) * d) for x, d in zip(gradients, (along, moved, 1), strict=True))
    assert slope == pytest.approx(reference.slope(expected, 0, 1), rel=1e-4)


def test_for_ever_a_rate_of_zero_out_of_an_absorbing_state_has_no_derivative():
    def lifetime(rates):
        return cj.occupation_times(rates, initial=[1, 0], times=np.inf).times[0]

    slopes = jax.jit(jax.grad(lifetime))(jnp.array([[0, 2.0], [0, 0]]))
    np.testing.assert_allclose(slopes, [[0, -1 / 4], [0, 0]], atol=1e-7)


@pytest.mark.kernel
def test_a_long_counting_process_early_late_and_for_ever():
    counts, times = np.arange(2500), np.array([3, 2000, 1e6, np.inf])
    edges = cj.EdgeList(counts, counts + 1, jnp.ones(2500))
    result = cj.occupation_times(edges, initial=np.eye(1, 2501)[0], times=times).check()
    expected = poisson.sf(counts, times[:, None].clip(0, 1e9))
    np.testing.assert_allclose(result.times[:, :-1], expected, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(result.times[2:, -1], times[2:] - 2500, rtol=1e-5)


def test_a_matrix_in_another_convention_is_invalid():
    one_step, leaking = [[0.5, 0.5], [0, 1]], [[-3, 1], [1, -2]]
    result = cj.occupation_times([one_step, leaking], initial=[1, 0], times=[[1], [np.inf]])
    assert (result.status == cj.Status.INVALID_INPUT).all()
