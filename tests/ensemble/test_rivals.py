"""The cross-entropy and least-squares rules, against solvers that share nothing with them."""

import choix
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import reference
from scipy.special import log_softmax, softmax

import ctmc_jax as cj

RIVALS = ["cross-entropy", "least-squares"]
# With the last two switched off, this is the coverage of the worked example.
COVERAGE = cj.Coverage([[0, 1, 2], [1, 2, 3], [0, 3], [5, 3, 4, 2], [4, 5, 6]])
DOMAINS = [list(domain) for domain in COVERAGE.domains]
CLASSES, COLUMNS, ROWS = 7, 15, 16
NO = -np.inf


def combine(rule, logits, weights=1.0, initial=1.0):
    """Fills up the batch, so that each rule is compiled once."""
    rows = len(logits := np.atleast_2d(logits))
    logits, weights, initial = (
        np.resize(np.broadcast_to(x, (rows, width)), (ROWS, width)).astype(np.float32)
        for x, width in [(logits, COLUMNS), (weights, len(DOMAINS)), (initial, CLASSES)]
    )
    result = cj.combine(COVERAGE, logits=logits, weights=weights, initial=initial, rule=rule)
    return jax.tree.map(lambda x: np.asarray(x)[:rows], result)


def random_ensembles(scale, rows=ROWS):
    rng = np.random.default_rng(0)
    logits, weights = rng.normal(0, scale, (rows, COLUMNS)), rng.uniform(0.2, 2, (rows, 5))
    return logits.astype(np.float32).astype(float), weights.astype(np.float32).astype(float)


def restrictions(logits):
    return np.concatenate([logits[..., domain] for domain in DOMAINS], axis=-1)


def with_logs(*probs):
    with np.errstate(divide="ignore"):
        return np.log(np.concatenate(probs))


def least_squares(logits, weights, classes=range(CLASSES)):
    """NumPy's fit of a logit for each of those classes and a shift for each classifier."""
    owner, label = np.array([(k, i) for k, domain in enumerate(DOMAINS) for i in domain]).T
    design = np.hstack([np.eye(CLASSES)[label][:, classes], np.eye(len(DOMAINS))[owner]])
    kept, root = np.isin(label, classes), np.sqrt(weights)[owner]
    fit = np.linalg.lstsq((design * root[:, None])[kept], logits[kept] * root[kept], rcond=1e-13)
    return log_softmax(fit[0][: len(classes)])


@mpmath.workdps(500)
def cross_entropy(logits, weights, guess):
    """Newton's method in 500 digits. The objective is concave, so the guess only saves steps."""

    def restricted(logits):
        odds = np.array([mpmath.exp(z) for z in logits])
        return odds / odds.sum()

    probs = [restricted(z) for z in reference.split(COVERAGE, logits)]
    theta = np.array([mpmath.mpf(float(x)) for x in guess])
    for _ in range(10):
        gradient, hessian = np.zeros(CLASSES, object), np.zeros((CLASSES, CLASSES), object)
        for domain, p, weight in zip(DOMAINS, probs, weights.tolist(), strict=True):
            q = restricted(theta[domain])
            gradient[domain] += weight * (p - q)
            hessian[np.ix_(domain, domain)] += weight * (np.diag(q) - np.outer(q, q))
        step = mpmath.lu_solve(hessian[1:, 1:].tolist(), gradient[1:].tolist())
        theta[1:] += list(step)
        if mpmath.norm(step) < 1e-12:
            return log_softmax(theta.astype(float))
    raise AssertionError("The guess is far from the optimum.")


def exact(rule, logits, weights, guess):
    if rule == "least-squares":
        return least_squares(logits, weights)
    return cross_entropy(logits, weights, guess)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("cross-entropy", [0.2697134, 0.1715480, 0.2058576, 0.3528810]),
        ("least-squares", [0.2996982, 0.1856804, 0.1695022, 0.3451192]),
    ],
)
def test_classifiers_that_disagree_beside_two_that_are_switched_off(rule, expected):
    logits = with_logs([0.6, 0.3, 0.1], [0.2, 0.5, 0.3], [0.25, 0.75], [np.nan] * 7)
    result = combine(rule, logits, [1, 1, 1, 0, 0]).check()
    np.testing.assert_allclose(result.probs[0], [*expected, 0, 0, 0], atol=2e-6)


