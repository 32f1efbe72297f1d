"""The commands `combine`, `fit` and `compare`.

The modules that read and write files need pyarrow, which is an extra. They are imported inside the
functions, so that `--help` and the demo work without it.
"""

import functools
import importlib.util
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import jax
import numpy as np
import typer

import ctmc_jax as cj
from ctmc_jax._cli.messages import InputError, say
from ctmc_jax._ensemble.layouts import split_columns
from ctmc_jax._ensemble.rules import RULES
from ctmc_jax._report.progress import progress
from ctmc_jax._report.table import Table

if TYPE_CHECKING:
    from ctmc_jax._cli.files import Files
    from ctmc_jax._cli.outputs import Labelled

_RULE_NAMES = ", ".join(RULES)

Paths = Annotated[
    list[Path] | None,
    typer.Argument(help="A table, .parquet or .npz for each classifier.", show_default=False),
]
Logits = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="A table of logits, not probabilities. Repeat it for each."),
]
Ids = Annotated[
    list[str] | None,
    typer.Option(
        "--id", metavar="NAME", help="The id column, if not id. Repeat it where the files differ."
    ),
]
EmptyUncovered = Annotated[
    bool,
    typer.Option(
        "--empty-uncovered",
        help="An empty cell or NaN means that the classifier does not know that class in that row.",
    ),
]
Labels = Annotated[Path, typer.Option(metavar="FILE", help="Each sample's true class, by name.")]
Fitted = Annotated[Path | None, typer.Option(metavar="FILE", help="What the fit command saved.")]


def combine(
    files: Paths = None,
    *,
    logits: Logits = None,
    ids: Ids = None,
    empty_uncovered: EmptyUncovered = False,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="A .csv, .tsv or .parquet; or standard output."
        ),
    ] = None,
    rule: Annotated[
        str | None, typer.Option(help=f"One of {_RULE_NAMES}. By default ctmc, or the fitted rule.")
    ] = None,
    fitted: Fitted = None,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="Write only each row's top K classes.")
    ] = None,
    verbatim: Annotated[
        bool,
        typer.Option(
            "--verbatim", help="Do not escape text that a spreadsheet takes for a formula."
        ),
    ] = False,
) -> None:
    """Merge the classifiers' outputs into one table of probabilities."""
    with _open(files, logits, ids, empty_uncovered, output=output) as opened:
        from ctmc_jax._cli.problems import Problems
        from ctmc_jax._cli.results import ResultTable

        fit = _load_fit(fitted, opened) if fitted else None
        if fit and rule and rule != fit.rule:
            raise InputError(f"{fitted} was fitted for the {fit.rule} rule, but --rule is {rule}.")
        rule = fit.rule if fit else rule or "ctmc"
        _check_rules([rule], opened)
        merge = fit.combine if fit else functools.partial(cj.combine, opened.coverage, rule=rule)
        table = ResultTable(output, list(map(str, opened.coverage.classes)), top, verbatim)
        outputs, problems = opened.read(), Problems(opened.names, merge)
        with table.open() as write, progress("Combining", len(outputs.samples)) as advance:
            for samples, batch in outputs.chunks():
                result = problems.merged(samples, batch)
                write(samples, _first_rows(result, len(samples)))
                advance(len(samples))
    problems.report()
    counts = problems.counts
    statuses = ", ".join(f"{counts[s]:,} {s.name}" for s in cj.Status if counts[s])
    say(f"Combined {counts.sum():,} rows by the {rule} rule: {statuses}.")


def fit(
    files: Paths = None,
    *,
    logits: Logits = None,
    ids: Ids = None,
    empty_uncovered: EmptyUncovered = False,
    labels: Labels,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Where to save the fit, as JSON.")
    ],
    rule: Annotated[str, typer.Option(help="Any rule but vote and trace.")] = "ctmc",
    bias: Annotated[
        bool, typer.Option("--bias", help="Also learn a bias for each class of each classifier.")
    ] = False,
) -> None:
    """Learn each classifier's weight and temperature from validation outputs."""
    with _open(files, logits, ids, empty_uncovered, labels, output) as opened:
        _check_rules([rule], opened)
        labelled = _read_labelled(opened, rule)
    try:
        with progress("Fitting", 1) as advance:
            found = cj.fit(opened.coverage, labelled.labels, rule=rule, bias=bias, **labelled.batch)
            advance()
    except ValueError as error:
        raise InputError(str(error)) from None
    found.save(output)
    settings = _settings(found)
    rows = [[name, *each.values()] for name, each in zip(opened.names, settings, strict=True)]
    Table(f"Fitted for the {rule} rule", ["file", *settings[0]], rows).show()
    print(
        f"Log loss {found.plain_log_loss:.4f} before fitting and {found.log_loss:.4f} after, on "
        f"{found.rows:,} of {len(labelled.ids):,} labelled rows."
    )


