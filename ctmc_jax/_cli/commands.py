"""The commands `combine`, `fit` and `compare`.

The modules that read and write files need pyarrow, which is an extra. They are imported inside the
functions, so that `--help` and the demo work without it.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from typer import Argument, Context, Option

import ctmc_jax as cj
from ctmc_jax._cli.messages import InputError, say
from ctmc_jax._ensemble.fits.fit_file import FORMAT
from ctmc_jax._ensemble.layouts import split_columns
from ctmc_jax._ensemble.rules import RULES
from ctmc_jax._report.progress import progress
from ctmc_jax._report.table import Table

if TYPE_CHECKING:
    from ctmc_jax._cli.files import Files
    from ctmc_jax._cli.outputs import Labelled

_RULE_NAMES = ", ".join(RULES)

Paths = Annotated[
    list[Path] | None, Argument(help="A table or .npz for each classifier.", show_default=False)
]
Logits = Annotated[
    list[Path] | None, Option(metavar="FILE", help="A table of logits. Repeat it for each.")
]
Ids = Annotated[
    list[str] | None, Option("--id", metavar="NAME", help="The id column. Repeat it for each name.")
]
Distinct = Annotated[
    list[str] | None, Option(metavar="CLASS", help="A class that looks like another, or like none.")
]
Sets = Annotated[
    list[str] | None,
    Option("--set", metavar="dog=pug,collie", help="A column that stands for several classes."),
]
Rests = Annotated[
    list[str] | None,
    Option("--rest", metavar="NAME", help="A column for every class that its file leaves out."),
]
Classes = Annotated[
    list[str] | None, Option("--class", metavar="NAME", help="A class that only a rest covers.")
]
EmptyUncovered = Annotated[
    bool, Option("--empty-uncovered", help="An empty cell is a class that its row does not cover.")
]
Labels = Annotated[Path, Option(metavar="FILE", help="Each sample's true class, by name.")]
Fitted = Annotated[Path | None, Option(metavar="FILE", help="What the fit command saved.")]


def combine(
    context: Context,
    files: Paths = None,
    *,
    logits: Logits = None,
    ids: Ids = None,
    distinct: Distinct = None,
    sets: Sets = None,
    rests: Rests = None,
    classes: Classes = None,
    empty_uncovered: EmptyUncovered = False,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="A .csv, .tsv or .parquet, if not stdout."),
    ] = None,
    rule: Annotated[
        str | None, Option(help=f"One of {_RULE_NAMES}. By default ctmc, or the fitted rule.")
    ] = None,
    weights: Annotated[
        str | None, Option(metavar="3,1", help="Each file's weight, times any fitted one.")
    ] = None,
    fitted: Fitted = None,
    top: Annotated[
        int | None, Option(min=1, metavar="K", help="Write only each row's top K classes.")
    ] = None,
    verbatim: Annotated[
        bool, Option("--verbatim", help="Do not escape what a spreadsheet takes for a formula.")
    ] = False,
) -> None:
    """Merge the classifiers' outputs into one table of probabilities."""
    from ctmc_jax._cli.files import open_files
    from ctmc_jax._cli.problems import Problems
    from ctmc_jax._cli.results import ResultTable
    from ctmc_jax._cli.sets import SetFlags

    flags = SetFlags(sets, rests, classes)
    with open_files(
        files, logits, ids, distinct, empty_uncovered, output=output, sets=flags
    ) as opened:
        order = opened.names
        if weights and len(files or []) < len(order):  # The parser forgets where --logits stood.
            words = [str(Path(word.removeprefix("--logits="))) for word in context.obj]
            order = sorted(order, key=(words + order).index)
        factors = 1 if weights is None else _read_weights(weights, order, opened.names)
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
                batch["weights"] = batch["weights"] * factors
                write(samples, problems.merged(samples, batch))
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
    distinct: Distinct = None,
    sets: Sets = None,
    rests: Rests = None,
    classes: Classes = None,
    empty_uncovered: EmptyUncovered = False,
    labels: Labels,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="Where to save the fit, as JSON.")
    ],
    rule: Annotated[str, Option(help="Any rule but vote and trace.")] = "ctmc",
    bias: Annotated[
        bool, Option("--bias", help="Also learn a bias for each class of each classifier.")
    ] = False,
    stack: Annotated[
        bool, Option("--stack", help="Also learn a linear map from the outputs to the classes.")
    ] = False,
    regularisation: Annotated[
        float | None, Option(help="The penalty. By default cross-validation chooses it.")
    ] = None,
) -> None:
    """Learn each classifier's weight and temperature from validation outputs."""
    from ctmc_jax._cli.files import open_files
    from ctmc_jax._cli.sets import SetFlags

    flags = SetFlags(sets, rests, classes)
    with open_files(
        files, logits, ids, distinct, empty_uncovered, labels, output, sets=flags
    ) as opened:
        _check_rules([rule], opened)
        labelled = _read_labelled(opened, rule)
    options: dict[str, Any] = {"bias": bias, "stack": stack, "regularisation": regularisation}
    try:
        with progress("Fitting", 1) as advance:
            found = cj.fit(opened.coverage, labelled.labels, rule=rule, **options, **labelled.batch)
            advance()
    except ValueError as error:
        raise InputError(str(error)) from None
    found.save(output)
    FORMAT.save_json(output, FORMAT.load_json(output) | {"files": opened.names})
    settings = _settings(found)
    rows = [[name, *each.values()] for name, each in zip(opened.names, settings, strict=True)]
    Table(f"Fitted for the {rule} rule", ["file", *settings[0]], rows).show()
    print(
        f"Log loss {found.plain_log_loss:.4f} before fitting and {found.log_loss:.4f} after, on "
        f"{found.rows:,} of {len(labelled.ids):,} labelled rows."
    )
    if found.held_out_log_loss is not None:
        print(f"Expect {found.held_out_log_loss:.4f} on new rows, by cross-validation.")
        if found.log_loss == found.plain_log_loss:
            print("No change clearly helped, so the plain rule is kept.")