@pytest.mark.parametrize("rule", RIVALS)
@pytest.mark.parametrize("scale", [1, 30])
def test_corollary_2_restrictions_of_one_distribution_give_it_back(rule, scale):
    logits, weights = random_ensembles(scale)
    truth = logits[:, :CLASSES]
    truth[::2, 1] = NO
    result = combine(rule, restrictions(truth), weights).check()
    reference.assert_log_close(result.log_probs, log_softmax(truth, axis=1))


def test_cross_entropy_is_the_likeliest_luce_model_of_the_classifiers_choices():
    rng = np.random.default_rng(0)
    counts = [rng.integers(1, 9, len(domain)) for domain in DOMAINS]
    choices = [
        (winner, [loser for loser in domain if loser != winner])
        for domain, wins in zip(DOMAINS, counts, strict=True)
        for winner in np.repeat(domain, wins)
    ]
    result = combine("cross-entropy", with_logs(*counts), [wins.sum() for wins in counts]).check()
    expected = softmax(choix.mm_top1(CLASSES, choices, tol=1e-10))
    np.testing.assert_allclose(result.probs[0], expected, rtol=2e-5)


@pytest.mark.parametrize("rule", RIVALS)
@pytest.mark.parametrize("scale", [1, 10, 100])
def test_every_log_probability_is_right_at_any_logit_scale(rule, scale):
    logits, weights = random_ensembles(scale)
    weights[::2, 3] = 2.0**-30  # It alone links the last classifier to the others.
    got = combine(rule, logits, weights).check().log_probs
    expected = [exact(rule, *row) for row in zip(logits, weights, got, strict=True)]
    reference.assert_log_close(got, expected)


@pytest.mark.parametrize("rule", RIVALS)
def test_unlinked_parts_are_fitted_apart_and_keep_their_initial_masses(rule):
    truth = np.array([0.0, 1, 2, 3, -50, -51, -53])
    result = combine(rule, restrictions(truth), [1, 2, 3, 0, 1], initial=[1, 0, 0, 0, 1, 1, 1])
    assert result.status == cj.Status.NOT_UNIQUE
    expected = [*softmax(truth[:4]) / 4, *softmax(truth[4:]) * 3 / 4]
    np.testing.assert_allclose(result.probs[0], expected, rtol=1e-5)


@pytest.mark.parametrize("rule", RIVALS)
def test_a_disconnected_coverage_needs_a_start(rule):
    with pytest.raises(ValueError, match=f"falls into 2 parts.*{rule} rule"):
        cj.combine(cj.Coverage([[0, 1], [2, 3]]), logits=np.zeros(4), rule=rule)


@pytest.mark.parametrize("rule", RIVALS)
def test_hard_labels_choose_the_class_that_never_loses(rule):
    one_winner = with_logs([0, 0, 1], [0, 0, 1], [0, 1], [0, 1, 0, 0], [1, 0, 0])
    two_winners = with_logs([0, 0, 1], [0, 0, 1], [0, 1], [0, 1, 0, 0], [0, 0, 1])
    result = combine(rule, [one_winner, two_winners])
    # The first classifier does not cover the winner, so its cross-entropy is 0/0 there.
    first = cj.Status.NOT_CONVERGED if rule == "cross-entropy" else cj.Status.OK
    assert result.status.tolist() == [first, cj.Status.NOT_UNIQUE]
    np.testing.assert_allclose(result.probs[0], np.eye(CLASSES)[3], atol=1e-6)
    assert np.flatnonzero(result.probs[1]).tolist() == [3, 6]


def test_hard_labels_that_clash_have_a_likeliest_blend_but_no_least_squares_fit():
    logits = with_logs([1, 0, 0], [1, 0, 0], [0, 1], [np.nan] * 7)  # 0 beats 1 beats 3 beats 0
    blend, fit = (combine(rule, logits, [1, 1, 1, 0, 0]) for rule in RIVALS)
    assert (blend.status, fit.status) == (cj.Status.OK, cj.Status.NOT_UNIQUE)
    np.testing.assert_allclose(blend.probs[0], np.array([1, 1, 0, 1, 0, 0, 0]) / 3, atol=1e-5)
    np.testing.assert_allclose(fit.probs[0], np.array([1, 1, 1, 1, 0, 0, 0]) / 4)


def test_least_squares_fits_the_classes_that_no_classifier_rules_out():
    [logits], [weights] = random_ensembles(2, rows=1)
    logits[2] = NO
    got, others = combine("least-squares", logits, weights).check().log_probs[0], [0, 1, 3, 4, 5, 6]
    assert got[2] == NO
    reference.assert_log_close(got[others], least_squares(logits, weights, others))


