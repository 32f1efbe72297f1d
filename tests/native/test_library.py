"""A kernel that cannot be used leaves the solve to XLA, and the warning gives the cause."""

import os
import platform
import re
import shutil
import subprocess
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import ctmc_jax as cj
from ctmc_jax._linalg import library

RATES = np.float32([[0, 1], [3, 0]])


@pytest.fixture
def restart(monkeypatch):
    """Imports the kernel again, from the given folder or its own. Gives the warning."""

    def restart(folder=None):
        if folder:
            monkeypatch.setattr(library, "_files", lambda: list(folder.glob("*")))
        for name, value in zip(["_libraries", "problem"], library._start(), strict=True):
            monkeypatch.setattr(library, name, value)
        library.is_built_or_warn.cache_clear()
        with pytest.warns(RuntimeWarning, match="without its CPU kernel") as caught:
            assert not library.is_built_or_warn()
        assert not library.available()
        return str(caught[0].message)

    yield restart
    library.is_built_or_warn.cache_clear()


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc")
@pytest.mark.skipif(not os.environ.get("CI"), reason="only CI must have a kernel of its own")
def test_the_kernel_has_the_best_instruction_set_of_this_processor_or_all_when_asked():
    flags = Path("/proc/cpuinfo").read_text().split()
    names = {"avx2": "avx2", "avx512vl": "avx512"}
    expected = ("portable", *(name for flag, name in names.items() if flag in flags))
    wants_all = os.environ.get("CTMC_JAX_BUILD_VECTORS") == "all"
    assert library.available() == (expected if wants_all else expected[-1:])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU misses the kernel")
def test_with_no_kernel_xla_solves_and_one_warning_says_how_to_get_it(restart, tmp_path):
    assert "was not built" in restart(tmp_path)
    library.is_built_or_warn.cache_clear()
    solve = jax.jit(lambda rates: cj.stationary(rates).probs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        np.testing.assert_allclose(solve(RATES), [0.75, 0.25], rtol=1e-6)
        assert "@ctmc_jax_" not in solve.lower(RATES[None]).as_text()
    jax.clear_caches()
    assert ["install ctmc_jax again" in str(each.message) for each in caught] == [True]
    with pytest.raises(ValueError, match=r"cannot run.*was not built"):
        cj.stationary(RATES, backend="native")


@pytest.mark.skipif(not all(map(shutil.which, ["cmake", "ninja", "c++"])), reason="needs them")
def test_a_failed_build_gives_the_compilers_own_error(restart, tmp_path):
    (tmp_path / "old.h").write_text(
        '#if __cplusplus == 201703L && __has_include("batch/job.h")\n'
        "#error too old a compiler\n#include <nothing>\n#endif\n"
    )
    flags = {"CXXFLAGS": f"-include {tmp_path}/old.h", "CMAKE_ARGS": "-DXLA_INCLUDE_DIR=/"}
    package = Path(__file__).parents[2] / "csrc/package"
    command = ["cmake", "-G", "Ninja", "-S", package, "-B", tmp_path]
    subprocess.run(command, env=os.environ | flags, check=True, capture_output=True)
    warning = restart(tmp_path / "built/ctmc_jax_kernel")
    assert "compiler identification is" in warning and "too old a compiler" in warning


def test_a_file_that_cannot_be_loaded_is_named(restart, tmp_path):
    (tmp_path / "kernel-portable.so").write_bytes(b"for another system")
    warning = restart(tmp_path)
    assert "cannot be loaded" in warning and "kernel-portable.so" in warning


@pytest.mark.kernel
@pytest.mark.parametrize(("name", "value"), [("_VERSION", 0), ("_ROUTINES", ("new",))])
def test_a_stale_kernel_is_not_used(restart, monkeypatch, name, value):
    monkeypatch.setattr(library, name, value)
    assert "from another version" in restart()


@pytest.mark.kernel
def test_a_kernel_for_a_better_processor_is_not_used(restart, monkeypatch, tmp_path):
    monkeypatch.setattr(library, "INSTRUCTION_SETS", (*library.INSTRUCTION_SETS, "avx1024"))
    built = next(path for path in library._files() if path.suffix == ".so")
    (tmp_path / "kernel-avx1024.so").symlink_to(built)
    assert "built for avx1024, which this processor does not have" in restart(tmp_path)


@pytest.mark.kernel
def test_a_kernel_that_jax_refuses_gives_jaxs_reason(restart, tmp_path):
    for path in library._files():  # JAX refuses a second handler under one name.
        if path.suffix == ".so":
            shutil.copy(path, tmp_path)
    assert re.search("refuses to register.*Duplicate", restart(tmp_path))
