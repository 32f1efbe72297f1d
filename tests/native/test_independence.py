"""A row's answer is the same, to the bit, whatever its neighbours and however many threads."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import reference

import ctmc_jax as cj


def mixed(rng, *shape):
    """Rows that need each kind of number, among some that are invalid or have zeros."""
    logs = rng.normal(size=shape).reshape(shape[0], -1) * rng.choice([1, 30, 900], (shape[0], 1))
    logs[rng.integers(shape[0], size=4), 1] = np.nan
    logs[rng.integers(shape[0], size=9), 1:4] = -np.inf
    return logs.reshape(shape).astype(np.float32)


def ensemble(coverage):
    return lambda z: cj.combine(coverage, logits=z).log_probs, (reference.width(coverage),)


def dense(states):
    return lambda logs: cj.stationary(log_rates=logs).log_probs, (states, states)


@pytest.mark.parametrize(
    ("solve", "shape"),
    [
        ensemble(cj.Coverage.ring(100, 30, 20)),
        ensemble(cj.Coverage.ring(6000, 3000, 6)),
        dense(5),
        dense(100),
        (lambda logs: cj.stationary(jax.numpy.exp(logs.clip(-80, 80))).probs, (7, 7)),
    ],
    ids=["ensemble in lanes", "ensemble by rows", "dense in lanes", "dense by rows", "rates"],
)
def test_neighbours_change_neither_a_row_nor_its_gradient(solve, shape, vectors):
    @jax.jit
    def both(rows):
        value, pull_back = jax.vjp(solve, rows)
        return value, pull_back(jax.numpy.zeros_like(value).at[:, 0].set(1))[0]

    rng = np.random.default_rng(0)
    rows, order = mixed(rng, 75, *shape), rng.permutation(75)
    together = jax.device_get(both(rows))
    for some in (order, *order[:12, None]):
        for got, expected in zip(both(rows[some]), together, strict=True):
            np.testing.assert_array_equal(got, expected[some])


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
@pytest.mark.kernel
def test_one_core_gives_the_answers_of_many(tmp_path):
    logits = mixed(np.random.default_rng(0), 3000, 600)
    np.save(tmp_path / "logits.npy", logits)
    program = """
import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import sys, numpy as np, ctmc_jax as cj
result = cj.combine(cj.Coverage.ring(100, 30, 20), logits=np.load(sys.argv[1]))
np.save(sys.argv[1], result.log_probs)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "logits.npy"], check=True)
    expected = cj.combine(cj.Coverage.ring(100, 30, 20), logits=logits).log_probs
    np.testing.assert_array_equal(np.load(tmp_path / "logits.npy"), expected)