@pytest.mark.parametrize("rule", ["cross-entropy", "least-squares"])
def test_a_vast_finite_mask_gives_the_answer_of_minus_infinity(rule):
    logits, weights = random_ensembles(2)
    finite, infinite = (np.where(np.arange(COLUMNS) == 14, mask, logits) for mask in (-1e9, NO))
    got, expected = (combine(rule, z, weights).check() for z in (finite, infinite))
    np.testing.assert_allclose(got.probs, expected.probs, atol=1e-5)


def test_cross_entropy_flags_the_last_estimate_of_a_row_that_runs_out_of_steps():
    logits = 10.0 * np.array([5, -1, -2, -8, -9, -10, -16, -9, -1, 7, -9, -10, -17, 12, -5])
    weights = np.array([1, 1e-4, 1e-4, 1e-4, 1e-3])
    result = combine("cross-entropy", logits, weights)
    assert result.status == cj.Status.NOT_CONVERGED
    error = result.log_probs[0] - cross_entropy(logits, weights, result.log_probs[0])
    assert 1e-3 < np.abs(error).max() < 0.2


@pytest.mark.parametrize("rule", RIVALS)
def test_a_bad_row_is_flagged_and_no_row_depends_on_its_neighbours(rule):
    logits, weights = random_ensembles(3)
    clean = combine(rule, logits, weights)
    logits[0, 0], logits[2:] = np.nan, 100 * logits[2:]
    result = combine(rule, logits, weights)
    assert (result.status[0], result.prediction[0]) == (cj.Status.INVALID_INPUT, -1)
    np.testing.assert_array_equal(result.log_probs[1], clean.log_probs[1])


def slopes(rule, point, direction, guess, target):
    """The first and second derivative of `log_probs @ target`, by one-sided differences."""
    steps = 2e-3 * np.arange(5)
    moved = ([x + t * dx for x, dx in zip(point, direction, strict=True)] for t in steps)
    losses = [exact(rule, *each, guess) @ target for each in moved]
    curve = np.polynomial.Polynomial.fit(steps, losses, 4)
    return curve.deriv(1)(0), curve.deriv(2)(0)


@pytest.mark.parametrize("rule", RIVALS)
@pytest.mark.slow
def test_gradients_are_right_at_any_scale_and_at_a_weight_of_zero_and_finite_elsewhere(rule):
    logits, weights = point = random_ensembles(2, rows=5)
    logits[1] *= 30
    weights[2, 2] = 0
    logits[3, 0] = np.nan
    logits[4, 8:12] = NO, 0, NO, NO
    rng = np.random.default_rng(1)
    direction, target = (rng.normal(size=COLUMNS), rng.random(5)), rng.normal(size=CLASSES)

    def loss(point):
        logs = cj.combine(COVERAGE, logits=point[0], weights=point[1], rule=rule).log_probs
        return jnp.where(jnp.isfinite(logs), logs, 0).sum(0) @ target

    gradient = jax.jit(jax.grad(loss))(jax.tree.map(np.float32, point))
    got = np.hstack(gradient) @ np.hstack(direction)
    for row, guess in enumerate(combine(rule, *point).log_probs[:3]):
        first, _ = slopes(rule, (logits[row], weights[row]), direction, guess, target)
        assert got[row] == pytest.approx(first, rel=2e-4)
    assert got[3] == 0
    assert np.isfinite(got[4])


@pytest.mark.parametrize("rule", RIVALS)
@pytest.mark.slow
def test_forward_mode_gives_first_and_second_derivatives(rule):
    point = [x[0] for x in random_ensembles(2)]
    rng = np.random.default_rng(1)
    direction, target = [rng.normal(size=COLUMNS), rng.random(5)], rng.normal(size=CLASSES)

    def loss(point):
        result = cj.combine(COVERAGE, logits=point[0], weights=point[1], rule=rule)
        return result.log_probs @ target

    primals, tangents = jax.tree.map(np.float32, ([point], [direction]))

    def slope(point):
        return jax.jvp(loss, [point], tangents)[1]

    got = jax.jit(lambda primals: jax.jvp(slope, primals, tangents))(primals)
    expected = slopes(rule, point, direction, combine(rule, *point).log_probs[0], target)
    np.testing.assert_allclose(got, expected, rtol=1e-3)
