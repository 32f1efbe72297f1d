"""Settings that every test shares, doctests included."""

import gc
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
    parser.addoption(
        "--optimised",
        action="store_true",
        help="let XLA optimise a CPU's machine code as it does for users, and for the slow tests",
    )


def pytest_configure(config: pytest.Config) -> None:
    # Without the kernel its tests would be skipped, which must not pass for success.
    must_have_kernel = os.environ.get("CI") or isinstance(library.problem, library.StaleKernelError)
    if library.problem and must_have_kernel:
        raise pytest.UsageError(str(library.problem))
    # Tracing makes millions of objects, and by default Python keeps searching them for cycles.
    gc.set_threshold(100_000)
    # Only a profiler reads the Python stack of each operation, and XLA is slow to carry it.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if config.getoption("--as-gpu"):
        jax.default_backend = lambda: "gpu"
        rows.choose = lambda backend, _, *rest: executor.choose(backend, "cuda", *rest)
    else:
        jax.config.update("jax_num_cpu_devices", 4)


def pytest_runtest_setup(item: pytest.Item) -> None:
    skip_if_the_machine_lacks_something(item)
    # Most programs here run once on a few rows, so their machine code is not worth optimising.
    optimised = item.config.getoption("--optimised") or item.get_closest_marker("slow")
    on_cpu = jax.devices()[0].platform == "cpu"
    jax.config.update("jax_disable_most_optimizations", on_cpu and not optimised)


def skip_if_the_machine_lacks_something(item: pytest.Item) -> None:
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names_kernel = any(isinstance(each, str) and each == "native" for each in parameters)
    needs_kernel = names_kernel or item.get_closest_marker("kernel")
    if needs_kernel and (library.problem or jax.default_backend() != "cpu"):
        pytest.skip("needs the kernel, and a CPU as the default device")
    if item.get_closest_marker("four_devices") and jax.device_count() < 4:
        pytest.skip("needs four devices")
