"""Decides which names are one class, spelled in two ways."""

import collections
import itertools
import re
import shlex
import unicodedata
from collections.abc import Collection, Iterable, Sequence

from ctmc_jax._cli.messages import InputError, quoted, say
from ctmc_jax._ensemble.names import without_point

_ACCENTS = re.compile("[\u0300-\u036f]")
_PADDING = re.compile(r"(?<!\d)(?<!\d\D)0+(?=\d)")
_R_PREFIX = re.compile(r"^x[\W_]*(?=\d)")  # R saves the name 3 as X3
_SIGNS = re.compile(r"^-|(?<=.)\+|[#<>=]")


def merge_spellings(
    files: Sequence[str], domains: Sequence[Sequence[str]], distinct: Collection[str]
) -> list[list[str]]:
    """Spells alike the names that differ only in case, spacing or `.0`, where no file has both."""
    owners, spelling = _owners(domains, distinct), dict[str, str]()
    for group in _lookalikes(owners):
        for _, variants in itertools.groupby(sorted(group, key=_folded), _folded):
            names = list(variants)
            holders = [k for name in names for k in owners[name]]
            if len(names) > 1 and len(holders) == len(set(holders)):
                spelling |= dict.fromkeys(names, without_point(names[0]))
    for file, domain in zip(files, domains, strict=True):
        if name := next((name for name in domain if spelling.get(name, name) != name), None):
            say(f"{file}: classes such as {quoted(name)} are read as {quoted(spelling[name])}.")
    return [[spelling.get(name, name) for name in domain] for domain in domains]


def check_spellings(
    files: Sequence[str], domains: Sequence[Sequence[str]], distinct: Collection[str]
) -> None:
    """Raises if two names look alike, unless a file has both or one of them is `distinct`."""
    owners = _owners(domains, distinct)
    for group in _lookalikes(owners):
        for one, other in itertools.combinations(group, 2):
            # A sign tells C from C++, but R saves every sign as a dot.
            signed = _SIGNS.findall(one) != _SIGNS.findall(other) and "." not in one + other
            if owners[one].isdisjoint(owners[other]) and not signed:
                raise InputError(
                    f"Class {quoted(one)} of {files[min(owners[one])]} and class {quoted(other)} "
                    f"of {files[min(owners[other])]} look alike. If they are one class, spell "
                    f"them the same. If they are two, pass --distinct {shlex.quote(other)}."
                )


def _owners(domains: Sequence[Sequence[str]], distinct: Collection[str]) -> dict[str, set[int]]:
    owners = collections.defaultdict(set)
    for k, domain in enumerate(domains):
        for name in domain:
            owners[name].add(k)
    return {name: files for name, files in owners.items() if name not in distinct}


def _lookalikes(names: Iterable[str]) -> list[list[str]]:
    groups = collections.defaultdict(list)
    for name in names:
        groups[_key(name)].append(name)
    return [group for group in groups.values() if len(group) > 1]


def _key(name: str) -> tuple[str, ...]:
    """The name's letters and numbers, without case, accents or leading zeros."""
    text = _ACCENTS.sub("", unicodedata.normalize("NFKD", name).casefold())
    parts = re.findall(r"\d+|.", _PADDING.sub("", without_point(_R_PREFIX.sub("", text))))
    kept = [part for part in parts if unicodedata.category(part[0])[0] in "LMN"]
    # ø and ł have no decomposition, but are named "... O WITH STROKE".
    bare = (unicodedata.name(x[0], x[0]).partition(" WITH ")[0] + x[1:] for x in kept)
    return tuple(bare) or (text,)


def _folded(name: str) -> str:
    return re.sub(r"[\s_]", "", without_point(name).casefold())
