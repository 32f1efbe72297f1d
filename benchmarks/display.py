"""Figures as text, and the tables and plots that any group can use."""

import math
import textwrap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from benchmarks.results import Measurement, Result
from benchmarks.suite import OURS, Case, Group
from ctmc_jax._report.figure import new_figure
from ctmc_jax._report.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NOTHING = "–"

_WIDTH = 100
_NARROWEST_CELL = len("1.23 µs")


def number(value: float) -> str:
    """Three significant digits, or a whole number."""
    if math.isnan(value):
        return NOTHING
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def ratio(value: float) -> str:
    """As in 2.50×."""
    return NOTHING if math.isnan(value) else f"{number(value)}×"


def duration(seconds: float) -> str:
    """In the unit that suits it."""
    return _with_unit(seconds, {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1})


def memory(count: float) -> str:
    """A count of bytes, in the unit that suits it."""
    return _with_unit(count, {"B": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9})


def timing(measurement: Measurement | None) -> str:
    """The median time of a row, ± half the interquartile range."""
    if not measurement:
        return NOTHING
    return f"{duration(measurement.seconds)} ± {measurement.spread:.0%}"


def relative_error(measurement: Measurement | None) -> str:
    """The largest relative error."""
    if not measurement or not measurement.error:
        return NOTHING
    return _scientific(measurement.error.relative)


def fitted(table: Table) -> list[Table]:
    """The table in 100 columns: wrapped between words, and in parts if that is not enough."""
    lines = [table.header, *table.rows]
    columns = list(zip(*lines, strict=True))
    words = [max(map(len, " ".join(column).split()), default=1) for column in columns]
    cells = [max(map(len, column[1:]), default=0) for column in columns]
    for most in range(_WIDTH, _NARROWEST_CELL - 1, -1):
        widths = [max(word, min(cell, most)) for word, cell in zip(words, cells, strict=True)]
        if sum(widths) + 3 * len(widths) < _WIDTH:  # Padding and a gap take three a column.
            break
    else:
        if (figures := len(columns) - table.labels) > 1:
            labels, middle = table.labels, table.labels + figures // 2
            left = [list(line[:middle]) for line in lines]
            right = [[*line[:labels], *line[middle:]] for line in lines]
            halves = [Table(table.title, half[0], half[1:], labels) for half in (left, right)]
            return [part for half in halves for part in fitted(half)]
    header, *rows = [list(map(textwrap.fill, line, widths)) for line in lines]
    return [Table(table.title, header, rows, table.labels)]


def speeds(title: str, results: Sequence[Result]) -> Table:
    """A line for each contender in each case: its times and memory."""
    gradients = any(each.gradient for result in results for each in result.measurements)
    both_ways = " / with gradient" * gradients
    header = ["case", "contender", "rows", "time a row", f"time, relative to {OURS}"]
    header += ["with gradient"] * gradients + [f"compile{both_ways}", f"peak memory{both_ways}"]
    lines = []
    for result in results:
        ours = next((name for name in result.contenders if name.startswith(OURS)), OURS)
        for name in result.contenders:
            forward, backward = result.get(name), result.get(name, gradient=True)
            assert forward
            both = [forward, backward] if backward else [forward]
            lines.append(
                [
                    *(result.case, name, f"{forward.rows:,}", timing(forward)),
                    ratio(forward.seconds / result.seconds(ours)),
                    *[timing(backward)] * gradients,
                    _compile_times(both),
                    " / ".join(memory(each.peak_bytes) for each in both),
                ]
            )
        for name, reason in result.absent.items():
            lines.append([result.case, f"{name} ({reason})", *[NOTHING] * (len(header) - 2)])
    return Table(title, header, lines, labels=2)


def errors(title: str, results: Sequence[Result]) -> Table:
    """A line for each contender at each scale: its time and its distance from the reference."""
    header = ["case", "contender", "scale", "time a row", "absolute error", "relative error"]
    header += ["rows compared", "out of tolerance", "wrong top entry"]
    lines = [
        [
            *(result.case, each.contender, f"{each.scale:g}", timing(each)),
            *(_scientific(each.error.absolute), _scientific(each.error.relative)),
            *(f"{n:,}" for n in (each.error.rows, each.error.wrong, each.error.wrong_top)),
        ]
        for result in results
        for each in sorted(result.measurements, key=lambda each: each.scale)
        if each.error and not each.gradient
    ]
    return Table(title, header, lines, labels=2)


