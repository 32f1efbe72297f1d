"""Builds the coverage from the files' headers, and the flags that say which columns are sets."""

import csv
import dataclasses
import shlex
from collections.abc import Collection, Sequence

from ctmc_jax import REST, Coverage
from ctmc_jax._cli.classes import class_order
from ctmc_jax._cli.messages import InputError, quoted
from ctmc_jax._cli.source import tidy
from ctmc_jax._cli.spellings import check_spellings
from ctmc_jax._ensemble.columns import ClassSet, Column, clashing_catch_all, listed_classes


@dataclasses.dataclass(frozen=True)
class SetFlags:
    """What `--set`, `--rest` and `--class` were given."""

    sets: list[str] | None = None
    rests: list[str] | None = None
    classes: list[str] | None = None

    def coverage(
        self, files: Sequence[str], headers: Sequence[Sequence[str]], distinct: Collection[str]
    ) -> Coverage:
        """Each file's columns are in `class_order` of their names."""
        meanings = self._meanings()
        if missing := meanings.keys() - {name for header in headers for name in header}:
            raise InputError(
                f"No file has a column {quoted(min(missing))}, which --set or --rest names. Spell "
                "it as the first header that has it does."
            )
        domains = [[meanings.get(x, x) for x in sorted(own, key=class_order)] for own in headers]
        if clash := clashing_catch_all(domains):
            name, word = clash[0], shlex.quote(clash[0])
            raise InputError(
                f"{files[clash[1]]} and {files[clash[2]]} both have a column {quoted(name)}, "
                f"beside different classes. If it means the rest, pass --rest {word}, and also "
                f"--class {word} if a sample may be of no named class. If it is one class, pass "
                f"--set {word}={word}."
            )
        named = [list(map(str, listed_classes(domain))) for domain in domains]
        named.append(list(map(tidy, self.classes or [])))
        check_spellings([*files, "--class"], named, distinct)
        try:
            return Coverage(domains, sorted({x for own in named for x in own}, key=class_order))
        except ValueError as error:
            numbered = ", ".join(f"{k} is {name}" for k, name in enumerate(files))
            raise InputError(
                f"{error} Here classifier {numbered}. Check --set, --rest and --class."
            ) from None

    def _meanings(self) -> dict[str, Column]:
        sets: dict[str, list[str]] = {}
        for text in self.sets or []:
            name, _, listing = text.partition("=")
            classes = list(map(tidy, next(csv.reader([listing], skipinitialspace=True))))
            if not classes or "" in classes:
                raise InputError(
                    f"--set is {text!r}, but must give a column and its classes, as in "
                    "dog=pug,collie."
                )
            sets.setdefault(tidy(name), []).extend(classes)
        rests = dict.fromkeys(map(tidy, self.rests or []), REST)
        if both := sets.keys() & rests.keys():
            raise InputError(f"Both --set and --rest name {quoted(min(both))}. Leave one out.")
        return {**{name: ClassSet(classes) for name, classes in sets.items()}, **rests}
