"""What is refused, and what the kernel makes of its plan and its threads."""

import gc
import os
import subprocess
import sys
import weakref

import jax
import numpy as np
import pytest
from large_chains import log_probs_of_queues, queues

import ctmc_jax as cj
from ctmc_jax._linalg.derivative import Field, Mode
from ctmc_jax._linalg.native import call, chains, fronts, tables


def test_too_much_fill_is_refused_with_the_estimate_and_the_way_out():
    ends = np.random.default_rng(0).integers(40_000, size=(2, 400_000))
    edges = cj.EdgeList(*ends, np.ones(400_000))
    with pytest.raises(ValueError, match=r"least \d+\.\d GB.*limit of 4 GB.*solver='auto'"):
        cj.stationary(edges, solver="elimination")
    with pytest.raises(ValueError, match=r"limit of 4 GB.*solver='auto'"):
        cj.hitting_times(edges, targets=0, solver="elimination")


def test_a_chain_far_past_the_limit_is_refused_without_planning_all_of_it(monkeypatch):
    monkeypatch.setattr(fronts, "CONTRACTED_STATES", 1000)
    monkeypatch.setattr(fronts, "MAX_FRONT_BYTES", 4e6)
    tangled = cj.EdgeList(
        *np.random.default_rng(0).integers(20_000, size=(2, 60_000)), np.ones(60_000)
    )
    planned = fronts.tree_of.cache_info().misses
    with pytest.raises(ValueError, match="past the limit"):
        cj.stationary(tangled, solver="elimination")
    assert fronts.tree_of.cache_info().misses == planned
    assert fronts.fits(queues(71)._graph.pattern)


def test_the_programs_of_large_chains_are_let_go():
    def solved(size):
        states = np.arange(30_000) % size
        edges = cj.EdgeList(states, (states + 1) % size, np.ones(30_000))
        cj.stationary(edges).check()
        return weakref.ref(edges._graph)

    graphs = [solved(size) for size in range(2, 20)]
    gc.collect()
    assert graphs[0]() is None


def test_the_xla_executor_names_the_kernel_and_the_iterative_solvers(monkeypatch):
    monkeypatch.setattr("ctmc_jax._linalg.plan.MAX_UPDATES", 100_000)  # It then gives up sooner.
    edges = cj.EdgeList(
        *np.random.default_rng(0).integers(6000, size=(2, 200_000)), np.ones(200_000)
    )
    with pytest.raises(ValueError, match=r"native kernel.*CPU.*solver='auto'"):
        cj.stationary(edges, solver="elimination", backend="xla")


def test_a_large_chain_is_refused_by_an_accelerator_and_solved_on_its_hosts_cpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    edges = queues(70)
    at_rest = np.exp(log_probs_of_queues(70))

    @jax.jit
    def later(values):
        return cj.transient(edges.with_values(values), initial=at_rest, times=1.0).probs

    values = jax.device_put(np.float32(edges.values), jax.devices("cpu")[0])
    with pytest.raises(ValueError, match=r"limit of 4,096.*native kernel.*default_device\('cpu'"):
        later.trace(values).lower(lowering_platforms=("cuda",))
    np.testing.assert_allclose(later(values), at_rest, atol=1e-6)


@pytest.mark.slow
def test_an_exported_program_gives_the_kernels_answers(monkeypatch):
    monkeypatch.setattr(chains, "MOST_STATES_WITHOUT_FRONTS", 10)
    edges = queues(5)

    @jax.jit
    def answers(values):
        chain = edges.with_values(values)
        later = cj.transient(chain, initial=np.arange(25), times=np.array([0.5, 2]))
        return cj.stationary(chain).probs, cj.hitting_times(chain, targets=0).times, later.probs

    values = np.float32(edges.values)
    exported = jax.export.export(answers)(values).call(values)
    for got, expected in zip(exported, answers(values), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5)


def test_scipy_orders_the_states_where_there_is_no_metis(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    edges = queues(61)
    np.testing.assert_allclose(cj.stationary(edges).log_probs, log_probs_of_queues(61), rtol=1e-6)
    # The order as given would fill a band of 61 states on each side.
    assert fronts.tree_of(edges._graph.pattern).bytes < 8 * 61**3


def test_a_damaged_plan_is_an_error_or_an_answer_and_never_a_crash():
    edges, rng = queues(6), np.random.default_rng(0)
    plan = np.r_[tables.packed([[0, 1, 0, 1]]), fronts.tables(edges._graph.pattern)]
    rates, cotangent = np.float32(edges.values)[None], np.eye(1, 36, dtype=np.float32)

    @jax.jit
    def run(plan):
        roles, wanted = (
            [call.Role(Field.VALUES)],
            {0: jax.ShapeDtypeStruct(rates.shape, rates.dtype)},
        )
        routine = call.Routine("fronts", plan, {})
        return routine.run(roles, Mode.VJP, [rates], {Field.PROBS: cotangent}, wanted)[0]

    assert np.isfinite(run(plan)).all()
    refusals = 0
    for place in range(len(plan)):
        for value in -1, plan[place] + 1, rng.integers(40), 2**31 - 1:
            try:
                run(
                    np.where(np.arange(len(plan)) == place, value, plan).astype(np.int32)
                ).block_until_ready()
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                assert "kernel refuses" in str(error)
                refusals += 1
    assert refusals > len(plan)


_DIGEST = """
import hashlib, jax, numpy as np, ctmc_jax as cj
from large_chains import tangle
jax.config.update("jax_enable_x64", True)
edges, solve = tangle(6000), lambda edges: cj.stationary(edges).probs
probs, pull = jax.vjp(solve, edges)
slope = jax.jvp(solve, [edges], [edges.with_values(edges.values**2)])[1]
print(hashlib.sha256(np.r_[probs, slope, pull(probs)[0].values]).hexdigest())
"""


@pytest.mark.slow
def test_no_bit_depends_on_the_number_of_threads():
    def digest(threads):
        settings = {"PJRT_NPROC": str(threads), "PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.check_output([sys.executable, "-c", _DIGEST], env=os.environ | settings)

    assert digest(1) == digest(7)
