"""First, second and third derivatives of every solve, against differences in 900 digits."""

import jax
import jax.numpy as jnp
import numpy as np
import precise
import pytest
from precise import exp, log

import ctmc_jax as cj

TANGLE = cj.Coverage([[0, 1, 2, 3], [2, 3, 4, 5], [5, 1, 3, 6], [6]])
WIDTHS, SCALES = [4, 4, 4, 1], np.float32([1, 30, 100])
# A ring of 14 with some chords, which has sparse steps before its core.
RING = (
    np.r_[np.arange(14), np.arange(14), 0, 3],
    np.r_[np.arange(1, 15) % 14, np.arange(-1, 13) % 14, 7, 9],
)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def scaled(*shape):
    return normal(len(SCALES), *shape) * SCALES.reshape(-1, *[1] * len(shape))


def positive(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.3, 2, shape).astype("f")


def matrix_of(values):
    matrix = precise.exact(np.zeros((14, 14)))
    matrix[RING] = values
    return matrix


@pytest.fixture
def check(executor):
    """Compares a function of one row with its definition. Each row of `point` is a case."""

    def compare(ours, theirs, point, keep_zeros=False, third=executor != "xla"):
        u, v, w = (
            {
                k: normal(*x.shape, seed=seed) * (x != 0 if keep_zeros else 1)
                for k, x in point.items()
            }
            for seed in (1, 2, 3)
        )
        u, v, w = jax.tree.map(np.float32, (u, v, w))
        costs = normal(*jax.eval_shape(jax.vmap(ours), point).shape[1:], seed=4)

        def loss(x):
            return (ours(x) * costs).sum()

        def dot(gradient, along):
            return sum((gradient[name] * along[name]).sum() for name in along)

        def forward(function, along):
            return lambda x: jax.jvp(function, [x], [along])[1]

        def backward(function, along):
            return lambda x: dot(jax.grad(function)(x), along)

        def derivatives(x, u, v, w):
            found = [jax.jvp(backward(loss, u), [x], [v])]
            if third:
                found.append([backward(backward(loss, u), v)(x), forward(forward(loss, u), v)(x)])
                found.append([backward(forward(forward(loss, u), v), w)(x)])
                found.append([forward(backward(backward(loss, u), v), w)(x)])
            return jnp.hstack([jnp.stack(each) for each in found])

        for row, got in enumerate(np.asarray(jax.jit(jax.vmap(derivatives))(point, u, v, w))):
            x, *along = jax.tree.map(lambda array, row=row: array[row], [point, u, v, w])
            orders = precise.derivatives(theirs, x, *along[: 3 if third else 2])
            expected = [(orders[n] * costs).sum() for n in [0, 1, 1, 1, 2, 2][: len(got)]]
            np.testing.assert_allclose(got, expected, atol=1e-4, rtol=1e-4)

    return compare


@pytest.mark.long_program
def test_an_ensemble_by_its_logits_at_any_scale(check):
    def theirs(x):
        return log(precise.limit(precise.ensemble_rates(TANGLE, exp(x["logits"]), [1] * 4)))

    check(lambda x: cj.combine(TANGLE, **x).log_probs, theirs, {"logits": scaled(13)}, third=True)


@pytest.mark.long_program
def test_an_ensemble_by_every_option_at_once(check):
    covered = np.arange(13) != 2
    covers = np.array([np.isin(range(7), domain) for domain in TANGLE.domains])
    covers[0, 2] = False
    point = {
        "logits": scaled(13) / 10,
        "temperature": positive(3, 4) + 1,
        "bias": normal(3, 13, seed=5),
        "log_weights": normal(3, 4, seed=6),
    }

    def ours(x):
        result = cj.combine(TANGLE, covered=covered, **x)
        return jnp.hstack([result.log_probs, result.probs, result.relevance])

    def theirs(x):
        odds = exp(x["logits"] / np.repeat(x["temperature"], WIDTHS) + x["bias"])[covered]
        smaller = cj.Coverage([[0, 1, 3], *TANGLE.domains[1:]], range(7))
        probs = precise.limit(precise.ensemble_rates(smaller, odds, exp(x["log_weights"])))
        return np.hstack([log(probs), probs, covers @ probs])

    check(ours, theirs, point)


