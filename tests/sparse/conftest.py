import jax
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


@pytest.fixture
def assert_same_derivatives():
    """Compares two functions' values, and their derivatives in a random direction of each mode."""

    def check(function, definition, *at, tolerance=1e-8):
        def outcomes(each):
            key = jax.random.key(0)
            value, slope = jax.jvp(each, at, tuple(jax.random.normal(key, x.shape) for x in at))
            return value, slope, *jax.vjp(each, *at)[1](jax.random.normal(key, value.shape))

        got, expected = (jax.jit(outcomes, static_argnums=0)(f) for f in (function, definition))
        for ours, theirs in zip(got, expected, strict=True):
            assert abs(ours - theirs).max() <= tolerance * abs(theirs).max()

    return check
