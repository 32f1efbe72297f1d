"""The groups that set large sparse chains beside SciPy."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax

import ctmc_jax as cj
from benchmarks import display
from benchmarks import large_chains as chains
from benchmarks.peers import sparse
from benchmarks.results import Measurement, Result
from benchmarks.suite import OURS, Case, Contender, Group, on_cpu
from ctmc_jax._report.table import Table

_SCIPY = "SciPy LU"
# SciPy's transients are right only in absolute terms, so smaller probabilities are not compared.
_FLOOR = 1e-5


@dataclasses.dataclass(frozen=True)
class _Model:
    """A chain that is built when it is first needed. Its rates have the shape `[1, edges]`."""

    build: Callable[[int], cj.EdgeList]
    extent: int
    states: int
    likely: int = 0  # a state, where transients start too

    def case(self, contenders: Sequence[Contender], reference: Callable, **options: Any) -> Case:
        name = f"{self.build.__name__} {self.states}"
        return Case(name, self.rates, contenders, reference, size=self.states, **options)

    def rates(self, scale: float) -> np.ndarray:
        return self.build(self.extent).values[None].astype(np.float32)

    def edges(self, rates: Any) -> cj.EdgeList:
        return self.build(self.extent).with_values(rates)

    def by_scipy(self, function: Callable, rates: np.ndarray, **options: Any) -> np.ndarray:
        edges = self.build(self.extent)
        return function(sparse.generator(edges.sources, edges.targets, rates[0]), **options)[None]

    def log_probs(self, rates: Any) -> Any:
        return cj.stationary(self.edges(rates)).log_probs

    def closed_form(self, rates: np.ndarray) -> np.ndarray:
        """That of the grid."""
        return log_softmax(-np.log(2) * sum(np.divmod(np.arange(self.states), self.extent)))[None]


def _square(build: Callable[[int], cj.EdgeList], side: int, likely: int = 0) -> _Model:
    return _Model(build, side, side**2, likely)


def _fastest_lu(model: _Model, function: Callable, **options: Any) -> Contender:
    ways = [partial(model.by_scipy, function, solve=solve, **options) for solve in sparse.SOLVERS]
    return Contender(_SCIPY, ways[0], "host", rewrites=ways[1:])


def _stationary(model: _Model, closed_form: bool = False) -> Case:
    ours = Contender(OURS, model.log_probs, gradient=not closed_form, answer="checked")
    refined = partial(model.by_scipy, sparse.refined_log_stationary, likely=model.likely)
    theirs = _fastest_lu(model, sparse.log_stationary, likely=model.likely)
    reference = model.closed_form if closed_form else refined
    return model.case([ours, theirs], reference, tolerance=1e-5, repeats=5)


def _stationary_cases(quick: bool) -> list[Case]:
    if quick:
        return [_stationary(_square(chains.grid, 40))]
    return [
        _stationary(_square(chains.grid, 100)),
        _stationary(_Model(chains.cells, 10_000, 10_000, likely=9999)),
        _stationary(_square(chains.toggle, 120, likely=2 * 120 + 60)),
        _stationary(_square(chains.grid, 167), closed_form=True),
        _stationary(_square(chains.tandem, 316)),
    ]


def _first_cases(quick: bool) -> list[Case]:
    def case(model: _Model) -> Case:
        theirs = partial(model.by_scipy, sparse.log_stationary, likely=0)
        contenders = [
            Contender(OURS, model.log_probs, "process", answer="checked"),
            Contender(_SCIPY, theirs, "process"),
        ]
        return model.case(contenders, model.closed_form, tolerance=1e-5, repeats=1)

    return [case(_square(chains.grid, side)) for side in ([40] if quick else [100, 316, 1000])]


def _absorption_cases(quick: bool) -> list[Case]:
    count = 1500 if quick else 7000
    model, masks = _Model(chains.cells, count, count), chains.fates(count)

    def ours(rates: Any) -> Any:
        return cj.absorption_probabilities(model.edges(rates), targets=masks).probs

    contenders = [
        Contender(OURS, ours, gradient=True, answer="checked"),
        _fastest_lu(model, sparse.absorption, masks=masks),
    ]
    return [model.case(contenders, partial(model.by_scipy, sparse.absorption, masks=masks))]


def _transient(
    model: _Model, last: float, stiff: bool = False, gradient: bool = False, by_loop: bool = False
) -> Case:
    start, times = np.eye(1, model.states, model.likely)[0], np.linspace(0, last, 21)

    def ours(rates: Any) -> Any:
        probs = cj.transient(model.edges(rates[0]), initial=start, times=times).probs
        return jnp.maximum(probs, _FLOOR)[None]

    def by(function: Callable, **options: Any) -> Callable:
        options |= {"start": start, "times": times}
        return lambda rates: np.maximum(model.by_scipy(function, rates, **options), _FLOOR)

    name, theirs, reference = "SciPy expm_multiply", *[by(sparse.expm_multiply)] * 2
    if by_loop:
        name, theirs, reference = "SciPy uniformisation", *[by(sparse.uniformisation)] * 2
    if stiff:
        name, theirs = "SciPy BDF", by(sparse.integrate, method="BDF", tolerance=1e-4)
        reference = by(sparse.integrate, method="BDF", tolerance=1e-9)
    contenders = [
        Contender(OURS, ours, gradient=gradient, answer="checked"),
        Contender(name, theirs, "host"),
    ]
    return model.case(contenders, reference, repeats=1 if by_loop else 5)


def _transient_cases(quick: bool) -> list[Case]:
    epidemic = _transient(_Model(chains.epidemic, 90, 4186, likely=1), 10, gradient=True)
    if quick:
        return [epidemic]
    return [
        _transient(_Model(chains.enzyme, 111, 3478), 10, stiff=True),
        epidemic,
        _transient(_square(chains.toggle, 120), 10),
        _transient(_square(chains.tandem, 316), 200),
    ]


def _polling(stations: int) -> Case:
    model = _Model(chains.polling, stations, 3 * stations * 2 ** (stations - 1))
    masks = chains.first_served(stations)

    def ours(rates: Any) -> Any:
        return cj.absorption_probabilities(model.edges(rates), targets=masks).probs

    theirs = partial(model.by_scipy, sparse.iterated_absorption, masks=masks)
    contenders = [
        Contender(OURS, ours, gradient=True, answer="checked"),
        Contender("SciPy iteration", partial(theirs, tolerance=1e-7), "host"),
    ]
    return model.case(contenders, partial(theirs, tolerance=1e-9), repeats=1)


def _overloaded(side: int) -> Case:
    """SciPy's probabilities underflow, so only those above e^−500 are compared."""
    model = _square(chains.overloaded, side, likely=side * (side - 1))

    def by(function: Callable) -> Callable:
        return lambda rates: np.fmax(model.by_scipy(function, rates, likely=model.likely), -500)

    contenders = [
        Contender(OURS, lambda rates: model.log_probs(rates).clip(-500), answer="checked"),
        Contender(_SCIPY, by(sparse.log_stationary), "host"),
    ]
    return model.case(contenders, by(sparse.refined_log_stationary), tolerance=1e-5, repeats=5)


