"""Frames, series, masked arrays and whole floats, as people bring them."""

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import ctmc_jax as cj
from ctmc_jax import nn

COVERAGE = cj.Coverage([["cat", "dog", "fox"], ["dog", "fox", "owl"]])
PAPER = np.array([7, 1, 2, 2]) / 12
PETS = pd.DataFrame([[0.2, 0.7, 0.1]] * 2, columns=["fox", "cat", "dog"])
WILD = pd.DataFrame([[0.4, 0.4, 0.2]] * 2, columns=["owl", "fox", "dog"])
ARRAYS = [np.array([[0.7, 0.1, 0.2]] * 2), np.array([[0.2, 0.4, 0.4]] * 2)]

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    "probs",
    [
        [PETS, WILD],
        [PETS, ARRAYS[1]],
        [PETS.iloc[0], WILD],
        [pd.DataFrame(array) for array in ARRAYS],
        pd.concat([PETS, WILD], axis=1),
        pd.concat([PETS, WILD], axis=1, keys=["pets", "wild"]),
        pd.DataFrame(np.hstack(ARRAYS)),
        [PETS.rename(columns=str.title), WILD.rename(columns=" {}".format)],
        [pd.DataFrame(array, columns=["0", "1", "2"]) for array in ARRAYS],
    ],
    ids=[
        "frames",
        "mixed",
        "series",
        "unlabelled",
        "joined",
        "keyed",
        "joined, unlabelled",
        "other case",
        "saved numbers",
    ],
)
def test_columns_in_any_order_give_the_papers_answer(probs):
    np.testing.assert_allclose(cj.combine(COVERAGE, probs=probs).probs, [PAPER] * 2, rtol=1e-5)


def test_a_lone_frame_its_mask_its_bias_and_a_start_are_aligned():
    coverage, frame = cj.Coverage([["a", "b"]]), pd.DataFrame([[0.75, 0.25]], columns=["b", "a"])
    np.testing.assert_allclose(cj.combine(coverage, probs=frame).probs, [[0.25, 0.75]], rtol=1e-6)
    options = {"covered": frame > 0.5, "bias": [pd.Series({"b": 0, "a": np.nan})]}
    np.testing.assert_allclose(cj.combine(coverage, logits=frame, **options).probs, [[0, 1]])
    apart = cj.combine(cj.Coverage([["a"], ["b"]]), logits=[[0], [0]], initial=frame.iloc[0])
    np.testing.assert_allclose(apart.probs, [0.25, 0.75], rtol=1e-6)


def test_every_function_reads_frames_as_it_reads_ordered_arrays():
    def answers(probs, bias):
        labels = [0, 2]
        fitted = cj.fit(COVERAGE, labels, probs=probs, bias=bias, regularisation=1)
        compared = cj.compare(COVERAGE, labels, probs=probs, rules=["ctmc"], resamples=1)
        return [
            cj.generator(COVERAGE, probs=probs),
            cj.explain(COVERAGE, probs=probs).contributions,
            cj.reliability(COVERAGE, labels, probs=probs),
            compared.scores["ctmc"].log_loss,
            fitted.bias,
            fitted.combine(probs=probs, bias=bias).probs,
        ]

    got = answers([PETS, WILD], [PETS.iloc[0], WILD.iloc[0]])
    for mine, expected in zip(got, answers(ARRAYS, [x[0] for x in ARRAYS]), strict=True):
        np.testing.assert_array_equal(mine, expected)


@pytest.mark.parametrize(
    "columns",
    [["dog", "cat", "wolf"], ["p_fox", "p_dog", "p_cat"], ["cat", "cat", "dog"], [2, 0, 1]],
)
def test_columns_that_are_not_the_classes_are_refused(columns):
    frame = pd.DataFrame(ARRAYS[0], columns=columns)
    for probs in [frame, WILD], pd.concat([frame, WILD], axis=1):
        with pytest.raises(ValueError, match=r"not the classes of classifier 0.*lacks.*to_numpy"):
            cj.combine(COVERAGE, probs=probs)


@pytest.mark.parametrize("columns", [[True, False], ["True", "False"], ["1.0", "0.0"]])
def test_boolean_classes_are_matched(columns):
    frame = pd.DataFrame([[0.75, 0.25]], columns=columns)
    result = cj.combine(cj.Coverage([[False, True]]), probs=frame)
    np.testing.assert_allclose(result.probs, [[0.25, 0.75]], rtol=1e-6)
    assert cj.score(result, [True]).top1_error == 0


