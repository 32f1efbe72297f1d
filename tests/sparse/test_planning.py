"""What is refused, and what the kernel makes of its plan and its threads."""

import gc
import weakref

import numpy as np
import pytest
from large_chains import queues

import ctmc_jax as cj
from ctmc_jax._linalg.native import fronts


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
