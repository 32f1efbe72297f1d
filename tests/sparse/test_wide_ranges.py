"""Chains whose probabilities leave float64, so that some fronts are plain and some are wide."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp

import ctmc_jax as cj

SIDE = 34
JOBS = np.arange(SIDE)


def two_queues(log_loads):
    """Independent, and each served at the rate 1."""
    states = np.arange(SIDE**2).reshape(SIDE, SIDE)
    fewer, more = np.append(states[:-1], states[:, :-1]), np.append(states[1:], states[:, 1:])
    logs = jnp.append(jnp.repeat(log_loads, len(fewer) // 2), jnp.zeros(len(fewer)))
    return cj.EdgeList(np.append(fewer, more), np.append(more, fewer), logs)


@jax.jit
def with_derivatives(log_loads, weights):
    def solve(log_loads):
        return cj.stationary(log_rates=two_queues(log_loads)).log_probs

    logs, slope = jax.jvp(solve, [log_loads], [jnp.array([1.0, 0])])
    return logs, slope, *jax.vjp(solve, log_loads)[1](weights)


@pytest.mark.parametrize("log_loads", [(-1, 1), (25, -3), (-60, 40), (-300, 0), (-2000, 1)])
def test_a_product_of_geometric_laws_and_its_derivatives_are_right(log_loads, x64):
    weights = np.random.default_rng(0).normal(size=(SIDE, SIDE))
    logs, slope, gradient = with_derivatives(np.float64(log_loads), weights.ravel())
    each = log_softmax(np.outer(log_loads, JOBS), axis=1)
    excess = JOBS - (np.exp(each) @ JOBS)[:, None]
    np.testing.assert_allclose(logs, np.add.outer(*each).ravel(), 1e-12, 1e-10)
    np.testing.assert_allclose(slope, np.repeat(excess[0], SIDE), 1e-8, 1e-8)
    expected = weights.sum(1) @ excess[0], weights.sum(0) @ excess[1]
    np.testing.assert_allclose(gradient, expected, 1e-8)


@pytest.mark.parametrize("log_load", [-1.0, -30.0, -400.0])
def test_the_time_until_one_queue_is_full_is_that_of_a_birth_and_death_chain(log_load, x64):
    def from_empty(log_load):
        chain = two_queues(jnp.stack([log_load, -1.0]))
        full = np.arange(SIDE**2) >= SIDE * (SIDE - 1)
        return cj.hitting_times(log_rates=chain, targets=full).log_times[0]

    # From k jobs to k + 1 takes Σ load^−(j+1), over j up to k.
    terms = np.log(SIDE - JOBS[1:]) - log_load * JOBS[1:]
    value, slope = jax.value_and_grad(from_empty)(log_load)
    np.testing.assert_allclose(value, logsumexp(terms), 1e-12)
    np.testing.assert_allclose(slope, -np.exp(log_softmax(terms)) @ JOBS[1:], 1e-9)
