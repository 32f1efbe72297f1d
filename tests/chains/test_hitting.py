"""Hitting times and absorption, against closed forms and linear solves in float64."""

import jax
import numpy as np
import pytest
import reference
from scipy.special import logsumexp

import ctmc_jax as cj


def solved(rates, target, right):
    """The solution of −Qx = right off the targets."""
    rates = rates * (1 - np.eye(len(rates)))
    return np.linalg.solve((np.diag(rates.sum(1)) - rates)[~target][:, ~target], right)


def line(up, down):
    lower = np.arange(np.shape(up)[-1])
    values = np.concatenate([up, down], axis=-1)
    return cj.EdgeList(np.r_[lower, lower + 1], np.r_[lower + 1, lower], values)


def test_times_with_a_target_for_each_row_traps_and_bad_input():
    rates = np.zeros((4, 4, 4), np.float32)
    rates[0] = np.random.default_rng(0).exponential(size=(4, 4))
    rates[1:3, [0, 1, 2], [1, 0, 3]] = 2
    rates[2, 1, 3] = 1e-30  # a slight chance of the target, which is a trap in the second call
    rates[3, 0, 1] = -1
    targets = np.array([[1, 0, 0, 1], [0, 0, 0, 1], [0, 0, 0, 1], [1, 0, 0, 0]], bool)
    result = cj.hitting_times(rates, targets=targets)
    assert result.status.tolist() == [0, 0, 0, cj.Status.INVALID_INPUT]
    first = [0, *solved(rates[0], targets[0], np.ones(2)), 0]
    expected = [first, [np.inf, np.inf, 0.5, 0], [2e30, 2e30, 0.5, 0], [np.nan] * 4]
    np.testing.assert_allclose(result.times, expected, rtol=1e-5)
    targets[2] = [1, 0, 0, 0]
    assert cj.hitting_times(rates, targets=targets).times[2].tolist() == [0, *[np.inf] * 3]


def test_the_time_for_a_queue_to_overflow_can_pass_any_float():
    loads = np.array([[0.5], [2.0**-6]])
    result = cj.hitting_times(line(loads * np.ones(40), np.ones((2, 40))), targets=-1).check()
    # From k to k + 1 takes Σ ρ^-j, for j from 1 to k + 1.
    climbs = np.logaddexp.accumulate(-np.log(loads) * np.arange(1, 41), axis=1)
    reference.assert_log_close(result.log_times[:, 0], logsumexp(climbs, axis=1), 0.1)
    assert result.times[1, 0] == np.inf


def test_the_gamblers_ruin():
    odds = np.array([[1.25], [2.0**6]])
    edges = line(np.ones((2, 30)), odds * np.ones(30))
    result = cj.absorption_probabilities(edges, targets=[0, 30]).check()
    wins = (odds ** np.arange(31) - 1) / (odds**30 - 1)
    with np.errstate(divide="ignore"):
        reference.assert_log_close(result.log_probs[..., 1], np.log(wins), 0.1)
    np.testing.assert_allclose(result.probs[..., 0], 1 - wins, rtol=1e-5)


@pytest.mark.slow
def test_float64_absorption_in_sets_and_its_gradient_through_panels():
    rng = np.random.default_rng(0)
    rates, direction = rng.exponential(size=(2, 34, 34))
    sets = np.stack([np.arange(34) % 11 == 0, np.arange(34) == 30])
    target = sets.any(0)

    def expected(rates):
        return solved(rates, target, rates[~target] @ sets.T)[0, 1]

    def chance(rates):
        return cj.absorption_probabilities(rates, targets=sets).probs[1, 1]

    with jax.enable_x64():
        value, gradient = jax.device_get(jax.jit(jax.value_and_grad(chance))(rates))
    assert value == pytest.approx(expected(rates), rel=1e-12)
    slope = reference.slope(expected, rates, direction)
    assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-6)


def test_the_variance_of_two_stages_of_a_trap_and_of_a_count_of_steps():
    stages, trap = [[0, 2, 0], [0, 0, 4], [0, 0, 0]], [[0, 2, 0], [0, 0, 0], [0, 0, 0]]
    steps = [[0.75, 0, 0.25], [0, 0, 1], [0, 0, 1]]  # geometric, and certain
    rates = np.array([stages, trap, steps, -np.array(stages)])
    result = cj.hitting_times(rates, targets=2, variance=True)
    assert result.status.tolist() == [0, 0, 0, cj.Status.INVALID_INPUT]
    expected = [[5 / 16, 1 / 16, 0], [np.inf, np.inf, 0], [12, 0, 0], [np.nan] * 3]
    np.testing.assert_allclose(result.variance, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("stages", [5, 1200])
def test_the_variance_of_many_stages_and_its_gradient(stages):
    logs, lower = np.random.default_rng(0).normal(size=stages).astype("f"), np.arange(stages)

    def variance(logs):
        edges = cj.EdgeList(lower, lower + 1, logs)
        return cj.hitting_times(log_rates=edges, targets=stages, variance=True).variance[0]

    value, gradient = jax.jit(jax.value_and_grad(variance))(logs)
    each = np.exp(-2.0 * logs)
    assert value == pytest.approx(each.sum(), rel=1e-5)
    np.testing.assert_allclose(gradient, -2 * each, rtol=1e-5)


def test_a_mask_may_hold_the_only_state():
    assert cj.hitting_times(np.zeros((1, 1)), targets=[True]).times.tolist() == [0]


@pytest.mark.parametrize(
    ("targets", "message"),
    [([2], "names state 2"), ([0.0], "list of states"), ([True], "booleans")],
)
def test_bad_targets_are_refused(targets, message):
    with pytest.raises(ValueError, match=message):
        cj.hitting_times(np.ones((2, 2)), targets=targets)
