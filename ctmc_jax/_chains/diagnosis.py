"""Says why one chain's result is not `OK`. It runs on the host, and only when asked."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Array

from ctmc_jax._base.labels import abridged
from ctmc_jax._base.status import Cause, HasStatus, Row, Status, figure, row_of, with_causes
from ctmc_jax._chains.inputs import Chains
from ctmc_jax._linalg import Graph, Scaled, legal, masks

_Result = TypeVar("_Result", bound=HasStatus)

_MOST_NAMED = 4


class _Arguments(NamedTuple):
    """What a call was given beside its chains."""

    initial: Scaled | None
    times: Scaled | None
    targets: Any
    endless: bool  # whether a time may be infinite


def explained(
    result: _Result,
    chains: Chains,
    *,
    initial: Scaled | None = None,
    times: Scaled | None = None,
    targets: Any = None,
    endless: bool = False,
) -> _Result:
    """Lets the result's `check()` name the entry at fault. `times` are `[..., 1]`."""

    def cause_of(status: Status, row: Row) -> Cause:
        rates = row_of(chains.rates, row, chains.graph.ndim)
        # A mask cannot be at fault, and a list of states is the same in every row.
        states = () if targets is None or targets.dtype == bool else np.array(targets).ravel()
        given = _Arguments(row_of(initial, row), row_of(times, row), states, endless)
        alone = Chains(rates, chains.graph, chains.dtype, chains.labels)
        return functools.partial(_cause, alone, given, status)

    return with_causes(result, (chains, initial, times, targets), cause_of)


def closed_classes(sources: np.ndarray, targets: np.ndarray, size: int) -> list[np.ndarray]:
    """The states of each set that has no edge out and no smaller such set, by first state."""
    # SciPy's sparse graphs are slow to import.
    from scipy.sparse import coo_array, csgraph

    links = coo_array((np.ones(len(sources)), (sources, targets)), (size, size))
    part = csgraph.connected_components(links, connection="strong")[1]
    states = np.flatnonzero(~np.isin(part, part[sources[part[sources] != part[targets]]]))
    states = states[np.argsort(part[states], kind="stable")]
    return sorted(np.split(states, np.flatnonzero(np.diff(part[states])) + 1), key=min)


def values_of(given: Any) -> np.ndarray:
    """An array or `Scaled` numbers, in float64."""
    if not isinstance(given, Scaled):
        return given.astype(float)
    factor = 1 if given.factor is None else values_of(given.factor)
    if given.log is None:
        return np.asarray(factor)
    log = values_of(given.log)
    # A finite logarithm must give neither 0 nor infinity.
    return factor * np.exp(np.where(np.isfinite(log), log.clip(-600, 600), log))


def without_masks(logs: np.ndarray) -> np.ndarray:
    """The logarithms, with −∞ for each that some executor takes for a mask."""
    return np.where(logs - logs.max() < -masks.resolution(np.dtype(np.float32)), -np.inf, logs)


def _cause(chain: Chains, given: _Arguments, status: Status) -> str | None:
    with np.errstate(all="ignore"):
        if status == Status.INVALID_INPUT:
            return next(_faults(chain, given), None)
        if given.times is None:
            return _several_classes(chain, status)
        return (
            "the largest rate times the time is too large to follow; for the limit, use stationary"
        )


def _faults(chain: Chains, given: _Arguments) -> Iterator[str]:
    """What makes a row `INVALID_INPUT`, as legal.py decides it."""
    size, (sources, targets, rates) = chain.graph.size, _edges(chain)
    what = "log-rate" if chain.rates.factor is None else "rate"
    for edge in np.flatnonzero(~((rates >= 0) & (rates < np.inf)) & (sources != targets)):
        ends = f"from state {_name(chain, sources[edge])} to state {_name(chain, targets[edge])}"
        yield f"the {what} {ends} is {figure(rates[edge])}"
    if given.initial is not None:
        masses = values_of(given.initial)
        for state in np.flatnonzero(~((masses >= 0) & (masses < np.inf))):
            yield f"initial is {figure(masses[state])} for state {_name(chain, state)}"
        if not masses.any():
            yield "initial has no mass"
    time = 0 if given.times is None else values_of(given.times).item()
    if not (time >= 0 and (given.endless or time < np.inf)):
        finite = "" if given.endless else "finite and "
        yield f"the time is {figure(time)}, but must be {finite}0 or more"
    for state in given.targets:
        if not -size <= state < size:
            yield f"targets names state {state}, but states are 0 to {size - 1}"
    yield from _conventions(chain)


@functools.partial(jax.jit, static_argnums=0)
def _signs(graph: Graph, rates: Scaled) -> tuple[Array, ...]:
    """What gives away each other convention, and each row's sum."""
    sums = legal.Sums.of(graph, rates)
    leaks, flipped = sums.leaks(), sums._replace(row=sums.column, column=sums.row)
    # A leak leaves some column short too, unless the columns are what should sum to 0.
    transposed = sums.is_transposed_generator() | (leaks.any() & ~flipped.leaks().any())
    totals = sums.diagonal + sums.row
    return sums.is_column_stochastic(), transposed, leaks, sums.is_one_step(), totals


def _conventions(chain: Chains) -> Iterator[str]:
    signs = jax.device_get(_signs(chain.graph, chain.broadcast(())))
    column_stochastic, transposed, leaks, one_step, totals = signs
    transpose = "rates[i, j] must be the rate from i to j, so pass the transpose"
    if column_stochastic:
        yield f"the matrix is column-stochastic: its columns sum to 1, not its rows. {transpose}"
    if transposed:
        yield f"the generator is transposed: its columns sum to 0, not its rows. {transpose}"
    for state in np.flatnonzero(leaks):
        total = figure(totals[state])
        yield (
            f"the generator leaks: the row of state {_name(chain, state)} sums to {total}. To keep "
            "the leak, add an absorbing state that it flows into. To drop it, zero the diagonal"
        )
    if one_step:
        yield (
            "the matrix is a one-step transition matrix P, whose rows sum to 1. For k steps, use "
            "jnp.linalg.matrix_power(P, k). For one step in a unit of time on average, pass P - I"
        )


def _several_classes(chain: Chains, status: Status) -> str | None:
    sources, targets, rates = _edges(chain)
    linked = (rates > 0) & (sources != targets)
    if chain.rates.factor is None and linked.any():
        linked &= without_masks(np.where(linked, chain.rates.log.ravel(), -np.inf)) > -np.inf
    classes = closed_classes(sources[linked], targets[linked], chain.graph.size)
    if len(classes) < 2:
        return None
    labels = chain.labels or range(chain.graph.size)
    named = ", ".join(abridged([labels[i] for i in each]) for each in classes[:_MOST_NAMED])
    named += ", …" if classes[_MOST_NAMED:] else ""
    advice = "; use solver='elimination'" if status == Status.NOT_CONVERGED else ""
    return f"the chain has {len(classes):,} closed classes of states: {named}{advice}"


def _edges(chain: Chains) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The source, the target and the rate of each entry."""
    pattern, size = chain.graph.pattern, chain.graph.size
    ends = (pattern.sources, pattern.targets) if pattern else np.divmod(np.arange(size**2), size)
    return *ends, values_of(chain.rates).ravel()


def _name(chain: Chains, state: Any) -> str:
    return repr(chain.labels[state]) if chain.labels else str(state)
