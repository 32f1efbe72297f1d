"""jit, vmap, scan, checkpoint, sharding and threads."""

import concurrent.futures
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from reference import assert_log_close

import ctmc_jax as cj

COVERAGE = cj.Coverage([[0, 1, 2], [1, 2, 3]])
RNG = np.random.default_rng(0)
LOGITS = (RNG.normal(size=(8, 1100, 6)) * RNG.choice([1, 100], (8, 1100, 1))).astype(np.float32)
WEIGHTS = np.float32([1, 3])
EXPECTED = reference.log_ctmc(COVERAGE, LOGITS, WEIGHTS)
COLLECTIVE = re.compile("all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter")


def solve(logits, weights=WEIGHTS):
    return cj.combine(COVERAGE, logits=logits, weights=weights).log_probs


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2, devices=jax.devices()[:4])


def test_nested_vmap_on_any_axis_under_scan():
    def step(weights, logits):
        inner = jax.vmap(solve, in_axes=(0, None))
        return weights, jax.vmap(inner, in_axes=(1, None), out_axes=1)(logits, weights)

    _, got = jax.lax.scan(step, WEIGHTS, LOGITS.reshape(2, 4, 1100, 6))
    assert_log_close(got.reshape(EXPECTED.shape), EXPECTED, slack=2)


def test_vmap_hands_the_solver_the_whole_batch():
    def program(function):
        text = jax.jit(function).lower(LOGITS[0]).as_text()
        return [text.count(f"stablehlo.{op}") for op in ("while", "case", "custom_call")]

    assert program(jax.vmap(solve)) == program(solve)


def test_a_check_under_jit_says_what_to_do():
    with pytest.raises(TypeError, match="check it outside"):
        jax.eval_shape(lambda rates: cj.stationary(rates).check(), np.ones((2, 2), np.float32))


@pytest.mark.kernel_only
def test_equal_coverages_share_one_compilation(caplog):
    def compilations(domains, value):
        caplog.clear()
        with jax.log_compiles():
            cj.combine(cj.Coverage(domains), logits=np.full((13, 4), value, np.float32))
        return sum("Compiling" in record.getMessage() for record in caplog.records)

    assert compilations([[7, 8], [8, 9]], 1) == 1
    assert compilations(np.array([[7, 8], [8, 9]]), 2) == 0
    assert compilations([[8, 7], [8, 9]], 1) == 1


@pytest.mark.long_program
def test_a_gradient_passes_through_checkpoint_and_scan():
    def loss(weights):
        step = jax.checkpoint(lambda total, logits: (total + solve(logits, weights).sum(), None))
        return jax.lax.scan(step, jnp.float32(0), LOGITS[:, :3])[0]

    exact = reference.slope(
        lambda w: reference.log_ctmc(COVERAGE, LOGITS[:, :3], w).sum(), WEIGHTS, np.eye(2)[0]
    )
    assert float(jax.jit(jax.grad(loss))(WEIGHTS)[0]) == pytest.approx(exact, abs=1e-3)


@pytest.mark.kernel_only
def test_several_threads_can_solve_at_once():
    compiled = jax.jit(solve).lower(LOGITS[0]).compile()
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        got = list(pool.map(lambda i: np.asarray(compiled(LOGITS[i % 8])), range(64)))
    assert_log_close(got, np.tile(EXPECTED, (8, 1, 1)), slack=2)


@pytest.mark.four_devices
@pytest.mark.parametrize(
    ("kind", "spec", "function"),
    [
        pytest.param(AxisType.Auto, P("data"), solve, marks=pytest.mark.kernel_only),
        (AxisType.Explicit, P("model", "data"), jax.vmap(solve)),
    ],
    ids=["auto", "explicit"],
)
def test_a_sharded_batch_stays_sharded_without_collectives(kind, spec, function):
    logits = jax.device_put(LOGITS, NamedSharding(mesh_of(kind), spec))
    compiled = jax.jit(function).lower(logits).compile()
    assert not COLLECTIVE.search(compiled.as_text())
    got = compiled(logits)
    assert len(got.addressable_shards[0].data) <= 4
    assert_log_close(got, EXPECTED, slack=2)


@pytest.mark.four_devices
def test_a_batch_sharded_by_jit_alone_needs_no_collective():
    sharding = NamedSharding(mesh_of(AxisType.Auto), P(("data", "model")))
    compiled = jax.jit(solve, in_shardings=sharding, out_shardings=sharding).lower(LOGITS).compile()
    assert not COLLECTIVE.search(compiled.as_text())
    assert_log_close(compiled(LOGITS), EXPECTED, slack=2)


@pytest.mark.four_devices
@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
@pytest.mark.long_program
def test_shared_weights_get_their_gradient_from_every_shard(manual):
    mesh, logits = mesh_of(AxisType.Explicit), LOGITS[:, 0]
    function = (
        jax.shard_map(solve, in_specs=(P("data"), P()), out_specs=P("data")) if manual else solve
    )
    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(lambda w, z: function(z, w).sum()))
        got = gradient(jnp.asarray(WEIGHTS), jax.device_put(logits, P("data")))
    exact = reference.slope(
        lambda w: reference.log_ctmc(COVERAGE, logits, w).sum(), WEIGHTS, np.eye(2)[0]
    )
    assert float(got[0]) == pytest.approx(exact, abs=1e-3)


@pytest.mark.long_program
def test_memory_is_in_proportion_to_input_and_output(executor):
    # XLA takes blocks that suit an accelerator's memory, so it needs more rows to show this.
    coverage, rows = reference.nested(), 2_000_000 if executor == "xla" else 200_000
    logits = jax.ShapeDtypeStruct((rows, reference.width(coverage)), np.float32)
    memory = (
        jax.jit(lambda z: cj.combine(coverage, logits=z)).lower(logits).compile().memory_analysis()
    )
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes + memory.output_size_in_bytes
