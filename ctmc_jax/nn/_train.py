"""The training loop. It takes any NNX model, and knows nothing about ensembles or data sets."""

import contextlib
import dataclasses
import math
import numbers
import warnings
from collections.abc import Callable
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ctmc_jax._base.storage import PathLike
from ctmc_jax._report.progress import progress
from ctmc_jax.nn._directory import History, Model, RunDirectory
from ctmc_jax.nn._identity import Identity, digest
from ctmc_jax.nn._step import Loss, StepResult, TrainState, compile_step, read_metrics
from ctmc_jax.nn._structure import Structure, arrays_of, is_on_mesh
from ctmc_jax.nn._trial import hashable

_REPORTS = 20
_MAX_STEPS_BETWEEN_REPORTS = 1000
_STEPS_IN_FLIGHT = 4


@dataclasses.dataclass(frozen=True)
class Run(Generic[Model]):
    """The result of `train`, which has an example: the best model, and the log of the run.

    Attributes:
        best: A copy of the model, in evaluation mode, from the report with the lowest validation
            loss. A tie goes to the earliest. Without `evaluate`, it is from the last step.
        best_step: The step that `best` is from.
        skipped: How many steps were skipped because they were not finite.
        log: A dictionary for each report. It holds the `step`, the steps `skipped` so far, the
            means of the `training` metrics since the report before, and the `validation` metrics.
            Each set of metrics is a dictionary with a `loss`, or is empty.
    """

    best: Model = dataclasses.field(repr=False)
    best_step: int
    skipped: int
    log: list[dict[str, Any]] = dataclasses.field(repr=False)


def train(
    model: Model,
    optimizer: nnx.Optimizer | optax.GradientTransformation | optax.MultiSteps,
    loss_fn: Callable[[Model, Any], Loss],
    batches: Callable[[int], Any],
    *,
    steps: int,
    evaluate: Callable[[Model], Loss] | None = None,
    directory: PathLike | None = None,
) -> Run[Model]:
    """Trains a Flax NNX model in place, with validation, checkpoints and a progress bar.

    The loop reports at step 0, after every twentieth of the run (or every 1,000 steps, if that is
    sooner) and at the end. Each report evaluates the model, logs the metrics and, with a
    `directory`, saves a checkpoint. The progress bar goes to standard error.

    A step is skipped if it makes the loss, a parameter, a batch statistic or the optimizer's state
    NaN or infinite. It then changes nothing, except that the next step gets new random keys. The
    loop warns if most steps were skipped.

    Runs share one compilation if they have the same `loss_fn` and optax transformation (the same
    objects), and models and batches of the same shapes. What `loss_fn` reads from outside its
    arguments is fixed in that compilation, so each setting of a sweep needs a function of its own.

    Args:
        model: Any NNX module. It trains in the mode it is in, and holds the last step on return.
        optimizer: An `nnx.Optimizer`, whose `wrt` says what is learnt, or an optax transformation
            to apply to every `nnx.Param`.
        loss_fn: `loss_fn(model, batch)` gives a scalar, or a scalar and a dictionary of further
            scalars to log. It runs under `jit`, so pass data through the batch, not a closure.
        batches: `batches(step)` gives a pytree of arrays, for steps 0 to `steps - 1`. It must
            depend on `step` alone, and may be asked for a step twice.
        steps: The length of the whole run.
        evaluate: `evaluate(model)` gives a validation loss or error (lower is better), alone or
            with a dictionary, like `loss_fn`. It gets a copy in evaluation mode, outside `jit`.
        directory: Where to keep the log and the latest and best checkpoints: a local path or a
            `gs://` address. The same call, with a freshly built model and optimizer, resumes to
            the same result, or just loads a finished run. With more `steps`, it goes on. A
            directory that holds another run, or that another run is writing to, is refused.

    Returns:
        A `Run`, with the best model and the log.

    Example:
        This fits the slope of the line y = 3x.

        >>> import numpy as np
        >>> import optax
        >>> from flax import nnx
        >>> from ctmc_jax import nn
        >>> model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> x = np.linspace(-1, 1, 8)[:, None]
        >>> def loss_fn(model, x):
        ...     return ((model(x) - 3 * x) ** 2).mean()
        >>> run = nn.train(model, optax.sgd(0.5), loss_fn, lambda step: x, steps=40)
        >>> round(model.kernel[0, 0].item(), 3), run.best_step, run.skipped
        (3.0, 40, 0)
    """
    _check_arguments(model, batches, steps)
    if not isinstance(optimizer, nnx.Optimizer):
        optimizer = nnx.Optimizer(model, optimizer, wrt=nnx.Param)
    if not arrays_of(model, optimizer.wrt):
        raise ValueError(f"There is nothing to learn: wrt={optimizer.wrt!r} matches no variable.")
    model_structure, optimizer_structure = Structure.of(model), Structure.of(optimizer)
    take_step = compile_step(model_structure, optimizer_structure, hashable(loss_fn))
    first_batch = batches(0)
    state = _on_mesh_of(first_batch, TrainState(arrays_of(model), arrays_of(optimizer)))
    history, best = History(), state.model

    store = None if directory is None else RunDirectory(directory)
    with contextlib.ExitStack() as held:
        if store:
            stepped, outcome = take_step(_copy(state), first_batch)
            beginning = {
                "initial_state": digest(state),
                "learnt_variables": digest(dict.fromkeys(arrays_of(model, optimizer.wrt), 0)),
                "first_batch": digest(first_batch),
                "first_loss": float(outcome.metrics["loss"]),
                "use_of_evaluate": evaluate is not None,
            }
            identity = Identity(model, optimizer, int(steps), beginning)
            history = held.enter_context(store.claim(identity))
            if history.last_step is not None:
                state = TrainState(**store.restore(history.last_step, stepped._asdict()))
                best = store.restore(history.best_step, {"model": stepped.model})["model"]
            del stepped
        del first_batch

        start = history.last_step or 0
        ends = [end for end in _report_steps(steps) if end > start or not history.log]
        note = ""
        advance = held.enter_context(
            progress(store.path.name if store else "training", steps, start)
        )
        for end in ends:
            # A step donates its input buffers, so it gets a copy, and the caller's stay valid.
            state, outcomes = _copy(state), []
            for step in range(start, end):
                state, outcome = take_step(state, batches(step))
                outcomes.append(outcome)
                if len(outcomes) > _STEPS_IN_FLIGHT:
                    # Waiting for an earlier step keeps the progress bar accurate and the queue of
                    # batches short, while the device still has work.
                    outcomes[-1 - _STEPS_IN_FLIGHT].finite.block_until_ready()
                advance(1, note)
            start = end

            validation = {}
            if evaluate:
                returned = evaluate(model_structure.for_inference(state.model))
                validation = read_metrics(returned, "evaluate")
            _record(history, end, outcomes, validation)
            if history.best_step == end:
                best = state.model
            if store:
                store.save(history, state._asdict())
            advance(0, note := _note(history.log[-1]))

    if 2 * history.log[-1]["skipped"] > steps:
        warnings.warn(
            f"{history.log[-1]['skipped']} of {steps} steps were not finite, and were skipped. "
            "Check the learning rate, and that the targets index the model's own outputs.",
            RuntimeWarning,
            stacklevel=2,
        )
    nnx.update(model, model_structure.state(state.model))
    nnx.update(optimizer, optimizer_structure.state(state.optimizer))
    return Run(
        model_structure.for_inference(best),
        history.best_step,
        history.log[-1]["skipped"],
        history.log,
    )