def _demanding_cases(quick: bool) -> list[Case]:
    stations, side, people = (7, 40, 60) if quick else (12, 316, 1000)
    epidemic = _Model(chains.epidemic, people, (people + 1) * (people + 2) // 2, likely=1)
    return [
        _polling(stations),
        _stationary(_square(chains.tandem, side)),
        _overloaded(side),
        _transient(epidemic, 10, by_loop=True),
    ]


def _error(measurement: Measurement) -> str:
    error = measurement.error
    if not error or error.absolute is None:
        return "not finite"
    return f"{error.absolute:.0e}" if error.absolute else "the reference"


def _repeated(result: Result, each: Measurement) -> dict[str, str]:
    gradient = result.seconds(each.contender, gradient=True)
    return {
        "time": display.timing(each),
        f"time, relative to {OURS}": display.ratio(each.seconds / result.seconds(OURS)),
        "slowdown with gradient": display.ratio(gradient / each.seconds),
        "first call": display.duration(each.compile_seconds + each.seconds),
    }


def _once(result: Result, each: Measurement) -> dict[str, str]:
    return {
        "first call": display.duration(each.compile_seconds),
        "peak memory": display.memory(each.peak_bytes),
    }


def _table(
    title: str, cells: Callable[[Result, Measurement], dict[str, str]], results: Sequence[Result]
) -> Table:
    lines = [
        {"chain": f"{result.case.split()[0]}, {result.size:,} states", "contender": each.contender}
        | cells(result, each)
        | {"largest absolute error": _error(each)}
        for result in results
        for each in result.measurements
        if not each.gradient
    ]
    return Table(title, list(lines[0]) if lines else [], [[*x.values()] for x in lines], labels=2)


def _group(name: str, title: str, cases: Callable, cells: Callable = _repeated) -> Group:
    return Group(
        name,
        lambda quick: cases(quick) if on_cpu() else [],
        lambda results: {name: _table(title, cells, results)},
    )


GROUPS = [
    _group("large-stationary", "Solving for the stationary log-probabilities", _stationary_cases),
    _group("large-first", "One solve in a new process", _first_cases, _once),
    _group("large-absorption", "The chances of three fates", _absorption_cases),
    _group("large-transient", "Transient distributions at 21 times", _transient_cases),
    _group("large-demanding", "Tangled chains, and wide ranges", _demanding_cases),
]
