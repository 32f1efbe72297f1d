"""The tables and figures of `claim.py`. Every difference is paired over the test images."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Shaped

from ctmc_jax._report.figure import new_figure
from ctmc_jax._report.table import Table
from experiments.paper import beside_paper
from experiments.report import Report, spread
from experiments.scoring import Scores

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WARM, ALONE = "started from the general network", "each trained further alone"
NORMS, JOINT = "with batch norm estimated on all classes", "fine-tuned through the solve"

_Z_95 = 1.96


@dataclasses.dataclass(frozen=True)
class Entry:
    """How one predictor did on the test split.

    Attributes:
        cost: The images that it trained on, as a multiple of one general network's.
        wrong: 1 for each image on which its top class is wrong, or that share of some networks.
        scores: Its errors and its log loss.
    """

    cost: float
    wrong: Shaped[np.ndarray, " rows"]
    scores: Scores

    @property
    def error(self) -> float:
        """Its top-1 error in percent."""
        return self.scores["top1"]

    def minus(self, other: "Entry") -> tuple[float, float]:
        """The difference of their errors in points, and the half-width of its 95% interval."""
        gaps = 100 * (self.wrong.astype(float) - other.wrong)
        return gaps.mean(), _Z_95 * gaps.std(ddof=1) / np.sqrt(len(gaps))


@dataclasses.dataclass(frozen=True)
class Findings:
    """Everything that was measured.

    Attributes:
        rules: By rule, and then by the number of specialists, in rising order.
        generals: Each general network alone.
        means: The mean of the first one, the first two, and so on.
        rescaled: A general network that trained for less time, or for more.
        controls: By label, and then by the number of specialists.
        trials: Likewise, the validation error at each learning rate.
        curves: For each kind of network, each one's `Member.outputs(...)["curve"]`.
    """

    rules: Mapping[str, Mapping[int, Entry]]
    generals: Sequence[Entry]
    means: Sequence[Entry]
    rescaled: Entry
    controls: Mapping[str, Mapping[int, Entry]]
    trials: Mapping[str, Mapping[int, Mapping[float, float]]]
    curves: Mapping[str, Sequence[np.ndarray]]

    @property
    def general(self) -> Entry:
        """How one general network does on average, which is not how their mean does."""
        runs = self.generals
        scores = {name: float(np.mean([x.scores[name] for x in runs])) for name in runs[0].scores}
        return Entry(1, np.mean([x.wrong for x in runs], axis=0), scores)


def report(found: Findings, data: str) -> Report:
    """The findings on a data set, laid out."""
    chains, general = found.rules["ctmc"], found.general
    size, chain = max(chains.items())
    tables = beside_paper(data, size, chain.error, general.error, _difference(chain, general))
    tables |= {
        "gains": _rules(found, "one general network's", dict.fromkeys(chains, general)),
        "rules": _rules(found, "ctmc's", chains),
        "controls": _controls(found),
    }
    if found.controls:
        tables |= {"contrasts": _contrasts(found), "rates": _rates(found)}
    measurements = {name: _plain(value) for name, value in vars(found).items()}
    return Report(tables, measurements, {"errors": _errors(found), "curves": _curves(found)})


def _difference(entry: Entry, other: Entry) -> str:
    gap, half_width = entry.minus(other)
    return "" if entry is other else f"{gap:+z.2f} ± {half_width:.2f}"


def _rules(found: Findings, whose: str, baselines: Mapping[int, Entry]) -> Table:
    def cell(entry: Entry, size: int) -> str:
        gap = _difference(entry, baselines[size])
        return f"{entry.error:.2f} ({gap})" if gap else f"{entry.error:.2f}"

    rows = [
        [rule, *(cell(entry, size) for size, entry in entries.items())]
        for rule, entries in found.rules.items()
    ]
    return Table(
        f"Top-1 test error in %, and in brackets how far it is above {whose}",
        ["rule", *(f"{size} specialists" for size in baselines)],
        rows,
    )


def _controls(found: Findings) -> Table:
    chain = found.rules["ctmc"]
    entries = {"one general network": found.general, _rescaled(found): found.rescaled}
    entries |= dict(_mean(found, count) for count in range(2, len(found.means) + 1))
    for size in min(chain), max(chain):
        entries[f"{size} specialists, from scratch"] = chain[size]
        entries |= {f"{size} specialists, {way}": x[size] for way, x in found.controls.items()}
    rows = [
        [
            *(label, f"{entry.cost:.1f}", f"{entry.error:.2f}"),
            *(_difference(entry, chain[max(chain)]), f"{entry.scores['top5']:.2f}"),
            f"{entry.scores['log_loss']:.3f}",
        ]
        for label, entry in entries.items()
    ]
    header = ["", "training cost, in general networks", "top-1 error, %"]
    header += [f"minus that of {max(chain)} from scratch", "top-5 error, %", "log loss"]
    alone = spread([entry.error for entry in found.generals])
    title = f"On the test split. The general networks' mean and standard deviation are {alone}"
    return Table(title, header, rows)


def _contrasts(found: Findings) -> Table:
    def like_for_like(entry: Entry) -> tuple[str, Entry]:
        count = min(max(round(entry.cost), 1), len(found.means))
        return ("one general network", found.general) if count == 1 else _mean(found, count)

    rows = []
    for size, joint in found.controls[JOINT].items():
        plain, warm = found.rules["ctmc"][size], found.controls[WARM][size]
        pairs = [
            ("from scratch", plain, *like_for_like(plain)),
            (WARM, warm, "that network", found.generals[0]),
            (WARM, warm, *like_for_like(warm)),
            *((JOINT, joint, way, found.controls[way][size]) for way in (ALONE, NORMS)),
        ]
        rows += [[f"{size}, {a}", b, _difference(ours, theirs)] for a, ours, b, theirs in pairs]
    header = ["specialists", "beside", "difference in top-1 error, points"]
    return Table("Each beside its controls", header, rows, labels=2)


def _mean(found: Findings, count: int) -> tuple[str, Entry]:
    return f"the mean of {count} general networks", found.means[count - 1]


def _rescaled(found: Findings) -> str:
    return f"one general network, {found.rescaled.cost:.1f} times as long"


def _rates(found: Findings) -> Table:
    def cells(errors: Mapping[float, float]) -> list[str]:
        best = min(errors, key=errors.__getitem__)
        return [f"{'→ ' * (rate == best)}{error:.2f}" for rate, error in errors.items()]

    rates = next(iter(found.trials[JOINT].values()))
    return Table(
        "Top-1 validation error in % at each peak learning rate; → marks the choice",
        ["specialists", *(f"{rate:g}" for rate in rates)],
        [
            [f"{size}, {way}", *cells(errors)]
            for way in (WARM, ALONE, JOINT)
            for size, errors in found.trials[way].items()
        ],
    )


def _errors(found: Findings) -> "Figure":
    figure, chain = new_figure(8, 3.6), found.rules["ctmc"]
    axes, worth = figure.subplots(), max(chain) / chain[max(chain)].cost

    def draw(entries: Iterable[Entry], style: str, label: str) -> None:
        costs, errors = zip(*((worth * x.cost, x.error) for x in entries), strict=True)
        axes.plot(costs, errors, style, label=label)

    for rule in ("ctmc", "m-mean", "m-prod"):
        if rule in found.rules:
            draw(found.rules[rule].values(), "o-", f"from scratch, merged by {rule}")
    for way, entries in found.controls.items():
        if way != NORMS:
            draw(entries.values(), "s", way)
    for size, warm in found.controls.get(WARM, {}).items():
        place = (worth * warm.cost, warm.error)
        axes.annotate(f"{size} of them", place, (6, 3), textcoords="offset points", size="small")
    draw([found.general, *found.means[1:]], "k.-", "the mean of general networks")
    draw([found.rescaled], "k*", _rescaled(found))
    axes.axhline(found.general.error, color="k", linestyle="--", label="one general network")
    axes.set(xlabel="specialists, or their worth in training", ylabel="top-1 test error, %")
    axes.set_xticks(list(chain))
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _curves(found: Findings) -> "Figure":
    figure = new_figure(7.5, 3)
    loss, error = figure.subplots(1, 2, sharex=True)
    for colour, (name, curves) in enumerate(found.curves.items()):
        for k, (steps, losses, errors) in enumerate(map(np.transpose, curves)):
            style: dict[str, Any] = {"color": f"C{colour}", "linewidth": 0.7}
            loss.plot(100 * steps / steps[-1], losses, label=None if k else name, **style)
            error.plot(100 * steps / steps[-1], errors, **style)
    loss.set(xlabel="share of the schedule, %", ylabel="training loss", ylim=0)
    error.set(xlabel="share of the schedule, %", ylabel="validation error, own classes, %")
    loss.legend(frameon=False)
    return figure


def _plain(value: Any) -> Any:
    """As JSON can hold it, without the marks of single images."""
    if isinstance(value, Entry):
        return {"cost": round(value.cost, 3), **value.scores}
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.round(3).tolist() if isinstance(value, np.ndarray) else value
