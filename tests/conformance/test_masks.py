"""Finite masks, such as −1e9, and any other finite logarithm that float32 holds."""

import jax
import numpy as np
import precise
import pytest
from scipy.special import softmax

import ctmc_jax as cj

MASKS = np.float32([-1e4, -1e8, -1e9, -1e17, -1e30, np.finfo(np.float32).min])
PAIRS, TRIPLES = cj.Coverage([[0, 1], [1, 2]]), cj.Coverage([[0, 1, 2], [2, 3, 4]])
RULES = [
    "ctmc",
    "trace",
    "vote",
    "mean",
    "m-mean",
    "prod",
    "m-prod",
    "cross-entropy",
    "least-squares",
]


def with_masks(values):
    """A row for each mask, which takes the place of each `None`."""
    values = np.array(values, float)
    return np.where(np.isnan(values), MASKS.reshape(-1, *[1] * values.ndim), values).astype("f")


def assert_answer(result, probs):
    np.testing.assert_allclose(result.probs, np.tile(probs, (len(MASKS), 1)), atol=2e-6)
    assert np.isfinite(result.log_probs).all()


@pytest.mark.parametrize("name", ["logits", pytest.param("bias", marks=pytest.mark.long_program)])
def test_a_mask_on_the_only_link_drains_the_classes_behind_it(name):
    result = cj.combine(PAIRS, **{"logits": np.zeros(4)} | {name: with_masks([0, 0, None, 0])})
    assert_answer(result.check(), [0, 0, 1])
    np.testing.assert_allclose(result.log_probs[:, 0], MASKS, rtol=1e-3)


def test_overconfident_shifted_and_masked_logits():
    logits = [[0, -120, -121, 0], [10000, 10001, -10000, -9998], *with_masks([0, 0, 0, None])[2:]]
    result = jax.device_get(cj.combine(PAIRS, logits=np.float32(logits)).check())
    expected = [[0.268941, 0, 0.731059], softmax([0, 1, 3]), *[[0.5, 0.5, 0]] * 4]
    np.testing.assert_allclose(result.probs, expected, atol=1e-6)
    assert result.log_probs[0, 1] == pytest.approx(-121.3133, abs=1e-4)
    assert result.log_probs[2, 2] == pytest.approx(-1e9, rel=1e-5)


@pytest.mark.long_program
def test_a_link_that_both_sides_mask_is_solved_with_its_derivatives_or_is_flagged():
    def first(logits):
        return cj.combine(TRIPLES, logits=logits).probs[0]

    logits, along = with_masks([2, 0, None, None, 1, -1]), np.eye(6, dtype="f")[0]
    result = jax.device_get(cj.combine(TRIPLES, logits=logits))
    second = jax.jit(jax.vmap(lambda z: jax.jvp(jax.grad(first), [z], [along])[1][0]))
    curvature, ok = np.asarray(second(logits)), result.status == cj.Status.OK
    assert ok[0] and not ok[-1] and (result.status[~ok] == cj.Status.NOT_UNIQUE).all()
    expected = [0.643914, 0.087144, 0, 0.236883, 0.032059]
    np.testing.assert_allclose(result.probs[ok], np.tile(expected, (ok.sum(), 1)), atol=2e-6)
    np.testing.assert_allclose(curvature[ok], -0.0660, atol=1e-4)
    unlinked = cj.combine(TRIPLES, logits=np.where(logits < -10, -np.inf, logits))
    np.testing.assert_allclose(result.probs[~ok], np.asarray(unlinked.probs)[~ok], atol=1e-6)


@pytest.mark.long_program
def test_a_masked_weight_is_tiny_or_switches_its_classifier_off():
    result = cj.combine(PAIRS, logits=np.arange(4.0), log_weights=with_masks([0, None])).check()
    tiny, off = np.exp([0, 1, 2]), np.exp([0, 1, -np.inf])
    np.testing.assert_allclose(result.probs[0], tiny / tiny.sum(), atol=2e-6)
    np.testing.assert_allclose(result.probs[1:], np.tile(off / off.sum(), (5, 1)), atol=2e-6)
    assert np.isfinite(result.log_probs).all()


def test_masked_log_rates_leave_an_absorbing_state():
    log_rates = with_masks([[0, 0, None], [0, 0, 0], [None, None, 0]])
    assert_answer(cj.stationary(log_rates=log_rates).check(), [0, 0, 1])


@pytest.mark.long_program
def test_a_chain_of_nothing_but_masks_keeps_its_shape_and_its_unit_of_time():
    log_rates = with_masks([[0, None, None], [-np.inf, 0, None], [None, -np.inf, 0]])
    assert_answer(cj.stationary(log_rates=log_rates).check(), [0.25, 0.25, 0.5])
    times = cj.hitting_times(log_rates=log_rates, targets=2).check()
    np.testing.assert_allclose(times.log_times[:, 1], -MASKS, rtol=1e-6)
    assert times.times.tolist() == [[np.inf, np.inf, 0]] * len(MASKS)
    chances = cj.absorption_probabilities(log_rates=log_rates, targets=[1, 2]).check()
    np.testing.assert_allclose(chances.probs[:, 0], 0.5, rtol=1e-6)


def anywhere_in_float32(rng, *shape):
    """Ordinary numbers, and in most rows some of any size and either sign."""
    sizes = 10 ** rng.uniform(0, 38.5, (shape[0], 3))
    vast = np.take_along_axis(sizes, rng.integers(3, size=shape), 1)
    vast *= np.where(rng.random(shape) < 0.1, 1, -1)
    share = rng.choice([0, 0.1, 0.3, 1], (shape[0], 1))
    return np.where(rng.random(shape) < share, vast, rng.normal(0, 3, shape)).astype("f")


@pytest.mark.long_program
@pytest.mark.parametrize("rule", RULES)
def test_any_finite_input_gives_a_distribution_with_finite_logarithms_and_gradients(rule):
    rng, coverage = np.random.default_rng(0), cj.Coverage.ring(8, 4, 4)
    widths = {"logits": 16, "bias": 16, "log_weights": 4}
    given = {name: anywhere_in_float32(rng, 600, width) for name, width in widths.items()}

    def loss(given):
        result = cj.combine(coverage, rule=rule, **given)
        return result.probs[:, 0].sum(), result

    gradients, result = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(given))
    assert (result.status != cj.Status.INVALID_INPUT).all()
    np.testing.assert_allclose(result.probs.sum(1), 1, atol=1e-5)
    np.testing.assert_allclose(np.exp(result.log_probs), result.probs, atol=1e-5)
    assert rule in ("trace", "vote") or np.isfinite(result.log_probs).all()
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


def test_a_row_that_is_ok_is_right_over_the_whole_range_of_float32():
    logits = anywhere_in_float32(np.random.default_rng(1), 300, 6)
    result = jax.device_get(cj.combine(TRIPLES, logits=logits))
    ok = result.status == cj.Status.OK
    assert 0.5 < ok.mean() < 1
    for row, probs in zip(logits[ok], result.probs[ok], strict=True):
        odds = [
            precise.exp(precise.exact(own) - precise.exact(own.max())) for own in row.reshape(2, 3)
        ]
        # With one linking class, the two classifiers agree on one distribution.
        exact = np.r_[odds[0] * odds[1][0], odds[1][1:] * odds[0][2]]
        np.testing.assert_allclose(probs, np.asarray(exact / exact.sum(), float), atol=1e-4)