def test_default_numbers_that_may_be_the_classes_are_refused():
    with pytest.raises(ValueError, match="in another order"):
        cj.combine(cj.Coverage([[1, 0]]), probs=pd.DataFrame([[0.75, 0.25]]))


def test_an_option_for_each_classifier_is_matched_by_number_or_refused():
    got = cj.combine(COVERAGE, probs=ARRAYS, weights=pd.Series({1: 0.0, 0: 1.0})).probs
    np.testing.assert_allclose(got[0], [0.7, 0.1, 0.2, 0], rtol=1e-6)
    for name in "weights", "log_weights", "temperature":
        with pytest.raises(ValueError, match=f"labels of {name} are not the classifiers' numbers"):
            cj.combine(COVERAGE, probs=ARRAYS, **{name: pd.Series({"wild": 1, "pets": 2})})


# Each row is a restriction of one distribution, so merging gives that back: a cat, and an owl.
TRUTH = pd.DataFrame([PAPER, PAPER[::-1]], ["u", "v"], COVERAGE.classes)
UV, VU = (
    TRUTH[list(domain)].pipe(lambda x: x.div(x.sum(axis=1), axis=0)) for domain in COVERAGE.domains
)
VU = VU[::-1]


def test_rows_are_matched_by_label():
    result = cj.combine(COVERAGE, probs=[UV, VU])
    np.testing.assert_allclose(result.probs, TRUTH, rtol=1e-5)
    weights = pd.DataFrame([[1.0, 1.0], [1.0, 0.0]], ["v", "u"])
    weighted = cj.combine(COVERAGE, probs=[UV, VU], weights=weights).probs
    np.testing.assert_allclose(weighted, [[0.7, 0.1, 0.2, 0], TRUTH.loc["v"]], rtol=1e-5)
    choices = [pd.Series({"u": "cat", "v": "dog"}), pd.Series({"v": "dog", "u": "owl"})]
    votes = cj.combine(COVERAGE, choices=choices, rule="vote").probs
    np.testing.assert_allclose(votes, [[0.5, 0, 0, 0.5], [0, 1, 0, 0]])


def test_every_function_matches_labels_to_rows():
    labels, probs, loss = pd.Series({"v": "owl", "u": "cat"}), [UV, VU], -np.log(7 / 12)
    fitted = cj.fit(COVERAGE, labels, probs=probs)
    compared = cj.compare(COVERAGE, labels, probs=probs, rules=["ctmc"], resamples=1)
    result = cj.explain(COVERAGE, probs=probs).result
    losses = [
        fitted.plain_log_loss,
        compared.scores["ctmc"].log_loss,
        cj.score(result, labels).log_loss,
        nn.cross_entropy(result, labels),
        nn.cross_entropy(
            result, pd.get_dummies(labels).reindex(columns=TRUTH.columns[::-1], fill_value=False)
        ),
        nn.cross_entropy(np.log(TRUTH), labels),
    ]
    np.testing.assert_allclose(losses, loss, rtol=1e-5)
    assert cj.score(fitted.combine(probs=probs), labels).top1_error == 0
    assert cj.reliability(COVERAGE, labels, probs=probs).tolist() == [1, 1]
    where = pd.Series({"v": False, "u": True})
    assert cj.score(cj.combine(COVERAGE, probs=probs), ["cat"] * 2, where=where).top1_error == 0


def test_encoded_labels_keep_their_rows():
    labels, probs = pd.Series({"v": "owl", "u": "cat"}), [UV, VU]
    result, encoded = cj.combine(COVERAGE, probs=probs), COVERAGE.encode(labels)
    assert cj.score(result, encoded).top1_error == 0
    assert nn.cross_entropy(result, encoded) == pytest.approx(-np.log(7 / 12), rel=1e-5)
    assert cj.reliability(COVERAGE, encoded, probs=probs).tolist() == [1, 1]
    picks = [pd.Series({"u": "cat", "v": "dog"}), pd.Series({"v": "dog", "u": "owl"})]
    choices = [COVERAGE.encode(own, k) for k, own in enumerate(picks)]
    assert cj.combine(COVERAGE, choices=choices, rule="vote").probs[1, 1] == 1
    # It is still an array, in the order of the series.
    assert jax.jit(lambda y: y)(encoded).tolist() == [3, 0]
    assert isinstance((encoded == 3).mean(), float)
    assert cj.score(result, encoded[::-1]).top1_error == 0