@pytest.mark.long_program
def test_an_ensemble_by_probabilities_and_weights_that_may_be_zero(check):
    # Without any one of these classifiers, the rest still connect every class.
    coverage = cj.Coverage([[0, 1, 2], [1, 2, 3], [0, 2, 3], [0, 1, 3]])
    probs, weights = positive(3, 4, 3), positive(3, 4, seed=1)
    probs[1, [0, 2, 3], 0], probs[2, [0, 2, 3], 0], weights[1:, 1] = 0, 1e-20, [1e-12, 0]
    point = {"probs": (probs / probs.sum(2, keepdims=True)).reshape(3, 12), "weights": weights}

    def theirs(x):
        return precise.limit(precise.ensemble_rates(coverage, x["probs"], x["weights"]))

    check(lambda x: cj.combine(coverage, **x).probs, theirs, point)


@pytest.mark.kernel_only
def test_an_ensemble_by_the_bias_of_probabilities_of_which_some_are_ignored(check):
    probs = np.float32([0.2, 0.3, 0.5, 0.4, np.nan, 0.6, -np.inf, np.nan])
    coverage, covered = cj.Coverage([[0, 1, 2], [2, 1, 3], [3, 0]]), np.arange(8) != 4
    kept = [0, 1, 2, 3, 5]

    def ours(x):
        return cj.combine(coverage, probs=probs, covered=covered, weights=[1, 1, 0], **x).probs

    def theirs(x):
        odds = precise.exact(probs[kept]) * exp(x["bias"][kept])
        return precise.limit(precise.ensemble_rates(cj.Coverage([[0, 1, 2], [2, 3]]), odds, [1, 1]))

    check(ours, theirs, {"bias": normal(3, 8)})


@pytest.mark.long_program
@pytest.mark.unrolled
def test_an_ensemble_that_falls_apart(check):
    coverage = cj.Coverage([[0, 1, 2, 3], [3, 4], [4, 5, 6], [0, 1]])
    probs = np.float32([[0.4, 0.6, 0, 0, 0.3, 0.7, 0, 0.2, 0.8, 0.5, 0.5]])
    point = {"probs": probs, "weights": positive(1, 4), "initial": positive(1, 7, seed=1)}

    def theirs(x):
        rates = precise.ensemble_rates(coverage, x["probs"], x["weights"])
        return precise.limit(rates, x["initial"])

    check(lambda x: cj.combine(coverage, **x).probs, theirs, point, keep_zeros=True)


@pytest.mark.long_program
def test_a_dense_chain_by_its_log_rates_at_any_scale(check):
    def theirs(x):
        return log(precise.limit(exp(x["log_rates"])))

    check(lambda x: cj.stationary(**x).log_probs, theirs, {"log_rates": scaled(9, 9)}, third=True)


@pytest.mark.unrolled
def test_a_chain_by_rates_that_are_tiny_or_zero(check):
    rates = positive(4, 4, 4)
    rates[:, :, 0] *= np.float32([[1], [1e-8], [1e-30], [0]])
    check(lambda x: cj.stationary(**x).probs, lambda x: precise.limit(x["rates"]), {"rates": rates})


@pytest.mark.long_program
def test_a_sparse_chain_with_two_closed_classes(check):
    rates = positive(1, 30) * ~np.isin(np.arange(30), [2, 15, 11, 24])
    point = {"rates": rates.astype("f"), "initial": positive(1, 14)}

    def ours(x):
        return cj.stationary(cj.EdgeList(*RING, x["rates"]), initial=x["initial"]).probs

    check(
        ours, lambda x: precise.limit(matrix_of(x["rates"]), x["initial"]), point, keep_zeros=True
    )


@pytest.mark.long_program
@pytest.mark.unrolled
def test_hitting_times_by_log_rates_at_any_scale(check):
    target = np.arange(6) == 2

    def theirs(x):
        return log(precise.until_stopped(exp(x["log_rates"]), target, precise.exact(np.ones(5))))

    def ours(x):
        return cj.hitting_times(**x, targets=2).log_times[~target]

    check(ours, theirs, {"log_rates": scaled(6, 6)})


@pytest.mark.long_program
def test_absorption_in_a_sparse_chain_by_rates_that_may_be_zero(check):
    sets = np.stack([np.isin(range(14), [1, 5]), np.arange(14) == 11])
    target, rates = sets.any(0), positive(2, 30)
    rates[1, [0, 10, 26]] = 0

    def theirs(x):
        matrix = matrix_of(x["rates"])
        return precise.until_stopped(matrix, target, matrix[~target] @ sets.T)

    def ours(x):
        return cj.absorption_probabilities(cj.EdgeList(*RING, x["rates"]), targets=sets).probs[
            ~target
        ]

    check(ours, theirs, {"rates": rates})
