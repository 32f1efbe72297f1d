"""Writes the tables and figures of the benchmarks and the experiments into the manual."""

import os
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctmc_jax._base.storage import atomic
from ctmc_jax._report.figure import save_figure
from ctmc_jax._report.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def redraw(
    checkout: Path, stem: str, tables: Mapping[str, Table], figures: Mapping[str, "Figure"]
) -> None:
    """Rewrites those of the tables and figures that the README and the pages in `docs` show.

    A page holds a table between the lines `<!-- STEM-NAME -->` and `<!-- end -->`, and shows a
    figure by linking to `figures/STEM-NAME.png`.
    """
    for page in [*checkout.glob("README.md"), *checkout.glob("docs/*.md")]:
        old = new = page.read_text(encoding="utf-8")
        for name, figure in figures.items():
            if (path := f"figures/{stem}-{name}.png") in old:
                save_figure(figure, checkout / "docs" / path)
        for name, table in tables.items():
            before, start, rest = new.partition(f"<!-- {stem}-{name} -->\n")
            _, end, after = rest.partition("<!-- end -->")
            if end:
                new = f"{before}{start}{table.markdown()}\n{end}{after}"
        if new != old:
            with atomic(page) as scratch:
                scratch.write_text(new, encoding="utf-8")


def processor() -> dict[str, Any]:
    """The CPU's model and its number of cores."""
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return {"cpu": model[1] if model else platform.processor(), "cores": os.cpu_count()}
