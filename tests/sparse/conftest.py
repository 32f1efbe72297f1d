import functools

import jax
import numpy as np
import pytest

from ctmc_jax._linalg.native import library


@pytest.fixture(autouse=True)
def on_the_kernel():
    if jax.default_backend() != "cpu" or not library.available():
        pytest.skip("Only the native kernel solves by fronts.")
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@functools.partial(jax.jit, static_argnums=0)
def outcomes(function, at, along, costs):
    return *jax.jvp(function, at, along), *jax.vjp(function, *at)[1](costs)


@pytest.fixture
def assert_same_derivatives():
    """Compares two functions' values, and their derivatives in a random direction of each mode."""

    def check(function, definition, *at, tolerance=1e-8):
        rng = np.random.default_rng(0)
        along = tuple(rng.normal(size=x.shape) for x in at)
        costs = rng.normal(size=jax.eval_shape(definition, *at).shape)
        both = (jax.device_get(outcomes(each, at, along, costs)) for each in (function, definition))
        for ours, theirs in zip(*both, strict=True):
            assert abs(ours - theirs).max() <= tolerance * abs(theirs).max()

    return check
