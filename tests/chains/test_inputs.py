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
CYCLE = [[0, 2, 0], [0, 0, 4], [1, 0, 0]]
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
        [UP_DOWN, np.array([[0.9, 0.1], [0.3, 0.7]])],
    ],
)
def test_a_frames_columns_are_matched_to_its_rows(frame):
    probs = cj.stationary(frame).probs
    np.testing.assert_allclose(probs, np.broadcast_to([0.75, 0.25], probs.shape), rtol=1e-6)


def test_a_start_is_matched_to_the_states():
    start = pd.Series({"ill": 0.5, "dead": 0.0, "well": 0.5})
    np.testing.assert_allclose(cj.stationary(ILLNESS, initial=start).probs, [0, 0.625, 0.375])
    counts = pd.Series([2, 2, 2, 0]).value_counts().reindex([2, 0, 1], fill_value=0)
    got = cj.stationary(np.zeros((3, 3)), initial=counts).probs
    np.testing.assert_allclose(got, [0.25, 0, 0.75])
    paths = cj.sample_paths(ILLNESS, key=jax.random.key(0), length=1, initial=start * [1, 0, 0])
    assert paths.states.tolist() == [1]


def test_targets_can_be_labels_or_labelled_masks():
    chances = cj.absorption_probabilities(ILLNESS, targets=["dead", "ill"]).probs
    np.testing.assert_allclose(chances[0], [0.75, 0.25], rtol=1e-6)
    mask = pd.Series({"dead": True, "ill": True, "well": False})
    np.testing.assert_allclose(cj.hitting_times(ILLNESS, targets=mask).times, [0.25, 0, 0])
    with pytest.raises(ValueError, match="names 'gone'"):
        cj.hitting_times(ILLNESS, targets="gone")


def test_a_number_that_may_be_a_label_or_a_position_is_refused():
    rates = pd.DataFrame(CYCLE, [1, 2, 3], [1, 2, 3])
    for targets in 3, "3":
        np.testing.assert_allclose(cj.hitting_times(rates, targets=targets).times, [0.75, 0.25, 0])
    for solve in (call := lambda x: cj.hitting_times(rates, targets=x)), jax.jit(call):
        with pytest.raises(ValueError, match=r"labels .* or their positions"):
            solve(2)


def test_targets_of_0_and_1_for_each_state_are_a_mask():
    for mask in np.array([0, 0, 1]), jax.nn.one_hot(2, 3):
        np.testing.assert_allclose(cj.hitting_times(CYCLE, targets=mask).times, [0.75, 0.25, 0])
    chances = cj.absorption_probabilities(ILLNESS, targets=np.array([[0, 0, 1], [0, 1, 0]])).probs
    np.testing.assert_allclose(chances[0], [0.75, 0.25], rtol=1e-6)
    with pytest.raises(ValueError, match=r"booleans of shape \[..., k, 3\]"):
        cj.absorption_probabilities(CYCLE, targets=np.array([0, 0, 1]))
    with pytest.raises(ValueError, match="may list states or be a mask"):
        jax.jit(lambda mask: cj.hitting_times(CYCLE, targets=mask))(np.array([0, 0, 1]))
    with pytest.raises(ValueError, match="may list states or be a mask"):
        cj.hitting_times([[0, 1], [1, 0]], targets=[0, 1])


def test_labels_that_are_not_the_states_are_refused():
    with pytest.raises(ValueError, match=r"lacks \['down'\] and has \['off'\]"):
        cj.stationary(UP_DOWN.rename(columns={"down": "off"}))
    with pytest.raises(ValueError, match="labels of the columns of rates are not"):
        cj.stationary(UP_DOWN.add_prefix("to_"))
    for rates in ILLNESS, CYCLE:
        with pytest.raises(ValueError, match="labels of initial are not the states"):
            cj.transient(rates, initial=pd.Series(1, ["well", "ill", "?"]), times=1)


def test_series_of_edges_and_of_times_are_matched_by_label():
    ends = pd.DataFrame({"source": [0, 1], "target": [1, 0]}, ["a", "b"])
    edges = cj.EdgeList(ends.source, ends.target, pd.Series({"b": 3, "a": 1}))
    assert edges.values.tolist() == [1, 3]
    starts = pd.DataFrame(np.eye(2), ["a", "b"])
    with pytest.raises(ValueError, match="rows of times cannot be matched"):
        cj.transient(edges, initial=starts, times=pd.Series({"b": 1, "c": 2}))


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


def test_a_generator_in_half_precision_does_not_leak():
    rates = np.random.default_rng(0).exponential(size=(200, 3, 3)) * (1 - np.eye(3))
    generators = jax.numpy.asarray(rates - rates.sum(2, keepdims=True) * np.eye(3), "bfloat16")
    assert (cj.stationary(generators).status == cj.Status.OK).all()
    assert (cj.stationary(generators.mT).status == cj.Status.INVALID_INPUT).mean() > 0.98
