"""Runs every test here unchanged on each instruction set of the kernel, and on XLA.

A test marked `unrolled` also runs in the form that XLA has on an accelerator.
"""

import dataclasses
import functools

import jax
import pytest

import ctmc_jax as cj
from ctmc_jax._linalg import executor as choice
from ctmc_jax._linalg import library, rows

ON_XLA = "xla", "xla-unrolled"
ON_KERNEL = [pytest.param(each, marks=pytest.mark.kernel) for each in library.available()[::-1]]


@pytest.fixture(scope="module", autouse=True, params=[*ON_KERNEL, *ON_XLA])
def executor(request):
    backend = "xla" if request.param in ON_XLA else "native"
    with pytest.MonkeyPatch.context() as patch:
        if backend == "native":
            patch.setenv("CTMC_JAX_VECTORS", request.param)
        if request.param == "xla-unrolled":
            patch.setattr(
                rows,
                "choose",
                lambda *given: dataclasses.replace(choice.choose(*given), on_cpu=False),
            )
        for name in ("combine", "stationary", "hitting_times", "absorption_probabilities"):
            patch.setattr(cj, name, functools.partial(getattr(cj, name), backend=backend))
        jax.clear_caches()
        yield "xla" if backend == "xla" else request.param
    jax.clear_caches()


@pytest.fixture(autouse=True)
def strict_promotion():
    """Users who forbid implicit promotion must be able to call the core too."""
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    def applies(item):
        executor = getattr(item, "callspec", None) and item.callspec.params.get("executor")
        marks = {mark.name for mark in item.iter_markers()}
        if executor == "xla-unrolled" or (executor == "xla" and "long_program" in marks):
            item.add_marker(pytest.mark.slow)
        if executor == "xla-unrolled":
            return "unrolled" in marks and "kernel_only" not in marks
        return executor != "xla" or "kernel_only" not in marks

    items[:] = filter(applies, items)
