"""Finds the kernel that was built, and registers it with XLA."""

import ctypes
import functools
import importlib.util
import itertools
import os
import warnings
from pathlib import Path
from typing import Any

import jax

# From the least to the most that a processor must have.
INSTRUCTION_SETS = ("portable", "avx2", "avx512")
_ROUTINES = ("chain", "ensemble", "fronts")
# This is part of each target's name, because JAX's persistent cache outlives an upgrade. Raise it
# whenever the tables or the roles change their meaning.
_VERSION = 2

MISSING = (
    "ctmc_jax is without its CPU kernel, so it solves through XLA, which is far slower to "
    "compile and to run. Install g++ or clang++, and then install ctmc_jax again without the "
    "installer's cache (pip's --force-reinstall --no-cache-dir, or uv's --reinstall --no-cache)."
)


def available() -> tuple[str, ...]:
    """The instruction sets that were built and that this processor has, with the best last."""
    built = _built()
    if "portable" not in built:
        return ()
    try:
        count = _load("portable").ctmc_instruction_sets()
    except OSError:  # as when it was built for another system
        return ()
    return tuple(name for name in INSTRUCTION_SETS[:count] if name in built)


def instruction_set() -> str | None:
    """The best instruction set, or the one that CTMC_JAX_VECTORS names. `None` with no kernel."""
    if not (choices := available()):
        return None
    chosen = os.environ.get("CTMC_JAX_VECTORS") or choices[-1]
    if chosen not in choices:
        raise ValueError(
            f"CTMC_JAX_VECTORS is {chosen!r}, but this machine runs only {', '.join(choices)}."
        )
    return chosen


@functools.cache
def is_built_or_warn() -> bool:
    """Whether there is a kernel. If not, the first call warns, and says how to get one."""
    if not available():
        warnings.warn(f"{MISSING} backend='xla' silences this.", RuntimeWarning, stacklevel=2)
    return bool(available())


def function(name: str) -> Any:
    """A plain C function of the kernel."""
    return getattr(_load("portable"), f"ctmc_{name}")


def target(routine: str) -> str:
    """The name by which XLA calls a routine of the kernel."""
    return _name(routine, instruction_set())


def _name(routine: str, vectors: str | None) -> str:
    return f"ctmc_jax_{routine}_{vectors}_v{_VERSION}"


def _register() -> None:
    for vectors, routine in itertools.product(available(), _ROUTINES):
        handler = jax.ffi.pycapsule(getattr(_load(vectors), f"ctmc_{routine}"))
        jax.ffi.register_ffi_target(_name(routine, vectors), handler, platform="cpu")


@functools.cache
def _built() -> dict[str, Path]:
    # A package of its own, so that it is found when ctmc_jax is imported from a checkout too.
    package = importlib.util.find_spec("ctmc_jax_kernel")
    folders = (package and package.submodule_search_locations) or []
    paths = (path for folder in folders for path in Path(folder).glob("kernel-*.so"))
    return {path.stem.removeprefix("kernel-"): path for path in paths}


@functools.cache
def _load(vectors: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(_built()[vectors]))


# On import, since a serialised executable can be loaded without ever being lowered.
_register()
