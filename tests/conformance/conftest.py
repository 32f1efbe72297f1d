"""Runs every test here unchanged on each executor, and on each instruction set of the kernel."""

import functools

import jax
import pytest

import ctmc_jax as cj
from ctmc_jax._linalg.native import library


@pytest.fixture(scope="module", autouse=True, params=[*library.available()[::-1], "xla"])
def executor(request):
    backend = "xla" if request.param == "xla" else "native"
    with pytest.MonkeyPatch.context() as patch:
        if backend == "native":
            patch.setenv("CTMC_JAX_VECTORS", request.param)
        for name in ("combine", "stationary"):
            patch.setattr(cj, name, functools.partial(getattr(cj, name), backend=backend))
        jax.clear_caches()
        yield request.param
    jax.clear_caches()


@pytest.fixture(autouse=True)
def strict_promotion():
    """Users who forbid implicit promotion must be able to call the core too."""
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("higher_order"):
            item.add_marker(pytest.mark.slow)
            if item.callspec.params["executor"] in library.available()[:-1]:
                item.add_marker(pytest.mark.skip("XLA finds these, whatever the instruction set"))
        if item.get_closest_marker("repeats_on_xla") and item.callspec.params["executor"] == "xla":
            item.add_marker(pytest.mark.exhaustive)
        if item.get_closest_marker("slow_on_xla") and item.callspec.params["executor"] == "xla":
            item.add_marker(pytest.mark.slow)
