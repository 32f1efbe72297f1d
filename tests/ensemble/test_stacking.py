"""`fit(..., stack=True)`."""

import dataclasses

import jax
import numpy as np
import pytest
from reference import assert_log_close, log_ctmc, slope
from scipy.special import log_softmax, softmax

import ctmc_jax as cj

COVERAGE = cj.Coverage([[0, 1, 2], [2, 3, 4], [4, 5, 0]])
ROWS = 200


def simulate(seed, mistaken=True):
    """Each classifier takes a class that it does not know for one of its own, if `mistaken`."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(6, size=ROWS)
    truth = 2 * (2 * np.eye(6)[labels] + rng.normal(size=(ROWS, 6)))
    logits = truth[:, np.concatenate(COVERAGE.domains)]
    if mistaken:
        logits[:, ::3] += 8 * (labels[:, None] == [3, 5, 1])
    return logits.astype(np.float32), labels


LOGITS, LABELS = simulate(0)


def formula(fitted, logits, stack=None, active=True):
    """The definition in `fit`'s docstring. `active` is by row, classifier and column."""
    scaled = np.float64(logits).reshape(-1, 3, 3) / np.float64(fitted.temperature)[:, None]
    active = np.broadcast_to(active, scaled.shape)
    logs = log_softmax(np.where(active, scaled, -1e30), -1)
    z = np.maximum(logs, -20) * active / 10
    z -= z.sum(-1, keepdims=True) / np.maximum(active.sum(-1, keepdims=True), 1)
    a, b = np.float64(fitted.stack if stack is None else stack)
    return (np.exp(logs) * active).reshape(-1, 9) @ a + (z * active).reshape(-1, 9) @ b


def loss(log_probs, labels):
    return -np.asarray(log_probs)[np.arange(len(labels)), labels].mean()


@pytest.fixture(scope="module")
def fitted():
    return cj.fit(COVERAGE, LABELS, logits=LOGITS, stack=True, regularisation=1)


def chain(fitted, logits):
    return log_ctmc(COVERAGE, logits / np.float64(fitted.temperature).repeat(3), fitted.weights)


def test_the_stack_is_added_to_the_chain_and_minimises_its_penalised_loss(fitted):
    plain = chain(fitted, LOGITS)

    def log_probs(stack):
        return log_softmax(plain + formula(fitted, LOGITS, stack), 1)

    def objective(stack):
        return ROWS * loss(log_probs(stack), LABELS) + np.sum(stack**2) / 2

    stack, result = np.float64(fitted.stack), fitted.combine(logits=LOGITS).check()
    assert max(abs(slope(objective, stack, x)) for x in np.eye(108).reshape(-1, 2, 9, 6)) < 0.05
    expected = log_probs(stack)
    assert_log_close(result.log_probs, expected)
    assert fitted.log_loss == pytest.approx(loss(expected, LABELS), rel=1e-4)
    np.testing.assert_array_equal(result.prediction, expected.argmax(1))
    relevance = np.exp(expected)[:, np.array(COVERAGE.domains)].sum(-1)
    np.testing.assert_allclose(result.relevance, relevance, rtol=1e-4)


def test_a_stack_learns_what_classifiers_say_about_classes_that_they_do_not_know():
    logits, labels = simulate(1)
    without, with_stack = (
        loss(
            cj.fit(COVERAGE, LABELS, logits=LOGITS, stack=stack).combine(logits=logits).log_probs,
            labels,
        )
        for stack in (False, True)
    )
    assert with_stack < 0.6 * without


def test_a_stack_that_cannot_help_stays_at_0():
    logits, labels = simulate(0, mistaken=False)
    fitted = cj.fit(COVERAGE, labels, logits=logits, stack=True)
    assert not fitted.stack.any()
    assert fitted.held_out_log_loss == fitted.plain_log_loss
    assert_log_close(fitted.combine(logits=logits).log_probs, chain(fitted, logits))


@pytest.mark.parametrize(("rule", "initial"), [("ctmc", [1, 1, 1, 1]), ("mean", None)])
def test_a_stack_weighs_specialists_that_share_no_class(rule, initial):
    """A specialist is sure only about its own classes, which no rule can use."""
    rng, coverage = np.random.default_rng(0), cj.Coverage([[0, 1], [2, 3]])
    labels = rng.integers(4, size=2 * ROWS)
    logits = 6 * np.eye(4)[labels] + rng.normal(size=(2 * ROWS, 4))
    given = {"initial": initial}
    fitted = cj.fit(coverage, labels[:ROWS], logits=logits[:ROWS], rule=rule, stack=True, **given)
    assert np.mean(fitted.combine(logits=logits[ROWS:], **given).prediction != labels[ROWS:]) < 0.05


def test_what_takes_no_part_in_a_row_adds_nothing_and_a_bad_row_stays_invalid(fitted):
    logits, weights, covered = LOGITS[:4].copy(), np.ones((4, 3)), np.ones((4, 9), bool)
    logits[0, :3], weights[0, 0] = np.nan, 0
    logits[1, 2], covered[1, 2] = np.nan, False
    logits[2, 1], logits[3, 0] = -np.inf, np.nan
    given = {"logits": logits, "weights": weights, "covered": covered}
    result = jax.jit(lambda fit: fit.combine(**given))(fitted)
    plain = dataclasses.replace(fitted, stack=None).combine(**given)
    added = formula(fitted, logits, active=covered.reshape(4, 3, 3) & (weights[..., None] > 0))
    expected = softmax(plain.log_probs[:3] + added[:3], 1)
    np.testing.assert_allclose(result.probs[:3], expected, rtol=1e-4)
    assert result.status.tolist() == [0, 0, 0, cj.Status.INVALID_INPUT]
    assert np.isnan(result.probs[3]).all()
    assert result.prediction[3] == -1


def test_rows_that_cannot_be_fitted_do_not_move_the_stack():
    logits = LOGITS.copy()
    logits[0], logits[1, np.concatenate(COVERAGE.domains) == LABELS[1]] = np.nan, -np.inf
    options = {"stack": True, "regularisation": 1}
    got = cj.fit(COVERAGE, LABELS, logits=logits, **options)
    expected = cj.fit(COVERAGE, np.r_[-1, -1, LABELS[2:]], logits=LOGITS, **options)
    np.testing.assert_allclose(got.stack, expected.stack, atol=0.02)


def test_check_names_the_cause_of_a_bad_row_under_a_stack(fitted):
    logits = LOGITS.copy()
    logits[7, 4] = np.nan
    with pytest.raises(ValueError, match=r"in row 7, .*NaN"):
        fitted.combine(logits=logits).check()


def test_a_saved_stack_follows_its_columns_and_classes_into_another_order(fitted, tmp_path):
    dataclasses.replace(fitted, held_out_log_loss=0.5).save(tmp_path / "fit.json")
    reordered = cj.Coverage([own[::-1] for own in COVERAGE.domains], [1, 2, 3, 4, 5, 0])
    loaded = cj.Fit.load(tmp_path / "fit.json", reordered)
    assert loaded.held_out_log_loss == 0.5
    got = loaded.combine(logits=LOGITS.reshape(-1, 3, 3)[..., ::-1].reshape(-1, 9)).log_probs
    expected = log_softmax(chain(fitted, LOGITS) + formula(fitted, LOGITS), 1)
    assert_log_close(got, np.roll(expected, -1, 1))


def test_a_stack_too_large_for_memory_is_refused():
    with pytest.raises(ValueError, match="18,000,000 entries"):
        cj.fit(cj.Coverage([range(3000)]), [0], logits=np.zeros((1, 3000)), stack=True)
