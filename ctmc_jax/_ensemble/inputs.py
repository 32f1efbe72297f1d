"""Checks the shapes of an ensemble's arguments, and reads them into `Evidence`."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ctmc_jax._base.arguments import (
    as_array,
    as_mask,
    batch_shape,
    exactly_one,
    is_concrete,
    working_dtype,
)
from ctmc_jax._ensemble.choices import check_columns, columns_of_names
from ctmc_jax._ensemble.coverage import Coverage
from ctmc_jax._ensemble.evidence import Evidence
from ctmc_jax._ensemble.frames import unmasked, without_labels
from ctmc_jax._ensemble.layout import Layout
from ctmc_jax._ensemble.layouts import layout_of, split_columns
from ctmc_jax._ensemble.offsets import has_offset, remainder, shifted, shifted_parts
from ctmc_jax._ensemble.softmax import ClassifierOutputs, read_outputs
from ctmc_jax._linalg import Scaled, accurate, ranks, shards

# Joining the outputs copies them, but a solve with very many operands is slow to compile.
_MOST_PARTS = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Inputs:
    """The arguments of `combine`, checked but not yet cast or broadcast.

    Each list holds consecutive parts of the joined columns. `kind` says whether `outputs` are
    "logits", "probs" or "choices".
    """

    coverage: Coverage
    outputs: list[Scaled]
    weights: Scaled | None
    temperature: Any
    initial: Scaled | None
    covered: list[Any]
    bias: list[Any]
    kind: str = dataclasses.field(metadata={"static": True})
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})

    @property
    def layout(self) -> Layout:
        """The coverage's tables."""
        return layout_of(self.coverage, bool(self.covered))

    @property
    def batch(self) -> tuple[int, ...]:
        """The shape to which all the batch axes broadcast."""
        named: dict[str, Any] = {f"{self.kind}[{k}]": x for k, x in enumerate(self.outputs)}
        named |= {"weights": self.weights, "temperature": self.temperature, "initial": self.initial}
        for name, parts in ("covered", self.covered), ("bias", self.bias):
            named |= {f"{name}[{k}]" if parts[1:] else name: x for k, x in enumerate(parts)}
        return batch_shape(**{name: x.shape[:-1] for name, x in named.items() if x is not None})

    def evidence(self) -> Evidence:
        """The arrays in the working type, broadcast to the whole batch, and sharded alike."""
        batch = self.batch

        def whole(given: Any, dtype: Any = self.dtype) -> Any:
            return jax.tree.map(
                lambda x: jnp.broadcast_to(jnp.asarray(x, dtype), (*batch, x.shape[-1])), given
            )

        floats = self.outputs, self.weights, self.temperature, self.initial, self.bias
        leaves, structure = jax.tree.flatten((*whole(floats), whole(self.covered, bool)))
        aligned = jax.tree.unflatten(structure, shards.aligned(leaves, len(batch)))
        outputs, weights, temperature, initial, bias, covered = aligned
        bias, covered = _joined(bias), _joined(covered)
        if len(outputs) > _MOST_PARTS:
            outputs = [_joined(outputs)]

        logits = probs = None
        if self.kind == "logits":
            logits = [part.log for part in outputs]
        elif self.kind == "choices":
            logits = [_logits_of_choices(self.layout, _joined(outputs).factor)]
        else:
            probs = [part.factor for part in outputs]
            excess = _joined([part.log for part in outputs])
            if temperature is not None:
                excess = _temperature_as_bias(self.layout, _joined(outputs), temperature)
                temperature = None
            if excess is not None:
                bias = excess if bias is None else bias + excess
        return Evidence(logits, probs, temperature, bias, covered, weights, initial)

    def classifier_outputs(self, hard: bool = False) -> ClassifierOutputs:
        """Each classifier's probabilities and weight."""
        return read_outputs(self.layout, self.evidence(), hard)


