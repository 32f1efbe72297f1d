"""From a data set's name to its three splits."""

import dataclasses
import hashlib
import importlib.util
from pathlib import Path
from typing import Literal

import numpy as np
from filelock import FileLock

from ctmc_jax._base.storage import Format
from ctmc_jax._report.progress import progress
from experiments.data.archives import Archives
from experiments.data.dataset import Dataset, Split, predict
from experiments.errors import UsageError, advising, require
from experiments.networks.imagenet_resnet import Trunk, load_pretrained

_FEATURES = Format("ctmc_jax features", 1)


@dataclasses.dataclass(frozen=True)
class Data:
    """Which rows an experiment sees.

    Attributes:
        name: The data set.
        validation: The share of each class's training images that is held out.
        per_class: Keep only this many images of each class in each official split; 0 keeps all.
        trunk: Replace images by the features of this frozen ResNet, which is a timm model on the
            Hugging Face hub or a safetensors file. Empty keeps the images.
        size: The side in pixels at which the trunk sees images, and at which ILSVRC is decoded.
    """

    name: Literal["cifar100", "mnist", "ilsvrc"]
    validation: float = 0.1
    per_class: int = 0
    trunk: str = ""
    size: int = 128

    def __post_init__(self) -> None:
        require(self, "validation", 0 < self.validation < 1, "between 0 and 1")
        require(self, "per_class", self.per_class >= 0, "0 or more")
        require(self, "size", 1 <= self.size <= 1024, "from 1 to 1024")


def load(data: Data, folder: Path, archives: Path | None = None) -> Dataset:
    """Reads a data set, which is prepared under `folder` the first time.

    `archives` is a folder that holds the official archives. Without it they are looked for in
    `folder/downloads`, and all but ILSVRC's are downloaded there.
    """
    if not importlib.util.find_spec("tensorflow_datasets"):
        raise UsageError("Reading data needs TFDS. Install it: uv sync --group experiments")
    source = Archives(archives) if archives else Archives(folder / "downloads", download=True)
    read = _stream_ilsvrc if data.name == "ilsvrc" else _read_arrays
    with FileLock(folder / ".lock"):  # Several runs may start at once, and only one may prepare it.
        train, test, superclasses = read(data, folder.resolve(), source)

    if data.per_class:
        train, test = train.head(data.per_class), test.head(data.per_class)
    num_classes = {"cifar100": 100, "mnist": 10, "ilsvrc": 1000}[data.name]
    dataset = Dataset(*train.hold_out(data.validation), test, num_classes, superclasses)
    for name in ("train", "validation"):
        if lacking := set(range(num_classes)) - set(dataset.splits[name].labels.tolist()):
            raise UsageError(
                f"Class {min(lacking)} has no {name} rows when {data.validation:.0%} of "
                f"{len(train)} images are held out. Change --data.validation or --data.per-class."
            )
    return _embed(dataset, data, folder / "features") if data.trunk else dataset


def _read_arrays(
    data: Data, folder: Path, archives: Archives
) -> tuple[Split, Split, np.ndarray | None]:
    from experiments.data.builders import Cifar100Arrays, MnistArrays

    builder = Cifar100Arrays if data.name == "cifar100" else MnistArrays
    columns = builder(folder, archives).columns()
    train, test = (
        Split(np.stack(columns[name]["image"]), np.array(columns[name]["label"], np.int32))
        for name in ("train", "test")
    )
    if "coarse_label" not in columns["train"]:
        return train, test, None
    _, firsts = np.unique(train.labels, return_index=True)
    return train, test, np.array(columns["train"]["coarse_label"])[firsts]


def _stream_ilsvrc(data: Data, folder: Path, archives: Archives) -> tuple[Split, Split, None]:
    from experiments.data.builders import IlsvrcIndex
    from experiments.data.ilsvrc import ARCHIVES, Images

    paths = {name: archives.find(archive) for name, archive in ARCHIVES.items()}
    splits = {}
    for name, index in IlsvrcIndex(folder, archives).columns().items():
        labels = np.repeat(np.array(index["label"], np.int32), list(map(len, index["spans"])))
        splits[name] = Split(Images(paths[name], np.concatenate(index["spans"]), data.size), labels)
    return splits["train"], splits["test"], None


def _embed(dataset: Dataset, data: Data, folder: Path) -> Dataset:
    """The data set with the trunk's features for inputs, computed once and kept in `folder`."""
    key = hashlib.sha256(f"{dataset.digest} {data.trunk} {data.size}".encode()).hexdigest()[:12]
    trunk, splits = None, {}
    for name, split in dataset.splits.items():
        path = folder / f"{data.name}-{key}-{name}.npz"
        if not path.exists():
            trunk = trunk or Trunk(load_pretrained(data.trunk), data.size)
            with progress(f"{name} features", len(split)) as advance:
                _FEATURES.save_arrays(path, {"features": predict(trunk, split, 50, advance)})
        with advising("Delete that file, and the same command makes it again."):
            splits[name] = Split(_FEATURES.load_arrays(path)["features"], split.labels)
    return Dataset(**splits, num_classes=dataset.num_classes, superclasses=dataset.superclasses)
