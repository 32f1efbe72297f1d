"""Making and saving figures, without touching pyplot's global state."""

from typing import TYPE_CHECKING

from ctmc_jax._base.storage import PathLike, atomic

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    """An empty figure of that size in inches."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plots need matplotlib: install ctmc_jax's `plot` extra.") from error
    return Figure(figsize=(width, height), layout="constrained")


def save_figure(figure: "Figure", path: PathLike) -> None:
    """Writes the figure atomically, in the format that the path's suffix names."""
    with atomic(path) as scratch:
        figure.savefig(scratch, dpi=130, format=scratch.suffix[1:] or "png")
