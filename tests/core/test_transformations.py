"""jit, vmap, scan, sharding and lowering."""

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

needs_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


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
        return text.count("stablehlo.while"), text.count("stablehlo.case")

    assert program(jax.vmap(solve)) == program(solve)


def test_a_check_under_jit_says_what_to_do():
    with pytest.raises(TypeError, match="check it outside"):
        jax.eval_shape(lambda rates: cj.stationary(rates).check(), np.ones((2, 2), np.float32))


def test_equal_coverages_share_one_compilation():
    traces = []

    @jax.jit
    def widths(coverage):
        traces.append(coverage)
        return jnp.zeros(coverage.num_classes)

    widths(cj.Coverage([[0, 1], [1, 2]]))
    widths(cj.Coverage(np.array([[0, 1], [1, 2]])))
    widths(cj.Coverage([[1, 0], [1, 2]]))
    assert len(traces) == 2


def test_a_call_outside_jit_compiles_once_for_a_shape(caplog):
    def compilations(logits):
        caplog.clear()
        with jax.log_compiles():
            cj.combine(cj.Coverage([["a", "b"]]), logits=[logits], rule="mean")
        return sum("Compiling" in record.getMessage() for record in caplog.records)

    assert [compilations(np.full((13, 2), x)) for x in (1.0, 2.0)] == [1, 0]


@needs_devices
@pytest.mark.parametrize(
    ("kind", "spec", "function"),
    [
        (AxisType.Auto, P("data"), solve),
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


@needs_devices
def test_a_batch_sharded_by_jit_alone_needs_no_collective():
    sharding = NamedSharding(mesh_of(AxisType.Auto), P(("data", "model")))
    compiled = jax.jit(solve, in_shardings=sharding, out_shardings=sharding).lower(LOGITS).compile()
    assert not COLLECTIVE.search(compiled.as_text())
    assert_log_close(compiled(LOGITS), EXPECTED, slack=2)


@needs_devices
@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
@pytest.mark.slow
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


def test_forward_and_backward_lower_for_cuda_and_tpu():
    coverage = reference.nested()

    def loss(logits, weights, rates):
        merged = cj.combine(coverage, logits=logits, weights=weights)
        return merged.log_probs.sum() + cj.stationary(rates).log_probs.sum()

    shapes = (4096, reference.width(coverage)), (coverage.num_classifiers,), (64, 170, 170)
    exported = jax.export.export(
        jax.jit(jax.value_and_grad(loss, (0, 1, 2))), platforms=["cuda", "tpu"]
    )(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    text = exported.mlir_module()
    assert "f64" not in text
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert products
    assert all("HIGHEST" in product for product in products)


@pytest.mark.slow
def test_memory_is_in_proportion_to_input_and_output():
    coverage = reference.nested()
    logits = jax.ShapeDtypeStruct((200_000, reference.width(coverage)), np.float32)
    memory = (
        jax.jit(lambda z: cj.combine(coverage, logits=z)).lower(logits).compile().memory_analysis()
    )
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes + memory.output_size_in_bytes
