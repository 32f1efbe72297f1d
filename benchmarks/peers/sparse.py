"""SciPy's sparse solvers, each in the ways that might be its fastest."""

from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.integrate
import scipy.stats
from scipy import sparse
from scipy.sparse import linalg

Solver = Callable[[sparse.csc_array, np.ndarray], np.ndarray]


def _factors(matrix: sparse.csc_array) -> linalg.SuperLU:
    """A generator needs no pivoting, and SuperLU is often faster for being told so."""
    return linalg.splu(matrix, "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})


SOLVERS: list[Solver] = [
    lambda matrix, right: _factors(matrix).solve(right),
    partial(linalg.spsolve, permc_spec="MMD_AT_PLUS_A"),
    partial(linalg.spsolve, permc_spec="COLAMD"),
]


def generator(sources: np.ndarray, targets: np.ndarray, rates: np.ndarray) -> sparse.csr_array:
    """Q, in float64."""
    size = max(sources.max(), targets.max()) + 1
    matrix = sparse.csr_array((rates.astype(float), (sources, targets)), (size, size))
    return matrix - sparse.diags_array(matrix.sum(1))


def log_stationary(q: sparse.csr_array, likely: int, solve: Solver = SOLVERS[0]) -> np.ndarray:
    """Fixes the mass of a likely state, which keeps the matrix sparse and well conditioned."""
    others = np.arange(q.shape[0]) != likely
    mass = np.insert(solve(q[others][:, others].T, -q[[likely]].toarray()[0, others]), likely, 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(mass / mass.sum())


def refined_log_stationary(q: sparse.csr_array, likely: int) -> np.ndarray:
    """A reference: the same, corrected by the flows' imbalance in extended precision."""
    others, moves = np.arange(q.shape[0]) != likely, sparse.triu(q, 1) + sparse.tril(q, -1)
    factors, moves = _factors(q[others][:, others].T), moves.astype(np.longdouble)
    mass = (~others).astype(np.longdouble)
    for _ in range(4):
        mass[others] -= factors.solve((mass @ moves - mass * moves.sum(1))[others].astype(float))
    return np.log(mass / mass.sum()).astype(float)


def absorption(q: sparse.csr_array, masks: np.ndarray, solve: Solver = SOLVERS[0]) -> np.ndarray:
    """The `[n, k]` chances of entering each set first."""
    chances, free = masks.T.astype(float), ~masks.any(0)
    chances[free] = solve(q[free][:, free].tocsc(), -q[free] @ chances)
    return chances


def iterated_absorption(q: sparse.csr_array, masks: np.ndarray, tolerance: float) -> np.ndarray:
    """The same by Jacobi's iteration, until every state's chances sum to nearly 1."""
    free = ~masks.any(0)
    jumps = sparse.eye_array(len(free)) - sparse.diags_array(free / q.diagonal()) @ q
    jumps, chances = jumps.tocsr(), masks.T.astype(float)
    jumps.eliminate_zeros()
    while chances.sum(1).min() < 1 - tolerance:
        for _ in range(100):
            chances = jumps @ chances
    return chances


def uniformisation(q: sparse.csr_array, start: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The distributions by a plain loop, which leaves out Poisson weights below 1e-14."""
    pace = -q.diagonal().min()
    step = (sparse.eye_array(len(start)) + q.T / pace).tocsr()
    terms = np.arange(scipy.stats.poisson.isf(1e-14, pace * times.max()))
    found, term = np.zeros((len(times), len(start))), start
    for weights in scipy.stats.poisson.pmf(terms[:, None], pace * times):
        for row in np.flatnonzero(weights > 1e-14):
            found[row] += weights[row] * term
        term = step @ term
    return found


def expm_multiply(q: sparse.csr_array, start: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The distributions at evenly spaced times."""
    return linalg.expm_multiply(q.T.tocsr(), start, times[0], times[-1], len(times))


def integrate(
    q: sparse.csr_array, start: np.ndarray, times: np.ndarray, method: str, tolerance: float
) -> np.ndarray:
    """The same by an implicit method, which is given the sparse Jacobian."""
    flow = q.T.tocsr()
    options = {"jac": q.T.tocsc(), "rtol": tolerance, "atol": tolerance / 1000}
    span = 0, times[-1]
    return scipy.integrate.solve_ivp(
        lambda _, p: flow @ p, span, start, method, times, **options
    ).y.T