def read_inputs(
    coverage: Coverage,
    *,
    logits: Any = None,
    probs: Any = None,
    choices: Any = None,
    weights: Any = None,
    log_weights: Any = None,
    temperature: Any = None,
    initial: Any = None,
    covered: Any = None,
    bias: Any = None,
    absolute_weights: bool = False,
    remainders: bool = True,
) -> Inputs:
    """Checks the arguments of `combine`. It compiles nothing, so it is cheap outside `jit`.

    Only the ratios of `log_weights` are kept, unless `absolute_weights` is set. With
    `remainders`, what float32 drops from the logits is added to the bias, and the other way round.
    """
    given = {"logits": logits, "probs": probs, "choices": choices, "covered": covered, "bias": bias}
    given |= {"weights": weights, "log_weights": log_weights}
    given = plain_arguments(coverage, given | {"temperature": temperature, "initial": initial})
    if weights is not None and log_weights is not None:
        raise TypeError("Give weights or log_weights, not both.")
    kind, value = exactly_one(**{name: given[name] for name in ("logits", "probs", "choices")})
    arrays = read_columns(coverage, kind, value)
    _check_batches(kind, arrays)
    if kind == "choices" and given["covered"] is None:
        check_columns(coverage, arrays)
    if kind == "choices" and any(jnp.issubdtype(x.dtype, jnp.floating) for x in arrays):
        raise TypeError("choices must be integers: the column that each classifier picked.")
    # Hard labels have no precision of their own, so they take that of the weights.
    precise = [w for w in (given["weights"], given["log_weights"]) if hasattr(w, "dtype")]
    dtype = working_dtype(*(precise if kind == "choices" else arrays))

    def option(name: str, size: int, what: str) -> Any:
        if given[name] is None:
            return None
        array = as_array(given[name], name)
        if name == "temperature" and not array.ndim:
            array = array.repeat(size)
        if array.shape[-1:] != (size,):
            raise ValueError(
                f"{name} has shape {array.shape}, but its last axis must have an entry for each of "
                f"the {size} {what}."
            )
        return array

    def scaled(array: Any, log: bool = False) -> Any:
        return None if array is None else Scaled.of(array, dtype, log)

    weights, log_weights, temperature = (
        option(name, coverage.num_classifiers, "classifiers")
        for name in ("weights", "log_weights", "temperature")
    )
    covered = _read_mask(coverage, given["covered"])
    bias = read_columns(coverage, "bias", given["bias"])
    if dtype == np.float32:
        arrays, bias = _without_offsets(coverage, kind, arrays, bias, covered, temperature)
        if remainders and kind == "logits":
            arrays, bias = _with_remainders(coverage, arrays, bias, temperature)
        if not absolute_weights and has_offset(log_weights):
            log_weights = _relative(coverage, log_weights, covered)

    outputs = [scaled(array, log=kind == "logits") for array in arrays]
    if any(part.log is not None for part in outputs):
        # If one part has logarithms, all get them, so that one shape needs at most two programs.
        outputs = [Scaled(x.factor, np.zeros(x.shape)) if x.log is None else x for x in outputs]
    if held := scaled(temperature):
        # A temperature that the working type cannot hold becomes 0, which is invalid.
        temperature = held.factor if held.log is None else held.factor * (held.log == 0)
    return Inputs(
        coverage=coverage,
        outputs=outputs,
        weights=scaled(weights) or scaled(log_weights, log=True),
        temperature=temperature,
        initial=scaled(option("initial", coverage.num_classes, "classes")),
        covered=covered,
        bias=[scaled(part, log=True).log for part in bias],
        kind=kind,
        dtype=dtype,
    )


def _check_batches(kind: str, arrays: list[Any]) -> None:
    """Refuses outputs that would pair each row of one classifier with each row of another."""
    shapes = {f"{kind}[{k}]": array.shape[:-1] for k, array in enumerate(arrays)}
    if len(distinct := {shape: name for name, shape in shapes.items()}) == 1:
        return
    batch = batch_shape(**{name: shape for shape, name in distinct.items()})
    if all(math.prod(shape) != math.prod(batch) for shape in distinct):
        listed = ", ".join(f"{name} has {shape}" for shape, name in distinct.items())
        raise ValueError(
            f"The classifiers' batch axes would broadcast to {batch}, which is more rows than any "
            f"of them has: {listed}. Give them one shape."
        )


