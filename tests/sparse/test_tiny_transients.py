"""A sparse transient keeps the relative accuracy of its smallest probabilities."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

import ctmc_jax as cj
from ctmc_jax._linalg import transient

SIZE = 80
STATES = np.arange(SIZE)
ENDS = np.r_[STATES[:-1], STATES[1:]], np.r_[STATES[1:], STATES[:-1]]


@pytest.fixture(autouse=True)
def always_sparse(monkeypatch):
    monkeypatch.setattr(transient, "transient_is_dense", lambda *_: False)


def counting(size):
    return cj.EdgeList(np.arange(size - 1), np.arange(1, size), np.ones(size - 1))


@pytest.mark.parametrize("size", [400, 2000])
def test_a_count_is_poisson_however_far_out(size):
    counts, times = np.arange(size), np.array([1e-9, 0, 0.5, 30, 1500])

    def logs(rate):
        edges = counting(size).with_values(jnp.full(size - 1, rate))
        return cj.transient(edges, initial=counts == 0, times=times).log_probs[:, :-1]

    got, slopes = jax.jvp(logs, [1.0], [1.0])
    expected = scipy.stats.poisson.logpmf(counts[:-1], times[:, None])
    np.testing.assert_allclose(got, expected, 3e-7, 1e-6)
    expected = np.where(np.isfinite(expected), counts[:-1] - times[:, None], 0)
    np.testing.assert_allclose(slopes, expected, 1e-6, 1e-6)


def test_the_time_spent_at_a_far_count_is_a_poisson_tail():
    counts, times = np.arange(400), np.array([0.5, 3])
    got = cj.occupation_times(counting(400), initial=counts == 0, times=times).check()
    terms = scipy.stats.poisson.logpmf(counts[:-1, None] + np.arange(1, 60), times[:, None, None])
    np.testing.assert_allclose(
        got.log_times[:, :-1], scipy.special.logsumexp(terms, -1), 1e-6, 2e-6
    )


@functools.partial(jax.jit, static_argnums=0)
def with_derivatives(as_matrix, at, along, back):
    def solved(logs, start, times):
        rates = cj.EdgeList(*ENDS, logs)
        if as_matrix:
            rates = jnp.full((SIZE, SIZE), -jnp.inf).at[ENDS].set(logs)
        return cj.transient(log_rates=rates, initial=start, times=times).log_probs

    return *jax.jvp(solved, at, along), *jax.vjp(solved, *at)[1](back)[::2]


@pytest.mark.parametrize(
    ("log_up", "log_first", "time"),
    [
        (-12, 0, 3e4),  # At rest, the far end has a probability of 1e-412.
        (0, 0, 1e8),
        (-1e6, 0, 9),
        (-0.5, -np.inf, 3e4),  # The chain is absorbed, and what is left decays.
        (-2, -np.inf, 1e7),  # It decays too far for any method but the matrix's.
    ],
)
def test_logarithms_and_their_derivatives_are_the_matrixs(log_up, log_first, time, x64):
    rng = np.random.default_rng(0)
    logs = np.repeat([log_up, 0], SIZE - 1) + rng.normal(0, 0.1, 2 * SIZE - 2)
    logs[0] += log_first
    at = logs, np.eye(SIZE)[3] + np.eye(SIZE)[5], np.array([1e-4, time / 3, time])
    along = rng.normal(size=logs.shape), at[1] * rng.normal(size=SIZE), at[2]
    arguments = at, along, rng.normal(size=(3, SIZE))
    got, expected = (with_derivatives(as_matrix, *arguments) for as_matrix in (False, True))
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-6, 1e-6)
