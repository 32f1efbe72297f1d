"""`python -m benchmarks`: from the workloads to a results file and its tables."""

import argparse
import dataclasses
import fnmatch
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import jax

from benchmarks import (
    chains,
    dense,
    display,
    ensembles,
    environment,
    hard_rows,
    large,
    masked,
    panel,
    paths,
    report,
    results,
    sets,
    training,
    workloads,
)
from benchmarks.runner import measure
from benchmarks.suite import Case, Group
from ctmc_jax._report.progress import progress

GROUPS: list[Group] = [
    *ensembles.GROUPS,
    paths.GROUP,
    masked.GROUP,
    sets.GROUP,
    hard_rows.GROUP,
    dense.GROUP,
    *chains.GROUPS,
    *large.GROUPS,
    panel.GROUP,
    training.GROUP,
]

_CHECKOUT = Path(__file__).parent.parent
_PUBLISHED = "benchmarks/results/cpu.json"
_NOISY = 0.25


def main(arguments: Sequence[str] | None = None, checkout: Path = _CHECKOUT) -> None:
    """Does what the arguments ask. Exits with an error if an answer of ctmc_jax is wrong."""
    parser = _parser()
    flags = parser.parse_args(arguments)
    if flags.batch is not None and not flags.coverage:
        parser.error("--batch is the rows of your own ensemble, so it needs --coverage.")
    path = Path("runs", "benchmarks-quick.json" if flags.quick else "benchmarks.json")
    path = flags.results or (checkout / _PUBLISHED if flags.publish else path)
    try:
        groups = GROUPS
        if flags.coverage:
            groups = [ensembles.own(workloads.read_coverage(flags.coverage), flags.batch)]
        chosen = _select(groups, flags.only, flags.quick)
        stored = results.load(path) if path.exists() or flags.publish else {}
    except (OSError, TypeError, ValueError) as error:
        parser.error(str(error))
    if flags.list:
        print("\n".join(f"{group.name}/{case.name}" for group, case in chosen))
    elif flags.publish:
        report.publish(groups, stored, checkout)
    else:
        fresh = _run(chosen, stored, path, flags.quick)
        for table in report.tables(groups, fresh).values():
            for part in display.fitted(table):
                part.show()
        print(f"The measurements are in {path}.", file=sys.stderr)
        if noisy := _noisy(fresh):
            print(
                f"Timings vary by over {_NOISY:.0%} in {', '.join(noisy)}, so their ratios are "
                "rough. Is the machine busy?",
                file=sys.stderr,
            )
        if failures := _failures(fresh):
            sys.exit(f"Wrong or broken: {'; '.join(failures)}.")


def _select(groups: list[Group], patterns: list[str], quick: bool) -> list[tuple[Group, Case]]:
    cases = {f"{g.name}/{case.name}": (g, case) for g in groups for case in g.cases(quick)}
    chosen = set()
    for pattern in patterns or ["*"]:
        names = fnmatch.filter(cases, pattern) + fnmatch.filter(cases, f"{pattern}/*")
        if not names:
            raise ValueError(f"No case matches {pattern!r}. --list shows them all.")
        chosen.update(names)
    return [pair for name, pair in cases.items() if name in chosen]


def _run(
    chosen: list[tuple[Group, Case]], stored: results.Results, path: Path, quick: bool
) -> results.Results:
    """Measures the cases, and saves each over its namesake as soon as it is done."""
    where, fresh = environment.describe(quick), results.Results()
    with progress("Benchmarks", len(chosen)) as advance:
        for group, case in chosen:

            def note(step: str, name: str = f"{group.name}/{case.name}") -> None:
                advance(0, f"{name}: {step}")

            start = time.perf_counter()
            result = measure(dataclasses.replace(case, repeats=3) if quick else case, where, note)
            for each in (fresh, stored):
                each.setdefault(group.name, {})[case.name] = result
            results.save(path, stored)
            print(f"{group.name}/{case.name}: {time.perf_counter() - start:.0f} s", file=sys.stderr)
            advance()
    return fresh


def _noisy(measured: results.Results) -> list[str]:
    return [
        f"{group}/{name}"
        for group, cases in measured.items()
        for name, result in cases.items()
        if any(each.spread > _NOISY for each in result.measurements)
    ]


def _failures(measured: results.Results) -> list[str]:
    return [
        f"{contender} on {group}/{name}"
        for group, cases in measured.items()
        for name, result in cases.items()
        for contender in result.failures
    ]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Check and time ctmc_jax beside its peers, on the device that JAX finds.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("only", nargs="*", metavar="GROUP[/CASE]", help="Run only these. Wildcards work.")
    add("--quick", action="store_true", help="Fewer and smaller cases, and fewer repeats.")
    add("--list", action="store_true", help="Name the cases, and run nothing.")
    add(
        "--coverage",
        type=Path,
        metavar="FILE",
        help="Time your own ensemble instead: a JSON list of each classifier's classes.",
    )
    add("--batch", type=int, metavar="N", help="How many rows your ensemble takes at once.")
    add(
        "--results",
        type=Path,
        metavar="FILE",
        help="The results file (default: runs/benchmarks.json). Its other cases are kept.",
    )
    add(
        "--publish",
        action="store_true",
        help=f"Run nothing, and redraw the manual from the results file (default: {_PUBLISHED}).",
    )
    return parser


if __name__ == "__main__":
    # A cache on disk would hide the compile times.
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("Stopped. The cases that were finished are in the results file.")
