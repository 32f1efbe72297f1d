"""Settings that every test shares, doctests included."""

import os

# Several test processes share one accelerator.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Idle BLAS threads spin, which takes the cores from the other test processes.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest

from ctmc_jax._linalg import executor, library, rows


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--as-gpu",
        action="store_true",
        help="imitate a host with one GPU: have one device, and give it a GPU's programs",
    )


def pytest_configure(config: pytest.Config) -> None:
    # Without the kernel its tests would be skipped, which must not pass for success.
    must_have_kernel = os.environ.get("CI") or isinstance(library.problem, library.StaleKernelError)
    if library.problem and must_have_kernel:
        raise pytest.UsageError(str(library.problem))
    if config.getoption("--as-gpu"):
        jax.default_backend = lambda: "gpu"
        rows.choose = lambda backend, _, *rest: executor.choose(backend, "cuda", *rest)
    else:
        jax.config.update("jax_num_cpu_devices", 4)


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Skips a test that this machine lacks something for."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names_kernel = any(isinstance(each, str) and each == "native" for each in parameters)
    needs_kernel = names_kernel or item.get_closest_marker("kernel")
    if needs_kernel and (library.problem or jax.default_backend() != "cpu"):
        pytest.skip("needs the kernel, and a CPU as the default device")
    if item.get_closest_marker("four_devices") and jax.device_count() < 4:
        pytest.skip("needs four devices")
