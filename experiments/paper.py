"""The main figures of Li and Lin (2017), and the table that sets ours beside them."""

import numpy as np
from numpy.typing import ArrayLike

from ctmc_jax._report.table import Table
from experiments.report import spread

# Specialists, their top-1 error under CTMC, and the general classifier's.
_ERRORS = {"cifar100": (20, 32.42, 35.51), "ilsvrc": (10, 22.48, 24.542)}


def beside_paper(
    data: str, count: int, chain: ArrayLike, general: ArrayLike, difference: str = ""
) -> dict[str, Table]:
    """The table, if the paper has those data. Errors are by seed, and `difference` is a cell."""
    if data not in _ERRORS:
        return {}
    rows = [_row("the paper", *_ERRORS[data]), _row("here", count, chain, general, difference)]
    header = ["", "specialists", "their chain", "one general network", "difference", "gain, %"]
    return {"paper": Table("Top-1 test error in %, beside the paper's", header, rows)}


def _row(
    name: str, count: int, chain: ArrayLike, general: ArrayLike, difference: str = ""
) -> list[str]:
    gap = np.subtract(chain, general)
    with np.errstate(divide="ignore", invalid="ignore"):
        gain = spread(-100 * gap / np.asarray(general), 1)
    return [name, str(count), spread(chain), spread(general), difference or spread(gap), gain]
