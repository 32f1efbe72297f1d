"""A matrix in another convention is invalid, and no other matrix is."""

import jax
import numpy as np
import pytest

import ctmc_jax as cj

OK, INVALID = cj.Status.OK, cj.Status.INVALID_INPUT
ROWS = 4096


def statuses(matrices, name="rates", sparse=False):
    """Under `jit`, in a batch of a fixed size so that the tests share their programs."""
    size = np.shape(matrices)[-1]
    given = np.resize(np.float32(matrices), (ROWS, size, size))
    if sparse:
        given = cj.EdgeList(*np.indices((size, size)).reshape(2, -1), given.reshape(ROWS, -1))
    return np.asarray(_status(**{name: given}))[: len(matrices)]


@jax.jit
def _status(**given):
    return cj.stationary(**given).status


def generators(scale, size=4):
    rates = scale * np.random.default_rng(0).lognormal(size=(ROWS, size, size)) * (1 - np.eye(size))
    return rates - rates.sum(-1, keepdims=True) * np.eye(size)


@pytest.mark.parametrize("name", ["rates", "log_rates"])
def test_a_column_stochastic_matrix_is_invalid_in_any_row(name):
    steps = np.array(
        [
            [[0.9, 0.1], [0.3, 0.7]],
            [[0.999, 0.001], [0.003, 0.997]],
            [[1, 0], [0.3, 0.7]],
            [[0.33, 0.66], [0.5, 0.5]],
            [[1 - 1e-4 / 3, 1e-4 / 3], [1e-4 / 7, 1 - 1e-4 / 7]],
        ]
    )
    both = np.stack([steps, steps.swapaxes(1, 2)], 1).reshape(-1, 2, 2)
    with np.errstate(divide="ignore"):
        given = both if name == "rates" else np.log(both)
    assert statuses(given, name).tolist() == [OK, INVALID] * len(steps)


@pytest.mark.parametrize("name", ["rates", "log_rates"])
def test_random_chains_are_not_flagged(name):
    rates = np.random.default_rng(0).uniform(size=(ROWS, 2, 2))
    assert (statuses(rates if name == "rates" else np.log(rates), name) == OK).all()


def test_zeros_on_the_diagonal_of_small_log_rates_are_not_probabilities():
    log_rates = np.random.default_rng(0).uniform(-30, -3, (ROWS, 2, 2)) * (1 - np.eye(2))
    assert (statuses(log_rates, "log_rates") == OK).all()


@pytest.mark.parametrize("scale", [1e-20, 1e-6, 1e-3, 1, 1e20])
def test_a_generator_that_leaks_is_invalid_at_any_scale(scale):
    leaking, closed = [[-3, 1], [1, -2]], [[-1, 1], [2, -2]]
    assert statuses(scale * np.array([closed, leaking])).tolist() == [OK, INVALID]


def test_a_slow_transposed_generator_is_not_taken_for_a_rounded_one():
    transposed = np.multiply.outer([1e-3, 1e-5], [[-2, 1], [2, -1]])
    assert statuses(transposed).tolist() == [INVALID] * 2


def test_a_slow_leak_from_a_fast_chain_is_invalid():
    assert statuses([[[-100.5, 100], [100, -100]], [[-1.01, 1], [1, -1]]]).tolist() == [INVALID] * 2


@pytest.mark.parametrize("sparse", [False, pytest.param(True, marks=pytest.mark.long_program)])
def test_generators_pass_as_published_and_their_transposes_do_not(sparse):
    for scale, decimals in (1, 20), (1, 3), (0.01, 3), (0.001, 3), (0.01, 4), (1e-4, 6):
        published = generators(scale).round(decimals)
        # Rounded to one digit, a few become the exact transposes of other generators.
        columns_fit, rows_fit = (np.isclose(published.sum(axis), 0).all(1) for axis in (1, 2))
        flagged = statuses(published, sparse=sparse) == INVALID
        assert flagged.tolist() == (columns_fit & ~rows_fit).tolist() and flagged.mean() < 0.002
    for transposed in generators(1).swapaxes(1, 2), generators(1).round(2).swapaxes(1, 2):
        assert (statuses(transposed, sparse=sparse) == INVALID).all()
    steps = np.eye(4) + generators(1e-3)
    assert (statuses(steps, sparse=sparse) == OK).all()
    assert (statuses(steps.swapaxes(1, 2), sparse=sparse) == INVALID).all()


def test_a_transposed_generator_is_invalid_though_fast_rates_hide_its_leak():
    rates = np.array([[0, 1e4, 1, 0], [1e4, 0, 0, 0], [0, 0, 0, 1e4], [3, 0, 1e4, 0]])
    generator = rates - np.diag(rates.sum(1))
    assert statuses([generator, generator.T]).tolist() == [OK, INVALID]