def compare(
    files: Paths = None,
    *,
    logits: Logits = None,
    ids: Ids = None,
    distinct: Distinct = None,
    sets: Sets = None,
    rests: Rests = None,
    classes: Classes = None,
    empty_uncovered: EmptyUncovered = False,
    labels: Labels,
    rule: Annotated[
        list[str] | None,
        Option(help=f"Repeat it to choose among {_RULE_NAMES}. The first is the baseline."),
    ] = None,
    fitted: Fitted = None,
) -> None:
    """Score every rule on labelled outputs, with paired bootstrap intervals."""
    from ctmc_jax._cli.files import open_files
    from ctmc_jax._cli.sets import SetFlags

    rules = list(dict.fromkeys(rule or RULES))
    flags = SetFlags(sets, rests, classes)
    with open_files(files, logits, ids, distinct, empty_uncovered, labels, sets=flags) as opened:
        fit = _load_fit(fitted, opened) if fitted else None
        _check_rules([*rules, fit.rule] if fit else rules, opened)
        labelled = _read_labelled(opened, rules[0])
    with progress("Scoring the rules", 1) as advance:
        comparison = cj.compare(
            opened.coverage, labelled.labels, rules=rules, fitted=fit, **labelled.batch
        )
        advance()
    cj.comparison_table(comparison).show()


def _read_weights(text: str, order: list[str], names: list[str]) -> np.ndarray:
    """The weights of the files `names`, which `text` lists in the given `order`."""
    try:
        weights = [float(part) for part in text.split(",")]
    except ValueError:
        weights = []
    if len(weights) != len(order) or min(weights) < 0 or not 0 < sum(weights) < np.inf:
        raise InputError(
            f"--weights is {text!r}, but must list a number for each of {', '.join(order)}, "
            "separated by commas. They must be finite, not negative, and not all 0."
        )
    say("Weights: " + ", ".join(map("{} {:g}".format, order, weights)))
    return np.array(weights if order == names else [weights[order.index(x)] for x in names])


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
    # Only their order tells apart classifiers with the same classes, so check it and show it.
    then = [Path(name).name for name in FORMAT.load_json(path).get("files", [])]
    if (now := [Path(name).name for name in files.names]) != then and sorted(now) == sorted(then):
        raise InputError(f"{path} was fitted for {', '.join(then)}. List them in that order.")
    for name, settings in zip(files.names, _settings(found), strict=True):
        say(f"{name}: {', '.join(map(' '.join, settings.items()))}")
    return found


def _settings(found: cj.Fit) -> list[dict[str, str]]:
    values = zip(found.weights.tolist(), found.temperature.tolist(), strict=True)
    settings = [{"weight": f"{w:.4g}", "temperature": f"{t:.4g}"} for w, t in values]
    if found.bias is not None:
        for each, own in zip(settings, split_columns(found.coverage, found.bias), strict=True):
            each["biases"] = f"{own.min():+.3g} to {own.max():+.3g}"
    if found.stack is not None:
        for each, own in zip(settings, split_columns(found.coverage, found.stack.mT), strict=True):
            each["stack"] = f"{own.min():+.3g} to {own.max():+.3g}"
    return settings
