"""Finding, downloading and parsing the official archives of CIFAR-100 and MNIST."""

import contextlib
import dataclasses
import gzip
import hashlib
import http.client
import math
import tarfile
import urllib.request
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ctmc_jax._base.storage import atomic
from ctmc_jax._report.progress import progress
from experiments.errors import UsageError

Columns = dict[str, Any]

_CIFAR = "https://www.cs.toronto.edu/~kriz/"
_MNIST = "https://storage.googleapis.com/cvdf-datasets/mnist/"

# Where each archive comes from, and its SHA-256, both as TFDS lists them.
DOWNLOADS = {
    "cifar-100-binary.tar.gz": (
        _CIFAR,
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    ),
    "train-images-idx3-ubyte.gz": (
        _MNIST,
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    ),
    "train-labels-idx1-ubyte.gz": (
        _MNIST,
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    ),
    "t10k-images-idx3-ubyte.gz": (
        _MNIST,
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    ),
    "t10k-labels-idx1-ubyte.gz": (
        _MNIST,
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
}

# The largest official file, CIFAR-100's train.bin, unpacks to 154 MB.
MAX_BYTES = 500_000_000


@dataclasses.dataclass(frozen=True)
class Archives:
    """A folder of archives, and whether a missing one may be downloaded into it."""

    folder: Path
    download: bool = False

    def find(self, name: str) -> Path:
        """The archive's path, after downloading it if that is needed and allowed."""
        path = self.folder / name
        if not path.is_file():
            if not (self.download and name in DOWNLOADS):
                raise UsageError(
                    f"There is no {name} in {self.folder}. Get it from {_origin(name)} and put it "
                    "there, or name the folder that holds it with --archives."
                )
            _download(_origin(name), DOWNLOADS[name][1], path)
        return path

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """Yields the archive's path, and turns a failure to parse it into advice."""
        path = self.find(name)
        try:
            yield path
        except (OSError, EOFError, KeyError, ValueError, tarfile.TarError, zlib.error) as error:
            raise UsageError(
                f"{path} is damaged, or is not the official {name} ({error}). "
                f"Replace it with a fresh copy from {_origin(name)}."
            ) from error


def read_cifar100(archives: Archives) -> dict[str, Columns]:
    """Both splits. A record is a superclass, a class, and the red, green and blue planes."""
    splits = {}
    with archives.reading("cifar-100-binary.tar.gz") as path, tarfile.open(path, "r:gz") as tar:
        for split in ("train", "test"):
            member = tar.getmember(f"cifar-100-binary/{split}.bin")
            file = tar.extractfile(member)
            if file is None or not 0 < member.size <= MAX_BYTES or member.size % 3074:
                raise ValueError(f"{split}.bin is not a run of 3,074-byte records under 500 MB")
            records = np.frombuffer(file.read(), np.uint8).reshape(-1, 3074)
            splits[split] = {
                "image": records[:, 2:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1),
                "label": _below(100, records[:, 1]),
                "coarse_label": _below(20, records[:, 0]),
            }
        # gzip checks its CRC only at the end of the stream, which tarfile stops short of.
        tar.fileobj.read(MAX_BYTES)
    return splits


def read_mnist(archives: Archives) -> dict[str, Columns]:
    """Both splits, from the four IDX files."""
    splits = {}
    for split, stem in (("train", "train"), ("test", "t10k")):
        with archives.reading(f"{stem}-images-idx3-ubyte.gz") as path:
            images = _read_idx(path, (28, 28))
        with archives.reading(f"{stem}-labels-idx1-ubyte.gz") as path:
            labels = _below(10, _read_idx(path, ()))
            if len(labels) != len(images):
                raise ValueError(f"it has {len(labels)} labels for {len(images)} images")
        splits[split] = {"image": images[..., None], "label": labels}
    return splits


def _read_idx(path: Path, row: tuple[int, ...]) -> np.ndarray:
    with gzip.open(path) as file:
        magic, count, *shape = np.frombuffer(file.read(8 + 4 * len(row)), ">u4").tolist()
        size = count * math.prod(row)
        if magic != 0x801 + len(row) or tuple(shape) != row or not 0 < size <= MAX_BYTES:
            raise ValueError("its IDX header is wrong")
        # One byte more reaches the CRC at the end of a sound file, and breaks the shape of another.
        return np.frombuffer(file.read(size + 1), np.uint8).reshape(count, *row)


def _below(limit: int, labels: np.ndarray) -> np.ndarray:
    if labels.max() >= limit:
        raise ValueError(f"it holds label {labels.max()}, and labels stop at {limit - 1}")
    return labels.astype(np.int64)


def _origin(name: str) -> str:
    return DOWNLOADS[name][0] + name if name in DOWNLOADS else "https://image-net.org"


def _download(url: str, sha256: str, path: Path) -> None:
    # TFDS's own downloader retries for minutes, and has no timeout, before it says anything.
    try:
        with (
            urllib.request.urlopen(url, timeout=15) as response,
            atomic(path) as scratch,
            scratch.open("wb") as file,
            progress(path.name, response.length) as advance,
        ):
            digest = hashlib.sha256()
            while file.tell() <= MAX_BYTES and (block := response.read(1 << 20)):
                digest.update(block)
                advance(file.write(block))
            if digest.hexdigest() != sha256:
                raise OSError("its checksum is wrong")
    except (OSError, http.client.HTTPException) as error:
        raise UsageError(
            f"Could not download {url} ({error}). Fetch it another way and put it in "
            f"{path.parent}, or name the folder that holds it with --archives."
        ) from error