@pytest.mark.parametrize("rebuilt", [jax.device_get, jax.jit(lambda x: x)])
def test_a_result_that_lost_its_row_labels_refuses_labelled_rows(rebuilt):
    labels = pd.Series({"v": "owl", "u": "cat"})
    result = rebuilt(cj.combine(COVERAGE, probs=[UV, VU]))
    for measure in cj.score, nn.cross_entropy:
        for given in labels, COVERAGE.encode(labels):
            with pytest.raises(ValueError, match="the result has lost its own"):
                measure(result, given)
    assert cj.score(result, np.asarray(labels[UV.index])).top1_error == 0


def test_default_row_numbers_are_no_labels():
    labels = pd.Series(["cat", "owl"], [17, 0])  # as train_test_split leaves them
    result = cj.combine(COVERAGE, probs=[x.reset_index(drop=True) for x in (UV, VU[::-1])])
    assert cj.score(result, labels).top1_error == 0
    with pytest.raises(ValueError, match="default numbers"):
        cj.score(result, labels.set_axis([1, 0]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"probs": [UV, VU.set_axis(["v", "w"])]}, r"only probs\[1\] has \['w'\]"),
        ({"probs": [UV, VU[:1]]}, r"only probs\[0\] has \['u'\]"),
        ({"probs": [UV[:1], WILD]}, "one labelled row"),
        ({"probs": [UV[:1], ARRAYS[1]]}, "one labelled row"),
        ({"probs": [UV.iloc[[0, 1, 1]], VU.iloc[[0, 1, 1]]]}, "a label repeats"),
        ({"probs": [PETS, WILD[::-1]]}, "default numbers"),
        ({"probs": [PETS, WILD.set_axis([1, 2])]}, "default numbers"),
        ({"probs": [UV, ARRAYS[1]], "weights": pd.DataFrame(1, ["v", "u"], [0, 1])}, "two orders"),
        ({"probs": [UV, VU], "covered": np.ones((2, 6), bool)}, "covered has none"),
        ({"probs": [PETS, ARRAYS[1]], "bias": np.zeros(6)}, r"probs\[0\] was reordered.*bias has"),
    ],
)
def test_what_cannot_be_matched_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        cj.combine(COVERAGE, **arguments)


def test_a_bias_needs_no_labels_beside_a_frame_that_is_in_order():
    jax.eval_shape(lambda: cj.combine(COVERAGE, probs=[UV, VU], bias=np.zeros(6)))


def test_outputs_do_not_broadcast_to_more_rows_than_any_has():
    picks = np.zeros(4, int)
    with pytest.raises(ValueError, match=r"broadcast to \(4, 4\).*choices\[2\] has \(4, 1\)"):
        cj.combine(cj.Coverage.one_vs_one(3), choices=[picks, picks, picks[:, None]])


def test_choices_that_are_numbered_classes_are_refused():
    with pytest.raises(ValueError, match=r"holds 2, which is a class.*classifier=1"):
        cj.combine(cj.Coverage([[0, 1], [1, 2]]), choices=[[0, 1], [1, 2]])


def test_a_masked_output_is_not_covered():
    coverage = cj.Coverage([[0, 1, 2], [1, 2, 3], [0, 3]])
    logits = np.log([0.6, 0.3, 0.1, 0.2, 0.5, 0.3, 0.25, 0.75])
    masked = np.ma.array(logits, mask=np.arange(8) == 1)
    for given in masked, [masked[:3], list(logits[3:6]), logits[6:]]:
        got = cj.combine(coverage, logits=given).probs
        np.testing.assert_allclose(got, [0.3004770, 0.1399046, 0.2114467, 0.3481717], atol=1e-6)
    both = {"logits": np.ma.array(logits, mask=np.arange(8) == 6), "covered": np.arange(8) != 7}
    expected = [0.5121951, 0.1768293, 0.1646341, 0.1463415]
    np.testing.assert_allclose(cj.combine(coverage, **both).probs, expected, atol=1e-6)
    assert cj.fit(coverage, 0, **both).plain_log_loss == pytest.approx(-np.log(expected[0]), 1e-5)


