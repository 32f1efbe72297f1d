"""Chains as people bring them: with labels, with masks, and in other conventions."""

import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import ctmc_jax as cj

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

UP_DOWN = pd.DataFrame([[0.1, 0.9], [0.7, 0.3]], index=["up", "down"], columns=["down", "up"])
# From "well" at rate 1 to "ill" and 3 to "dead", both of which absorb.
ILLNESS = pd.DataFrame(
    [[3, 0, 1], [0, 0, 0], [0, 0, 0]], ["well", "ill", "dead"], ["dead", "well", "ill"], float
)
ROUNDED = np.array([[-0.6667, 1, 2], [0.3333, -1, 0], [0.3333, 0, -2]])


def traced(function, rates, **arguments):
    """Reads the arguments, and compiles nothing."""
    return jax.eval_shape(lambda: function(rates, **arguments))


@pytest.mark.parametrize(
    "frame",
    [
        UP_DOWN,
        UP_DOWN.set_axis([1, 2]).set_axis(["2", "1"], axis=1),  # as read_csv gives numbers
        UP_DOWN.reset_index(drop=True).set_axis([1, 0], axis=1),
        pd.DataFrame([[0.9, 0.1], [0.3, 0.7]], columns=[1, 2]),
        pd.DataFrame([[0.9, 0.1], [0.3, 0.7]], index=[1, 2]),
        [UP_DOWN, UP_DOWN.loc[["down", "up"]]],
    ],
)
def test_a_frames_columns_are_matched_to_its_rows(frame):
    probs = cj.stationary(frame).probs
    np.testing.assert_allclose(probs, np.broadcast_to([0.75, 0.25], probs.shape), rtol=1e-6)


def test_a_start_is_matched_to_the_states():
    start = pd.Series({"ill": 0.5, "dead": 0.0, "well": 0.5})
    np.testing.assert_allclose(cj.stationary(ILLNESS, initial=start).probs, [0, 0.625, 0.375])
    counts = pd.Series([2, 2, 2, 0]).value_counts().reindex([2, 0, 1], fill_value=0)
    with pytest.warns(UserWarning, match="in another order.*read by position"):
        got = cj.stationary(np.zeros((3, 3)), initial=counts).probs
    np.testing.assert_allclose(got, [0.75, 0.25, 0])
    paths = cj.sample_paths(ILLNESS, key=jax.random.key(0), length=1, initial=start * [1, 0, 0])
    assert paths.states.tolist() == [1]


def test_targets_can_be_labels_or_labelled_masks():
    chances = cj.absorption_probabilities(ILLNESS, targets=["dead", "ill"]).probs
    np.testing.assert_allclose(chances[0], [0.75, 0.25], rtol=1e-6)
    mask = pd.Series({"dead": True, "ill": True, "well": False})
    np.testing.assert_allclose(cj.hitting_times(ILLNESS, targets=mask).times, [0.25, 0, 0])
    with pytest.raises(ValueError, match="names 'gone'"):
        cj.hitting_times(ILLNESS, targets="gone")
    with pytest.warns(UserWarning, match="read as a position.*is at position 0"):
        traced(cj.hitting_times, pd.DataFrame(np.ones((2, 2)), [1, 2], [1, 2]), targets=1)


def test_labels_that_half_match_are_named_at_the_callers_line():
    with pytest.warns(UserWarning, match="lacks 'down', and has 'Down'") as caught:
        traced(cj.stationary, 2 * UP_DOWN.rename(columns={"down": "Down"}))
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="labels of initial match only some of the states"):
        traced(cj.transient, ILLNESS, initial=pd.Series(1, ["well", "ill", "?"]), times=1)


def test_a_masked_array_is_refused():
    masked = np.ma.masked_equal([[0, 1], [9, 0]], 9)
    for given in masked, [masked, masked]:
        with pytest.raises(TypeError, match="rates is a masked array"):
            cj.stationary(given)
    with pytest.raises(TypeError, match="sources is a masked array"):
        cj.EdgeList(masked[1], [0, 1], [1, 1])


def test_edges_can_be_whole_floats():
    probs = cj.stationary(cj.EdgeList([0.0, 1.0], [1.0, 0.0], [1, 3])).probs
    np.testing.assert_allclose(probs, [0.75, 0.25], rtol=1e-6)


@pytest.mark.parametrize("form", [np.array, jax.numpy.array, scipy.sparse.csr_array])
def test_rates_that_may_be_probabilities_get_a_warning(form):
    links = np.array([[0, 0.5, 0.5], [1, 0, 0], [0, 1, 0]])
    with pytest.warns(UserWarning, match="column-stochastic"):
        traced(cj.stationary, form(links.T))
    with pytest.warns(UserWarning, match="one-step transition matrix"):
        traced(cj.transient, form(links), initial=[1, 0, 0], times=1)


@pytest.mark.parametrize(
    "rates", [[[0, 1], [1, 0]], [[0, 1], [3, 0]], [[-1, 1], [0, 0]], ROUNDED.T, np.zeros((2, 2))]
)
def test_rates_and_generators_pass_in_silence(rates):
    with warnings.catch_warnings(action="error", category=UserWarning):
        traced(cj.transient, rates, initial=np.ones(len(rates)), times=1)
        traced(cj.hitting_times, [[0.5, 0.5], [0, 1]], targets=1)
