"""Settings that every test shares, doctests included."""

import os

# Several test processes share one accelerator.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

from ctmc_jax._linalg import library

jax.config.update("jax_num_cpu_devices", 4)


def pytest_configure() -> None:
    """Without the kernel its tests would be skipped, which must not pass for success."""
    must_have_kernel = os.environ.get("CI") or isinstance(library.problem, library.StaleKernelError)
    if library.problem and must_have_kernel:
        raise pytest.UsageError(str(library.problem))
