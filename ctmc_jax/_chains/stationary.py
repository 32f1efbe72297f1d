"""The stationary distribution of a batch of chains."""

from jax.typing import ArrayLike

from ctmc_jax._base.arguments import batch_shape
from ctmc_jax._chains import iterated
from ctmc_jax._chains.diagnosis import explained
from ctmc_jax._chains.inputs import Chains, Rates
from ctmc_jax._chains.programs import jit_of_chains
from ctmc_jax._chains.solution import Solution
from ctmc_jax._chains.solvers import read_solver
from ctmc_jax._linalg import Graph, Iteration, Scaled, read_backend, solve

_SOLVERS = "auto", "elimination", "lu", "power", "gmres"


def stationary(
    rates: Rates = None,
    *,
    log_rates: Rates = None,
    solver: str = "auto",
    initial: ArrayLike | None = None,
    tolerance: float = 1e-6,
    max_steps: int = 20_000,
    backend: str = "auto",
) -> Solution:
    """Computes the stationary distribution of each chain in a batch.

    This is the long-run share of time π that the chain spends in each state. With q_ij the rate
    from i to j, it balances the flows into and out of every state j::

        Σ_{i≠j} π_i q_ij = π_j Σ_{i≠j} q_ji        and        Σ_j π_j = 1

    Most chains are solved by the elimination of Grassmann, Taksar and Heyman (1985). It never
    subtracts, so even the smallest probability keeps its relative accuracy. If a chain has several
    closed classes, it returns the limit from `initial`, with the status `NOT_UNIQUE`.

    Where elimination would be slow or too large, `"auto"` iterates. An iteration is `OK` only if it
    proves that every probability has a relative error below `tolerance`. Otherwise, and for several
    closed classes, `"auto"` eliminates after all if it can, and the rest are `NOT_CONVERGED`.

    Args:
        rates: `[..., n, n]`, where `rates[..., i, j]` is the rate from i to j. The diagonal does
            not enter the answer, so a generator, a table of rates and a row-stochastic matrix all
            serve. One that shows a transpose or a leak makes the row `INVALID_INPUT`. A sparse
            chain is an `EdgeList`, a SciPy sparse matrix or a `BCOO`.
        log_rates: The logarithms of the rates, instead.
        solver: `"auto"`, `"elimination"`, `"lu"`, `"power"` or `"gmres"`.
        initial: `[..., n]`, the start distribution, uniform by default. It matters only for a chain
            with several closed classes, solved by elimination.
        tolerance: The relative error that an iteration must prove. On a TPU, which has no float64,
            it is at least 0.01.
        max_steps: About how many products with the rates an iteration may spend on each of the
            answer, its proof and a derivative.
        backend: What runs the elimination: `"native"`, the CPU kernel; `"xla"`; or `"auto"`, which
            is the kernel wherever it can run.

    Returns:
        A `Solution`.

    Example:
        The chain leaves state 1 three times as fast as it leaves state 0.

        >>> import jax
        >>> import jax.numpy as jnp
        >>> import ctmc_jax as cj
        >>> rates = jnp.array([[0.0, 1.0], [3.0, 0.0]])
        >>> print(cj.stationary(rates).probs)
        [0.75 0.25]

        Here π_0 = q_10 / (q_01 + q_10), so its derivative by q_01 is −3/16.

        >>> gradient = jax.grad(lambda rates: cj.stationary(rates).probs[0])(rates)
        >>> print(f"{gradient[0, 1]:.4f}")
        -0.1875
    """
    iteration = read_solver(solver, _SOLVERS, tolerance, max_steps)
    backend = read_backend(backend)

    def check_size(graph: Graph) -> None:
        if solver == "lu" or (solver == "auto" and not graph.pattern):
            solve.check_dense(graph, iterated=solver == "auto")
        elif solver == "elimination":
            solve.check_elimination(graph, backend)

    advice = "Give an EdgeList, with solver='auto'."
    chains = Chains.of(rates, log_rates, check_size=check_size, advice=advice)
    start = chains.initial(initial)
    options = {"solver": solver, "iteration": iteration, "backend": backend}
    return explained(_stationary(chains.rescaled()[0], start, **options), chains, initial=start)


@jit_of_chains("solver", "iteration", "backend")
def _stationary(
    chains: Chains, initial: Scaled | None, solver: str, iteration: Iteration | None, backend: str
) -> Solution:
    batch = batch_shape(rates=chains.batch, initial=initial.shape[:-1] if initial else ())
    rates, start = chains.broadcast(batch), initial and initial.broadcast(batch, chains.dtype)
    if solver == "auto" and _is_refused(chains.graph, backend, iteration):
        solver = "gmres"
    if iteration and solver != "auto":
        return iterated.stationary(chains.graph, rates, start, iterated.Options(solver, *iteration))
    return Solution(*solve.stationary(chains.graph, rates, start, backend, iteration))


def _is_refused(graph: Graph, backend: str, iteration: Iteration | None) -> bool:
    try:
        solve.check_elimination(graph, backend, iteration)
    except ValueError:
        return True
    return False
