"""Log-rates from the whole range of float32 give a right answer or an honest status."""

import jax
import mpmath
import numpy as np
import pytest
import reference

import ctmc_jax as cj

LARGEST = float(np.finfo(np.float32).max)
MASKS = [-1e4, -1e8, -1e9, -1e17, -1e30, -LARGEST]
SHIFTS = [0, 1e7, -1e8, 1e12]
TRIANGLE = np.array([[0, 1, 3], [2, 0, 2], [4, 1, 0]])


def vast(rows=96):
    """Ordinary log-rates on three states, with some moved by a vast amount that they share."""
    rng = np.random.default_rng(0)
    shift = rng.choice([*MASKS, -100, 100, 1e4, 1e9, LARGEST], (rows, 1, 1))
    moved = rng.random((rows, 3, 3)) < rng.choice([0.3, 0.6, 1], (rows, 1, 1))
    return (rng.normal(size=(rows, 3, 3)) + moved * shift).astype(np.float32)


def exact_rates(log_rates):
    rates = np.vectorize(lambda x: mpmath.exp(float(x)), [object])(log_rates)
    return rates * (1 - np.eye(3, dtype=int))


def logs(numbers):
    return np.array([max(float(mpmath.log(x)), -LARGEST) for x in numbers])


def shifted_triangles():
    return np.log(TRIANGLE + np.eye(3)) + np.reshape(SHIFTS, (-1, 1, 1)) * (1 - np.eye(3))


def test_float64_log_rates_are_shifted_before_they_are_rounded():
    got = cj.stationary(log_rates=shifted_triangles()).check().probs
    np.testing.assert_allclose(got, [np.array([18, 8, 14]) / 40] * len(SHIFTS), rtol=2e-4)
    got = cj.absorption_probabilities(log_rates=shifted_triangles(), targets=[1, 2]).check().probs
    np.testing.assert_allclose(got[:, 0], [[0.25, 0.75]] * len(SHIFTS), rtol=2e-4)


@pytest.mark.parametrize("solver", ["lu", "power", "gmres"])
def test_an_iterative_solver_is_right_wherever_it_is_ok(solver):
    log_rates = vast()
    got = cj.stationary(log_rates=log_rates, solver=solver, max_steps=500)
    ok = np.asarray(got.status == cj.Status.OK)
    assert ok.mean() > 0.5 and (got.status[~ok] == cj.Status.NOT_CONVERGED).all()
    with mpmath.workdps(60):
        for row, found in zip(log_rates[ok], np.asarray(got.log_probs)[ok], strict=True):
            q = exact_rates(row)
            # The Markov chain tree theorem.
            trees = [
                q[j, i] * q[k, i] + q[j, k] * q[k, i] + q[k, j] * q[j, i]
                for i, j, k in [(0, 1, 2), (1, 2, 0), (2, 0, 1)]
            ]
            reference.assert_log_close(found, logs(np.array(trees) / sum(trees)))


def test_a_transient_is_right_wherever_it_is_ok():
    log_rates = vast()
    got = jax.device_get(cj.transient(log_rates=log_rates, times=1.0))
    slow = np.where(np.eye(3), 0, log_rates).max((1, 2)) < 50
    assert (got.status == np.where(slow, cj.Status.OK, cj.Status.NOT_CONVERGED)).all()
    assert np.isfinite(got.log_probs[slow]).all()
    with mpmath.workdps(30):
        for row, found in zip(log_rates[slow], got.log_probs[slow], strict=True):
            # Uniformisation never subtracts.
            rates = exact_rates(row)
            pace = int(rates.sum(1).max()) + 1
            step = rates + np.diag(pace - rates.sum(1))
            term = total = np.eye(3, dtype=int).astype(object)
            for k in range(1, 3 * pace + 20):
                total = total + (term := term @ step / k)
            expected = logs((total * mpmath.exp(-pace)).ravel())
            # Below this, a logarithm says only that there is a mask.
            reference.assert_log_close(found.ravel().clip(-1e29), expected.clip(-1e29))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_paths_choose_fairly_among_vast_log_rates(dtype):
    log_rates = shifted_triangles()
    if dtype == "f4":
        log_rates = np.float32([np.full((3, 3), x) for x in (0, 1e9, -1e9, -LARGEST)])
    starts = np.broadcast_to([1, 0, 0], (4000, 1, 3))
    paths = cj.sample_paths(log_rates=log_rates, key=jax.random.key(0), length=2, initial=starts)
    to_last = np.mean(paths.check().states[..., 1] == 2, 0)
    np.testing.assert_allclose(to_last, 0.5 if dtype == "f4" else 0.75, atol=0.03)
    waits = np.mean(paths.durations[:, :3, 0], 0)
    np.testing.assert_allclose(waits, [0.5 if dtype == "f4" else 0.25, 0, np.inf], rtol=0.05)


def test_a_path_never_takes_a_masked_exit():
    log_rates = np.float32([[[0, 0, m], [m, 0, m], [0, 0, 0]] for m in MASKS[1:]])
    paths = cj.sample_paths(log_rates=log_rates, key=jax.random.key(0), length=4, initial=[1, 0, 0])
    assert paths.check().states.tolist() == [[0, 1, 1, 1]] * len(log_rates)
