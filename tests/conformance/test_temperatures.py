"""Second derivatives at tiny temperatures, and where logits tie."""

import jax
import numpy as np
import precise
import pytest

import ctmc_jax as cj

COVERAGE = cj.Coverage([[0, 1, 2], [2, 3], [0, 1, 3]])


@pytest.mark.long_program
def test_a_hessian_is_right_at_any_temperature():
    point = {
        "logits": np.float32([[0.3, -0.2, 0.9, 0.5, 0.5, -1.1, 0.7, 0.1]] * 4),
        "temperature": np.float32([[cold, 2, 1] for cold in (0.5, 1e-8, 1e-15, 1e-30)]),
    }
    rng = np.random.default_rng(0)
    u, v = ({k: np.float32(rng.normal(size=x.shape)) for k, x in point.items()} for _ in "uv")

    def theirs(x):
        odds = precise.exp(x["logits"] / np.repeat(x["temperature"], [3, 2, 3]))
        return precise.limit(precise.ensemble_rates(COVERAGE, odds, [1] * 3))[0]

    gradient = jax.grad(lambda x: cj.combine(COVERAGE, **x).probs[:, 0].sum())
    product = jax.jit(lambda x: jax.jvp(gradient, [x], [v])[1])(point)
    got = sum((product[name] * u[name]).sum(1) for name in u)
    # Each of the colder rows is a vote for the top class, to more digits than any float has.
    point["temperature"][1:, 0] = 1e-3
    rows = (jax.tree.map(lambda x, i=i: x[i], [point, u, v]) for i in range(4))
    expected = [float(precise.derivative(theirs, *row)) for row in rows]
    np.testing.assert_allclose(got, expected, atol=1e-5)