def _without_offsets(
    coverage: Coverage, kind: str, outputs: list, bias: list, covered: list, temperature: Any
) -> tuple[list, list]:
    """The outputs and the bias, each less the offset that float32 would lose digits to."""
    shift_logits = kind == "logits" and any(map(has_offset, outputs))
    if kind == "choices" or not (shift_logits or any(map(has_offset, bias))):
        return outputs, bias
    named = {kind: outputs, "bias": bias, "covered": covered}
    named["temperature"] = [] if temperature is None else [temperature]
    batch_shape(**{f"{n}[{k}]": x.shape[:-1] for n in named for k, x in enumerate(named[n])})
    widths = layout_of(coverage, False).widths

    def with_mask(name: str, parts: list, read: Any) -> Any:
        if not is_concrete((parts, covered)):
            return None
        added = read(_on_host(name, parts).astype(float)) if parts else 0.0
        return np.where(_on_host("covered", covered), added, -np.inf) if covered else added

    with np.errstate(all="ignore"):
        known = temperature is not None and is_concrete(temperature)
        scale = 1 / np.asarray(temperature, float).repeat(widths, -1) if known else 1.0
        if shift_logits:
            outputs = shifted_parts(outputs, widths, with_mask("bias", bias, np.asarray), scale)
        if any(map(has_offset, bias)):
            logits = np.asarray if kind == "logits" else np.log
            added = with_mask(kind, outputs, lambda values: logits(values) * scale)
            bias = shifted_parts(bias, widths, added)
    return outputs, bias


def _with_remainders(
    coverage: Coverage, logits: list, bias: list, temperature: Any
) -> tuple[list, list]:
    """The logits and the bias, each plus the other's `remainder`. The solve adds them exactly."""
    dropped = [list(map(remainder, parts)) for parts in (logits, bias)]
    if all(x is None for own in dropped for x in own) or not is_concrete(temperature):
        return logits, bias
    heat: Any = 1.0
    if temperature is not None:
        heat = np.asarray(temperature, float).repeat(layout_of(coverage, False).widths, -1)
        heat = np.where((heat > 0) & (heat < np.inf), heat, 1)

    def plus(name: str, parts: list, others: list, lost: list, scale: Any) -> list:
        if all(x is None for x in lost):
            return parts
        filled = [np.zeros(y.shape) if x is None else x for x, y in zip(lost, others, strict=True)]
        added = joined_columns(name, filled) * scale
        if not parts:
            return [added]
        own = joined_columns(name, parts)
        batch = np.broadcast_shapes(own.shape[:-1], added.shape[:-1])
        return [_with_batch(own, batch) + _with_batch(added, batch)]

    return (
        plus("logits", logits, bias, dropped[1], heat),
        plus("bias", bias, logits, dropped[0], 1 / heat),
    )


def _relative(coverage: Coverage, log_weights: np.ndarray, covered: list) -> np.ndarray:
    """The log-weights, less the largest of a classifier that covers something."""
    if not covered or not is_concrete(covered):
        return shifted(log_weights, added=None if covered else 0.0)
    masks = split_columns(coverage, _on_host("covered", covered))
    active = np.stack([mask.any(-1) for mask in masks], -1)
    batch_shape(log_weights=log_weights.shape[:-1], covered=active.shape[:-1])
    return shifted(log_weights, added=np.where(active, 0, -np.inf))


def _on_host(name: str, parts: list[Any]) -> np.ndarray:
    return joined_columns(name, list(map(np.asarray, parts)))


def plain_arguments(coverage: Coverage, given: dict[str, Any]) -> dict[str, Any]:
    """Arguments of `combine`, aligned by their labels, and with any masks moved to `covered`."""
    if not isinstance(coverage, Coverage):
        raise TypeError(
            f"coverage must be a Coverage, but is a {type(coverage).__name__}. "
            "Wrap the classifiers' classes in Coverage(...)."
        )
    plain = dict(without_labels(coverage, given))
    for kind in {"logits", "probs", "choices"} & plain.keys():
        plain[kind], shown = unmasked(plain[kind])
        if kind == "choices":
            plain[kind] = columns_of_names(coverage, plain[kind])
        if shown is None:
            continue
        mask = joined_columns(kind, read_columns(coverage, kind, shown))
        if kind == "choices":  # A classifier that abstains covers nothing.
            mask = mask.repeat(layout_of(coverage, False).widths, -1)
        if parts := _read_mask(coverage, plain.get("covered")):
            other = joined_columns("covered", parts)
            batch = batch_shape(**{kind: mask.shape[:-1], "covered": other.shape[:-1]})
            mask = np.broadcast_to(mask, (*batch, mask.shape[-1])) & _with_batch(other, batch)
        plain["covered"] = mask
    return plain


