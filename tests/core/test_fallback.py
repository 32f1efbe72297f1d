"""Which rows are solved again. A fallback hides faults of the fast path, at ten times its cost."""

import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import assert_log_close

import ctmc_jax as cj
from ctmc_jax._elimination import blocks

# No other test has this many rows, so none shares these programs.
ROWS = 19


@pytest.fixture
def no_fallback(monkeypatch):
    """Every answer is 0 if any row would have been solved again."""

    def blank(attempt, arrays, results, size):
        return [jnp.where(results[-1].all(), x, jnp.zeros_like(x)) for x in results]

    monkeypatch.setattr(blocks, "_unsound_rows", blank)


def gaussian(*shape):
    return np.random.default_rng(0).normal(0, 3, (ROWS, *shape)).astype(np.float32)


@pytest.mark.parametrize(
    "coverage", [cj.Coverage.ring(100, 30, 20), reference.nested(), cj.Coverage.one_vs_one(12)]
)
def test_ordinary_logits_are_solved_in_plain_numbers(coverage, no_fallback):
    logits = gaussian(reference.width(coverage))
    got = cj.combine(coverage, logits=logits).log_probs
    assert_log_close(got, reference.log_ctmc(coverage, logits))


@pytest.mark.parametrize("states", [4, 45, 170])
def test_ordinary_chains_are_solved_in_plain_numbers(states, no_fallback):
    log_rates = gaussian(states, states)
    got = cj.stationary(np.exp(log_rates)).log_probs
    assert_log_close(got, reference.log_stationary(log_rates))


def test_a_flow_that_underflows_beside_a_barely_larger_one_is_not_lost():
    rates = np.float32([[0, 1e-19, 1.5e-37], [1, 0, 1e-19], [1, 0, 0]])
    np.testing.assert_allclose(cj.stationary(rates).probs[2], 1.6e-37, rtol=1e-5)