def _check_arguments(model: Any, batches: Any, steps: Any) -> None:
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an nnx.Module, but is a {type(model).__name__}.")
    if not callable(batches):
        raise TypeError(
            f"batches must be a function from a step to its batch, but is a "
            f"{type(batches).__name__}. For a list, pass `lambda step: data[step % len(data)]`."
        )
    if not isinstance(steps, numbers.Integral) or int(steps) < 0:
        raise ValueError(f"steps must be an integer of 0 or more, but is {steps!r}.")


def _report_steps(steps: int) -> list[int]:
    interval = min(max(math.ceil(steps / _REPORTS), 1), _MAX_STEPS_BETWEEN_REPORTS)
    return [*range(0, steps, interval), int(steps)]


def _on_mesh_of(batch: Any, state: TrainState) -> TrainState:
    """Replicates over the batch's mesh each array of the state that is not on a mesh already.

    The first step would do so too, but then the second would compile again, and Orbax could not
    save step 0 from several hosts.
    """
    meshes = [leaf.sharding.mesh for leaf in jax.tree.leaves(batch) if is_on_mesh(leaf)]
    if not meshes:
        return state
    everywhere = jax.NamedSharding(meshes[0], jax.P())
    shardings = jax.tree.map(lambda x: x.sharding if is_on_mesh(x) else everywhere, state)
    return jax.jit(_copy, out_shardings=shardings)(state)  # device_put sends no keys between hosts


@jax.jit
def _copy(state: TrainState) -> TrainState:
    return jax.tree.map(jnp.copy, state)


def _record(
    history: History, step: int, outcomes: list[StepResult], validation: dict[str, Any]
) -> None:
    taken = [outcome.metrics for outcome in jax.device_get(outcomes) if outcome.finite]
    skipped = history.log[-1]["skipped"] if history.log else 0
    history.log.append(
        {
            "step": step,
            "skipped": skipped + len(outcomes) - len(taken),
            "training": {
                name: sum(float(metrics[name]) for metrics in taken) / len(taken)
                for name in (taken[0] if taken else ())
            },
            "validation": {name: float(value) for name, value in validation.items()},
        }
    )
    history.best_step = min(history.log, key=_validation_loss)["step"] if validation else step


def _validation_loss(report: dict[str, Any]) -> float:
    loss = report["validation"]["loss"]
    return np.inf if np.isnan(loss) else loss


def _note(report: dict[str, Any]) -> str:
    notes = [f"{on} {report[on]['loss']:.4g}" for on in ("training", "validation") if report[on]]
    if report["skipped"]:
        notes.append(f"{report['skipped']} skipped")
    return ", ".join(notes)
