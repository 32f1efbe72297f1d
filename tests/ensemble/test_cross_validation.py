"""`fit` chooses its own penalty."""

import jax
import numpy as np
import pytest
from reference import log_ctmc
from scipy.special import log_softmax

import ctmc_jax as cj

COVERAGE = cj.Coverage.ring(10, size=4, count=10)
ROWS, SPLITS = 200, 6


def simulate(rows, seed, noisy=(), separation=2.2):
    """Logits that are the true log-odds, but for a little noise, and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(10, size=rows)
    truth = separation * (separation * np.eye(10)[labels] + rng.normal(size=(rows, 10)))
    logits = [truth[:, list(own)] + rng.normal(0, 0.3, (rows, 4)) for own in COVERAGE.domains]
    for k in noisy:
        logits[k] = rng.normal(0, logits[k].std(), (rows, 4))
    return np.hstack(logits).astype(np.float32), labels


def loss(log_probs, labels):
    return -np.asarray(log_probs)[np.arange(len(labels)), labels].mean()


def fits(noisy=(), **options):
    for split in range(SPLITS):
        logits, labels = simulate(ROWS, split, noisy)
        yield cj.fit(COVERAGE, labels, logits=logits, **options)


def loss_on_new_rows(fitted, noisy=()):
    logits, labels = simulate(2000, 99, noisy)
    return np.mean([loss(each.combine(logits=logits).log_probs, labels) for each in fitted])


def plain_loss_on_new_rows(noisy=()):
    logits, labels = simulate(2000, 99, noisy)
    return loss(log_ctmc(COVERAGE, np.float64(logits)), labels)


@pytest.mark.parametrize("bias", [False, True])
def test_a_sound_ensemble_is_not_made_worse_as_a_fixed_penalty_makes_it(bias):
    plain = plain_loss_on_new_rows()
    assert loss_on_new_rows(fits(bias=bias)) < plain + 0.005
    assert loss_on_new_rows(fits(bias=bias, regularisation=1)) > plain + 0.005


@pytest.mark.parametrize("bias", [False, True])
def test_two_members_that_are_noise_are_mended(bias):
    noisy = 1, 6
    sound, broken = plain_loss_on_new_rows(), plain_loss_on_new_rows(noisy)
    fitted = list(fits(noisy, bias=bias))
    assert loss_on_new_rows(fitted, noisy) < sound + (broken - sound) / 4
    assert all(set(np.argsort(each.weights)[:2].tolist()) == set(noisy) for each in fitted)
    assert all(each.log_loss < each.held_out_log_loss < each.plain_log_loss for each in fitted)


def test_biases_do_not_learn_which_of_many_classes_a_sample_happens_to_favour():
    coverage = cj.Coverage([range(60)])
    for rng in map(np.random.default_rng, range(5)):
        labels = rng.integers(60, size=300)
        logits = np.float32(np.eye(60)[labels] + rng.normal(size=(300, 60)))  # the true log-odds
        assert not cj.fit(coverage, labels, logits=logits, bias=True).bias.any()


def test_rows_that_happen_to_hold_no_mistake_do_not_sharpen_the_outputs():
    logits, labels = simulate(ROWS, 0, separation=5)
    assert np.array_equal(log_ctmc(COVERAGE, np.float64(logits)).argmax(1), labels)
    fitted = cj.fit(COVERAGE, labels, logits=logits)
    assert np.all(np.array([fitted.weights, fitted.temperature]) == 1)
    assert fitted.held_out_log_loss == fitted.log_loss == fitted.plain_log_loss


def test_the_held_out_loss_is_that_of_fits_which_left_each_row_out():
    """With five rows, each fold is one row. They all want a temperature far above 1."""
    coverage, labels = cj.Coverage([range(2)]), np.array([0, 0, 0, 1, 1])
    logits = np.c_[[30.0, 35, 40, 45, 50], np.zeros(5)]
    fitted = cj.fit(coverage, labels, logits=logits, rule="mean")
    logs = np.linspace(0, 8, 8001)
    losses = -log_softmax(logits / np.exp(logs)[:, None, None], -1)[:, np.arange(5), labels]
    others = losses.sum(1, keepdims=True) - losses
    held_out = [
        losses[np.argmin(others + penalty * logs[:, None] ** 2 / 2, 0), np.arange(5)].mean()
        for penalty in (64, 16, 4, 1, 1 / 4)
    ]
    assert fitted.held_out_log_loss == pytest.approx(min(held_out), rel=0.01)


def test_a_saturated_classifier_is_cooled():
    rng, coverage = np.random.default_rng(0), cj.Coverage([range(4)] * 2)
    truth = 2 * rng.normal(size=(1000, 4))
    labels = (truth + rng.gumbel(size=truth.shape)).argmax(1)
    fitted = cj.fit(coverage, labels, logits=[truth, 1000 * truth], rule="prod")
    assert fitted.held_out_log_loss < loss(log_softmax(truth, 1), labels) + 0.01


def test_the_folds_and_penalties_share_the_program_of_one_fit(caplog):
    logits, labels = simulate(ROWS, 0, noisy=(1, 6))
    assert cj.fit(COVERAGE, labels, logits=logits, regularisation=1).held_out_log_loss is None
    with jax.log_compiles():
        first, second = (cj.fit(COVERAGE, labels, logits=logits) for _ in range(2))
    assert "Compiling" not in caplog.text
    np.testing.assert_array_equal(first.weights, second.weights)
