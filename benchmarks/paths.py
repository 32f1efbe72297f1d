"""The group that times each path through the solve: derivatives, rules and executors."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import ctmc_jax as cj
from benchmarks import display, reference, workloads
from benchmarks.columns import Columns
from benchmarks.results import Result
from benchmarks.suite import OURS, Case, Contender, Group
from ctmc_jax._report.table import Table

_ROWS = 1024
_RULES = "mean", "m-mean", "prod", "m-prod", "vote"


def _probs(logits: Array, **options: str) -> Array:
    return cj.combine(workloads.cifar(), logits=logits, **options).probs  # type: ignore[arg-type]


def _hessian_times_vector(logits: Array) -> Array:
    def loss(logits: Array) -> Array:
        return cj.combine(workloads.cifar(), logits=logits).log_probs[:, 0].sum()

    return jax.jvp(jax.grad(loss), [logits], [logits])[1]


def _compare(logits: np.ndarray) -> np.ndarray:
    cj.compare(workloads.cifar(), np.zeros(len(logits), int), logits=logits)
    return np.zeros(1)


def _hitting_times(rates: Array) -> Array:
    return cj.hitting_times(rates, targets=0).times[:, 1:]


def _hitting_times_by_lu(rates: np.ndarray) -> np.ndarray:
    system, others = -rates[:, 1:, 1:], np.arange(rates.shape[1] - 1)
    system[:, others, others] += rates[:, 1:].sum(-1)
    return np.linalg.solve(system, np.ones(len(others), rates.dtype))


def _cases(quick: bool) -> list[Case]:
    rows = 64 if quick else _ROWS
    ignored: Callable[..., Contender] = functools.partial(Contender, answer="ignored")
    on_xla = functools.partial(_probs, backend="xla")
    ensemble = [
        Contender("ctmc", _probs, gradient=True, answer="checked"),
        ignored("ctmc, in a new process", _probs, "process"),
        ignored("its Hessian-vector product", _hessian_times_vector),
        *(ignored(rule, functools.partial(_probs, rule=rule)) for rule in _RULES),
        *[Contender("ctmc on XLA", on_xla, gradient=True, answer="checked")] * (not quick),
        *[ignored("compare, in a new process", _compare, "process")] * (not quick),
    ]
    hitting = [
        Contender(OURS, _hitting_times, gradient=True, answer="checked"),
        Contender("NumPy, batched", _hitting_times_by_lu, "host"),
    ]
    hessian = jax.vmap(jax.hessian(lambda rates: jnp.sum(cj.stationary(rates).probs ** 2)))
    return [
        Case(
            "cifar",
            functools.partial(workloads.gaussian, (rows, 600)),
            ensemble,
            functools.partial(reference.combine, Columns(workloads.cifar())),
        ),
        Case(
            "hitting_times, 16 states",
            functools.partial(workloads.dense_rates, rows, 16),
            hitting,
            lambda rates: _hitting_times_by_lu(rates.astype(float)),
            scales=(1,),
            size=1,
        ),
        Case(
            "Hessian of stationary, 5 states",
            functools.partial(workloads.dense_rates, rows, 5),
            [ignored(OURS, hessian)],
            scales=(1,),
            size=2,
        ),
    ]


def _tables(results: Sequence[Result]) -> dict[str, Table]:
    lines = []
    for result in results:
        for each in result.measurements:
            timed = "new process" not in each.contender
            relative = each.seconds / result.measurements[0].seconds
            lines.append(
                [
                    *(result.case, each.contender + ", with gradient" * each.gradient),
                    display.duration(each.compile_seconds),
                    display.timing(each) if timed else display.NOTHING,
                    display.ratio(relative) if timed else display.NOTHING,
                ]
            )
    header = ["case", "job", "first call", "time a row", "relative"]
    return {"paths": Table(f"Each path, on {_ROWS:,} rows", header, lines, labels=2)}


GROUP = Group("paths", _cases, _tables)
