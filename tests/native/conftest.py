"""Runs each test that asks for `vectors` on every instruction set that this machine has."""

import jax
import pytest

from ctmc_jax._linalg.native import library


@pytest.fixture(
    scope="module",
    params=[pytest.param(each, marks=pytest.mark.kernel) for each in library.available()[::-1]],
)
def vectors(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CTMC_JAX_VECTORS", request.param)
        jax.clear_caches()
        yield request.param
    jax.clear_caches()
