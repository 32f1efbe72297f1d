"""What the commands tell their user, on standard error."""

import reprlib
import shlex
import sys
from collections.abc import Sequence

_SHORT = reprlib.Repr()
_SHORT.maxstring = 80


class InputError(ValueError):
    """A mistake in the files or flags. The command prints it, without a traceback."""


def say(message: str) -> None:
    print(message, file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


def quoted(text: str) -> str:
    """The user's text, shortened, with anything unprintable spelled out."""
    return _SHORT.repr(text)


def id_hint(name: str) -> str:
    """What to do about a column or array that may be the ids."""
    return f"If {quoted(name)} identifies the samples, name it id or pass --id {shlex.quote(name)}."


def listed(names: Sequence[str]) -> str:
    """The names, or the first and last of many."""
    if len(names) > 8:
        return f"{listed(names[:4])}, ..., {listed(names[-2:])}"
    return ", ".join(map(quoted, names))


def stray_column(path: object, name: str, sign: str) -> str:
    """The error for a column among logits that seems to be no class."""
    return (
        f"{path}: column {quoted(name)} {sign}, but would be read as a class. Remove it or, if it "
        f"is a class, pass --distinct {shlex.quote(name)}."
    )
