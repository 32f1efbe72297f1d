"""Finds the kernel that was built and registers it with XLA, or says why there is none."""

import ctypes
import functools
import importlib.util
import itertools
import os
import re
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from jaxlib import _jax

# From the least to the most that a processor must have.
INSTRUCTION_SETS = ("portable", "avx2", "avx512")
_ROUTINES = ("chain", "ensemble", "fronts")
# Raise it, here and in handlers.cc, whenever the tables or the roles change their meaning. It is
# part of each target's name too, because JAX's persistent cache outlives an upgrade.
_VERSION = 4

_REINSTALL = (
    "install ctmc_jax again without the installer's cache (pip's --force-reinstall --no-deps "
    "--no-cache-dir, or uv's --reinstall --no-cache)."
)


class NoKernelError(Exception):
    """Why there is no kernel to use, and what to do."""


class StaleKernelError(NoKernelError):
    """The kernel was built from other sources than this Python goes with."""


def available() -> tuple[str, ...]:
    """The instruction sets that were built and that this processor has, with the best last."""
    return tuple(_libraries)


def instruction_set() -> str | None:
    """The best instruction set, or the one that CTMC_JAX_VECTORS names. `None` with no kernel."""
    if not (choices := available()):
        return None
    chosen = os.environ.get("CTMC_JAX_VECTORS") or choices[-1]
    if chosen not in choices:
        raise ValueError(
            f"CTMC_JAX_VECTORS is {chosen!r}, but this kernel runs only {', '.join(choices)} here. "
            "Unset it, or install ctmc_jax with CTMC_JAX_BUILD_VECTORS=all."
        )
    return chosen


@functools.cache
def is_built_or_warn() -> bool:
    """Whether there is a kernel. If not, the first call warns, and says how to get one."""
    if problem:
        message = (
            "ctmc_jax is without its CPU kernel, so it solves through XLA, which is far slower to "
            f"compile and to run. {problem} backend='xla' silences this."
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return not problem


def function(name: str) -> Any:
    """A plain C function of the kernel."""
    return getattr(_libraries[available()[0]], f"ctmc_{name}")


def target(routine: str) -> str:
    """The name by which XLA calls a routine of the kernel."""
    return _name(routine, instruction_set())


def _name(routine: str, vectors: str | None) -> str:
    return f"ctmc_jax_{routine}_{vectors}_v{_VERSION}"


def _start() -> tuple[dict[str, ctypes.CDLL], NoKernelError | None]:
    try:
        libraries = _load(_files())
        _register(libraries)
    except NoKernelError as error:
        return {}, error
    return libraries, None


def _files() -> list[Path]:
    # A package of its own, so that it is found when ctmc_jax is imported from a checkout too.
    package = importlib.util.find_spec("ctmc_jax_kernel")
    folders = (package and package.submodule_search_locations) or []
    return [path for folder in folders for path in Path(folder).glob("*")]


def _load(files: Sequence[Path]) -> dict[str, ctypes.CDLL]:
    """The library of each instruction set that this processor has."""
    named = {path.name: path for path in reversed(files)}
    paths = {each: path for each in INSTRUCTION_SETS if (path := named.get(f"kernel-{each}.so"))}
    if not paths:
        raise NoKernelError(
            f"The kernel was not built.{_build_failure(named.get('failed-build.log'))} It builds "
            "on Linux and macOS, and is tested with g++ 12 and clang++ 14. With such a compiler, "
            + _REINSTALL
        )
    # Opening a library runs none of its vector code, so any of them can ask the processor.
    count = _open(next(iter(paths.values()))).ctmc_instruction_sets()
    if not (usable := [each for each in INSTRUCTION_SETS[:count] if each in paths]):
        raise NoKernelError(
            f"The kernel was built for {' and '.join(paths)}, which this processor does not have. "
            f"Set CTMC_JAX_BUILD_VECTORS=all to build for every processor, and {_REINSTALL}"
        )
    return {each: _open(paths[each]) for each in usable}


def _build_failure(log: Path | None) -> str:
    """The compiler and the first error, from the log that csrc/package/CMakeLists.txt left."""
    if not log:
        return ""
    text = log.read_text(encoding="utf-8", errors="replace")
    compiler = re.findall(r"The CXX compiler identification is .*", text)
    error = re.findall(r"(?:CMake Error|error:)(?s:.*)", text) or [text]
    excerpt = textwrap.shorten(". ".join(compiler + error), 400)
    return f' {log} says: "{excerpt}".'


def _open(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise NoKernelError(
            f"The kernel cannot be loaded ({error}). To build it here, {_REINSTALL}"
        ) from None
    is_whole = all(hasattr(library, f"ctmc_{name}") for name in ("version", *_ROUTINES))
    if not is_whole or library.ctmc_version() != _VERSION:
        raise StaleKernelError(
            f"The kernel {path} is from another version of ctmc_jax. To rebuild it, {_REINSTALL}"
        )
    return library


def _register(libraries: dict[str, ctypes.CDLL]) -> None:
    for vectors, routine in itertools.product(libraries, _ROUTINES):
        handler = jax.ffi.pycapsule(getattr(libraries[vectors], f"ctmc_{routine}"))
        try:
            # jax.ffi.register_ffi_target puts this call off until the CPU backend starts, and a
            # refusal then leaves JAX with no CPU at all.
            _jax.register_custom_call_target(_name(routine, vectors), handler, "Host", 1)
        except RuntimeError as error:
            raise NoKernelError(
                f"JAX {jax.__version__} refuses to register the kernel ({error}). Upgrade "
                f"ctmc_jax, or {_REINSTALL}"
            ) from None


# On import, since a serialised executable can be loaded without ever being lowered.
_libraries, problem = _start()
