"""The XLA executor: which rows it solves again, and what it lowers to for GPUs and TPUs."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import export
from reference import assert_log_close

import ctmc_jax as cj
from ctmc_jax._linalg import executor, rows
from ctmc_jax._linalg.xla import blocks, factors, steps

RING = np.arange(20)
EDGES = cj.EdgeList(np.tile(RING, 2), np.r_[np.roll(RING, 1), np.roll(RING, -1)], np.ones(40))
COVERAGE = cj.Coverage([[0, 1, 2], [2, 3], [0, 3]])

# Each function, and the shape of a row of its input.
FUNCTIONS = {
    "combine": (lambda x: cj.combine(COVERAGE, logits=x), (7,)),
    "dense": (cj.stationary, (3, 3)),
    "sparse": (lambda x: cj.stationary(log_rates=EDGES.with_values(x)), (40,)),
    "gmres": (lambda x: cj.stationary(EDGES.with_values(x), solver="gmres"), (40,)),
    "absorption": (lambda x: cj.absorption_probabilities(x, targets=[0, 1]), (3, 3)),
    "transient": (lambda x: cj.transient(x, initial=[1, 0, 0], times=2.0), (3, 3)),
}


def gaussian(*shape):
    return np.random.default_rng(0).normal(0, 3, shape).astype(np.float32)


def lowered(function, platform, *shape, dtype=np.float32):
    traced = jax.jit(function).trace(jax.ShapeDtypeStruct(shape, dtype))
    return traced.lower(lowering_platforms=(platform,)).as_text()


def as_on_a_tpu(function, x):
    """Runs the program that a TPU would get, on this device."""
    anywhere = [export.DisabledSafetyCheck.platform()]
    return export.export(jax.jit(function), platforms=["tpu"], disabled_checks=anywhere)(x).call(x)


def on_xla(log_rates):
    return cj.stationary(log_rates=log_rates, backend="xla").log_probs


@pytest.fixture
def fresh():
    """A patched program must not be found by another test, nor find another test's."""
    jax.clear_caches()
    yield
    jax.clear_caches()


def test_only_an_unsound_row_is_solved_again(monkeypatch, fresh):
    def marking(run, *others):
        def marked(executor, block):
            outputs, sound = run(executor, block)
            return outputs if executor.plain else [jnp.zeros_like(x) for x in outputs], sound

        return blocks.map_blocks(marked, *others)

    monkeypatch.setattr(rows, "map_blocks", marking)
    log_rates = gaussian(40, 33, 33)
    log_rates[7, :, 1] -= 1000
    got = np.asarray(on_xla(log_rates))
    assert np.flatnonzero((got == 0).all(1)).tolist() == [7]
    assert_log_close(np.delete(got, 7, 0), np.delete(reference.log_stationary(log_rates), 7, 0))


def test_blocks_and_many_unsound_rows_give_every_row_its_own_answer(monkeypatch, fresh):
    monkeypatch.setattr(executor, "_CPU_CACHE", 20_000)
    monkeypatch.setattr(factors, "MOST_WIDE_STATES", 4)
    log_rates = gaussian(101, 9, 9) * np.float32(np.resize([1, 100, 1], (101, 1, 1)))
    # A flow that underflows beside a barely larger one.
    log_rates[0] = np.where(np.arange(9) == 0, 0, -np.inf)
    log_rates[0, 0, 1:], log_rates[0, 0, 2], log_rates[0, 1, 2] = -180, -360, -180
    assert_log_close(on_xla(log_rates), reference.log_stationary(log_rates))


def test_a_small_chain_loops_on_a_cpu_and_is_one_straight_line_on_an_accelerator():
    assert "stablehlo.while" in lowered(on_xla, "cpu", 8, 9, 9)
    assert "stablehlo.while" not in lowered(on_xla, "cuda", 8, 9, 9)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "dense" else pytest.mark.slow) for name in FUNCTIONS],
)
def test_value_and_gradient_lower_with_no_racing_scatter(name, platform):
    function, shape = FUNCTIONS[name]
    text = lowered(jax.value_and_grad(lambda x: function(x).log_probs.sum()), platform, 8, *shape)
    assert "ctmc_jax_" not in text
    assert platform == "cuda" or "f64" not in text
    for scatter in re.findall(r'"stablehlo.scatter".*?stablehlo.return', text, re.DOTALL):
        assert "unique_indices = true" in scatter or "stablehlo.add" not in scatter


