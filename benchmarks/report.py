"""From results to every table, and into the manual."""

import collections
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import headline
from benchmarks.results import Results, in_order
from benchmarks.suite import Group
from ctmc_jax._report.manual import redraw
from ctmc_jax._report.table import Table


def tables(groups: Sequence[Group], results: Results) -> dict[str, Table]:
    """The tables of the groups that have results, and then those about the whole run."""
    found: dict[str, Table] = {}
    for group in groups:
        if own := in_order(results, group.name):
            found |= group.tables(own)
    return found | {"environment": _environment(results)} | headline.tables(results)


def publish(groups: Sequence[Group], results: Results, checkout: Path) -> None:
    """Redraws the manual's figures and tables."""
    figures: dict[str, Any] = {}
    for group in groups:
        if own := in_order(results, group.name):
            figures |= group.figures(own)
    found = tables(groups, results)
    if "headline" in found:
        found["brief"] = headline.brief(found["headline"])
    redraw(checkout, "benchmarks", found, figures)


def _environment(results: Results) -> Table:
    users = collections.defaultdict(set)
    for group, cases in results.items():
        for result in cases.values():
            users[json.dumps(result.environment)].add(group)
    lines = []
    for key, groups in users.items():
        where = json.loads(key)
        host = f"{where['cpu']}, {where['cores']} cores, {where['system']}"
        lines.append(
            [
                ", ".join(sorted(groups)),
                host if where["device"] == "cpu" else f"{where['device']} on {host}",
                ", ".join(f"{name} {version}" for name, version in where["versions"].items()),
                " ".join([where["commit"] or "unknown", *where["settings"]]),
            ]
        )
    return Table("Where it was measured", ["groups", "hardware", "versions", "commit"], lines, 4)
