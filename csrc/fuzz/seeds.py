"""Writes the fuzzer's seeds into a folder: the calls of the kernel that small solves lower to.

Usage: python csrc/fuzz/seeds.py FOLDER. calls.cc describes their form.
"""

import contextlib
import functools
import math
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import ctmc_jax as cj
from ctmc_jax._ensemble.rules import RULES
from ctmc_jax._linalg import library, rows, transient
from ctmc_jax._linalg.native import chains, fronts

TYPES = "float32", "float64", "bool", "int32"  # in the order of `Type` in job.h
COVERAGE = cj.Coverage([[0, 1, 2, 3], [2, 3, 4], [4, 5, 0], [5, 6]])
FEWEST_FOR_FRONTS = 30
ITERATED = 36  # the states of the chain that is iterated, and whose transients stay sparse


def solves() -> Iterator[tuple[Callable, tuple[int, ...]]]:
    """Functions of one array, and its shape."""
    for rule in RULES:
        merge = functools.partial(cj.combine, COVERAGE, rule=rule)
        yield lambda x, f=merge: f(logits=x, weights=x[:4], temperature=x[:4]).probs, (12,)
        yield lambda x, f=merge: f(probs=x, bias=x, covered=x > 0).log_probs, (12,)
    yield from of_chain(lambda x: x, (5, 5), 5)
    for side in 4, 6, 8:  # grids that are solved in steps, by iteration, and by fronts
        states = np.arange(side**2).reshape(side, side)
        ends = np.append(states[:-1], states[:, :-1]), np.append(states[1:], states[:, 1:])
        edges = functools.partial(cj.EdgeList, np.append(*ends), np.append(*ends[::-1]))
        yield from of_chain(edges, (2 * len(ends[0]),), side**2)


def of_chain(chain: Callable, shape: tuple[int, ...], size: int) -> Iterator[tuple]:
    start = np.ones(size)
    yield lambda x: cj.stationary(chain(x), initial=start * x.sum()).probs, shape
    yield lambda x: cj.stationary(log_rates=chain(x)).log_probs, shape
    yield lambda x: cj.hitting_times(chain(x), targets=0).times, shape
    yield lambda x: cj.absorption_probabilities(chain(x), targets=[0, 3]).probs, shape
    yield lambda x: cj.transient(chain(x), initial=start, times=x.ravel()[:2]).log_probs, shape


def derivatives(solve: Callable) -> list[Callable]:
    gradient = jax.grad(lambda x: (solve(x) ** 2).sum())
    return [solve, gradient, *(lambda x, f=f: jax.jvp(f, (x,), (x,)) for f in (solve, gradient))]


def saving(folder: Path, target: str, results: Sequence[Any]) -> Callable:
    """Stands in for `jax.ffi.ffi_call`."""
    routine = [library.target(name) for name in library._ROUTINES].index(target)

    def call(plan: np.ndarray, *operands: Any, mode: int, roles: np.ndarray, **_: Any) -> list:
        arrays = [*operands, *results]
        described = [
            [*role, i >= len(operands), TYPES.index(x.dtype.name), math.prod(x.shape[1:])]
            for i, (role, x) in enumerate(zip(roles.reshape(-1, 3), arrays, strict=True))
        ]
        words = [3, routine, mode, 1, np.size(described), *np.ravel(described), *plan]
        seed = np.int32(words).tobytes()
        (folder / f"{library._ROUTINES[routine]}-{zlib.crc32(seed):08x}").write_bytes(seed)
        return [jax.numpy.zeros(x.shape, x.dtype) for x in results]

    return call


class OnXlaError(Exception):
    """Cuts short the lowering of what the kernel does not solve."""


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (
        mock.patch.object(jax.ffi, "ffi_call", functools.partial(saving, folder)),
        mock.patch.object(rows, "map_blocks", side_effect=OnXlaError),
        mock.patch.object(chains, "MOST_STATES_WITHOUT_FRONTS", FEWEST_FOR_FRONTS),
        mock.patch.object(fronts, "LEAST_STEPS_TO_ITERATE", 0),
        mock.patch.object(fronts.Tree, "steps", lambda x, _: 400 * (len(x.position) == ITERATED)),
        mock.patch.object(transient, "transient_is_dense", lambda states, *_: states != ITERATED),
    ):
        for solve, shape in solves():
            with contextlib.suppress(OnXlaError):
                for each in derivatives(solve):
                    jax.jit(each).lower(np.ones(shape, np.float32))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