def test_a_classifier_whose_choice_is_masked_abstains():
    choices = np.ma.array([[0, 2], [0, 2]], mask=[[0, 0], [1, 0]])
    result = cj.combine(COVERAGE, choices=choices, rule="vote")
    np.testing.assert_array_equal(result.probs, [[0.5, 0, 0, 0.5], [0, 0, 0, 1]])


@pytest.mark.parametrize(
    "call",
    [
        lambda masked: cj.combine(COVERAGE, probs=ARRAYS, weights=masked),
        lambda masked: cj.reliability(COVERAGE, masked, probs=ARRAYS),
        lambda masked: cj.score(cj.combine(COVERAGE, probs=ARRAYS), [0, 1], where=masked > 0),
        lambda masked: cj.Coverage([[0, 1]]).encode(masked),
        lambda masked: COVERAGE.decode(masked),
    ],
)
def test_a_mask_is_refused_where_it_has_no_meaning(call):
    with pytest.raises(TypeError, match="masked array"):
        call(np.ma.array([1, 1], mask=[0, 1]))


def test_whole_floats_are_classes_and_labels():
    coverage = cj.Coverage([[0.0, 1.0], np.array([1.0, 2.0])])
    assert repr(coverage.domains) == "((0, 1), (1, 2))"
    assert coverage.encode(np.array([2.0, 0.0])).tolist() == coverage.decode([2.0, 0.0]) == [2, 0]
    result = cj.combine(COVERAGE, probs=ARRAYS)
    assert cj.score(result, np.array([0.0, 3.0])).top1_error == 0.5
    with pytest.raises(TypeError, match=r"holds 0\.5"):
        cj.Coverage([[0.5, 1.0]])
    with pytest.raises(TypeError, match="labels must be integer"):
        cj.score(result, [0.5, 1.0])


def test_a_list_of_series_is_read_as_labelled_rows():
    rows = [[frame.iloc[0], frame.iloc[1]] for frame in (PETS, WILD)]
    np.testing.assert_allclose(cj.combine(COVERAGE, probs=rows).probs, [PAPER] * 2, rtol=1e-5)


def test_an_arrow_array_has_no_labels():
    probs = [pa.array(array[0]) for array in ARRAYS]
    np.testing.assert_allclose(cj.combine(COVERAGE, probs=probs).probs, PAPER, rtol=1e-5)


@pytest.mark.parametrize(
    "frame",
    [pa.table, lambda columns: pd.DataFrame(columns, dtype="Float64")],
    ids=["arrow", "nullable"],
)
def test_other_kinds_of_frame_are_matched_by_their_labels(frame):
    coverage = cj.Coverage([["cat", "dog", "fox"], ["dog", "fox", "owl"]])
    pets = frame({"fox": [0.2], "dog": [0.1], "cat": [0.7]})
    wild = frame({"dog": [0.2], "fox": [0.4], "owl": [0.4]})
    result = cj.combine(coverage, probs=[pets, wild])
    np.testing.assert_allclose(result.probs, np.array([[7, 1, 2, 2]]) / 12, rtol=1e-6)
    with pytest.raises(ValueError, match="lacks"):
        cj.combine(coverage, probs=[wild, pets])
    rates = frame({"a": [0.0, 3.0], "b": [1.0, 0.0]})
    np.testing.assert_allclose(cj.stationary(rates).probs, [0.75, 0.25], rtol=1e-6)


class DataArray:
    """As much of xarray's as tells it from an array."""

    def __init__(self, values, **coordinates):
        self._values, self._coordinates = np.asarray(values), coordinates

    @property
    def indexes(self):
        return self._coordinates

    def __array__(self, dtype=None, copy=None):
        return self._values


def test_coordinates_are_never_read_by_position():
    result, labels = cj.combine(COVERAGE, probs=ARRAYS), DataArray([0, 1], row=["v", "u"])
    for call in (
        lambda: cj.combine(COVERAGE, probs=[DataArray(PETS, label=PETS.columns), WILD]),
        lambda: cj.score(result, labels),
        lambda: nn.cross_entropy(result, labels),
        lambda: cj.stationary(DataArray(1 - np.eye(2), to=["b", "a"])),
    ):
        with pytest.raises(TypeError, match=r"coordinates would be lost.*to_pandas"):
            call()
    bare = cj.combine(COVERAGE, probs=list(map(DataArray, ARRAYS)))
    np.testing.assert_allclose(bare.probs[0], PAPER, rtol=1e-6)
