"""Which executor a solve goes to."""

import jax
import numpy as np
import pytest

import ctmc_jax as cj
from ctmc_jax._linalg.native import library

RATES = np.float32([[0, 1], [3, 0]])


def solver(backend="auto"):
    return jax.jit(lambda rates: cj.stationary(rates, backend=backend).probs)


def calls_kernel(function):
    return "@ctmc_jax_" in function.lower(RATES).as_text()


@pytest.mark.kernel
def test_the_kernel_is_the_default_and_gives_both_derivatives():
    assert calls_kernel(solver()) and not calls_kernel(solver("xla"))
    for jacobian in (jax.jacfwd, jax.jacrev):
        text = jax.jit(jacobian(solver())).lower(RATES).as_text()
        assert "@ctmc_jax_" in text and "stablehlo.divide" not in text


@pytest.mark.kernel
def test_a_transpose_beside_a_constant_tangent_stays_on_the_kernel():
    def pushed(tangent):
        def solve(rates, start):
            return cj.stationary(rates, initial=start).probs[0]

        return jax.jvp(solve, (RATES, RATES.sum(1)), (tangent, 0 * RATES[0]))[1]

    gradient = jax.jit(lambda one: jax.linear_transpose(pushed, RATES)(one)[0])
    assert "stablehlo.divide" not in gradient.lower(np.float32(1)).as_text()
    np.testing.assert_allclose(gradient(np.float32(1)), [[0, -3 / 16], [1 / 16, 0]], rtol=1e-6)


def test_an_exported_program_takes_xla_unasked():
    exported = jax.export.export(solver())(RATES)
    assert "@ctmc_jax_" not in exported.mlir_module()
    np.testing.assert_allclose(exported.call(RATES), [0.75, 0.25], rtol=1e-6)


@pytest.mark.kernel
def test_a_program_that_has_run_on_the_kernel_can_still_be_exported():
    solve = solver()
    np.testing.assert_allclose(solve(RATES), [0.75, 0.25], rtol=1e-6)
    assert "@ctmc_jax_" not in jax.export.export(solve)(RATES).mlir_module()
    assert calls_kernel(solve)


@pytest.mark.kernel
def test_the_native_backend_never_falls_back():
    with pytest.raises(ValueError, match="cannot be exported"):
        jax.export.export(solver("native"))(RATES)
    with pytest.raises(ValueError, match="cannot run on an accelerator"):
        solver("native").trace(RATES).lower(lowering_platforms=("cuda",))


def test_an_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="auto, native, xla"):
        cj.stationary(RATES, backend="cuda")


@pytest.mark.kernel
def test_an_instruction_set_that_is_not_there_is_refused(monkeypatch):
    monkeypatch.setenv("CTMC_JAX_VECTORS", "avx1024")
    with pytest.raises(ValueError, match=f"runs only {library.available()[0]}"):
        library.instruction_set()
