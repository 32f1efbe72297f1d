"""Second derivatives of large chains, against differences in 900 digits."""

import jax
import jax.numpy as jnp
import numpy as np
import precise
import pytest

import ctmc_jax as cj
from ctmc_jax._linalg.native import chains, fronts

STATES = np.arange(11)
ENDS = np.r_[STATES, STATES, 0, 3], np.r_[np.roll(STATES, 1), np.roll(STATES, -1), 7, 9]


@pytest.mark.parametrize(
    ("solver", "scale"), [("elimination", 1), ("elimination", 200), ("auto", 1)]
)
def test_the_kernel_finds_them_by_fronts_and_by_iteration(solver, scale, monkeypatch, x64):
    monkeypatch.setattr(chains, "MOST_STATES_WITHOUT_FRONTS", 10)
    if solver == "auto":
        monkeypatch.setattr(fronts, "MAX_FRONT_BYTES", 0)
        monkeypatch.setattr(fronts, "_tables", fronts._tables.__wrapped__)
    point, u, v = np.random.default_rng(0).normal(size=(3, 24)) * [[scale], [1], [1]]

    def ours(logs):
        options = {"log_rates": cj.EdgeList(*ENDS, logs), "solver": solver, "backend": "native"}
        times = cj.hitting_times(**options, targets=0).log_times
        return jnp.stack([cj.stationary(**options).log_probs[4], times[5]])

    def theirs(x):
        rates = precise.exact(np.zeros((11, 11)))
        rates[ENDS] = precise.exp(x["logs"])
        times = precise.until_stopped(rates, STATES == 0, precise.exact(np.ones(10)))
        return precise.log(np.array([precise.limit(rates)[4], times.ravel()[4]]))

    got = jax.jit(lambda x: jax.jvp(jax.jacrev(ours), [x], [v])[1] @ u)(point)
    expected = precise.derivative(theirs, *({"logs": x} for x in (point, u, v)))
    np.testing.assert_allclose(got, expected, atol=1e-8)
