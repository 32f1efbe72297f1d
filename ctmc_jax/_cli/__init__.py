"""The `ctmc-jax` command.

`commands.py` has the flags and the steps of `combine`, `fit` and `compare`. Their data flows
through these modules:

1. `files.py` opens each file as a `Source`: `delimited.py`, `parquet.py` or `archive.py`.
2. `classes.py` and `spellings.py` check the class names, which make the coverage.
3. `classifier.py` copies each file's outputs to disk as logits, while `audit.py` checks them.
4. `samples.py` aligns the rows by id, and `outputs.py` cuts them into batches for the library.
5. `results.py` writes the merged table, and `problems.py` explains the rows that are not `OK`.
"""

import sys
from collections.abc import Sequence

import typer

from ctmc_jax._cli import check, commands, demo
from ctmc_jax._cli.messages import InputError

app = typer.Typer(
    help="Merge classifiers that each know only some of the classes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(check.check)
app.command()(commands.combine)
app.command()(commands.fit)
app.command()(commands.compare)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command that the arguments name."""
    try:
        app(arguments, prog_name="ctmc-jax", obj=arguments or sys.argv[1:])
    except ModuleNotFoundError as error:
        if error.name != "pyarrow":
            raise
        sys.exit("error: Reading files needs pyarrow. Install ctmc_jax's `tables` extra.")
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
