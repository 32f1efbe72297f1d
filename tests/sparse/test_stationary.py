"""The stationary distribution of large sparse chains."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from large_chains import (
    COPIES,
    beside_queues,
    generator,
    log_probs_of_queues,
    marginal,
    queues,
    tangle,
)
from scipy.special import log_softmax

import ctmc_jax as cj


@pytest.mark.parametrize(("side", "service"), [(167, 2.0), (40, 2.0**30)])
def test_every_log_probability_is_right_over_100_or_700_orders_of_magnitude(side, service):
    solution = cj.stationary(queues(side, service)).check()
    assert solution.log_probs.dtype == np.float32
    np.testing.assert_allclose(solution.log_probs, log_probs_of_queues(side, service), 2e-7, 1e-6)


def test_a_birth_death_chain_of_100_000_states_with_and_without_drift():
    states = np.arange(100_000)
    births, deaths = np.random.default_rng(0).uniform(0.25, 0.5, (2, 99_999)).astype(np.float32)
    rates = np.stack([np.r_[births, births], np.r_[births / 2, deaths]])
    edges = cj.EdgeList(np.r_[states[:-1], states[1:]], np.r_[states[1:], states[:-1]], rates)
    ratios = np.log(rates[:, :99_999].astype(float) / rates[:, 99_999:])
    expected = log_softmax(np.pad(ratios.cumsum(1), ((0, 0), (1, 0))), axis=1)
    np.testing.assert_allclose(cj.stationary(edges).check().log_probs, expected, 2e-7, 1e-6)


@pytest.mark.parametrize("log", [False, True])
def test_values_and_derivatives_are_those_of_a_dense_solve(log, x64, assert_same_derivatives):
    edges = tangle()

    def ours(x):
        return cj.stationary(**{"log_rates" if log else "rates": edges.with_values(x)}).log_probs

    def dense(x):
        balance = generator(edges, jnp.exp(x) if log else x).at[:, 0].set(1)
        return jnp.log(jnp.linalg.solve(balance.T, jnp.eye(edges.num_states)[0]))

    assert_same_derivatives(ours, dense, np.log(edges.values) if log else edges.values)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_the_derivative_by_a_tiny_rate_does_not_cancel(mode):
    def probability(x, order):
        small = jnp.array([[0, 1, 2], [x, 0, 3], [0, 1, 0]])[order][:, order]
        return marginal(cj.stationary(beside_queues(small)).probs)[order.argsort()[1]]

    slope = jax.jit(mode(probability))
    for x, order in itertools.product([1e-6, 1e-12, 1e-20, 0.0], itertools.permutations(range(3))):
        assert slope(x, np.array(order)) == pytest.approx(-1 / 16, rel=1e-4)


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("coupling", [-100.0, -2000.0])
def test_two_wells_that_barely_meet_have_the_right_split_and_slope(mode, coupling):
    def first_well(x):
        logs = jnp.array([[0, x, -jnp.inf], [coupling, 0, 0], [-jnp.inf, 0, 0]])
        return marginal(cj.stationary(log_rates=beside_queues(logs, log=True)).probs)[0]

    share, slope = jax.jit(lambda x: (first_well(x), mode(first_well)(x)))(coupling)
    assert share == pytest.approx(1 / 3, rel=1e-5)
    assert slope == pytest.approx(-2 / 9, rel=1e-5)


def test_several_closed_classes_share_the_start(x64, assert_same_derivatives):
    def ours(x, start):
        small = jnp.array([[0, x[0], x[1], 0], [0, 0, 0, 0], [0, 0, 0, x[2]], [0, 0, x[3], 0]])
        return cj.stationary(beside_queues(small), initial=jnp.repeat(start, COPIES))

    def closed_form(x, start):
        alone = (start[1] + start[0] * x[0] / (x[0] + x[1])) / start.sum()
        return jnp.array([0, alone, *(1 - alone) * x[:1:-1] / (x[2] + x[3])])

    at = np.array([1.0, 3, 2, 5]), np.array([4.0, 1, 2, 3])
    assert jax.jit(ours)(*at).status == cj.Status.NOT_UNIQUE
    assert_same_derivatives(lambda *x: marginal(ours(*x).probs), closed_form, *at)


def test_each_row_of_a_batch_has_its_own_status():
    cycle = np.array([[-1, 1, 0], [0, -2, 2], [4, 0, -4]], np.float32)
    small = np.stack([cycle, -cycle, cycle * np.nan, 0 * cycle, cycle * [1, 1, 0]])
    edges = beside_queues(small.astype(np.float32))
    for solution in cj.stationary(edges), jax.vmap(cj.stationary)(edges):
        assert solution.status.tolist() == [0, 3, 3, 1, 0]
        expected = [[4 / 7, 2 / 7, 1 / 7], [np.nan] * 3, [np.nan] * 3, [1 / 3] * 3, [0, 1, 0]]
        np.testing.assert_allclose(marginal(solution.probs), expected, rtol=1e-5)


def test_a_chain_with_no_edges_stays_where_it_starts():
    solution = cj.stationary(cj.EdgeList([], [], [], 2000), initial=np.arange(2000))
    assert solution.status == cj.Status.NOT_UNIQUE
    np.testing.assert_allclose(solution.probs, np.arange(2000) / 1_999_000, rtol=1e-6)
