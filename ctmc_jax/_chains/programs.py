"""Compiles functions of chains, and lets the programs of large ones go again.

A program holds its chain's edges and plan, and JAX keeps thousands of programs for each function.
So a large chain gets a function of its own, whose programs JAX drops when that function goes.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from ctmc_jax._chains.inputs import Chains
from ctmc_jax._linalg import Graph, Scaled, executor


def jit_of_chains(*static_argnames: str) -> Callable[[Callable], Callable]:
    """`jax.jit`, for a function whose first argument is `Chains`. Give static ones by name."""

    def decorate(function: Callable) -> Callable:
        shared = jax.jit(function, static_argnames=static_argnames)

        @functools.wraps(function)
        def call(chains: Chains, *arguments: Any, **static: Any) -> Any:
            if not chains.graph.pattern or chains.graph.entries <= executor.MOST_EDGES_KEPT:
                return shared(chains, *arguments, **static)
            own = _own_program(function, chains.graph, chains.dtype, *static.items())
            return own(chains.rates, *arguments)

        return call

    return decorate


@functools.lru_cache(maxsize=executor.LARGE_PROGRAMS_KEPT)
def _own_program(function: Callable, graph: Graph, dtype: Any, *static: tuple) -> Callable:
    def of_large_chain(rates: Scaled, *arguments: Any) -> Any:
        return function(Chains(rates, graph, dtype), *arguments, **dict(static))

    return jax.jit(of_large_chain)
