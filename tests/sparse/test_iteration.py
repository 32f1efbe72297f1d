"""`solver="auto"` on chains whose elimination would be slow or too large."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from large_chains import COPIES, beside_queues, generator, log_probs_of_queues, marginal, queues

import ctmc_jax as cj
from benchmarks.large_chains import first_served, polling
from ctmc_jax._linalg import solve
from ctmc_jax._linalg.native import chains, fronts


@pytest.fixture
def without_fronts(monkeypatch):
    """Puts every large chain past the limit of elimination, and returns the options to use."""
    monkeypatch.setattr(fronts, "MAX_FRONT_BYTES", 0)
    monkeypatch.setattr(fronts, "_tables", fronts._tables.__wrapped__)
    return {"max_steps": 19_999}  # No other test's program is then reused.


def scattered(size):
    """A ring with links between random states, some repeated or loops."""
    rng, ring = np.random.default_rng(0), np.arange(size)
    sources, targets = np.c_[[ring, np.roll(ring, 1)], rng.integers(size, size=(2, 4 * size))]
    return cj.EdgeList(sources, targets, rng.lognormal(size=5 * size))


@pytest.mark.parametrize(("stations", "chance"), [(8, 0.5405547), (12, 0.540811)])
def test_the_chance_that_a_polling_server_serves_the_first_station_first(stations, chance):
    result = cj.absorption_probabilities(polling(stations), targets=first_served(stations))
    np.testing.assert_allclose(result.check().probs[0], [chance, 1 - chance], atol=6e-7)


def test_values_and_derivatives_are_those_of_dense_solves(
    without_fronts, x64, assert_same_derivatives, monkeypatch
):
    monkeypatch.setattr(chains, "MOST_STATES_WITHOUT_FRONTS", 10)
    edges = scattered(90)

    def ours(x):
        chain = edges.with_values(x)
        return jnp.hstack(
            [
                cj.stationary(chain, **without_fronts).log_probs,
                cj.hitting_times(chain, targets=[0, 1], **without_fronts).log_times[2:],
                cj.absorption_probabilities(chain, targets=[0, 1], **without_fronts).probs[2:, 0],
            ]
        )

    def dense(x):
        matrix = generator(edges, x)
        probs = jnp.linalg.solve(matrix.at[:, 0].set(1).T, jnp.eye(90)[0])
        times, chances = jnp.linalg.solve(-matrix[2:, 2:], matrix[2:, :2].at[:, 1].set(1)).T[::-1]
        return jnp.hstack([jnp.log(probs), jnp.log(times), chances])

    assert_same_derivatives(ours, dense, edges.values)


def test_tiny_probabilities_keep_their_relative_accuracy(without_fronts, x64):
    solution = cj.stationary(queues(33, 10.0), **without_fronts).check()
    np.testing.assert_allclose(solution.log_probs, log_probs_of_queues(33, 10.0), atol=1e-9)


def test_each_row_is_right_or_flagged(without_fronts):
    cycle = np.array([[0, 1, 0], [0, 0, 2], [4, 0, 0]])
    barely = np.array([[0, 1e-14, 0], [2e-14, 0, 1], [0, 1, 0]])
    edges = beside_queues(np.float32([cycle, cycle * [1, 1, 0], -cycle, 0 * cycle, barely]))
    solution = cj.stationary(edges, **without_fronts)
    assert solution.status.tolist() == [0, 0, 3, 2, 2]
    expected = [[4 / 7, 2 / 7, 1 / 7], [0, 1, 0]]
    np.testing.assert_allclose(marginal(solution.probs[:2]), expected, rtol=1e-5)

    def loss(values, rows):
        probs = cj.stationary(edges.with_values(values), **without_fronts).probs
        return jnp.where(rows, probs[:, 0], 0).sum()

    gradient = jax.jit(jax.grad(loss))(edges.values, np.arange(5) != 3)
    assert np.isnan(gradient).any(1).tolist() == [False, False, False, False, True]


def test_a_trap_makes_times_infinite_and_takes_its_share_of_the_chances(without_fronts):
    edges = beside_queues(np.float32([[0, 0, 0, 0], [1, 0, 0, 0], [0, 1, 0, 3], [0, 0, 0, 0]]))
    target = np.arange(4 * COPIES) < COPIES
    times = cj.hitting_times(edges, targets=target, **without_fronts).check().times
    chances = cj.absorption_probabilities(edges, targets=target[None], **without_fronts).check()
    np.testing.assert_allclose(times[::COPIES], [0, 1, np.inf, np.inf], 1e-6)
    np.testing.assert_allclose(chances.probs[::COPIES, 0], [1, 1, 0.25, 0], 1e-6)


def test_what_the_iteration_cannot_prove_is_eliminated(monkeypatch):
    monkeypatch.setattr(fronts, "LEAST_STEPS_TO_ITERATE", 0)
    edges = beside_queues(np.float32([[0, 1e-14, 0], [2e-14, 0, 1], [0, 1, 0]]))
    solution = cj.stationary(edges, max_steps=19_998).check()
    np.testing.assert_allclose(marginal(solution.probs), [0.5, 0.25, 0.25], rtol=1e-5)


def test_a_chain_too_large_for_a_dense_elimination_is_iterated_too(monkeypatch):
    monkeypatch.setattr(solve, "MAX_DENSE_STATES", 2)
    solution = cj.stationary([[0, 1, 0], [0, 0, 2], [4, 0, 0]], max_steps=999).check()
    np.testing.assert_allclose(solution.probs, np.array([4, 2, 1]) / 7, 1e-6)