def joined_columns(name: str, parts: list[Any]) -> Any:
    """Joins parts whose batch axes broadcast. The result is a NumPy array if every part is."""
    batch = batch_shape(**{f"{name}[{k}]": part.shape[:-1] for k, part in enumerate(parts)})
    module = np if all(isinstance(part, np.ndarray) for part in parts) else jnp
    return module.concatenate([_with_batch(part, batch) for part in parts], -1)


def _with_batch(array: Any, batch: tuple[int, ...]) -> Any:
    module = np if isinstance(array, np.ndarray) else jnp
    return module.broadcast_to(array, (*batch, array.shape[-1]))


def _read_mask(coverage: Coverage, covered: Any) -> list[Array | np.ndarray]:
    return [as_mask(mask, "covered") for mask in read_columns(coverage, "covered", covered)]


def read_columns(coverage: Coverage, name: str, given: Any) -> list[Array | np.ndarray]:
    """The parts of an argument that is laid out like `logits` or `choices`, if it was given."""
    if given is None:
        return []
    read = _read_list if isinstance(given, list | tuple) else _read_joined
    return read(coverage, name, given)


def _read_list(coverage: Coverage, name: str, given: list | tuple) -> list[Array | np.ndarray]:
    if len(given) != coverage.num_classifiers:
        raise ValueError(
            f"{name} lists {len(given)} outputs, but the coverage has {coverage.num_classifiers} "
            "classifiers. Give one array for each, or a single array that joins them."
        )
    arrays = [as_array(output, f"{name}[{k}]") for k, output in enumerate(given)]
    if name == "choices":
        return [array[..., None] for array in arrays]
    what = "classes or sets" if coverage._has_sets else "classes"
    for k, (array, domain) in enumerate(zip(arrays, coverage.domains, strict=True)):
        if array.shape[-1:] != (len(domain),):
            raise ValueError(
                f"{name}[{k}] has {array.shape[-1] if array.ndim else 'no'} columns, but "
                f"classifier {k} covers {len(domain)} {what}. Columns follow the order of "
                f"coverage.domains[{k}]."
            )
    return arrays


def _read_joined(coverage: Coverage, name: str, given: Any) -> list[Array | np.ndarray]:
    array, count = as_array(given, name), coverage.num_classifiers
    width = count if name == "choices" else len(layout_of(coverage, False).column_class.ids)
    if array.shape[-1:] != (width,):
        raise ValueError(
            f"{name} has shape {array.shape}, but as one array it needs {width} columns: those of "
            f"all {count} classifiers, joined. For outputs stacked as [K, ..., C], pass "
            f"list({name})."
        )
    return [array]


def _joined(parts: list[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, -1), *parts) if parts else None


def _logits_of_choices(layout: Layout, choices: Array) -> Array:
    owner = layout.column_classifier

    def per_row(values: np.ndarray) -> Array:
        return jnp.asarray(values, choices.dtype)[(None,) * (choices.ndim - 1)]

    in_range = (choices >= 0) & (choices < per_row(layout.widths))
    picked = owner.spread(choices, -1) == per_row(ranks(layout.widths))
    others = owner.spread(jnp.where(in_range, -jnp.inf, jnp.nan).astype(choices.dtype), -1)
    return jnp.where(picked, 0, others)


def _temperature_as_bias(layout: Layout, probs: Scaled, temperature: Array) -> Array:
    """The bias that turns each factor into p^(1/T), or NaN in a row with an illegal temperature.

    Taking logarithms instead would lose the derivative by a probability of 0.
    """
    legal = ((temperature > 0) & (temperature < jnp.inf)).all(-1, keepdims=True)
    power = layout.column_classifier.spread(1 / jnp.where(legal, temperature, 1), -1)
    positive = (probs.factor > 0) & (probs.factor < jnp.inf)
    bias = (power - 1) * accurate.log(jnp.where(positive, probs.factor, 1))
    if probs.log is not None:
        bias += power * probs.log
    return jnp.where(legal, jnp.where(positive | (power == 1), bias, -jnp.inf), jnp.nan)
