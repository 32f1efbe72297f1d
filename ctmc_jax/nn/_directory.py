"""A run's directory: its identity, its metrics log and its Orbax checkpoints."""

import dataclasses
import itertools
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from ctmc_jax._storage import Format, PathLike
from ctmc_jax.nn._identity import differences, domains
from ctmc_jax.nn._layout import Layout, arrays_of, is_key, is_on_mesh

Model = TypeVar("Model", bound=nnx.Module)

_RUN = Format("ctmc_jax run", 1)
_METRICS = Format("ctmc_jax metrics", 1)


@dataclasses.dataclass
class History:
    """The reports so far, and the step of the best."""

    log: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    best_step: int = 0


class RunDirectory:
    """Only steps that `metrics.json` names count as saved, so a kill at any moment is harmless."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).resolve()
        self._run = self.path / "run.json"
        self._metrics = self.path / "metrics.json"
        self._checkpoints = self.path / "checkpoints"

    def claim(self, model: nnx.Module, identity: Mapping[str, Any]) -> None:
        """Marks the directory as this run's, or raises if it is another's."""
        taken = [path.name for path in (self._metrics, self._checkpoints) if path.exists()]
        if self._run.exists():
            if changed := differences(_RUN.load_json(self._run), identity):
                raise ValueError(
                    f"{self.path} holds another run: it differs in its "
                    f"{', '.join(changed).replace('_', ' ')}. Choose another directory or, to "
                    "resume, build the model and the optimizer afresh as that run did."
                )
            self.check_domains(model)
        elif taken:
            raise ValueError(
                f"{self.path} holds {' and '.join(taken)} but no run.json, so this run would "
                "overwrite something else. Choose another directory."
            )
        elif jax.process_index() == 0:
            _RUN.save_json(self._run, {**identity, "domains": domains(model)})

    def check_domains(self, model: nnx.Module) -> None:
        """Raises if the model would give the stored members' outputs to other classes."""
        stored = _RUN.load_json(self._run).get("domains", []) if self._run.exists() else []
        given = domains(model)
        if not (stored and given):  # The same members may be held by another kind of module.
            return
        for k, pair in enumerate(itertools.zip_longest(stored, given, fillvalue=())):
            for column, (was, now) in enumerate(itertools.zip_longest(*pair)):
                if was != now:
                    raise ValueError(
                        f"In {self.path}, output {column} of member {k} was trained as class "
                        f"{was!r}, but this model has {now!r} there. Give the coverage that it "
                        "was trained with, which run.json lists."
                    )

    def history(self) -> History:
        return History(**_METRICS.load_json(self._metrics)) if self._metrics.exists() else History()

    def save(self, history: History, parts: Mapping[str, Any]) -> None:
        """Stores `parts` as the last step of `history`, and drops all others but the best."""
        import orbax.checkpoint as ocp  # slow to import, and runs with no directory do without

        step = history.log[-1]["step"]
        with ocp.PyTreeCheckpointer() as checkpointer:
            checkpointer.save(self._checkpoints / str(step), dict(parts), force=True)
        if jax.process_index() == 0:
            _METRICS.save_json(self._metrics, dataclasses.asdict(history))
            for path in self._checkpoints.iterdir():
                if path.name.isdecimal() and int(path.name) not in (step, history.best_step):
                    shutil.rmtree(path)

    def restore(self, step: int, like: dict[str, Any]) -> dict[str, Any]:
        """Reads the parts that `like` names, onto the devices of its arrays."""
        import orbax.checkpoint as ocp

        default = jax.device_put(0).sharding

        def placement(leaf: Any) -> ocp.ArrayRestoreArgs:
            return ocp.ArrayRestoreArgs(sharding=leaf.sharding if _is_placed(leaf) else default)

        def release(array: jax.Array, leaf: Any) -> jax.Array:
            # Orbax pins arrays to a device, and then they could not meet a sharded batch.
            return array if _is_placed(leaf) else jax.device_put(jax.device_get(array))

        path = self._checkpoints / str(step)
        with ocp.PyTreeCheckpointer() as checkpointer:
            stored = checkpointer.metadata(path).item_metadata.tree
            _check_shapes(stored["model"], like["model"], path)
            request = ocp.args.PyTreeRestore(
                like, restore_args=jax.tree.map(placement, like), partial_restore=True
            )
            return jax.tree.map(release, checkpointer.restore(path, args=request), like)


def load_best(model: Model, directory: PathLike) -> Model:
    """The best checkpoint that `train` kept in `directory`, ready for inference.

    Args:
        model: A module of the architecture and coverage that were trained. It is left as it is,
            and may be abstract (from `nnx.eval_shape`) if all its arrays are in variables.
        directory: A run's directory. The run need not have finished.

    Returns:
        A new module in evaluation mode. If the run had no `evaluate`, it is the latest.
    """
    store = RunDirectory(directory)
    history = store.history()
    if not history.log:
        raise FileNotFoundError(f"{store.path} holds no checkpoint. Give a directory of `train`.")
    store.check_domains(model)
    restored = store.restore(history.best_step, {"model": arrays_of(model)})
    return Layout.of(model).for_inference(restored["model"])


def _is_placed(leaf: Any) -> bool:
    return is_on_mesh(leaf) or getattr(leaf, "committed", False)


def _check_shapes(stored: Mapping[str, Any], given: Mapping[str, Any], path: Path) -> None:
    for name in sorted(stored.keys() | given.keys()):
        if name not in stored or name not in given:
            problem = f"only the {'checkpoint' if name in stored else 'model'} has {name}"
        elif not is_key(given[name]) and tuple(stored[name].shape) != np.shape(given[name]):
            problem = f"{name} has shape {stored[name].shape}, not {np.shape(given[name])}"
        else:
            continue
        raise ValueError(
            f"{path} is of another architecture: {problem}. Give the model that it trained, "
            "and a concrete one if that has arrays outside its variables."
        )
