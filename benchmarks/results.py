"""What was measured, and the file that holds it."""

import dataclasses
import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ctmc_jax._base.storage import Format

_FORMAT = Format("ctmc_jax benchmark results", 1)


@dataclasses.dataclass(frozen=True)
class Error:
    """The distance from the reference, over the first `rows` rows.

    Attributes:
        rows: How many rows were compared.
        wrong: How many of them are out of tolerance.
        wrong_top: How many have their largest entry in the wrong place.
        absolute: The largest error of an entry, or None if one is not finite.
        relative: The same as a share of the entry. For a gradient, of the slope plus the norm of
            the answer.
    """

    rows: int
    wrong: int
    wrong_top: int
    absolute: float | None
    relative: float | None


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One contender at one scale.

    Attributes:
        gradient: Whether this is the value and gradient, and not the answer alone.
        rows: How many rows each call took.
        timings: Seconds a row, for each repeat.
        compile_seconds: Tracing and compiling. Outside JAX, what the first call took over a second.
        peak_bytes: The most memory that a call holds, input and output included.
        data_bytes: The input and output alone.
    """

    contender: str
    scale: float
    gradient: bool
    rows: int
    timings: list[float]
    compile_seconds: float
    peak_bytes: int
    data_bytes: int
    error: Error | None

    @property
    def seconds(self) -> float:
        """The median time of a row."""
        return statistics.median(self.timings)

    @property
    def spread(self) -> float:
        """Half the interquartile range of the timings, as a share of their median."""
        low, high = np.percentile(self.timings, [25, 75])
        return (high - low) / 2 / self.seconds


@dataclasses.dataclass(frozen=True)
class Result:
    """Everything that one run learnt of one case.

    Attributes:
        absent: Why a contender has no measurements, by its name.
        failures: The checked contenders that broke down or gave a wrong answer.
        environment: The hardware, versions and commit.
    """

    case: str
    size: int
    measurements: list[Measurement]
    absent: dict[str, str]
    failures: list[str]
    environment: dict[str, Any]

    @property
    def contenders(self) -> list[str]:
        """Those that were measured, in order."""
        return list(dict.fromkeys(each.contender for each in self.measurements))

    def get(
        self, contender: str, scale: float | None = None, gradient: bool = False
    ) -> Measurement | None:
        """The measurement, if there is one; by default at the case's first scale."""
        for each in self.measurements:
            if (each.contender, each.gradient) == (contender, gradient) and scale in (
                None,
                each.scale,
            ):
                return each
        return None

    def seconds(self, contender: str, scale: float | None = None, gradient: bool = False) -> float:
        """The median time of a row, or NaN, so that a ratio with a missing part is NaN too."""
        measurement = self.get(contender, scale, gradient)
        return measurement.seconds if measurement else math.nan


# By group, then by case.
Results = dict[str, dict[str, Result]]


def in_order(results: Results, group: str) -> list[Result]:
    """A group's results, if it has any, by size."""
    return sorted(results.get(group, {}).values(), key=lambda result: result.size)


def save(path: Path, results: Results) -> None:
    """Writes the results atomically."""
    groups = {
        group: [dataclasses.asdict(result) for result in cases.values()]
        for group, cases in results.items()
    }
    _FORMAT.save_json(path, {"groups": groups})


def load(path: Path) -> Results:
    """Reads what `save` wrote."""
    return {
        group: {fields["case"]: _result(fields) for fields in cases}
        for group, cases in _FORMAT.load_json(path)["groups"].items()
    }


def _result(fields: Mapping[str, Any]) -> Result:
    measurements = [
        Measurement(**each | {"error": each["error"] and Error(**each["error"])})
        for each in fields["measurements"]
    ]
    return Result(**{**fields, "measurements": measurements})
