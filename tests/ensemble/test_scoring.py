import dataclasses

import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from sklearn import metrics

import ctmc_jax as cj

ROWS, CLASSES = 200, 8
COVERAGE = cj.Coverage([[3, 0, 1, 2], [2, 3, 4, 5, 6], [7, 6, 0]])


@pytest.fixture(autouse=True)
def strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


def result_of(log_probs):
    """A result made without `combine`. A row of NaN is invalid."""
    log_probs = np.float32(log_probs)
    invalid = np.isnan(log_probs).any(-1)
    return cj.Combination(
        probs=np.exp(log_probs),
        log_probs=log_probs,
        prediction=np.int32(np.where(invalid, -1, log_probs.argmax(-1))),
        relevance=np.ones((*invalid.shape, 1), np.float32),
        status=np.int32(np.where(invalid, cj.Status.INVALID_INPUT, cj.Status.OK)),
    )


def sample():
    rng = np.random.default_rng(0)
    labels = rng.choice(CLASSES, ROWS, p=softmax(np.arange(CLASSES) / 3))
    logits = 2 * rng.normal(size=(ROWS, CLASSES)) + 2 * np.eye(CLASSES)[labels]
    return log_softmax(logits, -1), labels


def expected_scores(log_probs, labels):
    probs, classes = np.exp(log_probs), range(CLASSES)
    right, confidence = probs.argmax(1) == labels, probs.max(1)
    edges = np.linspace(0, 1, 16)
    gaps = np.histogram(confidence, edges, weights=right - confidence)[0]
    return (
        metrics.zero_one_loss(labels, probs.argmax(1)),
        1 - metrics.top_k_accuracy_score(labels, probs, k=5, labels=classes),
        metrics.f1_score(labels, probs.argmax(1), average="macro"),
        metrics.log_loss(labels, probs, labels=classes),
        np.abs(gaps).sum() / len(labels),
    )


def assert_scores(scores, expected):
    np.testing.assert_allclose(dataclasses.astuple(scores), expected, rtol=1e-5)


def test_scores_match_scikit_learn_with_and_without_jit():
    log_probs, labels = sample()
    for score in (cj.score, jax.jit(cj.score)):
        assert_scores(score(result_of(log_probs), labels), expected_scores(log_probs, labels))


def test_rows_that_are_masked_or_unlabelled_are_left_out():
    log_probs, labels = sample()
    kept = labels >= 2
    log_probs[kept, :2] = -np.inf  # so classes 0 and 1 occur nowhere, and have no F1
    log_probs = log_softmax(log_probs, -1)
    expected = expected_scores(log_probs[kept], labels[kept])
    log_probs[~kept] = np.nan
    assert_scores(cj.score(result_of(log_probs), labels, where=kept), expected)
    assert_scores(cj.score(result_of(log_probs), np.where(kept, labels, -1)), expected)
    assert_scores(cj.score(result_of(log_probs), np.full(ROWS, -1)), [np.nan] * 5)


@pytest.mark.four_devices
def test_a_sharded_batch_of_several_axes_is_scored_as_one_set_of_rows():
    log_probs, labels = sample()
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Explicit,))
    result = result_of(log_probs.reshape(25, 8, CLASSES))
    result = jax.device_put(result, jax.NamedSharding(mesh, jax.P(None, "rows")))
    with jax.set_mesh(mesh):
        scores = cj.score(result, labels.reshape(25, 8))
    assert_scores(jax.device_get(scores), expected_scores(log_probs, labels))


def test_ties_go_to_the_smaller_index():
    labels = np.arange(ROWS) % CLASSES
    scores = cj.score(result_of(np.full((ROWS, CLASSES), -np.log(CLASSES))), labels)
    assert (scores.top1_error, scores.top5_error) == pytest.approx((7 / 8, 3 / 8))
    scores = cj.score(result_of(np.full((ROWS, CLASSES), -np.log(CLASSES))), np.full(ROWS, 4))
    assert (scores.top1_error, scores.top5_error) == (1, 0)


