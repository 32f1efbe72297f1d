"""Looks for signs that a file does not hold what its user thinks, such as logits for probs."""

import numpy as np
from jaxtyping import Bool, Float

from ctmc_jax._cli.messages import InputError, id_hint, listed, quoted, say, stray_column, warn
from ctmc_jax._cli.source import OutputFile
from ctmc_jax._ensemble.softmax import SUM_TOLERANCE

_TYPED_ROWS = 10  # A shorter file may be an example typed in round numbers.
_TOPS = "top logit", "top probability"
_ROUNDING = 0.006  # of a number that was saved to two decimals


def sum_to_one(values: np.ndarray) -> Bool[np.ndarray, " rows"]:
    """Which rows sum to 1, within the tolerance that `combine` allows."""
    return np.abs(values.sum(1) - 1) <= SUM_TOLERANCE


class Audit:
    """Counts the suspect rows of a file, a block at a time, and then reports on them."""

    def __init__(self, given: OutputFile) -> None:
        self.source, self.classes, self.are_logits, self.empty_uncovered, self.declared = given
        self.rows = self.illegal = self.unlike_probs = self.percentages = self.first_illegal = 0
        self.cause = self.advice = ""
        self.whole, self.rounded = np.ones(len(self.classes), bool), True
        self.sums = self.last = np.zeros(len(self.classes))
        self.misfit = np.zeros((len(_TOPS), len(self.classes)))  # the most in any row

    @np.errstate(all="ignore")
    def add(self, values: np.ndarray, illegal: Bool[np.ndarray, " rows"]) -> None:
        if illegal.any() and not self.illegal:
            row = int(illegal.argmax())
            self.first_illegal, self.cause = self.rows + row, self._cause(values[row])
        if not self.empty_uncovered and np.isnan(values[illegal]).any():
            self.advice = " If an empty cell means a class is not covered, pass --empty-uncovered."
        self.rows += len(values)
        self.illegal += int(illegal.sum())
        like_probs = sum_to_one(values) & (values >= 0).all(1)
        if self.empty_uncovered:
            partial = np.isnan(values).any(1) & ~(values < 0).any(1)
            like_probs |= partial & (np.nansum(values, 1) <= 1 + SUM_TOLERANCE)
        else:
            like_probs |= np.isnan(values).any(1)
        self.unlike_probs += int((~like_probs).sum())
        self.percentages += int((sum_to_one(values / 100) & (values >= 0).all(1)).sum())
        if self.whole.any():
            self.whole &= ~(abs(values - values.round()) > 0).any(0)
            self.rounded &= not (abs(values - values.round(2)) > 0).any()
        if self.are_logits and (self.misfit < _ROUNDING).any():
            self.misfit = np.maximum(self.misfit, _misfit_to_tops(values[~illegal]))
        self.sums, self.last = self.sums + np.nansum(values, 0), values[-1]

    @np.errstate(all="ignore")
    def report(self) -> None:
        """Raises if the file is unusable. Otherwise warns of its invalid rows, and describes it."""
        path, kind = self.source.path, "logits" if self.are_logits else "probabilities"
        # A column of zeros is a reference class, and a negative one is a mask.
        counts = np.flatnonzero(self.whole & (self.sums > 0) & ~self.whole.all())
        suspect = self.classes[counts[0] if counts.size else 0]
        hint = f" {id_hint(suspect)}" if counts.size and self.source.id_name is None else ""
        typed = self.rows < _TYPED_ROWS and self.rounded
        if self.rows > 3 and (abs(self.sums / self.last - 2) < 1e-3).all():
            raise InputError(f"{self.source.place(self.rows - 1)}: remove this row of totals.")
        if self.illegal:
            problem = (
                f"{self.source.place(self.first_illegal)}: {self.cause}. {self.illegal:,} of "
                f"{self.rows:,} rows are not valid {kind}"
            )
            if not self.are_logits and 2 * self.percentages > self.rows:
                raise InputError(f"{problem}. They look like percentages: divide them by 100.")
            if not self.are_logits and 2 * self.unlike_probs > self.rows:
                raise InputError(
                    f"{problem}. If they are logits, name the table with --logits, or the array "
                    "logits. If not, check that every class has a column, and that every column "
                    f"of numbers is a class.{hint}"
                )
            if self.illegal == self.rows:
                raise InputError(f"{problem}.{self.advice}")
            warn(f"{problem}; their status is INVALID_INPUT.{self.advice}")
        like_probs = not self.unlike_probs or self.percentages == self.rows
        if self.are_logits and like_probs and not (typed and self.whole.all()):
            raise InputError(
                f"{path} is read as logits, but every row is probabilities or percentages. Give "
                "probabilities without --logits, or in an array named probs."
            )
        if self.are_logits and len(self.classes) > 2:
            self._check_tops(typed)
        if self.are_logits and counts.size:
            doubt = f"{path}: column {quoted(suspect)} holds only whole numbers.{hint} Remove it"
            if not typed:
                raise InputError(f"{doubt} or, if it is a class, add 0.5 to every logit.")
            warn(f"{doubt} if it is no class.")
        say(f"{path}: {self.rows:,} rows of {kind} for {listed(self.classes)}")

    def _check_tops(self, typed: bool) -> None:
        """Refuses the one column that repeats each row's top logit or probability."""
        few = self.rows - self.illegal < _TYPED_ROWS  # Few rows may come near by chance.
        tolerances = 0 if typed else 1e-6, 1e-4 if few else _ROUNDING
        for top, misfit, tolerance in zip(_TOPS, self.misfit, tolerances, strict=True):
            fits = [self.classes[i] for i in np.flatnonzero(misfit < tolerance)]
            if len(fits) == 1 and fits[0] not in self.declared:
                sign = f"is each row's {top}"
                raise InputError(stray_column(self.source.path, fits[0], sign))

    def _cause(self, row: np.ndarray) -> str:
        for name, value in zip(self.classes, row.tolist(), strict=True):
            if np.isnan(value) and self.empty_uncovered:
                continue
            if not (-np.inf if self.are_logits else 0) <= value < np.inf:
                return f"column {quoted(name)} is {'empty or NaN' if np.isnan(value) else value}"
        return "every logit is -inf" if self.are_logits else f"the row sums to {np.nansum(row):.4g}"


def _misfit_to_tops(logits: np.ndarray) -> Float[np.ndarray, "tops classes"]:
    """How far each column gets from the top logit, and top probability, of the other columns."""
    logits = np.where(np.isnan(logits), -np.inf, logits)
    is_top = np.arange(logits.shape[1]) == logits.argmax(1, keepdims=True)
    rest = np.where(is_top, -np.inf, logits)
    first, second = logits.max(1, keepdims=True), rest.max(1, keepdims=True)
    odds, rest_total = np.exp(logits - first), np.exp(rest - second).sum(1, keepdims=True)
    total = np.where(is_top, rest_total, odds.sum(1, keepdims=True) - odds)
    # A reference class's 0 is within rounding of the top probability of very many classes.
    gaps = logits - np.where(is_top, second, first), np.where(logits > 0, logits, -1) - 1 / total
    return np.array([np.nan_to_num(abs(gap), nan=np.inf).max(0, initial=0) for gap in gaps])
