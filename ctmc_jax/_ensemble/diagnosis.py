"""Says why one row of a merged result is not `OK`. It runs on the host, and only when asked."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ctmc_jax._base.status import Cause, Row, Status, figure, row_of
from ctmc_jax._chains.diagnosis import closed_classes, values_of, without_masks
from ctmc_jax._ensemble.columns import Column
from ctmc_jax._ensemble.coverage import Coverage, Label, abridged
from ctmc_jax._ensemble.inputs import Inputs
from ctmc_jax._ensemble.rules import RULES
from ctmc_jax._ensemble.softmax import SUM_TOLERANCE

_MOST_GROUPS = 4


def cause_of(inputs: Inputs, rule: str, status: Status, row: Row) -> Cause:
    """Keeps one row's inputs, to say later why it has that status. See `with_causes`."""
    return functools.partial(_cause, row_of(inputs, row), rule, status)


def _cause(
    inputs: Inputs, rule: str, status: Status, names: Sequence[str] | None = None
) -> str | None:
    """Why the only row of `inputs` has that status. `names` label the classifiers."""
    count = inputs.coverage.num_classifiers
    with np.errstate(all="ignore"):
        members = _members(inputs, names or [f"classifier {k}" for k in range(count)])
        if status == Status.INVALID_INPUT:
            return next(_faults(inputs, members), None)
        if inputs.coverage._has_sets:
            return _why_unsplit(inputs.coverage, members) if status == Status.NOT_UNIQUE else None
        if status == Status.NOT_UNIQUE:
            return _why_not_unique(inputs, rule, members)
        return _why_no_optimum(inputs, members) if rule == "cross-entropy" else None


class _Member(NamedTuple):
    """One classifier in one row, on the classes that it covers there."""

    name: str
    classes: list[Any]  # among them its sets
    outputs: np.ndarray  # as given, and for a choice 1 or 0
    logits: np.ndarray  # before the temperature and the bias
    bias: np.ndarray
    weight: float
    temperature: float
    stray_choice: str | None

    @property
    def active(self) -> bool:
        return self.weight > 0 and len(self.classes) > 0

    def ruled_in(self, hard: bool) -> list[Label]:
        """The classes that it gives a positive probability, or with `hard` its top ones."""
        logits = self.logits / self.temperature + self.bias
        kept = logits == logits.max() if hard else without_masks(logits) > -np.inf
        return [self.classes[i] for i in np.flatnonzero(kept)]


def _members(inputs: Inputs, names: Sequence[str]) -> list[_Member]:
    domains = inputs.coverage.domains
    ends = np.cumsum([len(domain) for domain in domains])

    def joined(parts: list[Any], default: Any) -> np.ndarray:
        return np.concatenate(list(map(values_of, parts))) if parts else np.full(ends[-1], default)

    outputs = joined([x.log if inputs.kind == "logits" else x for x in inputs.outputs], 0)
    covered, bias = joined(inputs.covered, 1) > 0, joined(inputs.bias, 0.0)
    weights, temperature = (
        np.ones(len(domains)) if x is None else values_of(x)
        for x in (inputs.weights, inputs.temperature)
    )
    if inputs.weights is not None and inputs.weights.factor is None:
        weights[without_masks(inputs.weights.log) == -np.inf] = 0
    members = []
    for k, domain in enumerate(domains):
        own, stray = slice(ends[k] - len(domain), ends[k]), None
        kept = np.flatnonzero(covered[own])
        if inputs.kind == "choices":
            values, choice = 1.0 * (kept == outputs[k]), int(outputs[k])
            if not 0 <= choice < len(domain):
                stray = f"picks column {choice}, but has columns 0 to {len(domain) - 1}"
            elif choice not in kept:
                stray = f"picks class {domain[choice]!r}, which it does not cover there"
        else:
            values = outputs[own][kept]
        logits = values if inputs.kind == "logits" else np.log(values)
        classes, settings = [domain[i] for i in kept], (weights[k], temperature[k])
        members.append(
            _Member(names[k], classes, values, logits, bias[own][kept], *settings, stray)
        )
    return members


def _faults(inputs: Inputs, members: list[_Member]) -> Iterator[str]:
    """What makes a row `INVALID_INPUT`, as `read_outputs` decides it."""
    for member in members:
        if not 0 < member.temperature < np.inf:
            shown = figure(member.temperature)
            yield f"{member.name} has the temperature {shown}, which must be positive and finite"
        if not 0 <= member.weight < np.inf:
            shown = figure(member.weight)
            yield f"{member.name} has the weight {shown}, which must be finite and 0 or more"
        if member.active:
            yield from (f"{member.name} {fault}" for fault in _own_faults(member, inputs.kind))
    known = _holders(inputs.coverage, members)
    if not known:
        yield "no classifier is active: each has a weight of 0 or covers no class"
    if inputs.initial is not None:
        masses = values_of(inputs.initial)
        start = list(zip(inputs.coverage.classes, masses, strict=True))
        for label, mass in start:
            if not 0 <= mass < np.inf:
                yield f"initial is {figure(mass)} for class {label!r}"
        if not any(mass > 0 and label in known for label, mass in start):
            yield "initial has no mass on the classes that the active classifiers cover"


