"""Derivatives of every mode and order, against differences of the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import slope

import ctmc_jax as cj

RING = cj.Coverage.ring(8, 4, 4)
# More atoms than classifiers, so the chain is on the classifiers.
TANGLE = cj.Coverage([[0, 1, 2, 3], [2, 3, 4, 5], [5, 1, 3, 6], [6]])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.mark.long_program
def test_first_and_second_derivatives_by_logits_and_weights_in_both_modes():
    scales = np.array([[1], [30], [1000]])  # the last overflows even float64
    x = np.concatenate([normal(3, 13) * scales, np.exp(normal(3, 4))], axis=1)
    v, u = normal(*x.shape, seed=1), normal(3, 7, seed=2)

    def ours(x):
        return (cj.combine(TANGLE, logits=x[:, :13], weights=x[:, 13:]).log_probs * u).sum(1)

    def theirs(x):
        return (reference.log_ctmc(TANGLE, x[:, :13], x[:, 13:]) * u).sum(1)

    @jax.jit
    def derivatives(x):
        gradient = jax.grad(lambda x: ours(x).sum())
        return jax.jvp(ours, (x,), (v,))[1], *jax.jvp(gradient, (x,), (v,))

    with jax.enable_x64():
        forward, gradient, curvature = map(np.asarray, derivatives(x))
    np.testing.assert_allclose(forward, slope(theirs, x, v), atol=1e-6)
    np.testing.assert_allclose((gradient * v).sum(1), slope(theirs, x, v), atol=1e-6)
    second = slope(lambda x: slope(theirs, x, v, 3e-4), x, v, 3e-4)
    np.testing.assert_allclose((curvature * v).sum(1), second, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("coverage", "copies"), [(reference.nested(), 1), (RING, 4000)], ids=["few", "many"]
)
@pytest.mark.long_program
@pytest.mark.unrolled
def test_per_example_float32_gradients_hold_at_scale_30(coverage, copies):
    logits = (normal(6, reference.width(coverage)) * [[3], [3], [30], [30], [30], [30]]).astype("f")
    labels = np.arange(6, dtype=np.int32)
    gradient = jax.grad(lambda z, label: cj.combine(coverage, logits=z).log_probs[label])
    ours = jax.jit(jax.vmap(gradient))(np.tile(logits, (copies, 1)), np.tile(labels, copies))[-6:]
    for direction in normal(4, *logits.shape, seed=1):
        exact = slope(lambda z: reference.log_ctmc(coverage, z), logits.astype(float), direction)
        np.testing.assert_allclose(
            (np.asarray(ours) * direction).sum(1), exact.diagonal(), atol=1e-3
        )


@pytest.mark.long_program
def test_a_dense_chain_in_panels_has_right_and_finite_gradients():
    # A birth-death chain: most rates are 0, and the steeper one leaves float32's range.
    size, births = 40, np.array([0.8, 0.01])[:, None, None]
    rates = 1e-3 * (births * np.eye(size, k=1) + np.eye(size, k=-1))
    gradient = jax.jit(jax.grad(lambda q: cj.stationary(q).log_probs[:, -1].sum()))(rates)
    assert np.isfinite(gradient).all()
    # A new rate from the last state to the first drains each of the cuts that it crosses.
    assert float(gradient[1, -1, 0]) == pytest.approx(-1e3 / (1 - 0.01), rel=1e-4)
    direction = rates * normal(size, size)
    with np.errstate(divide="ignore"):
        exact = slope(lambda q: reference.log_stationary(np.log(q))[:, -1], rates, direction)
    np.testing.assert_allclose((np.asarray(gradient) * direction).sum((1, 2)), exact, atol=1e-3)


@pytest.mark.long_program
def test_a_rate_is_learnt_from_zero():
    def first(x, scale):
        rates = jnp.array([[0.0, 1, 0], [x, 0, 2], [4, 0, 0]])
        # A fourth state that is all but never visited takes the chain into wide numbers.
        return cj.stationary(jnp.pad(rates, (0, 1)).at[0, 3].set(scale).at[3, 0].set(1.0)).probs[0]

    def both(x, scale):
        return jax.jvp(jax.grad(first), (x, scale), (1.0, 0.0))

    x = np.float32([0, 1e-37, 1e-20, 1e-8, 0, 1e-8])
    slopes, curvatures = jax.jit(jax.vmap(both))(x, np.float32([1e-9] * 4 + [1e-35] * 2))
    np.testing.assert_allclose(slopes, 0.122449, atol=1e-6)
    np.testing.assert_allclose(curvatures, -0.069971, atol=1e-6)


@pytest.mark.long_program
def test_reverse_over_reverse_gives_the_second_derivative():
    def first(a):
        return cj.stationary(jnp.array([[0, a], [3, 0]])).probs[0]

    both = jax.jit(jax.value_and_grad(jax.grad(first)))(1.0)
    np.testing.assert_allclose(both, [-3 / 16, 3 / 32], rtol=1e-6)


@pytest.mark.long_program
def test_any_weight_or_probability_is_learnt_from_zero():
    # Without any one of these classifiers, the rest still connect every class.
    coverage = cj.Coverage([[0, 1, 2, 3], [1, 2, 4, 5], [0, 2, 3, 4, 5], [0, 1, 5]])
    probs = np.concatenate([p / p.sum() for p in reference.split(coverage, np.exp(normal(16)))])
    probs[:2] = probs[:2].sum(), 0
    small = np.repeat([0, 1e-20, 1e-8], 4)[:, None]
    off = np.tile(np.eye(4), (3, 1))
    x = np.concatenate([np.tile(probs, (12, 1)), np.where(off, small, 1)], axis=1)

    def theirs(x):
        with np.errstate(divide="ignore"):
            return np.exp(reference.log_ctmc(coverage, np.log(x[:, :16]), x[:, 16:]))[:, 1]

    def ours(x):
        return cj.combine(coverage, probs=x[:, :16], weights=x[:, 16:]).probs[:, 1].sum()

    gradient = np.asarray(jax.jit(jax.grad(ours))(x))
    for direction in (np.pad(off, ((0, 0), (16, 0))), np.eye(20)[1], np.eye(20)[5]):
        one_sided = (theirs(x + 1e-7 * direction) - theirs(x)) / 1e-7
        np.testing.assert_allclose((gradient * direction).sum(1), one_sided, atol=1e-5)


@pytest.mark.long_program
def test_a_weight_from_zero_between_general_classifiers():
    coverage, probs = cj.Coverage([[0, 1], [0, 1]]), [[0.2, 0.8], [0.9, 0.1]]

    def first(w):
        return cj.combine(coverage, probs=probs, weights=[1.0, w]).probs[0]

    assert jax.jit(jax.jacfwd(first))(0.0) == pytest.approx(0.7)


def test_a_masked_column_has_no_gradient():
    def first(z):
        return cj.combine(cj.Coverage([[0, 1, 2]]), logits=z).log_probs[0]

    gradient = jax.jit(jax.grad(first))(np.float32([0, 0, -np.inf]))
    np.testing.assert_allclose(gradient, [0.5, -0.5, 0])


@pytest.mark.parametrize("rule", ["ctmc", "m-prod"])
@pytest.mark.long_program
def test_bad_rows_and_switched_off_classifiers_add_exactly_nothing(rule):
    clean = normal(6, 13).astype(np.float32)
    clean[1, 2] = clean[4, 0] = -np.inf
    switches = np.ones((6, 4), np.float32)
    switches[2, 3] = 0
    clean[2, 12] = np.inf
    dirty = clean.copy()
    dirty[2, 12], dirty[3, 5], dirty[5, :4] = np.nan, np.nan, -np.inf
    counted = np.array([1, 1, 1, 0, 1, 0], bool)

    @jax.jit
    @jax.grad
    def gradients(params, rows):
        logits, weights, temperature = params
        weights = weights[None] * switches
        result = cj.combine(
            TANGLE, logits=logits, weights=weights, temperature=temperature, rule=rule
        )
        return jnp.where(rows, result.log_probs[:, 3], 0).sum()

    shared = np.float32([1, 2, 3, 4]), np.float32([1, 0.5, 2, 1])
    expected = gradients((clean, *shared), counted)
    got = gradients((dirty, *shared), np.ones(6, bool))
    for ours, theirs in zip(got, expected, strict=True):
        assert np.isfinite(ours).all()
        np.testing.assert_array_equal(ours, theirs)
    assert got[0][1, 2] == got[0][2, 12] == 0
    assert np.abs(got[2][:3]).min() > 1e-3
