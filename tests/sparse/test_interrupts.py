"""Ctrl-C, in a dense solve and in the planning of a sparse one."""

import contextlib
import signal
import sys
import threading
import time

import jax
import numpy as np
import pytest
from large_chains import log_probs_of_queues, queues

import ctmc_jax as cj
from ctmc_jax._linalg.native import fronts, ordering


@pytest.fixture
def default_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(("chains", "size"), [(1, 1000), (2000, 40)])
def test_ctrl_c_stops_a_dense_solve(chains, size, default_handler):
    rates = np.eye(size, k=1, dtype=np.float32)

    def stays(times):
        return cj.transient(rates, initial=np.eye(1, size)[0], times=times).log_probs[:, 0]

    times = np.full(chains, 1e25, np.float32)  # so that it squares for a long time
    solve = jax.jit(stays).lower(times).compile()
    timer, start = threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]), time.process_time()
    # The kernel's error may come first, and Python's own then follows at once.
    with pytest.raises(KeyboardInterrupt), contextlib.suppress(jax.errors.JaxRuntimeError):
        timer.start()
        solve(times).block_until_ready()
    jax.numpy.ones(1).block_until_ready()
    assert time.process_time() - start < 5


def test_a_large_graph_is_ordered_in_another_process(monkeypatch):
    monkeypatch.setattr(fronts, "LEAST_LINKS_ORDERED_APART", 0)
    monkeypatch.delattr(ordering, "ranks")
    np.testing.assert_allclose(cj.stationary(queues(37)).log_probs, log_probs_of_queues(37), 1e-6)


def test_it_is_ordered_in_this_one_if_no_other_can_start(monkeypatch):
    monkeypatch.setattr(fronts, "LEAST_LINKS_ORDERED_APART", 0)
    monkeypatch.setattr(sys, "executable", "")
    np.testing.assert_allclose(cj.stationary(queues(38)).log_probs, log_probs_of_queues(38), 1e-6)