def _own_faults(member: _Member, kind: str) -> Iterator[str]:
    if member.stray_choice:
        yield member.stray_choice
    what, lowest = ("logit", -np.inf) if kind == "logits" else ("probability", 0)
    for label, output, bias in zip(member.classes, member.outputs, member.bias, strict=True):
        if not lowest <= output < np.inf:
            yield f"gives class {label!r} the {what} {figure(output)}"
        if not bias < np.inf:
            yield f"has the bias {figure(bias)} for class {label!r}"
    if kind == "probs" and abs((total := member.outputs.sum()) - 1) > SUM_TOLERANCE:
        yield (
            f"has probabilities that sum to {total:.4g}, and not to within 2% of 1, over the "
            "classes that it covers; to renormalise them, pass their logarithms as logits"
        )
    if not member.ruled_in(hard=False):
        yield "rules out every class that it covers, by a logit or bias of -inf"


def _why_not_unique(inputs: Inputs, rule: str, members: list[_Member]) -> str | None:
    """Why a row is `NOT_UNIQUE`: its several closed classes, or that every class is ruled out."""
    index, hard = inputs.coverage._index, RULES[rule].hard
    sides = [(member.classes, member.ruled_in(hard)) for member in members if member.active]
    if hard:
        sides = [(classes, [min(tops, key=index.__getitem__)]) for classes, tops in sides]
    if rule in ("prod", "m-prod", "least-squares"):
        gone = {label for classes, kept in sides for label in set(classes) - set(kept)}
        sides = [(left, left) for classes, _ in sides if (left := list(set(classes) - gone))]
        if not sides:
            return "every class is ruled out by some classifier"
    groups = _closed_groups(index, sides)
    if len(groups) < 2:
        return None
    *first, last = [abridged(group) for group in groups][:_MOST_GROUPS]
    if len(groups) > _MOST_GROUPS:
        first, last = [*first, last], f"{len(groups) - _MOST_GROUPS} more"
    return f"nothing connects the groups of classes {', '.join(first)} and {last}"


def _holders(coverage: Coverage, members: list[_Member]) -> dict[Label, list[tuple[int, Column]]]:
    """For each class that is covered in the row, the classifiers and columns that hold it."""
    holders = collections.defaultdict(list)
    for k, member in enumerate(members):
        counted, domain = set(member.classes if member.active else ()), coverage.domains[k]
        for index, column in zip(*coverage._entries[k], strict=True):
            if domain[column] in counted:
                holders[coverage.classes[index]].append((k, domain[column]))
    return holders


def _why_unsplit(coverage: Coverage, members: list[_Member]) -> str:
    """Why a row of a coverage with sets is `NOT_UNIQUE`."""
    alike = collections.defaultdict(list)
    for label, holders in _holders(coverage, members).items():
        alike[tuple(holders)].append(label)
    if len(group := max(alike.values(), key=len)) > 1:
        group.sort(key=coverage._index.__getitem__)
        return f"no classifier tells the classes {abridged(group)} apart"
    return "the outputs do not settle how a set is shared, or zeros leave some classes unlinked"


def _why_no_optimum(inputs: Inputs, members: list[_Member]) -> str | None:
    """Names a classifier to whose classes `cross-entropy` can give no probability."""
    active = [member for member in members if member.active]
    sides = [(member.classes, member.ruled_in(hard=False)) for member in active]
    kept = {label for group in _closed_groups(inputs.coverage._index, sides) for label in group}
    for member in active:
        if kept.isdisjoint(member.classes):
            return (
                f"cross-entropy has no optimum, since zeros leave no probability to any class of "
                f"{member.name}; the row holds the limit"
            )
    return None


def _closed_groups(
    index: Mapping[Label, int], sides: Sequence[tuple[list[Label], list[Label]]]
) -> list[list[Label]]:
    """The closed classes, given each classifier's classes and those that it rules in."""
    # The walk goes from a class to a classifier that covers it, and on to a class that it rules in.
    edges = [(index[x], len(index) + k) for k, (classes, _) in enumerate(sides) for x in classes]
    edges += [(len(index) + k, index[x]) for k, (_, kept) in enumerate(sides) for x in kept]
    sources, targets = np.array(edges).T
    labels = list(index)
    return [
        [labels[state] for state in states if state < len(labels)]
        for states in closed_classes(sources, targets, len(index) + len(sides))
        if len(states) > 1  # A class that no active classifier covers stands alone.
    ]
