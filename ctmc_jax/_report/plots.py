"""Pictures of a coverage, an explanation and comparisons of rules."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ctmc_jax._base.status import Status
from ctmc_jax._ensemble.coverage import Coverage
from ctmc_jax._ensemble.evaluation.comparing import Comparison
from ctmc_jax._ensemble.evaluation.explaining import Explanation
from ctmc_jax._report.figure import new_figure

if TYPE_CHECKING:
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

_MOST_TICKS = 40
_MOST_PIXELS = 2000
_MOST_CLASSIFIERS = 7
_LONGEST_NAME = 28
_SHADE_OF_SETS = 0.4


def plot_coverage(coverage: Coverage, *, names: Sequence[str] | None = None) -> "Figure":
    """Draws a grid that shows which classifier knows which classes. It needs the `plot` extra.

    A class that a classifier covers only as part of a set or its rest is paler.

    Args:
        coverage: The classes of each classifier.
        names: A label for each classifier.

    Returns:
        A matplotlib `Figure`, which `savefig` writes to a file.

    Example:
        >>> import ctmc_jax as cj
        >>> coverage = cj.Coverage([["cat", "dog", "fox"], ["dog", "fox", "owl"]])
        >>> figure = cj.plot_coverage(coverage, names=["pets", "wild"])
    """
    names = _read_names(names, coverage)
    counts = coverage.num_classifiers, coverage.num_classes
    # A huge coverage is drawn in coarser cells, each filled if anything in it is covered.
    height, width = (min(count, _MOST_PIXELS) for count in counts)
    covered = np.zeros((height, width), np.float32)
    for k, (classes, columns) in enumerate(coverage._entries):
        shades = np.where(np.bincount(columns)[columns] > 1, _SHADE_OF_SETS, 1)
        cells = np.int64(width) * classes // counts[1]
        np.maximum.at(covered[k * height // counts[0]], cells, shades)

    figure = new_figure(min(3 + 0.3 * width, 11), min(1.6 + 0.25 * height, 9))
    axes = figure.subplots()
    extent = (-0.5, counts[1] - 0.5, counts[0] - 0.5, -0.5)
    axes.imshow(covered, cmap="Blues", vmin=0, vmax=1.4, aspect="auto", extent=extent)
    upright = max(len(str(label)) for label in coverage.classes) <= 2
    _label(axes.xaxis, coverage.classes, rotation=0 if upright else 90)
    _label(axes.yaxis, names)
    heading = "class (pale: in a set or a rest)" if coverage._has_sets else "class"
    axes.set(xlabel=heading, title="Which classifier covers which classes")
    return figure


def plot_explanation(
    explanation: Explanation,
    row: int | tuple[int, ...] = (),
    *,
    top: int = 5,
    names: Sequence[str] | None = None,
) -> "Figure":
    """Draws each classifier's influence on one row, and its contributions to the top classes.

    The seven most influential classifiers are drawn singly, and any others together. It needs the
    `plot` extra.

    Args:
        explanation: What `explain` returned.
        row: The index of the row to draw, if there is a batch.
        top: How many classes to draw.
        names: A label for each classifier.

    Returns:
        A matplotlib `Figure`, which `savefig` writes to a file.

    Example:
        >>> import ctmc_jax as cj
        >>> coverage = cj.Coverage([["cat", "dog", "fox"], ["dog", "fox", "owl"]])
        >>> explanation = cj.explain(coverage, probs=[[0.7, 0.1, 0.2], [0.2, 0.4, 0.4]])
        >>> figure = cj.plot_explanation(explanation, top=3, names=["pets", "wild"])
    """
    if top < 1:
        raise ValueError(f"top must be 1 or more, but is {top}.")
    names = _read_names(names, explanation.coverage)
    one = jax.tree.map(lambda array: np.asarray(array)[row], explanation)
    if np.ndim(one.result.status):
        batch = explanation.result.status.shape
        raise ValueError(f"The explanation has a batch of shape {batch}. Choose one `row` of it.")
    if one.result.status == Status.INVALID_INPUT:
        raise ValueError("This row is invalid, so has no explanation. `result.check()` says why.")

    classes = np.argsort(-one.result.log_probs, kind="stable")[: min(top, _MOST_TICKS)]
    order = np.argsort(-one.influence, kind="stable")
    groups = [(names[k], [k], f"C{i}") for i, k in enumerate(order[:_MOST_CLASSIFIERS])]
    if others := list(order[_MOST_CLASSIFIERS:]):
        groups.append((f"{len(others):,} more", others, "0.7"))

    figure = new_figure(9, 1.3 + 0.32 * max(len(groups), len(classes)))
    left, right = figure.subplots(1, 2, width_ratios=(2, 3))
    filled = np.zeros(len(classes))
    for place, (_, members, colour) in enumerate(groups):
        left.barh(place, one.influence[members].sum(), color=colour)
        gifts = one.contributions[np.ix_(members, classes)].sum(0)
        right.barh(range(len(classes)), gifts, left=filled, color=colour)
        filled = filled + gifts
    _label(left.yaxis, [name for name, *_ in groups])
    _label(right.yaxis, [explanation.coverage.classes[i] for i in classes])
    left.set(title="Which classifiers mattered", xlabel="influence")
    right.set(title="What each gave to the top classes", xlabel="probability")
    right.set_xlim(0, 1.05 * filled.max())
    left.invert_yaxis()
    right.invert_yaxis()
    return figure


def plot_comparisons(comparisons: Mapping[str, Comparison], title: str) -> "Figure":
    """Draws each rule's error and log loss with intervals, in a colour for each comparison."""
    rules = next(iter(comparisons.values())).rules
    figure = new_figure(9, 1.6 + 0.35 * len(rules))
    panels = figure.subplots(1, 2, sharey=True)
    metrics = ("top1_error", 100, "error, %"), ("log_loss", 1, "log loss")
    for axes, (metric, factor, heading) in zip(panels, metrics, strict=True):
        for i, (name, comparison) in enumerate(comparisons.items()):
            places = np.arange(len(rules)) + 0.25 * (i - (len(comparisons) - 1) / 2)
            triples = [(comparison.scores[rule], *comparison.intervals[rule]) for rule in rules]
            value, low, high = (
                factor * np.array([[getattr(s, metric) for s in t] for t in triples]).T
            )
            finite = np.isfinite(high)
            axes.hlines(places[finite], low[finite], high[finite], color=f"C{i}")
            axes.plot(value[finite], places[finite], "o", color=f"C{i}", label=name)
            for place in places[~finite]:
                edge = axes.get_yaxis_transform()
                axes.text(0.99, place, "∞", color=f"C{i}", ha="right", va="center", transform=edge)
        axes.set_xlabel(heading)
        axes.set_xlim(left=0)
    _label(panels[0].yaxis, rules)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(title)
    return figure


def _read_names(names: Sequence[str] | None, coverage: Coverage) -> list[str]:
    if names is None:
        return [f"classifier {k}" for k in range(coverage.num_classifiers)]
    if len(names) != coverage.num_classifiers:
        raise ValueError(
            f"There are {len(names)} names, but {coverage.num_classifiers} classifiers. "
            "Give one for each."
        )
    return list(names)


def _label(axis: "Axis", labels: Sequence[Any], **style: Any) -> None:
    """Labels evenly spaced ticks with users' text, which is never read as a formula."""
    places = range(0, len(labels), -(-len(labels) // _MOST_TICKS))
    texts = (str(labels[place]) for place in places)
    short = [t if len(t) <= _LONGEST_NAME else f"{t[: _LONGEST_NAME - 1]}…" for t in texts]
    axis.set_ticks(places, short, parse_math=False, usetex=False, **style)