def sweep(title: str, axis: str, results: Sequence[Result]) -> Table:
    """A line for each case: the time of a row for everyone, and the rest for ctmc_jax."""
    names = _contenders(results)
    header = [axis, *names, "our compile time / with gradient", "our peak memory"]
    header.append("our relative error / with very confident logits")
    lines = []
    for result in results:
        times = [timing(result.get(name)) for name in names]
        ours = [each for each in result.measurements if each.contender == OURS]
        details = [NOTHING] * 3
        if ours:
            each_scale = " / ".join(relative_error(each) for each in ours if not each.gradient)
            first = [each for each in ours if each.scale == ours[0].scale]
            details = [_compile_times(first), memory(ours[0].peak_bytes), each_scale]
        lines.append([result.case, *times, *details])
    return Table(title, header, lines)


def curves(axis: str, results: Sequence[Result]) -> "Figure":
    """The time of a row against the cases' sizes, with a band over all of the repeats."""
    figure = new_figure(7, 3.8)
    axes = figure.subplots()
    for name in _contenders(results):
        points = [(result.size, each) for result in results if (each := result.get(name))]
        if points:
            sizes = [size for size, _ in points]
            low, middle, high = np.transpose(
                [np.percentile(each.timings, [0, 50, 100]) for _, each in points]
            )
            style = {"color": "black", "linewidth": 2.5} if name == OURS else {}
            [line] = axes.loglog(sizes, middle, "o-", label=name, markersize=4, **style)
            axes.fill_between(sizes, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(xlabel=axis, ylabel="seconds a row")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    return figure


def bars(results: Sequence[Result]) -> "Figure":
    """A panel for each case: the time of a row, coloured by how the answers fared."""
    figure = new_figure(2.5 + 2.5 * len(results), 4)
    names = [name for name in _contenders(results) if any(r.get(name) for r in results)]
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    legend = {}
    for axes, result in zip(panels, results, strict=True):
        for name in result.contenders:
            own = [m for m in result.measurements if m.contender == name and not m.gradient]
            wrong = [each.scale for each in own if each.error and each.error.wrong]
            if not own[0].error:
                label, colour = "does another job", "lightgrey"
            elif not wrong:
                label, colour = "within tolerance", "tab:blue"
            else:
                label = f"out of tolerance from scale {wrong[0]:g}"
                colour = "tab:red" if wrong[0] == own[0].scale else "orange"
            legend[label] = axes.barh(names.index(name), own[0].seconds, color=colour, log=True)
            axes.bar_label(legend[label], [duration(own[0].seconds)], padding=2, fontsize="small")
        axes.margins(x=0.45)
        axes.set(title=result.case, xlabel="seconds a row", yticks=range(len(names)))
    panels[0].set_yticklabels(names)
    panels[0].invert_yaxis()
    figure.legend(
        legend.values(), legend, loc="outside lower center", ncols=len(panels) + 1, frameon=False
    )
    return figure


def swept(name: str, cases: Callable[[bool], Sequence[Case]], axis: str, title: str) -> Group:
    """A group that is shown as one `sweep` table and one figure of `curves`, both of its name."""
    return Group(
        name,
        cases,
        tables=lambda results: {name: sweep(title, axis, results)},
        figures=lambda results: {name: curves(axis, results)},
    )


def _contenders(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(n for each in results for n in (*each.contenders, *each.absent)))


def _compile_times(measurements: Sequence[Measurement]) -> str:
    return " / ".join(f"{each.compile_seconds:.2f}" for each in measurements) + " s"


def _scientific(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.0e}"


def _with_unit(value: float, units: dict[str, float]) -> str:
    if math.isnan(value):
        return NOTHING
    unit = next((unit for unit in reversed(units) if value >= units[unit]), next(iter(units)))
    return f"{number(value / units[unit])} {unit}"
