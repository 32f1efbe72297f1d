"""A run's folder: the config that it belongs to, and everything finished so far."""

import contextlib
import dataclasses
import json
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
from numpy.typing import ArrayLike

from ctmc_jax._base.storage import Format, atomic
from experiments.errors import UsageError, advising

_CONFIG = Format("ctmc_jax experiment", 1)
_CONFIG_NAME = "config.json"
_KEPT = Format("ctmc_jax experiment outputs", 1)
# Settings that choose among members or train them further, and change none of a given name.
_NOT_OF_MEMBERS = {
    *("subsets", "seeds", "rules", "noisy", "repeats", "networks", "members"),
    *("steps", "learning_rates", "warm_epochs", "watched"),
}


class Store:
    """Claims `folder` for one config on one copy of the data. Any other is refused."""

    def __init__(self, folder: Path, config: Any, digest: str) -> None:
        self.folder = folder
        self.settings = flatten(config)
        self._seconds: dict[str, float] = {}
        check_folder(folder, config, digest)
        if not (folder / _CONFIG_NAME).exists():
            _CONFIG.save_json(folder / _CONFIG_NAME, self.settings | {"data.digest": digest})

    def keep(
        self, name: str, compute: Callable[[Path], Mapping[str, ArrayLike]]
    ) -> dict[str, np.ndarray]:
        """The arrays that `compute(directory)` gives, computed only if the store lacks them.

        `name` may have slashes, as in `seed-0/general`. The directory is for its checkpoints.
        If another process is computing the same arrays, this one waits for them.
        """
        path = self.folder / f"{name}.npz"
        with contextlib.nullcontext() if path.exists() else self._lock(name):
            if not path.exists():
                started = time.process_time()
                arrays = compute(self.folder / name)
                _KEPT.save_arrays(path, {**arrays, "cpu_seconds": time.process_time() - started})
        with advising("Delete that file, and the same command makes it again."):
            kept = _KEPT.load_arrays(path)
        self._seconds[name] = float(kept.pop("cpu_seconds"))
        return kept

    def is_busy(self, name: str) -> bool:
        """Whether another process is computing what `keep(name)` gives."""
        try:
            with self._lock(name).acquire(blocking=False):
                return False
        except filelock.Timeout:
            return True

    def _lock(self, name: str) -> filelock.BaseFileLock:
        return filelock.FileLock(self.folder / ".locks" / f"{name}.lock")

    def adopt(self, other: Path) -> None:
        """Copies the finished members of another run, if it trained them as this one would."""
        if not (other / _CONFIG_NAME).exists():
            raise UsageError(f"{other} holds no run. Give --members-from the folder of one.")
        with advising("Give --members-from another run."):
            theirs, mine = (_CONFIG.load_json(x / _CONFIG_NAME) for x in (other, self.folder))
        shared = (theirs.keys() & mine.keys()) - _NOT_OF_MEMBERS
        if changed := sorted(key for key in shared if theirs[key] != mine[key]):
            raise UsageError(f"The members in {other} differ in their {', '.join(changed)}.")
        for weights in other.rglob("weights.npz"):
            outputs = Path(f"{weights.parent}.npz")
            # The outputs mark a member as finished, so they go last.
            for source in (weights, outputs) if outputs.exists() else ():
                with atomic(self.folder / source.relative_to(other)) as scratch:
                    shutil.copyfile(source, scratch)

    @property
    def cpu_seconds(self) -> float:
        """What everything asked of `keep` cost when it was computed, less any interrupted work."""
        return sum(self._seconds.values())


def check_folder(folder: Path, config: Any, digest: str | None = None) -> None:
    """Refuses a folder that holds anything but this config's run, on these data if given."""
    if not (folder / _CONFIG_NAME).exists():
        if folder.is_file() or any(folder.glob("[!.]*")):
            raise UsageError(f"{folder} is neither a run nor an empty folder. Give another --run.")
        return
    with advising("Choose another folder with --run."):
        stored = _CONFIG.load_json(folder / _CONFIG_NAME)
    given = flatten(config) | {"data.digest": stored["data.digest"] if digest is None else digest}
    if changed := [key for key in stored | given if stored.get(key) != given.get(key)]:
        details = "; ".join(f"{key} is {stored.get(key)}, not {given.get(key)}" for key in changed)
        raise UsageError(
            f"{folder} holds a run with another config (there, {details}). "
            "Choose another folder with --run."
        )


def flatten(config: Any, prefix: str = "") -> dict[str, Any]:
    """A config's fields by dotted path, as JSON would give them back."""
    flat: dict[str, Any] = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            flat |= flatten(value, f"{prefix}{field.name}.")
        else:
            flat[prefix + field.name] = json.loads(json.dumps(value))
    return flat