def test_log_loss_is_never_clipped_and_rank_survives_underflow():
    log_probs = np.tile([0, -900, -800, -700, -600, -500, -400, -np.inf], (ROWS, 1))
    scores = cj.score(result_of(log_probs), np.full(ROWS, 6))
    assert (scores.log_loss, scores.top5_error) == pytest.approx((400, 0))
    assert cj.score(result_of(log_probs), np.full(ROWS, 7)).log_loss == np.inf


def test_an_invalid_row_is_wrong():
    log_probs = np.tile(np.log([0.65, *[0.05] * 7]), (ROWS, 1))
    log_probs[:50] = np.nan
    f1 = 2 * 150 / (200 + 150)
    assert_scores(
        cj.score(result_of(log_probs), np.zeros(ROWS, int)), (0.25, 0.25, f1, np.inf, 0.35)
    )


def test_bad_labels_are_refused_or_under_jit_give_nan():
    log_probs, labels = sample()
    result = result_of(log_probs)
    with pytest.raises(ValueError, match=r"holds 8.*0 to 7.*encode"):
        cj.score(result, labels + 1)
    assert_scores(jax.jit(cj.score)(result, labels + 1), [np.nan] * 5)
    with pytest.raises(TypeError, match="encode"):
        cj.score(result, ["cat"] * ROWS)
    with pytest.raises(ValueError, match=r"shape \(200, 1\).*\(200,\)"):
        cj.score(result, labels[:, None])
    with pytest.raises(TypeError, match="where must be boolean"):
        cj.score(result, labels, where=np.ones(ROWS))
    with pytest.raises(TypeError, match="Combination"):
        cj.score(result.probs, labels)


def own_f1(labels, predictions, domain, average="macro"):
    rows = np.isin(labels, domain)
    present = np.intersect1d(domain, [*labels[rows], *predictions[rows]])
    return metrics.f1_score(labels[rows], predictions[rows], labels=present, average=average)


def specialists():
    log_probs, labels = sample()
    logits = [log_probs[:, domain] for domain in COVERAGE.domains]
    picks = [
        np.take(domain, z.argmax(1)) for domain, z in zip(COVERAGE.domains, logits, strict=True)
    ]
    return logits, picks, labels


@pytest.mark.parametrize(
    ("kind", "average"), [("logits", "macro"), ("probs", "weighted"), ("choices", "micro")]
)
def test_reliability_is_scikit_learns_f1_on_each_classifiers_own_rows(kind, average):
    logits, picks, labels = specialists()
    convert = {
        "logits": np.array,
        "probs": lambda z: softmax(z, 1),
        "choices": lambda z: z.argmax(1),
    }
    outputs = {kind: [convert[kind](z) for z in logits]}
    expected = [
        own_f1(labels, *pair, average) for pair in zip(picks, COVERAGE.domains, strict=True)
    ]
    got = cj.reliability(COVERAGE, labels, **outputs, average=average)
    np.testing.assert_allclose(got, expected, rtol=1e-5)


def test_reliability_counts_nan_as_wrong_unless_it_is_masked():
    logits, picks, labels = specialists()
    logits[1][:80], picks[1][:80] = np.nan, -1
    expected = [own_f1(labels, *pair) for pair in zip(picks, COVERAGE.domains, strict=True)]
    np.testing.assert_allclose(cj.reliability(COVERAGE, labels, logits=logits), expected, rtol=1e-5)

    where = np.ones((ROWS, 3), bool)
    where[:80, 1] = where[:, 2] = False
    expected[1:] = own_f1(labels[80:], picks[1][80:], COVERAGE.domains[1]), 0
    got = jax.jit(cj.reliability)(COVERAGE, labels, logits=logits, where=where)
    np.testing.assert_allclose(got, expected, rtol=1e-5)


def test_reliability_breaks_a_tie_by_class_index_and_not_by_column():
    logits = [np.zeros((ROWS, len(domain))) for domain in COVERAGE.domains]
    got = cj.reliability(COVERAGE, np.zeros(ROWS, int), logits=logits)
    np.testing.assert_array_equal(got, [1, 0, 1])


def test_an_unknown_average_is_refused():
    with pytest.raises(ValueError, match="Unknown average 'binary'"):
        cj.reliability(COVERAGE, [0], choices=np.zeros((1, 3), int), average="binary")
