"""`ctmc-jax demo`: the whole method on handwritten digits."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import rich.console
import typer

from ctmc_jax import Comparison, compare, comparison_table
from ctmc_jax._linalg import executor
from ctmc_jax._report.figure import new_figure, save_figure
from ctmc_jax._report.plots import plot_comparisons

_FIGURE_SUFFIXES = (".png", ".pdf", ".svg")


def demo(
    figure: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", dir_okay=False, help="Save a .png, .pdf or .svg of the scores."
        ),
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**31 - 1, help="Chooses the networks' first weights.")
    ] = 0,
) -> None:
    """Train specialists on handwritten digits, merge them by every rule, and fine-tune them."""
    if figure:
        _check_figure(figure)
    # Flax takes seconds to import, which the other commands need not pay.
    from ctmc_jax._cli import digits

    split, coverage = digits.load_split(), digits.COVERAGE
    images, labels = split.held_out

    def report(ensemble: Any, title: str) -> Comparison:
        comparison = compare(coverage, labels, logits=ensemble.logits(images))
        comparison_table(comparison, f"{title} on {len(labels)} held-out images").show()
        return comparison

    domains = ", ".join("".join(map(str, domain)) for domain in coverage.domains)
    _say("Data: the UCI handwritten digits, by E. Alpaydin and C. Kaynak (CC BY 4.0).")
    _say(f"Back end: {executor.describe()}.")
    _say(
        f"1. Training a small network for each of these sets of digits: {domains}. Of the "
        f"{len(split.training.labels)} training images, each sees only those of its own digits."
    )
    with ThreadPoolExecutor(max_workers=1) as pool:
        # Comparing blank logits compiles the rival rules on a second core meanwhile.
        blank = [np.zeros((len(labels), len(domain)), np.float32) for domain in coverage.domains]
        pool.submit(compare, coverage, labels, logits=blank)
        specialists = digits.train_specialists(split, seed)
        _say("2. Training one network on all ten digits, for scale.")
        generalist = digits.train_generalist(split, seed)
    before = report(specialists, "Specialists")
    _say("Hard labels can give the true digit nothing (inf), or leave several answers (not OK).")
    _say("3. Fine-tuning the specialists together, through the CTMC solve.")
    after = report(digits.finetune(specialists, split), "Fine-tuned")

    old, new = before.scores["ctmc"], after.scores["ctmc"]
    general_error = np.mean(np.argmax(generalist(jax.device_put(images)), axis=-1) != labels)
    _say(
        f"Fine-tuning took the ctmc rule's error from {old.top1_error:.1%} to "
        f"{new.top1_error:.1%}, and its log loss from {old.log_loss:.3f} to {new.log_loss:.3f}. "
        f"The one network for all ten digits has an error of {general_error:.1%}. "
        f"One image is {100 / len(labels):g} points."
    )
    _say(
        "Fine-tuning is more training, and shows each specialist the digits that it had never "
        "seen. It tunes for ctmc alone, so only the first table is a fair contest of the rules."
    )
    if figure:
        stages = {"specialists": before, "fine-tuned through ctmc": after}
        title = f"{len(labels)} held-out digits, with {before.level:.0%} bootstrap intervals"
        save_figure(plot_comparisons(stages, title), figure)
        _say(f"Saved {figure}.")


def _check_figure(path: Path) -> None:
    """Raises if the figure could not be drawn, so that the user finds out before the training."""
    if path.suffix.lower() not in _FIGURE_SUFFIXES:
        problem = f"{path} must end in one of {', '.join(_FIGURE_SUFFIXES)}."
        raise typer.BadParameter(problem, param_hint="--figure")
    try:
        new_figure(1, 1)
    except ImportError as error:
        raise typer.BadParameter(str(error), param_hint="--figure") from error


def _say(text: str) -> None:
    rich.console.Console().print(text, end="\n\n", markup=False, highlight=False, emoji=False)
