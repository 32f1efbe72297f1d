"""`check()` names the entry at fault, in every function of chains."""

import functools
import re

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import ctmc_jax as cj

HEALTHY = [[0, 1], [3, 0]]
ONE_STEP = [[0.9, 0.1], [0.3, 0.7]]
TIMED = [
    functools.partial(cj.transient, times=1.0),
    functools.partial(cj.sample_paths, key=jax.random.key(0), length=2),
]
UNTIMED = [
    cj.stationary,
    functools.partial(cj.stationary, solver="lu"),
    functools.partial(cj.hitting_times, targets=[0]),
    functools.partial(cj.absorption_probabilities, targets=[0]),
]


def complaint(function, second, name="rates", **arguments):
    """What `check` says about a healthy chain and this one."""
    with pytest.raises(ValueError, match="in 1 of 2 rows, first 1: in row 1, ") as error:
        function(**{name: np.array([HEALTHY, second], float)}, **arguments).check()
    return str(error.value).partition("in row 1, ")[2]


@pytest.mark.parametrize("function", UNTIMED + TIMED)
def test_every_function_names_a_bad_rate_and_another_convention(function):
    for rates, cause in [
        ([[0, 1], [-1e-9, 0]], "the rate from state 1 to state 0 is -1e-09."),
        ([[0, np.nan], [1, 0]], "the rate from state 0 to state 1 is NaN."),
        ([[-3, 1], [1, -2]], "the generator leaks: the row of state 0 sums to -2."),
        ([[-1, 3], [1, -3]], "the generator is transposed"),
        ([[-0.333, 3], [0.334, -3]], "the generator is transposed"),
        ([[0.9, 0.3], [0.1, 0.7]], "the matrix is column-stochastic"),
    ]:
        assert complaint(function, rates).startswith(cause)


@pytest.mark.parametrize("function", TIMED)
def test_a_one_step_matrix_has_no_time(function):
    assert "pass P - I" in complaint(function, ONE_STEP)
    function(np.array([HEALTHY, ONE_STEP - np.eye(2)])).check()


def test_log_rates_starts_times_and_targets_are_named():
    assert complaint(cj.stationary, [[0, np.inf], [0, 0]], "log_rates").startswith(
        "the log-rate from state 0 to state 1 is inf"
    )
    assert "column-stochastic" in complaint(cj.stationary, np.log(ONE_STEP).T, "log_rates")
    assert complaint(cj.stationary, HEALTHY, initial=[[1, 1], [1, -2]]) == (
        "initial is -2 for state 1."
    )
    assert complaint(cj.stationary, HEALTHY, initial=[[1, 1], [0, 0]]) == "initial has no mass."
    assert complaint(cj.transient, HEALTHY, times=[1.0, -1.0]).startswith("the time is -1")
    with pytest.raises(ValueError, match="targets names state 2"):
        cj.hitting_times(np.array([HEALTHY] * 2, float), targets=jax.numpy.array([2])).check()


def test_states_are_named_by_their_labels_and_in_sparse_chains():
    frame = pd.DataFrame([[0, -1.0], [1, 0]], ["up", "down"], ["up", "down"])
    with pytest.raises(ValueError, match="from state 'up' to state 'down' is -1"):
        cj.stationary(frame).check()
    with pytest.raises(ValueError, match="the row of state 1 sums to -1"):
        cj.stationary(scipy.sparse.csr_array([[-1.0, 1], [1, -2]])).check()


def test_closed_classes_are_named():
    rates = np.zeros((4, 4))
    rates[[0, 1, 3], [1, 3, 1]] = 1
    with pytest.raises(ValueError, match=re.escape("2 closed classes of states: [1, 3], [2].")):
        cj.stationary(rates).check()


def test_a_result_from_jit_lists_the_possible_causes():
    with pytest.raises(ValueError, match=r"INVALID_INPUT: .*leaks.* outside jit"):
        jax.jit(cj.stationary)(np.float32([[-3, 1], [1, -2]])).check()
