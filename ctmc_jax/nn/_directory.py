"""A run's directory: its identity, its metrics log and its Orbax checkpoints."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
from etils import epath
from flax import nnx

from ctmc_jax._base.storage import Format, PathLike, absolute, scratch_files
from ctmc_jax.nn import _checkpoint
from ctmc_jax.nn._identity import RUN, Identity, moved_class
from ctmc_jax.nn._lock import lock
from ctmc_jax.nn._processes import on_first_process
from ctmc_jax.nn._structure import Structure, arrays_of

Model = TypeVar("Model", bound=nnx.Module)

_METRICS = Format("ctmc_jax metrics", 1)
_CHECKPOINT_NAME = re.compile(r"\d+(\.orbax-checkpoint-tmp.*)?")


@dataclasses.dataclass
class History:
    """The reports so far, and the step of the best."""

    log: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    best_step: int = 0

    @property
    def last_step(self) -> int | None:
        return self.log[-1]["step"] if self.log else None


class RunDirectory:
    """The files of one run.

    A step counts as saved only once `metrics.json` names it, so the process may be killed at any
    moment. With several processes, all must make the same calls. Only the first touches the files,
    except within Orbax.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = epath.Path(absolute(path))
        self._run = self.path / "run.json"
        self._metrics = self.path / "metrics.json"
        self._checkpoints = self.path / "checkpoints"
        self._check_lock: Callable[[], None] = lambda: None

    @contextlib.contextmanager
    def claim(self, identity: Identity) -> Iterator[History]:
        """Locks the directory and yields the run's history. Raises if it holds another run."""
        on_first_process(self._check_origin)
        _, history = self._read_own(identity)
        if history.last_step == identity.steps:
            # A finished run needs no lock: many may load it at once, or from a read-only place.
            yield history
            return

        with contextlib.ExitStack() as held:

            def acquire() -> None:
                self._check_lock = held.enter_context(lock(self.path))

            on_first_process(acquire)
            # Another run may have come and gone since the first look.
            stored, history = self._read_own(identity)
            if "classes" not in stored or stored["steps"] != identity.steps:  # New, old or longer.
                on_first_process(lambda: RUN.save_json(self._run, identity.describe()))
            on_first_process(lambda: self._tidy(history))
            yield history

    def read(self) -> tuple[dict[str, Any], History]:
        """The content of `run.json`, which is empty if there is none, and the history."""

        def both() -> list[dict[str, Any]]:
            # Read in the reverse of the order of writing, so that a log always has its run.json.
            return [_read(_METRICS, self._metrics), _read(RUN, self._run)]

        metrics, stored = on_first_process(both)
        return stored, History(**metrics)

    def check_classes(self, stored: Mapping[str, Any], model: nnx.Module) -> None:
        """Raises if the model would give the stored run's outputs to other classes."""
        if moved := moved_class(stored, model):
            raise ValueError(
                f"In {self.path}, {moved}. Give the coverage that it was trained with: "
                "Coverage(domains, classes), in the orders that run.json lists."
            )

    def save(self, history: History, parts: Mapping[str, Any]) -> None:
        """Stores `parts` as the last step of `history`, and drops all others but the best."""

        def commit() -> None:
            self._check_lock()
            _METRICS.save_json(self._metrics, dataclasses.asdict(history))
            self._tidy(history)

        on_first_process(self._check_lock)
        _checkpoint.save(self._checkpoints / str(history.last_step), parts)
        on_first_process(commit)

    def restore(self, step: int, like: dict[str, Any]) -> dict[str, Any]:
        """Reads the parts that `like` names, onto the devices of its arrays."""
        return _checkpoint.restore(self._checkpoints / str(step), like)

    def _read_own(self, identity: Identity) -> tuple[dict[str, Any], History]:
        """As `read`, but raises if the directory holds a run that `identity` cannot continue."""
        stored, history = self.read()
        if not stored:
            return stored, history
        self.check_classes(stored, identity.model)
        if changed := on_first_process(lambda: identity.differences(stored)):
            raise ValueError(
                f"{self.path} holds another run: it differs in its "
                f"{', '.join(changed).replace('_', ' ')}. Choose another directory or, to "
                "resume, build the model and the optimizer afresh as that run did"
                + ("." if stored["steps"] == identity.steps else _same_schedule(stored["steps"]))
            )
        if (history.last_step or 0) > identity.steps:
            raise ValueError(
                f"{self.path} holds another run: it differs in its steps, having taken "
                f"{history.last_step} where this one has {identity.steps}. Give "
                f"steps={history.last_step} or more, or choose another directory."
            )
        return stored, history

    def _check_origin(self) -> None:
        taken = [path.name for path in (self._metrics, self._checkpoints) if path.exists()]
        if taken and not self._run.exists():
            raise ValueError(
                f"{self.path} holds {' and '.join(taken)} but no run.json, so this run would "
                "overwrite something else. Choose another directory."
            )

    def _tidy(self, history: History) -> None:
        """Removes what a kill left half written, and all checkpoints but the latest and best."""
        for path in scratch_files(self._run) + scratch_files(self._metrics):
            path.unlink()
        kept = {str(history.last_step), str(history.best_step)} if history.log else set()
        for path in list(self._checkpoints.iterdir()) if self._checkpoints.exists() else ():
            if _CHECKPOINT_NAME.fullmatch(path.name) and path.name not in kept:
                path.rmtree() if path.is_dir() else path.unlink()


def load_best(model: Model, directory: PathLike) -> Model:
    """Loads the best checkpoint that `train` saved in a directory, ready for inference.

    Args:
        model: A module of the architecture and coverage that were trained. It is left as it is,
            and may be abstract (from `nnx.eval_shape`) if all its arrays are in variables.
        directory: A run's directory. The run need not have finished.

    Returns:
        A new module in evaluation mode. If the run had no `evaluate`, it is the latest.

    Example:
        >>> import tempfile
        >>> import optax
        >>> from flax import nnx
        >>> from ctmc_jax import nn
        >>> def build():
        ...     return nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        >>> def loss_fn(model, target):
        ...     return (model.bias[0] - target) ** 2
        >>> sgd = optax.sgd(0.5)
        >>> with tempfile.TemporaryDirectory() as path:
        ...     run = nn.train(build(), sgd, loss_fn, lambda step: 3.0, steps=1, directory=path)
        ...     print(nn.load_best(build(), path).bias[...])
        [3.]
    """
    store = RunDirectory(directory)
    stored, history = store.read()
    if not history.log:
        raise FileNotFoundError(f"{store.path} holds no checkpoint. Give a directory of `train`.")
    store.check_classes(stored, model)
    while True:
        try:
            restored = store.restore(history.best_step, {"model": arrays_of(model)})
            return Structure.of(model).for_inference(restored["model"])
        except Exception:
            # A running job may just have replaced that checkpoint with a better one, so try again.
            # Several processes cannot, since they may not all have seen the failure.
            tried = history.best_step
            if jax.process_count() > 1 or (history := store.read()[1]).best_step == tried:
                raise


def _read(kind: Format, path: epath.Path) -> dict[str, Any]:
    return kind.load_json(path) if path.exists() else {}


def _same_schedule(steps: int) -> str:
    return f". It was planned for {steps} steps, and its schedule over those must stay as it was."
