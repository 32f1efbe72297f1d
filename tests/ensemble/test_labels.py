"""Labels mean what the user meant: names, numbers, indices, and classes that nobody knows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import ctmc_jax as cj
from ctmc_jax import nn

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PROBS = np.array([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8], [0.8, 0.1, 0.1]])
NAMES = ["cat", "dog", "fox"]


def merged(classes, probs=PROBS):
    """A coverage, and a result that predicts its classes 0, 1, 2 and 0."""
    coverage = cj.Coverage([classes], classes)
    status, logs = np.zeros(len(probs), np.int32), np.log(probs, dtype=np.float32)
    picks = probs.argmax(-1).astype(np.int32)
    return coverage, cj.Combination(np.exp(logs), logs, picks, status, status, coverage.classes)


@pytest.mark.parametrize(
    "domain",
    [
        {"owl": 1, "cat": 0},
        {1: "owl", 0: "cat"},
        {"1": "owl", "0": "cat"},
        {"owl": "1", "cat": "0"},
        pd.Series({"owl": 1, "cat": 0}),
        pd.Series(["cat", "owl"], [7, 3]),
    ],
)
def test_a_mapping_gives_the_order_of_the_columns(domain):
    assert cj.Coverage([domain]).domains == (("cat", "owl"),)


def test_a_mapping_of_numbers_is_read_only_if_it_has_one_meaning():
    assert cj.Coverage([{1: 5, 0: 7}, {5: 1, 7: 0}]).domains == ((7, 5), (7, 5))
    assert cj.Coverage([{"1": 0, "0": 1}]).domains == (("1", "0"),)
    with pytest.raises(ValueError, match="the two differ"):
        cj.Coverage([{0: 1, 1: 2, 2: 0}])
    with pytest.raises(ValueError, match="must number the columns 0 to 1"):
        cj.Coverage([{"cat": 1, "owl": 2}])
    with pytest.raises(ValueError, match="to_dict"):
        cj.Coverage([pd.Series({1: "owl", 0: "cat"})])


@pytest.mark.parametrize("form", [list, np.array, pd.Series, pd.Categorical])
def test_names_serve_as_labels(form):
    _, result = merged(NAMES)
    labels = form(["cat", "dog", "fox", "dog"])
    assert cj.score(result, labels).top1_error == 0.25
    assert nn.cross_entropy(result, labels) == pytest.approx(-np.log(0.8**3 * 0.1) / 4)


@pytest.mark.parametrize(
    ("classes", "labels"),
    [
        (NAMES, ["cat", "dog", "cat", None]),
        (NAMES, ["cat", "dog", "cat", np.nan]),
        (NAMES, pd.array(["cat", "dog", "cat", None], "string")),
        (NAMES, [0, 1, 0, -100]),
        ([1, 2, 3], [1, 3, 3, np.nan]),
        ([1, 2, 3], [1, 3, 3, -1]),
    ],
)
def test_a_missing_label_leaves_its_row_out(classes, labels):
    assert cj.score(merged(classes)[1], labels).top1_error == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("classes", "labels"),
    [(NAMES, [*NAMES, "emu"]), ([0, 1, 2], [0, 1, 2, 3]), ([1, 2, 3], [1, 2, 3, 0])],
)
def test_a_label_that_no_classifier_knows_is_wrong(classes, labels):
    coverage, result = merged(classes)
    for scores in cj.score(result, labels), jax.jit(cj.score)(result, coverage.encode(labels)):
        assert (scores.top1_error, scores.top5_error, scores.log_loss) == (0.25, 0.25, np.inf)
        assert scores.macro_f1 == pytest.approx((2 / 3 + 1 + 1 + 0) / 4)
    assert coverage.encode(labels, classifier=0).tolist() == [0, 1, 2, -1]
    assert nn.cross_entropy(result, coverage.encode(labels)) == pytest.approx(-np.log(0.8))


def test_every_function_takes_names_and_unknown_labels():
    coverage, labels = cj.Coverage([NAMES]), [*NAMES, "emu"]
    assert cj.score(cj.combine(coverage, probs=PROBS), labels).top1_error == 0.25
    compared = cj.compare(coverage, labels, probs=PROBS, rules=["ctmc"], resamples=1)
    assert (compared.rows, compared.scores["ctmc"].top1_error) == (4, 0.25)
    assert cj.reliability(coverage, labels, probs=PROBS) == 1
    fitted = cj.fit(coverage, labels, probs=PROBS)
    assert (fitted.rows, fitted.plain_log_loss) == (3, pytest.approx(-np.log(0.8)))


def test_a_misspelt_label_is_not_an_unknown_class():
    with pytest.raises(ValueError, match="'Dog ' is not one of the classes, but 'dog' is"):
        cj.score(merged(NAMES)[1], ["cat", "Dog ", "fox", "cat"])


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64, float])
def test_labels_of_plus_and_minus_one_are_not_indices(dtype):
    coverage, result = merged([-1, 1], np.tile([0.1, 0.9], (4, 1)))
    labels = np.array([-1, -1, -1, 1], dtype)
    with pytest.raises(ValueError, match=r"the two differ.*coverage\.encode"):
        cj.score(result, labels)
    with pytest.raises(ValueError, match="the two differ"):
        jax.jit(nn.cross_entropy)(result, labels)
    assert jax.jit(cj.score)(result, coverage.encode(labels)).top1_error == 0.75


def test_labels_of_an_extended_coverage_are_not_indices():
    coverage = cj.Coverage([[0, 1, 4, 5]]).extend([[2, 3, 4]])
    probs = [[[0, 0, 1, 0], [0, 0, 1, 0]], [[0, 0, 1], [1, 0, 0]]]
    result = cj.combine(coverage, probs=probs)
    for call in (
        lambda y: cj.score(result, y),
        lambda y: jax.jit(cj.score)(result, np.array(y)),
        lambda y: jax.jit(nn.cross_entropy)(result, np.array(y, float)),
        lambda y: nn.cross_entropy(result, y),
        lambda y: cj.compare(coverage, y, probs=probs),
        lambda y: cj.fit(coverage, y, probs=probs),
        lambda y: cj.reliability(coverage, y, probs=probs),
    ):
        with pytest.raises(ValueError, match="the two differ"):
            call([4, 2])
    assert cj.score(result, coverage.encode([4, 2])).top1_error == 0


@pytest.mark.parametrize("classes", [[1, 2, 3], ["1", "2", "3"]])
def test_numbers_that_cannot_be_indices_are_classes(classes):
    _, result = merged(classes)
    assert cj.score(result, [1, 2, 3, 1]).top1_error == 0
    assert cj.score(result, pd.Series([1, 2, 2, 1]).astype(str)).top1_error == 0.25
    with pytest.raises(ValueError, match="the two differ"):
        cj.score(result, [1, 2, 2, 1])


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint8", "uint16", "Int16", "int32"])
def test_no_usual_dtype_makes_classes_indices(dtype):
    _, result = merged([1, 2, 3])
    labels = pd.Series([1, 2, 2, 1], dtype=dtype)
    with pytest.raises(ValueError, match="the two differ"):
        cj.score(result, labels)
    with pytest.raises(ValueError, match="the two differ"):
        jax.jit(cj.score)(result, np.array(labels, dtype.lower()))


def test_encoded_labels_serve_as_indices_elsewhere():
    coverage, result = merged([1, 2, 3])
    encoded, picked = coverage.encode([1, 2, 2, 1]), [0.8, 0.8, 0.1, 0.8]
    assert (result.prediction == encoded).tolist() == [True, True, False, True]
    for probs in (
        jnp.asarray(PROBS)[np.arange(4), encoded],
        (jax.nn.one_hot(encoded, 3) * PROBS).sum(1),
        np.exp(-optax.softmax_cross_entropy_with_integer_labels(result.log_probs, encoded)),
    ):
        np.testing.assert_allclose(probs, picked, rtol=1e-6)


def test_what_encode_returns_keeps_working(tmp_path):
    coverage, result = merged([2, 0, 1])
    encoded = coverage.encode([2, 0, 1, 0, 2])[:4]
    np.save(tmp_path / "y.npy", encoded)
    for labels in np.load(tmp_path / "y.npy"), jnp.asarray(encoded), pd.Series(encoded):
        assert cj.score(result, labels).top1_error == 0.25
    assert jax.jit(cj.score)(result, encoded).top1_error == 0.25
    assert cj.score(result, jnp.where(np.arange(4) < 3, encoded, -1)).top1_error == 0


def test_encoded_labels_train():
    coverage = cj.Coverage([[2, 0, 1]], [2, 0, 1])
    model = nn.Ensemble([nnx.Linear(3, 3, rngs=nnx.Rngs(0))], coverage)
    batch = np.eye(3), coverage.encode([0, 1, 2])

    def loss_fn(model, batch):
        return nn.cross_entropy(model(batch[0]), batch[1])

    nn.train(model, optax.sgd(5.0), loss_fn, lambda _: batch, steps=5)
    assert coverage.decode(model(np.eye(3)).prediction) == [0, 1, 2]


def test_indices_of_very_many_classes_keep_their_meaning():
    coverage, result = merged(range(1, 40_001), np.eye(2, 40_000, 39_998) + 1e-9)
    encoded = coverage.encode([39_999, 0])
    assert coverage.decode(encoded) == [39_999, None]
    assert cj.score(result, encoded).top1_error == 0.5


def test_a_result_keeps_its_classes_through_export():
    _, result = merged(NAMES)
    stored = jax.export.export(jax.jit(lambda x: x))(result).serialize()
    assert jax.export.deserialize(stored).call(result).classes == tuple(NAMES)


def test_a_target_of_minus_100_is_left_out():
    for result in merged(NAMES)[1], np.log(PROBS):
        loss = jax.jit(nn.cross_entropy)(result, np.array([0, 1, -100, -100]))
        assert loss == pytest.approx(-np.log(0.8))


def test_a_mask_may_hold_0_and_1():
    coverage, result = merged(NAMES)
    for measure in cj.score, jax.jit(cj.score):
        assert measure(result, np.zeros(4, int), where=np.array([1, 1, 0, 0])).top1_error == 0.5
    got = cj.combine(coverage, logits=np.log(PROBS[0]), covered=np.array([0, 1, 1]))
    np.testing.assert_allclose(got.probs, [0, 0.5, 0.5], rtol=1e-6)
    with pytest.raises(ValueError, match="mask of 0 and 1, but holds 2"):
        cj.score(result, [0] * 4, where=[0, 1, 2, 3])
