"""Tells a table's classes from its other columns, by what the other files hold."""

from collections.abc import Collection, Sequence

from ctmc_jax._base.labels import key_of
from ctmc_jax._cli.classes import read_classes
from ctmc_jax._cli.messages import InputError, listed, say, stray_column
from ctmc_jax._cli.source import Source
from ctmc_jax._cli.table import TableFile

# Probabilities with a stray column do not sum to 1, but logits have no such check. One script may
# have saved a measure in every table, so only a word that is also a usual class is cleared by that.
_MEASURES = {"conf", "confidence", "entropy", "uncertainty", "nll", "prob", "proba", "probability"}
_MEASURES |= {top + of for top in ("max", "top") for of in ("prob", "probability", "logit")}
_MEASURES_OR_CLASSES = {"score", "loss", "margin", "weight", "latency"}
_REMARKS = {word + s for word in ("note", "remark", "comment", "error") for s in ("", "s")}


def classes_of(
    sources: Sequence[Source],
    logits: Sequence[bool],
    declared: Collection[str],
    empty_uncovered: bool,
) -> list[list[str]]:
    """Each file's classes. A name in `declared` is a class, whatever it looks like."""
    found = list(map(read_classes, sources))
    tables = {k: source for k, source in enumerate(sources) if isinstance(source, TableFile)}
    doubts = {k: set(table.doubtful) for k, table in tables.items()}
    sure = [{key_of(x) for x in own if x not in doubts.get(k, ())} for k, own in enumerate(found)]
    unchecked = [k for k in tables if logits[k]]
    for k in unchecked:
        sure[k] -= _MEASURES

    def is_class(name: str, k: int) -> bool:
        return name in declared or any(key_of(name) in own for own in sure[:k] + sure[k + 1 :])

    for k, table in tables.items():
        # With --empty-uncovered, an empty column is usually a class that no row covers.
        remarks = [
            name
            for name, empty in table.doubtful.items()
            if not is_class(name, k)
            and (not (empty and empty_uncovered) or key_of(name) in _REMARKS)
        ]
        if remarks and len(found[k]) - len(remarks) > 1:
            found[k] = table.leave_out(remarks)
            say(
                f"{table.path}: left out the columns with few numbers or none, {listed(remarks)}. "
                "To keep one as a class, name it with --distinct."
            )
    measures = _MEASURES | _MEASURES_OR_CLASSES
    for k in unchecked:
        for name in found[k]:
            if key_of(name) in measures and not is_class(name, k):
                raise InputError(stray_column(tables[k].path, name, "is named like a measure"))
    return found
