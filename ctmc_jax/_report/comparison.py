"""A comparison of rules, as a table."""

from collections.abc import Sequence

import numpy as np

from ctmc_jax._base.status import Status
from ctmc_jax._ensemble.evaluation.comparing import Comparison
from ctmc_jax._report.table import Table

# Each score's heading, its factor, and its decimals.
_COLUMNS = {
    "top1_error": ("error %", 100, 1),
    "top5_error": ("top-5 error %", 100, 1),
    "macro_f1": ("macro F1", 1, 3),
    "log_loss": ("log loss", 1, 3),
    "calibration_error": ("calibration error", 1, 3),
}


def comparison_table(
    comparison: Comparison,
    title: str | None = None,
    *,
    metrics: Sequence[str] = ("top1_error", "log_loss"),
) -> Table:
    """Lays out a `Comparison` as a table, with a row for each rule.

    Beside each score is the interval of its difference from the baseline's. A last column counts
    the rows that were not `OK`, if there are any.

    Args:
        comparison: What `compare` returned.
        title: By default, the number of rows.
        metrics: Which fields of `Scores` to show.

    Returns:
        A `Table`. Its `show` prints it, and its `markdown` returns it as text.

    Example:
        >>> import ctmc_jax as cj
        >>> coverage = cj.Coverage([["cat", "dog", "fox"], ["dog", "fox", "owl"]])
        >>> probs = [[[0.7, 0.1, 0.2], [0.1, 0.1, 0.8]], [[0.2, 0.4, 0.4], [0.1, 0.8, 0.1]]]
        >>> labels = coverage.encode(["cat", "fox"])
        >>> comparison = cj.compare(coverage, labels, probs=probs, rules=["ctmc", "mean"])
        >>> print(cj.comparison_table(comparison, metrics=["log_loss"]).markdown(), end="")
        **2 rows, with 95% paired bootstrap intervals**
        <BLANKLINE>
        | rule | log loss | minus ctmc |
        | --- | --: | --: |
        | ctmc | 0.429 |  |
        | mean | 0.636 | -0.095…+0.511 |
    """
    if unknown := [metric for metric in metrics if metric not in _COLUMNS]:
        raise ValueError(f"Unknown metric {unknown[0]!r}. List some of {', '.join(_COLUMNS)}.")
    header, rows = ["rule"], {rule: [rule] for rule in comparison.rules}
    for metric in metrics:
        header += [_COLUMNS[metric][0], f"minus {comparison.rules[0]}"]
        for rule, row in rows.items():
            row += _cells(comparison, rule, metric)
    if any(counts[Status.OK] < comparison.rows for counts in comparison.statuses.values()):
        header.append("not OK")
        for rule, row in rows.items():
            row.append(f"{comparison.rows - comparison.statuses[rule][Status.OK]:,}")
    title = f"{comparison.rows:,} rows" if title is None else title
    method = f"{100 * comparison.level:g}% paired bootstrap intervals"
    return Table(f"{title}, with {method}", header, list(rows.values()))


def _cells(comparison: Comparison, rule: str, metric: str) -> tuple[str, str]:
    _, factor, decimals = _COLUMNS[metric]
    if factor == 100 and comparison.rows > 1000:
        decimals += 1
    value, low, high = (
        factor * getattr(scores, metric)
        for scores in (comparison.scores[rule], *comparison.differences[rule])
    )
    shown = rule != comparison.rules[0] and np.isfinite([value, low, high]).all()
    return (
        f"{value:.{decimals}f}",
        f"{low:+z.{decimals}f}…{high:+z.{decimals}f}" if shown else "",
    )
