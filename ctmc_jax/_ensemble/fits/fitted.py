"""`Fit`: what a fit has learnt, and how that is applied and saved."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from ctmc_jax._base.arguments import as_array, is_concrete
from ctmc_jax._base.storage import PathLike
from ctmc_jax._ensemble.combine import Combination, Outputs, combine_inputs
from ctmc_jax._ensemble.coverage import Coverage
from ctmc_jax._ensemble.fits import fit_file
from ctmc_jax._ensemble.fits.stacking import stacked
from ctmc_jax._ensemble.frames import with_rows
from ctmc_jax._ensemble.inputs import joined_columns, plain_arguments, read_columns, read_inputs
from ctmc_jax._ensemble.offsets import shifted


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fit:
    """The result of `fit`, which has an example: settings for `combine` that suit an ensemble.

    Attributes:
        coverage: The classifiers that were fitted.
        rule: The rule that they were fitted for.
        weights: `[K]`, a positive weight for each classifier. Only their ratios matter.
        temperature: `[K]`. It is above 1 for a classifier that was overconfident.
        rows: How many validation rows were used.
        log_loss: The mean log loss on those rows, after fitting.
        plain_log_loss: The mean log loss on those rows, before fitting.
        bias: A bias for each column of the joined logits, or `None` if no bias was fitted.
        held_out_log_loss: The mean log loss on those rows, each under a fit that left it out. It is
            the one to compare with `plain_log_loss`, and is `None` if `regularisation` was given.
        stack: `[2, columns, M]`, the matrices A and B of `fit`, or `None` if no stack was fitted.
    """

    coverage: Coverage
    rule: str = dataclasses.field(metadata={"static": True})
    weights: Float[Array, " classifiers"]
    temperature: Float[Array, " classifiers"]
    rows: int
    log_loss: float
    plain_log_loss: float
    bias: Float[Array, " columns"] | None = None
    held_out_log_loss: float | None = None
    stack: Float[Array, "2 columns classes"] | None = None

    def combine(
        self,
        *,
        logits: Outputs | None = None,
        probs: Outputs | None = None,
        weights: ArrayLike | None = None,
        initial: ArrayLike | None = None,
        covered: Outputs | None = None,
        bias: Outputs | None = None,
    ) -> Combination:
        """Calls `combine` with the fitted rule and settings, and adds any stack.

        Args:
            logits: The classifiers' outputs, as for `combine`.
            probs: Their probabilities, instead.
            weights: `[..., K]`, factors of the fitted weights, such as 0 where a classifier lacks a
                row.
            initial: As for `combine`.
            covered: As for `combine`.
            bias: Laid out like `logits`, and added to the fitted bias.
        """
        given: dict[str, Any] = {"logits": logits, "probs": probs, "weights": weights}
        given |= {"initial": initial, "covered": covered, "bias": bias}
        given = plain_arguments(self.coverage, given)
        if self.bias is not None:
            given["bias"] = _add_biases(self.coverage, self.bias, given["bias"])
        # Weights for each row even without a mask, so that one program serves with and without.
        shape = (*read_inputs(self.coverage, **given).batch, self.coverage.num_classifiers)
        fixed = 1 if weights is None else as_array(given["weights"], "weights")
        fixed = jnp.broadcast_to(jnp.asarray(fixed, self.weights.dtype), shape)
        given["weights"] = fixed * jnp.broadcast_to(self.weights, shape)
        inputs = read_inputs(self.coverage, temperature=self.temperature, **given)
        result = combine_inputs(inputs, self.rule)
        if self.stack is not None:
            result = stacked(inputs, result, self.stack)
        return with_rows(result, logits=logits, probs=probs)

    def save(self, path: PathLike) -> None:
        """Writes the fit to a JSON file, which `Fit.load` reads.

        Args:
            path: A local path or a `gs://` address. An old file there is replaced atomically.
        """
        fitted = self.weights, self.temperature, self.bias
        held_out = self.held_out_log_loss
        content = {
            "rule": self.rule,
            "rows": int(self.rows),
            "log_loss": float(self.log_loss),
            "plain_log_loss": float(self.plain_log_loss),
            "held_out_log_loss": None if held_out is None else float(held_out),
            "classifiers": fit_file.write_classifiers(self.coverage, *fitted),
        }
        if self.stack is not None:
            content["stack"] = fit_file.write_stack(self.coverage, self.stack)
        fit_file.FORMAT.save_json(path, content)

    @classmethod
    def load(cls, path: PathLike, coverage: Coverage) -> Self:
        """Reads a fit that `Fit.save` wrote.

        Args:
            path: The file.
            coverage: The classifiers that were fitted, in the same order. Each must have the same
                classes as it had, in any order. Classes are compared as text, and `3.0` matches
                `3`.

        Raises:
            ValueError: If the file is damaged, or was fitted for another coverage.
        """
        content = fit_file.FORMAT.load_json(path)
        try:
            saved = fit_file.read_classifiers(content["classifiers"])
            matrices = fit_file.read_stack(content["stack"], saved) if "stack" in content else None
            loss, plain = float(content["log_loss"]), float(content["plain_log_loss"])
            held_out = content["held_out_log_loss"]
            held_out = None if held_out is None else float(held_out)
            rule, rows = str(content["rule"]), int(content["rows"])
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{path} is damaged ({error!r}). Fit again.") from error
        columns = fit_file.saved_columns(path, saved, coverage)
        weights, temperature = jnp.asarray(saved.weights), jnp.asarray(saved.temperature)
        bias = None if saved.bias is None else jnp.asarray(saved.bias[columns])
        stack = None
        if matrices is not None:
            stack = jnp.asarray(fit_file.ordered_stack(path, matrices, columns, coverage))
        return cls(coverage, rule, weights, temperature, rows, loss, plain, bias, held_out, stack)


def _add_biases(coverage: Coverage, fitted: Array, bias: Outputs | None) -> Any:
    if bias is None:
        return fitted
    given = joined_columns("bias", read_columns(coverage, "bias", bias))
    if isinstance(given, np.ndarray) and is_concrete(fitted):
        return given + np.asarray(fitted)  # Float64 is kept, for `combine` to shift.
    given = jnp.asarray(shifted(given, list(map(len, coverage.domains)), None), fitted.dtype)
    return given + jnp.broadcast_to(fitted, given.shape)