def compare(
    files: Paths = None,
    *,
    logits: Logits = None,
    ids: Ids = None,
    empty_uncovered: EmptyUncovered = False,
    labels: Labels,
    rule: Annotated[
        list[str] | None,
        typer.Option(help=f"Repeat it to choose among {_RULE_NAMES}. The first is the baseline."),
    ] = None,
    fitted: Fitted = None,
) -> None:
    """Score every rule on labelled outputs, with paired bootstrap intervals."""
    rules = list(dict.fromkeys(rule or RULES))
    with _open(files, logits, ids, empty_uncovered, labels) as opened:
        fit = _load_fit(fitted, opened) if fitted else None
        _check_rules([*rules, fit.rule] if fit else rules, opened)
        labelled = _read_labelled(opened, rules[0])
    with progress("Scoring the rules", 1) as advance:
        comparison = cj.compare(
            opened.coverage, labelled.labels, rules=rules, fitted=fit, **labelled.batch
        )
        advance()
    cj.comparison_table(comparison).show()


def _open(
    paths: list[Path] | None,
    logits: list[Path] | None,
    ids: list[str] | None,
    empty_uncovered: bool,
    labels: Path | None = None,
    output: Path | None = None,
) -> AbstractContextManager["Files"]:
    """Opens the input files, once it is clear that `output` would overwrite none of them."""
    if importlib.util.find_spec("pyarrow") is None:
        raise InputError("Reading files needs pyarrow. Install ctmc_jax's `tables` extra.")
    from ctmc_jax._cli.files import open_files

    paths, logits = paths or [], logits or []
    if output and output.exists():
        if not output.is_file():
            raise InputError(f"The output {output} exists, but is not a regular file.")
        if any(output.samefile(path) for path in [*paths, *logits, labels] if path):
            raise InputError(f"The output {output} is also an input. Choose another name.")
    return open_files(paths, logits, ids or [], labels, empty_uncovered)


def _read_labelled(files: "Files", rule: str) -> "Labelled":
    """Reads the labelled samples, and warns of any that are not `OK` under the rule."""
    from ctmc_jax._cli.problems import Problems

    labelled = files.read_labelled()
    problems = Problems(files.names, functools.partial(cj.combine, files.coverage, rule=rule))
    problems.merged(labelled.ids, labelled.batch)
    problems.report()
    return labelled


def _check_rules(rules: Sequence[str], files: "Files") -> None:
    if unknown := [rule for rule in rules if rule not in RULES]:
        raise InputError(f"Unknown rule {unknown[0]!r}. Use one of {', '.join(RULES)}.")
    if any(RULES[rule].chain for rule in rules):
        files.check_connected()


def _load_fit(path: Path, files: "Files") -> cj.Fit:
    try:
        found = cj.Fit.load(path, files.coverage)
    except ValueError as error:
        numbered = ", ".join(f"{k} is {name}" for k, name in enumerate(files.names))
        raise InputError(f"{error} Here classifier {numbered}.") from None
    # Classifiers with the same classes are told apart only by their order, so show it.
    for name, settings in zip(files.names, _settings(found), strict=True):
        say(f"{name}: {', '.join(map(' '.join, settings.items()))}")
    return found


def _settings(found: cj.Fit) -> list[dict[str, str]]:
    values = zip(found.weights.tolist(), found.temperature.tolist(), strict=True)
    settings = [{"weight": f"{w:.4g}", "temperature": f"{t:.4g}"} for w, t in values]
    if found.bias is not None:
        for each, own in zip(settings, split_columns(found.coverage, found.bias), strict=True):
            each["biases"] = f"{own.min():+.3g} to {own.max():+.3g}"
    return settings


def _first_rows(result: cj.Combination, count: int) -> cj.Combination:
    # Cut on the host, where another length is no new compilation.
    return jax.tree.map(lambda array: np.asarray(array)[:count], result)
