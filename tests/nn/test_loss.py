import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ctmc_jax as cj
from ctmc_jax import nn

COVERAGE = cj.Coverage([[0, 1, 2], [1, 2, 3]])
# The paper's example, whose answer is (7, 1, 2, 2) / 12, three times over.
PAPER = np.tile(np.log(np.float32([0.7, 0.1, 0.2, 0.2, 0.4, 0.4])), (3, 1))
LOGITS = np.random.default_rng(0).normal(size=(2, 3, 5)).astype(np.float32)

alone = jax.jit(jax.value_and_grad(nn.cross_entropy))


@jax.jit
@jax.value_and_grad
def joint(logits, targets, where):
    return nn.cross_entropy(cj.combine(COVERAGE, logits=logits), targets, where)


def test_the_loss_of_the_paper_s_example():
    loss, _ = joint(PAPER, np.array([0, 1, 3]), np.ones(3, bool))
    np.testing.assert_allclose(loss, -np.log(np.array([7, 1, 2]) / 12).mean(), rtol=1e-5)


def test_hard_and_soft_targets_agree_with_optax():
    hard = np.array([[0, 4, 2], [1, 1, 3]])
    soft = np.random.default_rng(1).dirichlet(np.ones(5), (2, 3))
    for targets, peer in [
        (hard, optax.softmax_cross_entropy_with_integer_labels),
        (soft, optax.softmax_cross_entropy),
    ]:
        expected = jax.jit(jax.value_and_grad(lambda z, t, peer=peer: peer(z, t).mean()))
        for ours, theirs in zip(alone(LOGITS, targets), expected(LOGITS, targets), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize(
    ("targets", "where"), [([2, -1], None), ([2, 99], [True, False]), ([2, 0], [True, False])]
)
def test_a_specialist_ignores_other_rows_whatever_they_hold(targets, where):
    logits = np.float32([[0, 0, 0, 0], [np.nan, np.inf, 0, 0]])
    loss, gradient = alone(logits, np.array(targets), where and np.array(where))
    np.testing.assert_allclose(loss, np.log(4), rtol=1e-6)
    np.testing.assert_allclose(gradient, [[0.25, 0.25, -0.75, 0.25], [0, 0, 0, 0]], rtol=1e-6)


def test_an_invalid_row_counts_as_masked():
    spoilt, targets = PAPER.copy(), np.array([0, 1, 3])
    spoilt[1, 0] = np.nan
    loss, gradient = joint(spoilt, targets, np.ones(3, bool))
    np.testing.assert_allclose(loss, -np.log(np.array([7, 2]) / 12).mean(), rtol=1e-5)
    _, masked = joint(PAPER, targets, np.array([True, False, True]))
    np.testing.assert_allclose(gradient, masked, atol=1e-6)
    assert not gradient[1].any()


def test_no_rows_cost_nothing_but_only_invalid_rows_are_nan():
    loss, gradient = joint(PAPER, np.zeros(3, int), np.zeros(3, bool))
    assert (loss, gradient.any()) == (0, False)
    assert np.isnan(joint(PAPER * np.nan, np.zeros(3, int), np.ones(3, bool))[0])


def test_a_masked_class_costs_nothing_unless_it_is_the_target():
    logits = np.float32([0, 0, -np.inf])
    for target in (0, np.float32([1, 0, 0])):
        loss, gradient = alone(logits, target)
        np.testing.assert_allclose([loss, *gradient], [np.log(2), -0.5, 0.5, 0], rtol=1e-6)
    assert alone(logits, 2)[0] == np.inf


@pytest.mark.parametrize("target", [3, -2])
def test_an_index_out_of_range_is_nan(target):
    assert np.isnan(alone(np.zeros(3, np.float32), target)[0])


def test_narrow_types_are_widened():
    loss, _ = alone(jnp.zeros((1, 300), jnp.bfloat16), np.uint8([255]))
    np.testing.assert_allclose(loss, np.log(300), rtol=1e-6)


@pytest.mark.parametrize(
    ("targets", "where", "error", "message"),
    [
        (np.zeros((4, 1), int), None, ValueError, "must be (4,) for class indices or (4, 3)"),
        (np.full(4, 0.5), None, TypeError, "must be integers"),
        (np.zeros(4, int), np.ones((4, 1), bool), ValueError, "where has shape (4, 1)"),
        (np.zeros(4, int), np.ones(4), TypeError, "must be boolean"),
    ],
)
def test_mistaken_shapes_and_types_are_named(targets, where, error, message):
    with pytest.raises(error, match=re.escape(message)):
        nn.cross_entropy(np.zeros((4, 3)), targets, where)


def test_labels_that_are_not_encoded_are_named():
    with pytest.raises(TypeError, match=r"Coverage\.encode"):
        nn.cross_entropy(np.zeros((2, 3)), np.array(["cat", "dog"]))


def test_smoothed_targets_on_finite_masks_have_a_finite_loss():
    mask = np.finfo(np.float32).min
    logits, targets = (np.tile(np.float32(row), (64, 1)) for row in ([0, mask], [0.9, 0.1]))
    np.testing.assert_allclose(alone(logits, targets)[0], -0.1 * mask, rtol=1e-5)
