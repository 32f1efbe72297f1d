"""Every solver is right or flagged, and they share one derivative."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference

import ctmc_jax as cj

SOLVERS = ["lu", "power", "gmres"]
SIZE = 4


def chain(text):
    rates = np.zeros((SIZE, SIZE))
    for edge in text.split():
        rates[int(edge[0]), int(edge[2])] = float(edge[4:])
    return rates


PLAIN = {
    "0>1:1 1>2:2 2>3:4 3>0:4": np.array([4, 2, 1, 1]) / 8,  # periodic
    "0>1:1 1>2:2 2>0:4 3>0:1": np.array([4, 2, 1, 0]) / 7,  # and a transient state
    "0>1:1 1>0:1 1>2:1 3>2:1": np.array([0, 0, 1, 0]),  # absorbing
    "0>1:1e-30 1>2:1e30 2>3:1 3>0:1": np.array([1, 1e-60, 1e-30, 1e-30]),
    "0>1:1 1>0:1 2>3:1 3>2:1 1>2:1e-1 2>1:2e-1": np.array([2, 2, 1, 1]) / 6,
}
SEVERAL_CLASSES = ["0>1:1 1>0:1 2>3:1 3>2:1", "0>1:1 0>2:3 3>0:1", ""]
INVALID = ["0>1:-1 1>0:1", "0>1:nan", "0>1:inf", "0>0:-1 1>0:1 0>1:3 1>1:-3"]


def hard_chains():
    """Stiff ones, and nearly separate ones."""
    rng = np.random.default_rng(0)
    stiff = rng.normal(size=(200, SIZE, SIZE)) * np.geomspace(1, 25, 200)[:, None, None]
    across = np.arange(SIZE)[:, None] // 2 != np.arange(SIZE) // 2
    apart = rng.normal(size=(100, SIZE, SIZE)) - across * np.linspace(0, 50, 100)[:, None, None]
    known = chain("0>1:1 1>0:1 2>3:1 3>2:1 1>2:1e-9 2>1:2e-9")
    return np.concatenate([np.exp(np.concatenate([stiff, apart]).clip(-80, 80)), known[None]])


@functools.cache
def solved(solver):
    """The rates and solution of each kind of chain, from one compilation."""
    kinds = {"plain": PLAIN, "several": SEVERAL_CLASSES, "invalid": INVALID}
    rates = {kind: np.stack([*map(chain, texts)]) for kind, texts in kinds.items()}
    rates["hard"] = hard_chains()
    joined = np.concatenate([*rates.values()]).astype(np.float32)
    solution = cj.stationary(joined, solver=solver, max_steps=2000)
    kind_of_row = np.repeat(list(rates), [len(each) for each in rates.values()])

    def part(rows):
        return jax.tree.map(lambda x: np.asarray(x)[rows], (joined, solution))

    return {kind: part(kind_of_row == kind) for kind in rates}


@pytest.mark.parametrize("solver", SOLVERS)
def test_known_answers(solver):
    _, solution = solved(solver)["plain"]
    with np.errstate(divide="ignore"):
        reference.assert_log_close(solution.check().log_probs, np.log([*PLAIN.values()]), 0.02)
    assert (solution.residual < 1e-12).all()


@pytest.mark.parametrize("solver", SOLVERS)
def test_stiff_and_nearly_separate_chains_are_right_or_flagged(solver):
    rates, solution = solved(solver)["hard"]
    with np.errstate(divide="ignore"):
        expected = reference.log_stationary(np.log(rates.astype(float)))
    ok = solution.status == cj.Status.OK
    np.testing.assert_allclose(solution.log_probs[ok], expected[ok], atol=1e-6, rtol=1e-7)
    assert ok.mean() > 0.55
    # The residual alone would have passed some wrong answers.
    wrong = np.abs(solution.log_probs - expected).max(1) > 1e-2
    assert (wrong & (solution.residual < 1e-12)).any()


@pytest.mark.parametrize("solver", SOLVERS)
def test_several_closed_classes_and_bad_input_are_flagged(solver):
    assert (solved(solver)["several"][1].status == cj.Status.NOT_CONVERGED).all()
    _, invalid = solved(solver)["invalid"]
    assert (invalid.status == cj.Status.INVALID_INPUT).all()
    assert np.isnan(invalid.probs).all()


@pytest.mark.slow
def test_the_residual_of_an_unfinished_iteration():
    rates = np.diag(np.full(49, 0.9), 1) + np.diag(np.ones(49), -1)
    solution = cj.stationary(rates, solver="power", max_steps=1)
    probs = np.asarray(solution.probs, float)
    outflow = probs * rates.sum(1)
    assert solution.status == cj.Status.NOT_CONVERGED
    assert float(solution.residual) == pytest.approx(
        np.abs(probs @ rates - outflow).sum() / outflow.sum(), rel=1e-3
    )


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.slow
def test_float64_gradients_of_tiny_probabilities(solver):
    rng = np.random.default_rng(1)
    log_rates = rng.normal(size=(3, 6, 6)) - 20 * np.triu(np.ones((6, 6))).cumsum(1)
    log_rates[2, 0, 1] = np.nan
    direction, weights = rng.normal(size=(6, 6)), rng.normal(size=(1, 6))

    def loss(x):
        solution = cj.stationary(log_rates=x, solver=solver)
        return jnp.nansum(solution.log_probs * weights), solution

    with jax.enable_x64():
        gradient, solution = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(log_rates))
    valid = log_rates[:2]
    assert solution.status.tolist() == [0, 0, cj.Status.INVALID_INPUT]
    np.testing.assert_allclose(solution.log_probs[:2], reference.log_stationary(valid), atol=1e-10)
    slopes = reference.slope(reference.log_stationary, valid, direction) @ weights[0]
    np.testing.assert_allclose((gradient[:2] * direction).sum((1, 2)), slopes, atol=1e-6)
    assert (gradient[2] == 0).all()


@pytest.mark.slow
def test_first_and_second_derivatives_of_a_rate_learnt_from_zero():
    def first(x):
        rates = jnp.array([[0, 1, 0], [0, 0, 2], [4, 0, 0]], jnp.float32).at[1, 0].set(x)
        return cj.stationary(rates, solver="lu").probs[0]

    both = jax.jit(jax.vmap(lambda x: jax.jvp(jax.grad(first), (x,), (jnp.ones_like(x),))))
    slopes, curvatures = both(jnp.array([0, 1e-20, 1e-8]))
    np.testing.assert_allclose(slopes, 0.122449, rtol=1e-5)
    np.testing.assert_allclose(curvatures, -0.069971, rtol=1e-4)


@pytest.mark.parametrize("jacobian", [jax.jacrev, pytest.param(jax.jacfwd, marks=pytest.mark.slow)])
def test_a_row_that_did_not_converge_has_no_gradient_unless_it_is_masked_out(jacobian):
    rates = np.float32([chain("0>1:1 1>0:3 2>0:1 3>0:1"), chain(SEVERAL_CLASSES[0])])

    def losses(speed):
        solution = cj.stationary(jnp.asarray(rates).at[:, 0, 1].mul(speed), solver="power")
        ok = solution.status == int(cj.Status.OK)
        return jnp.stack([solution.probs[:, 0].sum(), jnp.where(ok, solution.probs[:, 0], 0).sum()])

    # π₀ = 3 / (3 + speed) in the first row.
    np.testing.assert_allclose(jax.jit(jacobian(losses))(1.0), [np.nan, -3 / 16], rtol=1e-5)


def test_agrees_with_quantecon():
    quantecon = pytest.importorskip("quantecon")
    rates, solution = solved("lu")["hard"]
    expected = [quantecon.gth_solve(each.astype(float), use_jit=False) for each in rates[:20]]
    np.testing.assert_allclose(solution.probs[:20], expected, rtol=1e-6)


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu", "neuron"])
def test_float64_is_used_only_where_the_platform_has_it(platform):
    solve = jax.jit(lambda rates: cj.stationary(rates, solver="power"))
    program = solve.trace(np.ones((2, 2), np.float32)).lower(lowering_platforms=(platform,))
    assert ("f64" in program.as_text()) == (platform in ("cuda", "rocm"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tolerance": 0}, "tolerance is 0"),
        ({"max_steps": 1.5}, "max_steps is 1.5"),
        (
            {"rates": np.broadcast_to(1.0, (5000, 5000)), "solver": "elimination"},
            "limit.*solver='auto'",
        ),
        ({"rates": cj.EdgeList([0], [5000], [1.0]), "solver": "lu"}, "limit.*solver='auto'"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        cj.stationary(**{"rates": np.ones((2, 2))} | arguments)