@pytest.mark.parametrize("rule", ["ctmc", "m-prod"])
def test_a_tpu_is_asked_for_its_most_accurate_exponentials(rule):
    text = lowered(lambda x: cj.combine(COVERAGE, logits=x, rule=rule), "tpu", 8, 7)
    # JAX leaves an unused plain one just before each that is accurate.
    accurate = r"(.*exponential %\w+ :.*\n)?.*exponential .*HIGHEST.*\n"
    rest, count = re.subn(accurate, "", text)
    assert count and "stablehlo.exponential" not in rest


def test_a_tpu_refuses_float64():
    with jax.enable_x64(), pytest.raises(ValueError, match="float64, which this device lacks"):
        lowered(cj.stationary, "tpu", 2, 2, dtype=np.float64)


@pytest.mark.parametrize("states", [5, pytest.param(40, marks=pytest.mark.slow)])
def test_a_tpus_program_is_right_at_any_scale_in_float32(states):
    log_rates = gaussian(40, states, states) * np.float32(np.geomspace(1, 100, 40))[:, None, None]
    assert_log_close(as_on_a_tpu(on_xla, log_rates), reference.log_stationary(log_rates))


@pytest.mark.parametrize("solver", ["power", pytest.param("gmres", marks=pytest.mark.slow)])
def test_an_iteration_can_be_ok_on_a_tpu(solver):
    log_rates = gaussian(10, 5, 5) / 3
    solution = as_on_a_tpu(lambda x: cj.stationary(log_rates=x, solver=solver), log_rates).check()
    np.testing.assert_allclose(solution.log_probs, reference.log_stationary(log_rates), atol=1e-3)


def test_exporting_for_a_tpu_too_leaves_the_others_their_float64():
    # Halves that are 10,000 jumps apart are past what float32 can prove.
    rates = np.float32([[0, 1, 0, 0], [1, 0, 1e-4, 0], [0, 2e-4, 0, 1], [0, 0, 1, 0]])
    solve = jax.jit(lambda x: cj.stationary(x, solver="lu"))
    exported = export.export(solve, platforms=["cpu", "cuda", "tpu"])(rates)
    np.testing.assert_allclose(exported.call(rates).check().probs, np.array([2, 2, 1, 1]) / 6)


@functools.cache
def restored(name):
    """The function, exported with a symbolic batch, serialised and read again."""
    function, shape = FUNCTIONS[name]
    batch = jax.ShapeDtypeStruct((*export.symbolic_shape("rows"), *shape), np.float32)
    return jax.jit(export.deserialize(export.export(jax.jit(function))(batch).serialize()).call)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "combine" else pytest.mark.slow) for name in FUNCTIONS],
)
def test_an_export_with_a_symbolic_batch_survives_serialisation(name):
    function, shape = FUNCTIONS[name]
    x = np.abs(gaussian(5, *shape))
    got, expected = restored(name)(x), function(x)
    assert type(got) is type(expected)
    assert_log_close(got.check().log_probs, expected.log_probs)


def test_an_exported_program_takes_finite_masks():
    logits = np.float32([[0, 0, 0, mask, 0, mask, 0] for mask in (-1e4, -1e8, -1e9, -1e30, -3e38)])
    result = restored("combine")(logits).check()
    np.testing.assert_allclose(result.probs, [[0, 0, 0, 1]] * 5, atol=1e-6)


def test_too_large_a_program_is_refused_while_tracing(monkeypatch, fresh):
    monkeypatch.setattr(steps, "MAX_XLA_UPDATES", 10)
    with pytest.raises(ValueError, match=r"past the limit of 10 for an XLA.*backend='native'"):
        jax.eval_shape(
            lambda edges: cj.stationary(edges, solver="elimination", backend="xla"), EDGES
        )
