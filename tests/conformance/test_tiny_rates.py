"""Derivatives by a rate, probability or weight itself, down to 0 and in any order of the states."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import ctmc_jax as cj

TINY = np.float32([1e-6, 1e-8, 1e-12, 1e-20, 0])
both_modes = pytest.mark.parametrize("jacobian", [jax.jacrev, jax.jacfwd])


@functools.partial(jax.jit, static_argnums=0)
def slopes_in_every_order(jacobian, rates, state):
    """Of that state's probability, by the rate from 1 to 0."""
    orders = np.eye(len(rates), dtype="f")[list(itertools.permutations(range(len(rates))))]

    def prob(x, order):
        return cj.stationary(order @ rates.at[1, 0].set(x) @ order.T).probs @ order[:, state]

    return jax.vmap(jax.vmap(jacobian(prob), (0, None)), (None, 0))(TINY, orders)


@both_modes
@pytest.mark.parametrize(
    ("rates", "state", "expected"),
    [
        ([[0, 1, 2], [0, 0, 3], [0, 1, 0]], 1, -1 / 16),
        ([[0, 1, 0], [0, 0, 0], [1, 0, 0]], 0, 1),
        pytest.param([[0, 1], [0, 0]], 0, 1, marks=pytest.mark.kernel_only),
    ],
)
def test_a_rate_from_1_to_0_in_every_order(rates, state, expected, jacobian):
    slopes = slopes_in_every_order(jacobian, np.float32(rates), state)
    np.testing.assert_allclose(slopes, expected, rtol=1e-4)


@both_modes
@pytest.mark.parametrize(
    "classes",
    [
        pytest.param(order, marks=pytest.mark.kernel_only if order != (2, 1, 0) else ())
        for order in itertools.permutations(range(3))
    ],
)
@pytest.mark.long_program
def test_a_probability_in_every_order(classes, jacobian):
    coverage = cj.Coverage([[0, 1], [1, 2]], classes)

    def probs(x):
        return cj.combine(coverage, probs=[[0.5, 0.5], jnp.stack([x, 1 - x])]).probs

    slopes = jax.jit(jax.vmap(jacobian(probs)))(TINY)
    np.testing.assert_allclose(slopes, np.tile(np.array([1, 1, -2])[[classes]], (5, 1)), rtol=1e-4)


@both_modes
@pytest.mark.long_program
def test_a_probability_with_a_temperature(jacobian):
    def probs(x, temperature):
        given = [[0.5, 0.5], jnp.stack([x, 1 - x])]
        coverage = cj.Coverage([[0, 1], [1, 2]])
        return cj.combine(coverage, probs=given, temperature=jnp.full(2, temperature)).probs

    slopes = jax.jit(jax.vmap(jacobian(probs), (0, None)))
    np.testing.assert_allclose(slopes(TINY, 1.0), np.tile([1, 1, -2], (5, 1)), rtol=1e-4)
    # At a temperature of 2, π is in proportion to (√x, √x, 1).
    root = np.sqrt(TINY[:-1, None].astype(float))
    expected = np.array([1, 1, -2]) / (2 * root * (1 + 2 * root) ** 2)
    np.testing.assert_allclose(slopes(TINY, 2.0)[:-1], expected, rtol=1e-4)


def assert_within_share_of_largest(got, expected):
    axes = tuple(range(1, np.ndim(expected)))
    errors = np.abs(np.asarray(got) - expected).max(axes) / np.abs(expected).max(axes)
    np.testing.assert_array_less(errors, 1e-4)


@both_modes
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.long_program
def test_random_chains_with_rarely_entered_states(sparse, jacobian):
    rng, size = np.random.default_rng(0), 16 if sparse else 5
    links = ~np.eye(size, dtype=bool)
    if sparse:
        links &= sum(np.roll(np.eye(size), shift, 1) for shift in (-1, 1, 8)) > 0
    rates = rng.uniform(0.2, 2, (25, size, size)) * links
    for chain, small in zip(rates, np.resize([1e-2, 1e-4, 1e-6, 1e-20, 0], 25), strict=True):
        chain[:, rng.choice(size, rng.integers(1, 3), replace=False)] *= small
    rates, costs = rates.astype("f"), rng.normal(size=size).astype("f")

    def cost(chain):
        given = cj.EdgeList(*np.nonzero(links), chain[links]) if sparse else chain
        return cj.stationary(given).probs @ costs

    expected = [reference.gradient_by_rates(chain, costs) * links for chain in rates]
    assert_within_share_of_largest(jax.jit(jax.vmap(jacobian(cost)))(rates), expected)


@both_modes
@pytest.mark.long_program
def test_random_ensembles_with_tiny_probabilities_and_weights(jacobian):
    # Without any one of these classifiers, the rest still connect every class.
    coverage = cj.Coverage([[0, 1, 2, 3], [1, 2, 4, 5], [0, 2, 3, 4, 5], [0, 1, 5]])
    rng, classes = np.random.default_rng(0), np.concatenate(coverage.domains)
    x = rng.uniform(0.2, 1, (20, 20))
    for row, small in zip(x, np.resize([1e-2, 1e-4, 1e-6, 1e-20, 0], 20), strict=True):
        row[:16][classes == rng.integers(6)] *= small
        row[16 + rng.integers(4)] *= small
    for probs in reference.split(coverage, x[:, :16]):
        probs /= probs.sum(1, keepdims=True)
    x, costs = x.astype("f"), rng.normal(size=6).astype("f")

    def cost(row):
        return cj.combine(coverage, probs=row[:16], weights=row[16:]).probs @ costs

    def rates(row):
        table = np.zeros((4, 6), complex)
        for k, probs in enumerate(reference.split(coverage, row[:16])):
            table[k, list(coverage.domains[k])] = row[16 + k] * probs / probs.sum()
        return np.array([np.isin(range(6), domain) for domain in coverage.domains]).T @ table

    def exact(row):
        by_rates = reference.gradient_by_rates(rates(row).real, costs)
        return [(rates(row + 1e-30j * e).imag * by_rates).sum() / 1e-30 for e in np.eye(20)]

    got, expected = jax.jit(jax.vmap(jacobian(cost)))(x), np.array([*map(exact, x.astype(float))])
    assert_within_share_of_largest(got[:, :16], expected[:, :16])
    assert_within_share_of_largest(got[:, 16:], expected[:, 16:])


@both_modes
@pytest.mark.long_program
def test_log_rates_of_a_chain_that_nearly_falls_apart(jacobian):
    rng = np.random.default_rng(0)
    across = np.arange(6)[:, None] % 3 != np.arange(6) % 3
    logs = np.float32(
        rng.normal(size=(4, 6, 6)) - across * np.reshape([10, 30, 80, 900], (4, 1, 1))
    )
    got = jax.jit(jax.vmap(jacobian(lambda x: cj.stationary(log_rates=x).log_probs[0])))(logs)
    units = np.eye(36).reshape(36, 1, 6, 6)
    expected = reference.slope(reference.log_stationary, logs.astype(float), units, 1e-4)[..., 0]
    assert_within_share_of_largest(got, expected.T.reshape(4, 6, 6))
