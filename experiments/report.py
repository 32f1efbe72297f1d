"""What an experiment found, and the files that record it."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from ctmc_jax._base.storage import Format, atomic
from ctmc_jax._report.figure import save_figure
from ctmc_jax._report.manual import processor, redraw
from ctmc_jax._report.table import Table
from experiments.store import Store

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RESULTS = Format("ctmc_jax experiment results", 1)


@dataclasses.dataclass(frozen=True)
class Report:
    """An experiment's findings.

    Attributes:
        tables: By name.
        measurements: The numbers behind the tables, seed by seed, as JSON can hold them.
        figures: By name.
    """

    tables: Mapping[str, Table]
    measurements: Mapping[str, Any]
    figures: Mapping[str, "Figure"] = dataclasses.field(default_factory=dict)

    def save(self, folder: Path, store: Store) -> None:
        """Writes `tables.md`, `results.json` and the figures."""
        text = "\n".join(table.markdown() for table in self.tables.values())
        with atomic(folder / "tables.md") as scratch:
            scratch.write_text(text, encoding="utf-8")
        self._save_results(folder / "results.json", store)
        for name, figure in self.figures.items():
            save_figure(figure, folder / f"{name}.png")

    def publish(self, stem: str, store: Store, checkout: Path) -> None:
        """Updates the checkout's `experiments/results`, and its manual's tables and figures."""
        self._save_results(checkout / "experiments" / "results" / f"{stem}.json", store)
        redraw(checkout, stem, self.tables, self.figures)

    def _save_results(self, path: Path, store: Store) -> None:
        content = {
            "config": store.settings,
            "machine": _machine(),
            "cpu_seconds": round(store.cpu_seconds),
            # JSON has no infinity, which is the log loss of a vote, so that is stored as text.
            "measurements": json.loads(json.dumps(self.measurements), parse_constant=str),
        }
        RESULTS.save_json(path, content)


def spread(values: Sequence[float] | ArrayLike, digits: int = 2) -> str:
    """The mean ± the sample standard deviation, or the value alone if there is one."""
    values = np.asarray(values, float)
    mean = f"{values.mean():.{digits}f}"
    if values.size == 1 or not np.isfinite(values).all():
        return mean
    return f"{mean} ± {values.std(ddof=1):.{digits}f}"


def _machine() -> dict[str, Any]:
    return {
        **processor(),
        "devices": [device.device_kind for device in jax.devices()],
        "versions": {name: version(name) for name in ("jax", "flax", "optax")},
    }
