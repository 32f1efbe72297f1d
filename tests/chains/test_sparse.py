"""Chains given by their edges."""

import jax
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR
from scipy.special import log_softmax

import ctmc_jax as cj


def tandem(side, arrival=0.5, first=1.0, second=2.0):
    """Two queues in a row, with a fixed number of jobs: a closed network, with a product form."""
    states = [(a, b) for a in range(side) for b in range(side - a)]
    index = {state: i for i, state in enumerate(states)}
    moves = [((1, 0), arrival), ((-1, 1), first), ((0, -1), second)]
    edges = [
        (i, index[a + da, b + db], rate)
        for (a, b), i in index.items()
        for (da, db), rate in moves
        if (a + da, b + db) in index
    ]
    log_probs = log_softmax(np.array(states) @ np.log([arrival / first, arrival / second]))
    return cj.EdgeList(*map(list, zip(*edges, strict=True))), log_probs


@pytest.mark.parametrize("solver", ["elimination", "lu", "power", "gmres"])
@pytest.mark.slow
def test_a_product_form_network(solver):
    edges, expected = tandem(8)
    solution = cj.stationary(edges, solver=solver).check()
    np.testing.assert_allclose(solution.log_probs, expected, atol=5e-6)


@pytest.mark.slow
def test_a_grid_that_leaves_a_large_dense_remainder():
    edges, expected = tandem(85, arrival=0.9, second=1.1)
    assert edges._graph.pattern.plan.core > 100
    np.testing.assert_allclose(cj.stationary(edges).check().log_probs, expected, atol=1e-4)


@pytest.mark.slow
def test_a_birth_death_chain_of_100_000_states():
    size, states = 100_000, np.arange(100_000)
    births, deaths = np.random.default_rng(0).uniform(0.25, 0.5, (2, size - 1)).astype(np.float32)
    rates = np.stack([np.r_[births, births], np.r_[births / 2, deaths]])
    edges = cj.EdgeList(np.r_[states[:-1], states[1:]], np.r_[states[1:], states[:-1]], rates)
    ratios = np.log(rates[:, : size - 1].astype(float) / rates[:, size - 1 :])
    expected = log_softmax(np.pad(ratios.cumsum(1), ((0, 0), (1, 0))), axis=1)
    got = cj.stationary(edges).check().log_probs
    np.testing.assert_allclose(got, expected, atol=1e-4 + 1e-7 * size, rtol=1e-5)


def test_loops_are_ignored_repeats_add_and_a_transposed_generator_is_flagged():
    values = [[1, 1, 6, 0, 0], [1, 1, 6, -2, -6], [1, 1, 6, -6, -2], [0, 0, 0, 1, 1]]
    solution = cj.stationary(cj.EdgeList([0, 0, 1, 0, 1], [1, 1, 0, 0, 1], values))
    assert solution.status.tolist() == [0, 0, cj.Status.INVALID_INPUT, cj.Status.NOT_UNIQUE]
    np.testing.assert_allclose(solution.probs[:2], [[0.75, 0.25]] * 2, rtol=1e-6)


def test_scipy_and_bcoo_give_the_same_edges_and_share_a_compilation():
    matrix, traces = np.array([[0, 1, 0], [0, 0, 2], [4, 0, 0]], np.float32), []
    total = jax.jit(lambda edges: traces.append(1) or edges.values.sum())
    padded = BCOO(
        (np.float32([1, 2, 4, 0]), np.int32([[0, 1], [1, 2], [2, 0], [3, 3]])), shape=(3, 3)
    )
    rows = scipy.sparse.csr_array(matrix)
    for given in rows, scipy.sparse.coo_matrix(matrix), BCSR.from_scipy_sparse(rows), padded:
        edges = cj.EdgeList.from_matrix(given)
        assert (edges.sources.tolist(), edges.targets.tolist()) == ([0, 1, 2], [1, 2, 0])
        assert total(edges) == 7
        assert jax.eval_shape(lambda given=given: cj.stationary(given)).probs.shape == (3,)
    assert len(traces) == 1
    with pytest.raises(TypeError, match="from_matrix outside jit"):
        jax.eval_shape(cj.stationary, padded)
    with pytest.raises(TypeError, match="cannot hold log_rates"):
        cj.stationary(log_rates=padded)
    with pytest.raises(TypeError, match="one EdgeList"):
        cj.stationary([padded, padded])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([0], [1, 0], [1]), ValueError, r"both must be \[edges\]"),
        (([0.5], [1], [1]), TypeError, "sources must be integers"),
        (([0], [-1], [1]), ValueError, "names state -1"),
        (([0], [2], [1], 2), ValueError, "names state 2"),
        (([0], [10**12], [1]), ValueError, "must be 1 to"),
        (([0], [1], [1, 2]), ValueError, r"must be \[..., 1\]"),
    ],
)
def test_bad_edges_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        cj.EdgeList(*arguments)
