"""The ratios that sum up a run. Each that compares contenders is from one interleaved case."""

import dataclasses
from collections.abc import Callable

from benchmarks import display
from benchmarks.ensembles import LOG_PROBS, ON_XLA, TRAINING, UNDER_VMAP
from benchmarks.peers.rules import COPY, M_MEAN
from benchmarks.peers.solvers import LU, POWER
from benchmarks.results import Measurement, Result, Results, in_order
from benchmarks.suite import OURS
from ctmc_jax._report.table import Table


def tables(results: Results) -> dict[str, Table]:
    """Those of the three summaries for which there are results."""
    found = {
        "headline": _workloads(in_order(results, "workloads") + in_order(results, "own")),
        "headline-dense": _dense(in_order(results, "dense")),
        "headline-scale": _scale(results),
    }
    return {name: table for name, table in found.items() if table.rows and table.header[1:]}


def brief(headline: Table) -> Table:
    """The few lines of the first summary that the README shows."""
    wanted = ("Time a row", "Speed-up", "Slowdown with gradient", "Planning", "Largest")
    return dataclasses.replace(headline, rows=[r for r in headline.rows if r[0].startswith(wanted)])


def _workloads(results: list[Result]) -> Table:
    def cost(over: Callable[[Result], float]) -> Callable[[Result], str]:
        return lambda result: display.ratio(over(result))

    lines: dict[str, Callable[[Result], str]] = {
        "Time a row": lambda r: display.duration(r.seconds(OURS)),
        f"Speed-up over {LU}": cost(lambda r: r.seconds(LU) / r.seconds(OURS)),
        "Speed-up over the fastest peer": lambda r: _over_fastest(r, (COPY, M_MEAN)),
        "Time of log_probs, relative to a copy": cost(
            lambda r: r.seconds(LOG_PROBS) / r.seconds(COPY)
        ),
        f"Time, relative to a plain {M_MEAN}": cost(lambda r: r.seconds(OURS) / r.seconds(M_MEAN)),
        "Time under vmap, relative to one batch": cost(
            lambda r: r.seconds(UNDER_VMAP) / r.seconds(OURS)
        ),
        "Slowdown with very confident logits": cost(
            lambda r: r.seconds(OURS, 30) / r.seconds(OURS, 3)
        ),
        "Slowdown with gradient": cost(
            lambda r: r.seconds(TRAINING, gradient=True) / r.seconds(TRAINING)
        ),
        'Slowdown with backend="xla"': cost(lambda r: r.seconds(ON_XLA) / r.seconds(OURS)),
        "Planning and compiling": lambda r: _compile_time(r.get(OURS)),
        "Compiling the gradient": lambda r: _compile_time(r.get(TRAINING, gradient=True)),
        "Largest relative error": lambda r: display.relative_error(r.get(OURS, 3)),
        "The same, with very confident logits": lambda r: display.relative_error(r.get(OURS, 30)),
    }
    return Table(
        "combine in float32",
        ["", *(result.case for result in results)],
        [[label, *map(cell, results)] for label, cell in lines.items()],
    )


def _dense(results: list[Result]) -> Table:
    header = ["states", "time a chain", "speed-up over the fastest direct solver"]
    header += [f"speed-up over {POWER}", "the power steps' relative error"]
    lines = [
        [
            *(r.case, display.duration(r.seconds(OURS)), _over_fastest(r, (POWER,))),
            *(
                display.ratio(r.seconds(POWER) / r.seconds(OURS)),
                display.relative_error(r.get(POWER)),
            ),
        ]
        for r in results
    ]
    return Table("stationary on dense chains in float32", header, lines)


def _scale(results: Results) -> Table:
    lines = []
    for group, axis in ("batch", "rows"), ("classes", "classes"):
        points = [(r.size, ours) for r in in_order(results, group) if (ours := r.get(OURS))]
        if len(points) > 1:
            (few, small), (many, large) = points[-2:]
            label = f"From {few:,} to {many:,} {axis}"
            time = large.seconds * large.rows / (small.seconds * small.rows)
            lines.append([f"{label}: time", display.ratio(time)])
            lines.append([f"{label}: memory", display.ratio(large.peak_bytes / small.peak_bytes)])
    for result in in_order(results, "memory"):
        if ours := result.get(OURS):
            label = f"Peak memory, relative to input and output, on {ours.rows:,} rows"
            lines.append([label, display.ratio(ours.peak_bytes / ours.data_bytes)])
    compiles = {
        f"{group}/{result.case}": ours.compile_seconds
        for group in ("batch", "classes", "classifiers", "scattered", "dense")
        for result in in_order(results, group)
        if (ours := result.get(OURS))
    }
    if compiles:
        slowest = max(compiles, key=compiles.__getitem__)
        label = f"The longest compile time of {len(compiles)} shapes and coverages"
        lines.append([label, display.duration(compiles[slowest])])
    for result in in_order(results, "training"):
        label = f"A training step through the chain, beside one through {M_MEAN}"
        lines.append([label, display.ratio(result.seconds(OURS) / result.seconds(M_MEAN))])
    return Table("At scale", ["", OURS], lines)


def _over_fastest(result: Result, excluded: tuple[str, ...]) -> str:
    peers = [name for name in result.contenders if not name.startswith((OURS, *excluded))]
    if not peers:
        return display.NOTHING
    fastest = min(peers, key=result.seconds)
    timed = result.get(fastest)
    remark = ", out of tolerance" if timed and timed.error and timed.error.wrong else ""
    return f"{display.ratio(result.seconds(fastest) / result.seconds(OURS))} ({fastest}{remark})"


def _compile_time(measurement: Measurement | None) -> str:
    return display.duration(measurement.compile_seconds) if measurement else display.NOTHING
