"""Ctrl-C, in a solve and in its planning."""

import signal
import sys
import threading

import jax
import numpy as np
import pytest
from large_chains import log_probs_of_queues, queues

import ctmc_jax as cj
from ctmc_jax._linalg.native import fronts, ordering


def interrupted(solve, argument, delay):
    """The result of a solve that has Ctrl-C after a delay. Python's own error is held back."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(delay, signal.raise_signal, [signal.SIGINT])
    try:
        compiled = jax.jit(solve).lower(argument).compile()
        signal.signal(signal.SIGINT, lambda *_: None)
        timer.start()
        results = [np.asarray(compiled(argument))]
        while timer.is_alive():
            results.append(np.asarray(compiled(argument)))
        return results
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize(("chains", "size"), [(4, 1000), (4000, 40)])
def test_ctrl_c_stops_a_dense_solve(chains, size):
    rates = np.eye(size, k=1, dtype=np.float32)

    def stays(times):
        return cj.transient(rates, initial=np.eye(1, size)[0], times=times).log_probs[:, 0]

    with pytest.raises(jax.errors.JaxRuntimeError, match="interrupted"):
        interrupted(stays, np.full(chains, 1e25, np.float32), 0.5)  # It squares for a long time.


def test_ctrl_c_stops_a_sparse_solve():
    ring = cj.EdgeList(np.arange(20_000), np.roll(np.arange(20_000), 1), np.ones(20_000))

    def walk(times):
        return cj.transient(ring, initial=np.eye(1, 20_000)[0], times=times).probs

    with pytest.raises(jax.errors.JaxRuntimeError, match="interrupted"):
        interrupted(walk, np.float32(1e7), 0.5)


def test_ctrl_c_lets_a_short_solve_end():
    rates = np.ones((8, 300, 300), np.float32)
    results = interrupted(lambda rates: cj.stationary(rates).probs, rates, 0.1)
    np.testing.assert_allclose(results, 1 / 300, 1e-4)


def test_a_large_graph_is_ordered_in_another_process(monkeypatch):
    monkeypatch.setattr(fronts, "LEAST_LINKS_ORDERED_APART", 0)
    monkeypatch.delattr(ordering, "ranks")
    np.testing.assert_allclose(cj.stationary(queues(37)).log_probs, log_probs_of_queues(37), 1e-6)


def test_it_is_ordered_in_this_one_if_no_other_can_start(monkeypatch):
    monkeypatch.setattr(fronts, "LEAST_LINKS_ORDERED_APART", 0)
    monkeypatch.setattr(sys, "executable", None)
    np.testing.assert_allclose(cj.stationary(queues(38)).log_probs, log_probs_of_queues(38), 1e-6)
