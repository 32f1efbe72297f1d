"""The groups that compare the solvers of `stationary`, and time sparse chains and time itself."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from jax import Array
from scipy.special import softmax

import ctmc_jax as cj
from benchmarks import display, reference
from benchmarks.results import Result
from benchmarks.suite import OURS, Case, Contender, Group
from ctmc_jax._report.table import Table

_SOLVERS = ("elimination", "lu", "power", "gmres")

# The spread of the log-rates, and the factor on the rates between two halves. A scale indexes this.
_KINDS = {
    "mild": (1, 1),
    "stiff": (10, 1),
    "very stiff": (20, 1),
    "halves joined by 1e-4": (1, 1e-4),
    "halves joined by 1e-12": (1, 1e-12),
}

Edges = Callable[[], cj.EdgeList]


def _name(solver: str) -> str:
    return OURS if solver == "elimination" else f"{OURS} {solver}"


def _dense(rows: int, states: int, kind: float) -> np.ndarray:
    spread, coupling = list(_KINDS.values())[int(kind)]
    logs = spread * np.random.default_rng(0).standard_normal((rows, states, states))
    half = np.arange(states) < states // 2
    return (np.exp(logs.clip(-80, 80)) * np.where(half[:, None] == half, 1, coupling)).astype("f")


def _vouched(solver: str, edges: Edges | None, rates: Array) -> Array:
    """The probabilities, or NaN, which counts as wrong, where they are not `OK`."""
    solution = cj.stationary(edges().with_values(rates) if edges else rates, solver=solver)
    return jnp.where(solution.status[:, None] == cj.Status.OK, solution.probs, jnp.nan)


def _ok_rows(solver: str, rates: np.ndarray) -> np.ndarray:
    """Its error is that of the rows that are `OK`."""
    probs = np.asarray(_vouched(solver, None, jnp.asarray(rates)))
    return np.where(np.isnan(probs), reference.stationary(rates), probs)


def _flags(solver: str, rates: np.ndarray) -> np.ndarray:
    """Its wrong rows are those that are flagged."""
    probs = np.asarray(_vouched(solver, None, jnp.asarray(rates)))
    return np.where(np.isnan(probs), np.nan, reference.stationary(rates))


def _accuracy_cases(quick: bool) -> list[Case]:
    contenders = []
    for solver in _SOLVERS[:2] if quick else _SOLVERS:
        contenders += [
            Contender(solver, functools.partial(_ok_rows, solver), "host", answer="checked"),
            Contender(f"{solver} flags", functools.partial(_flags, solver), "host"),
        ]
    inputs = functools.partial(_dense, 50, 8)
    scales = range(len(_KINDS))
    return [Case("8 states", inputs, contenders, reference.stationary, 50, scales, repeats=1)]


def _accuracy_tables(results: Sequence[Result]) -> dict[str, Table]:
    def cell(solver: str, scale: int) -> str:
        kept, flags = results[0].get(solver, scale), results[0].get(f"{solver} flags", scale)
        if not (kept and flags and flags.error):
            return display.NOTHING
        ok = flags.error.rows - flags.error.wrong
        return f"{ok} OK, within {display.relative_error(kept)}" if ok else "0 OK"

    lines = [[kind, *(cell(s, scale) for s in _SOLVERS)] for scale, kind in enumerate(_KINDS)]
    title = "Of 50 chains of 8 states, how many are OK, and their largest relative error"
    return {"solvers-accuracy": Table(title, ["chains", *_SOLVERS], lines)}


def _speed_cases(quick: bool) -> list[Case]:
    contenders = [
        Contender(_name(solver), functools.partial(_vouched, solver, None), answer="checked")
        for solver in (_SOLVERS[::2] if quick else _SOLVERS)
    ]
    return [
        Case(
            f"{states} states",
            functools.partial(_dense, rows, states),
            contenders,
            reference.stationary,
            reference_rows=2,
            scales=(0,),
            size=states,
            repeats=3,
        )
        for rows, states in [(1024, 16), (4, 512)][: 1 if quick else 2]
    ]


@functools.cache
def _line(states: int) -> cj.EdgeList:
    """A birth–death chain with uneven rates, whose mass is spread along all its length."""
    conductance, weight = np.random.default_rng(0).lognormal(size=(2, states))
    lower = np.arange(states - 1)
    sources = np.r_[lower, lower + 1]
    rates = np.tile(conductance[1:], 2) / weight[sources]
    return cj.EdgeList(sources, np.r_[lower + 1, lower], rates)


@functools.cache
def _queues(side: int) -> cj.EdgeList:
    """Two queues side by side, with room for `side - 1` jobs each."""
    state = np.arange(side**2).reshape(side, side)
    moves = [
        (state[:-1], state[1:], 0.9),
        (state[1:], state[:-1], 1.0),
        (state[:, :-1], state[:, 1:], 0.8),
        (state[:, 1:], state[:, :-1], 1.0),
    ]
    columns = [np.stack(np.broadcast_arrays(*move)).reshape(3, -1) for move in moves]
    sources, targets, rates = np.concatenate(columns, axis=1)
    return cj.EdgeList(sources.astype(int), targets.astype(int), rates)


@functools.cache
def _links(states: int) -> cj.EdgeList:
    """A ring with four random links from each state, which elimination would fill completely."""
    rng, ring = np.random.default_rng(0), np.arange(states)
    targets = np.r_[np.roll(ring, 1), rng.integers(states, size=4 * states)]
    return cj.EdgeList(np.tile(ring, 5), targets, rng.uniform(0.5, 1.5, 5 * states))


def _inflows(edges: cj.EdgeList, rates: np.ndarray) -> scipy.sparse.csc_array:
    ends, shape = (edges.targets, edges.sources), (edges.num_states,) * 2
    return scipy.sparse.csc_array((rates[0].astype(float), ends), shape)


def _scipy_solve(edges: Edges, rates: np.ndarray) -> np.ndarray:
    """Fixes the first probability, which keeps the matrix sparse."""
    inflows = _inflows(edges(), rates)
    matrix = (scipy.sparse.diags_array(inflows.sum(0)) - inflows).tocsc()
    right = -matrix[1:, [0]].toarray()
    mass = np.r_[1, scipy.sparse.linalg.spsolve(matrix[1:, 1:], right, "MMD_AT_PLUS_A")]
    return mass[None] / mass.sum()


def _scipy_power(edges: Edges, rates: np.ndarray) -> np.ndarray:
    inflows = _inflows(edges(), rates)
    outflow, mass, change = inflows.sum(0), np.ones(inflows.shape[0]), 1
    while change > 1e-12:
        old, mass = mass, inflows @ mass / outflow
        change = np.abs(mass / old - 1).max()
    return mass[None] / mass.sum()


def _line_closed_form(edges: Edges, rates: np.ndarray) -> np.ndarray:
    up, down = np.split(np.log(rates[0]), 2)
    return softmax(np.r_[0, (up - down).cumsum()])[None]


def _sparse_cases(quick: bool) -> list[Case]:
    def case(
        name: str,
        build: Callable,
        size: int,
        solvers: Sequence[str],
        peer: Callable,
        right: Callable,
    ) -> Case:
        edges, states = functools.partial(build, size), size**2 if build is _queues else size
        ours = [
            Contender(
                _name(solver),
                functools.partial(_vouched, solver, edges),
                gradient=not quick,
                answer="checked",
            )
            for solver in solvers
        ]
        peer_name = "SciPy spsolve" if peer is _scipy_solve else "SciPy power loop"
        return Case(
            name,
            lambda scale: edges().values[None].astype(np.float32),
            [*ours, Contender(peer_name, functools.partial(peer, edges), "host")],
            functools.partial(right, edges),
            # Rounding adds up along an elimination, but not in an iteration.
            tolerance=1e-4 + 1e-7 * states * ("elimination" in solvers),
            repeats=3,
        )

    states = 1000 if quick else 100_000
    cases = [
        (f"birth-death {states}", _line, states, ["elimination"], _scipy_solve, _line_closed_form),
        ("two queues 10000", _queues, 100, ["elimination", "gmres"], _scipy_solve, _scipy_solve),
        (f"random links {states}", _links, states, ["power"], _scipy_power, _scipy_power),
    ]
    return [case(*each) for each in (cases[::2] if quick else cases)]


def _generators(rates: np.ndarray) -> np.ndarray:
    return rates - rates.sum(-1)[..., None] * np.eye(rates.shape[-1])


def _expm_loop(rates: np.ndarray) -> np.ndarray:
    return np.array([scipy.linalg.expm(each)[0] for each in _generators(rates)])


def _transient(rates: Array) -> Array:
    return cj.transient(rates, initial=np.eye(rates.shape[-1])[0], times=1.0).probs


def _jax_expm(rates: Array) -> Array:
    generators = rates - rates.sum(2, keepdims=True) * jnp.eye(rates.shape[-1])
    return jax.scipy.linalg.expm(generators)[:, 0]


def _near_start(states: int, rates: Array) -> Array:
    """The first ten states of a line, at the times from 1 to 20."""
    edges, start = _line(states).with_values(rates[0]), np.eye(1, states)[0]
    return cj.transient(edges, initial=start, times=np.arange(21.0)).probs[1:, :10].reshape(1, -1)


def _near_start_by_scipy(states: int, rates: np.ndarray) -> np.ndarray:
    inflows = _inflows(_line(states), rates)
    generator = inflows - scipy.sparse.diags_array(inflows.sum(0))
    probs = scipy.sparse.linalg.expm_multiply(generator, np.eye(1, states)[0], 0, 20, 21)
    return probs[1:, :10].reshape(1, -1)


def _transient_cases(quick: bool) -> list[Case]:
    contenders = [
        Contender(OURS, _transient, gradient=not quick, answer="checked"),
        *[Contender("jax.scipy.linalg.expm", _jax_expm, gradient=True)] * (not quick),
    ]
    dense = [
        Case(
            f"{states} states",
            functools.partial(_dense, 1024, states),
            contenders,
            _expm_loop,
            scales=(0,),
            size=states,
            repeats=3,
        )
        for states in ([4] if quick else [4, 16, 64])
    ]
    lines = [
        Case(
            f"a line of {states:,}, at 21 times",
            functools.partial(lambda edges, _: np.ones((1, edges), np.float32), 2 * states - 2),
            [
                Contender(OURS, functools.partial(_near_start, states), answer="checked"),
                Contender("SciPy expm_multiply", peer, "host"),
            ],
            peer,
            size=states,
            repeats=3,
        )
        for states in ([300] if quick else [300, 1000, 3000])
        for peer in [functools.partial(_near_start_by_scipy, states)]
    ]
    return dense + lines


def _transient_tables(results: Sequence[Result]) -> dict[str, Table]:
    return {
        "transient": display.speeds("Transients of dense batches, and of one sparse line", results),
        "transient-errors": display.errors("Their errors", results),
    }


def _timed(name: str, title: str, cases: Callable[[bool], list[Case]]) -> Group:
    return Group(name, cases, lambda results: {name: display.speeds(title, results)})


GROUPS = [
    Group("solvers-accuracy", _accuracy_cases, _accuracy_tables),
    _timed("solvers-speed", "Each solver on mild dense chains", _speed_cases),
    _timed("sparse", "One large sparse chain", _sparse_cases),
    Group("transient", _transient_cases, _transient_tables),
]
